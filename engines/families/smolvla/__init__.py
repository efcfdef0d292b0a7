"""SmolVLA as LeRobot 0.6.1 runs it."""

from functools import partial
from typing import Any

from taktd.engines.documents import parse
from taktd.engines.errors import CheckpointError
from taktd.engines.families.blocks.image import resize_graph
from taktd.engines.families.checkpoint.config import ACTION
from taktd.engines.families.checkpoint.interface import Hints, Interface
from taktd.engines.families.checkpoint.processors import (
    PREPROCESSOR,
    Processors,
    TokenizerStep,
    embedded_normalizers,
    instruction_of,
    read_processors,
)
from taktd.engines.families.checkpoint.source import Source
from taktd.engines.families.checkpoint.statistics import EMBEDDED_PATTERN
from taktd.engines.families.checkpoint.tensors import Tensors
from taktd.engines.families.checkpoint.tokenizer import read_tokenizer
from taktd.engines.families.checkpoint.weights import read_weights
from taktd.engines.families.recipe import Recipe, StageRecipe, policy_recipe, vision_stage
from taktd.engines.families.smolvla import graphs
from taktd.engines.families.smolvla.architecture import Architecture
from taktd.engines.families.smolvla.config import BackboneConfig, SmolVLAConfig
from taktd.engines.kinds.inputs import ImageSize
from taktd.engines.kinds.policy.spec import ALOHA_JOINT_COUNT, Images, PolicySpec, Solver

_IMAGE_MARKERS = ("<fake_token_around_image>", "<global-img>")


def read(source: Source, hints: Hints) -> Recipe:
    config = parse(SmolVLAConfig, source.json("config.json"), f"{source.name}/config.json", CheckpointError)
    tensors = read_weights(source, config, hints)
    processors = _processors(source, config, tensors)
    interface = Interface(source, config, processors, hints)
    spec = _spec(config, processors, interface)

    # A checkpoint holds the backbone's weights, but neither its configuration nor its tokenizer.
    try:
        backbone_source = Source(hints.backbone or config.vlm_model_name)
        where = f"{backbone_source.name}/config.json"
        backbone = parse(BackboneConfig, backbone_source.json("config.json"), where, CheckpointError)
        tokenizer = read_tokenizer(Source(hints.backbone or processors.tokenizer.tokenizer_name))
    except CheckpointError as error:
        raise CheckpointError(
            f"cannot use the backbone (vlm_model_name): {error}\n"
            "--backbone takes another id, or a folder with its config.json, tokenizer.json and tokenizer_config.json."
        ) from error

    model = Architecture(config, backbone, spec, _marker_ids(tokenizer) if config.add_image_special_tokens else None)
    graphs.skip_unused(tensors, model)
    tensors.skip(EMBEDDED_PATTERN)
    stages = [
        StageRecipe("resize", "camera", partial(resize_graph, spec.images.size)),
        vision_stage(spec, partial(graphs.vision_graph, tensors, model)),
        StageRecipe("prefix", "encode", partial(graphs.prefix_graph, tensors, model)),
        StageRecipe("step", "step", partial(graphs.step_graph, tensors, model)),
    ]
    return policy_recipe("smolvla", spec, tokenizer, stages, tensors, interface.notes)


def _processors(source: Source, config: SmolVLAConfig, tensors: Tensors) -> Processors:
    if source.find(PREPROCESSOR) is not None:
        if (processors := read_processors(source)).state_in_prompt:
            raise CheckpointError(f"{PREPROCESSOR} puts the state into the prompt, which only pi05 reads")
        return processors
    tokenizer = TokenizerStep(tokenizer_name=config.vlm_model_name, max_length=config.tokenizer_max_length)
    return Processors({}, "\n", tokenizer, *embedded_normalizers(config, tensors))


def _spec(config: SmolVLAConfig, processors: Processors, interface: Interface) -> PolicySpec:
    action, state = interface.action(config.chunk_size, config.n_action_steps), interface.state()
    if action.size > config.max_action_dim:
        raise CheckpointError(f"config.json: {ACTION} has {action.size} values, more than max_action_dim")
    if config.adapt_to_pi_aloha and min(action.size, state.size) < ALOHA_JOINT_COUNT:
        raise CheckpointError(f"config.json: adapt_to_pi_aloha needs a state and action of {ALOHA_JOINT_COUNT} joints")
    width, height = config.resize_imgs_with_padding
    return PolicySpec(
        cameras=interface.cameras(config.cameras),
        images=Images(size=ImageSize(height=height, width=width), fit="pad_top_left"),
        state=state,
        instruction=instruction_of(processors),
        rename=interface.rename(),
        action=action,
        solver=Solver(
            steps=config.num_steps, step_size=-1 / config.num_steps, noise_law="normal", width=config.max_action_dim
        ),
        joint_convention="pi_aloha" if config.adapt_to_pi_aloha else None,
    )


def _marker_ids(tokenizer: dict[str, Any]) -> tuple[int, int]:
    ids = {token["content"]: token["id"] for token in tokenizer.get("added_tokens", [])}
    around, opening = _IMAGE_MARKERS
    if around not in ids or opening not in ids:
        raise CheckpointError(f"add_image_special_tokens needs {around} and {opening}, which the tokenizer lacks")
    return ids[around], ids[opening]
