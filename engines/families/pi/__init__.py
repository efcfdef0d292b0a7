"""π0 and π0.5 as LeRobot 0.6.1 runs them: PaliGemma reads the observation once, and a smaller Gemma is the flow."""

import re
from functools import partial
from typing import Any

from taktd.engines.documents import parse
from taktd.engines.errors import CheckpointError
from taktd.engines.families.blocks.image import resize_graph
from taktd.engines.families.checkpoint.interface import Hints, Interface
from taktd.engines.families.checkpoint.processors import PREPROCESSOR, Processors, instruction_of, read_processors
from taktd.engines.families.checkpoint.source import Source
from taktd.engines.families.checkpoint.tokenizer import read_tokenizer
from taktd.engines.families.checkpoint.weights import read_weights
from taktd.engines.families.pi.config import PiConfig
from taktd.engines.families.pi.graphs import PiModel
from taktd.engines.families.recipe import Recipe, StageRecipe, policy_recipe, vision_stage
from taktd.engines.kinds.inputs import ImageSize
from taktd.engines.kinds.policy.spec import Images, PolicySpec, Solver


def read(source: Source, hints: Hints) -> Recipe:
    config = parse(PiConfig, source.json("config.json"), f"{source.name}/config.json", CheckpointError)
    processors, is_pi05 = read_processors(source), config.type == "pi05"
    if processors.state_in_prompt != is_pi05:
        raise CheckpointError(f"{PREPROCESSOR} is not that of a {config.type}: only pi05 has the state in its prompt")
    if config.use_relative_actions != (processors.relative is not None):
        raise CheckpointError(
            f"use_relative_actions is {config.use_relative_actions} in config.json, and {PREPROCESSOR} says otherwise. "
            "Make both say how it was trained."
        )
    tensors = read_weights(source, config, hints, partial(_usual_name, is_pi05=is_pi05))
    interface = Interface(source, config, processors, hints)
    spec = _spec(config, processors, interface)
    model = PiModel(tensors, config, spec)
    stages = [
        StageRecipe("resize", "camera", partial(resize_graph, spec.images.size, centred=True)),
        vision_stage(spec, model.vision_graph),
        StageRecipe("embed", "encode", model.embed_graph),
        *(
            StageRecipe(f"prefix_{part.start}", "encode", partial(model.prefix_graph, part))
            for part in model.prefix_parts
        ),
        StageRecipe("step", "step", model.step_graph),
    ]
    return policy_recipe(config.type, spec, _tokenizer(processors, hints), stages, tensors, interface.notes)


def _usual_name(name: str, is_pi05: bool) -> str:
    """Checkpoints that came from openpi, or from another transformers, name a few things differently."""
    name = name.removeprefix("model.").replace("vision_tower.vision_model.", "vision_tower.")
    return re.sub(r"^(action_)?time_mlp", "time_mlp" if is_pi05 else "action_time_mlp", name)


def _spec(config: PiConfig, processors: Processors, interface: Interface) -> PolicySpec:
    action, state = interface.action(config.chunk_size, config.n_action_steps), interface.state()
    if action.size > config.max_action_dim or (state.size > config.max_state_dim and not processors.state_in_prompt):
        raise CheckpointError("config.json: the action or the state is wider than max_action_dim or max_state_dim")
    steps, (height, width) = config.num_inference_steps, config.image_resolution
    return PolicySpec(
        cameras=interface.cameras(config.cameras),
        images=Images(size=ImageSize(height=height, width=width), fit="pad_centre"),
        state=state,
        instruction=instruction_of(processors),
        rename=interface.rename(),
        action=action,
        solver=Solver(steps=steps, step_size=-1 / steps, noise_law="normal", width=config.max_action_dim),
        joint_convention=None,
    )


def _tokenizer(processors: Processors, hints: Hints) -> dict[str, Any]:
    name = hints.backbone or processors.tokenizer.tokenizer_name
    try:
        return read_tokenizer(Source(name))
    except CheckpointError as error:
        raise CheckpointError(
            f"cannot use the tokenizer: {error}\nPaliGemma's is gated: accept its licence on the Hugging Face page of "
            "google/paligemma-3b-pt-224, then run `hf auth login`. Or give --backbone a folder with its tokenizer.json "
            "and tokenizer_config.json."
        ) from error
