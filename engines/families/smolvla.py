"""SmolVLA as LeRobot runs it: vision for each camera, the prefix once, and the action expert for each step.

On the CPU only real tokens are computed. A portable graph has a slot for every camera and word that there could be.
As in LeRobot, an unused slot is masked and takes no position, so both give the same answer.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
import onnx_ir as ir
from pydantic import BaseModel, PositiveFloat, PositiveInt

from taktd.engines.arrays import Array, Floats
from taktd.engines.documents import parse
from taktd.engines.errors import CheckpointError
from taktd.engines.families.blocks import decoder, layers
from taktd.engines.families.blocks.decoder import DecoderConfig, KeyValueCache, Rotary
from taktd.engines.families.blocks.inputs import resize_graph, token_ids, tokens_present
from taktd.engines.families.blocks.vision import SiglipConfig, siglip
from taktd.engines.families.checkpoint.config import ACTION, STATE, FlowConfig, Hints, NoEffect
from taktd.engines.families.checkpoint.policy_io import PolicyIO
from taktd.engines.families.checkpoint.processors import (
    EMBEDDED_PATTERN,
    PREPROCESSOR,
    Processors,
    TokenizerStep,
    embedded_normalizers,
    instruction_of,
    read_processors,
)
from taktd.engines.families.checkpoint.release import TRANSFORMERS_5, Release, read_release
from taktd.engines.families.checkpoint.tokenizer import pinned_repository, policy_tokenizer
from taktd.engines.families.checkpoint.weights import Weights, read_weights
from taktd.engines.families.recipe import Recipe, StageRecipe, policy_recipe, vision_stage
from taktd.engines.graph.builder import Graph, Value, ints
from taktd.engines.kinds.inputs import ImageSize
from taktd.engines.kinds.policy.spec import ALOHA_JOINT_COUNT, Images, PolicySpec, Solver
from taktd.engines.repository import Repository

_BACKBONE = "model.vlm_with_expert.vlm.model"
"""Where a checkpoint keeps the backbone's weights."""
_FEED_FORWARD_MULTIPLE = 256
_EXPERT = "model.vlm_with_expert.lm_expert"
_IMAGE_MARKERS = ("<fake_token_around_image>", "<global-img>")
# LeRobot rotates with its own constant, not with the backbone's rope_theta.
_ROTARY_WAVELENGTH = 10_000


class SmolVLAConfig(FlowConfig):
    """Every field of LeRobot's SmolVLA configuration, with its default."""

    resize_imgs_with_padding: tuple[PositiveInt, PositiveInt] = (512, 512)  # Width first. LeRobot cannot save None.
    adapt_to_pi_aloha: bool = False
    tokenizer_max_length: PositiveInt = 48
    num_steps: PositiveInt = 10
    vlm_model_name: str = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
    add_image_special_tokens: bool = False
    attention_mode: Literal["cross_attn", "self_attn"] = "cross_attn"
    num_expert_layers: int = -1
    num_vlm_layers: int = 16
    self_attn_every_n_layers: int = 2
    expert_width_multiplier: PositiveFloat = 0.75

    # LeRobot itself cannot run the other value of these two.
    use_delta_joint_actions_aloha: Literal[False] = False
    use_cache: Literal[True] = True

    # Padding tokens are masked out and take no position.
    prefix_length: NoEffect = None
    pad_language_to: NoEffect = None
    # Training and loading.
    load_vlm_weights: NoEffect = None
    train_state_proj: NoEffect = None


class SmolVLMConfig(BaseModel):
    """The config.json of the SmolVLM backbone that `vlm_model_name` names."""

    model_type: Literal["smolvlm"]
    scale_factor: PositiveInt = 2
    vision_config: SiglipConfig
    text_config: DecoderConfig


@dataclass(frozen=True)
class _ExpertLayer:
    """One layer of the action expert."""

    index: int
    backbone_index: int
    """The backbone layer whose keys and values it reads."""
    cross_attends: bool
    """True: it sees only the observation. False: also the earlier rows of the chunk."""


@dataclass(frozen=True)
class SmolVLAModel:
    """The sizes and wiring that follow from a SmolVLA configuration and its backbone's."""

    config: SmolVLAConfig
    backbone: SmolVLMConfig
    spec: PolicySpec
    image_marker_ids: tuple[int, int] | None
    """With `add_image_special_tokens`: the token on both sides of an image, and the one that opens it."""

    def __post_init__(self) -> None:
        config, size = self.config, self.spec.images.size
        side = math.isqrt(math.prod(self.patch_grid))
        if side == 0 or side**2 != math.prod(self.patch_grid) or side % self.backbone.scale_factor:
            raise CheckpointError(
                f"resize_imgs_with_padding: the backbone cannot read images of {size.width}x{size.height}; their "
                f"patches must fill a square whose side is a multiple of {self.backbone.scale_factor}"
            )
        if config.num_expert_layers > 0 and self.backbone_layers % config.num_expert_layers:
            raise CheckpointError(
                f"num_expert_layers {config.num_expert_layers} must divide the {self.backbone_layers} backbone layers"
            )
        if self.spec.state_size > config.max_state_dim:
            raise CheckpointError(f"{STATE} has {self.spec.state_size} values, more than max_state_dim")
        if self.expert.hidden_size % 2:
            raise CheckpointError(f"expert_width_multiplier gives the {ACTION} expert an odd width")

    @property
    def patch_grid(self) -> tuple[int, int]:
        size, patch = self.spec.images.size, self.backbone.vision_config.patch_size
        return size.height // patch, size.width // patch

    @property
    def image_tokens(self) -> int:
        return math.prod(self.patch_grid) // self.backbone.scale_factor**2

    @property
    def max_positions(self) -> int:
        """The most tokens: images with their three markers, the instruction, the state and the chunk."""
        images = len(self.spec.cameras) * (self.image_tokens + 3)
        return images + self.spec.max_tokens + 1 + self.config.chunk_size

    @property
    def backbone_layers(self) -> int:
        published = self.backbone.text_config.num_hidden_layers
        return min(published, self.config.num_vlm_layers) if self.config.num_vlm_layers > 0 else published

    @property
    def expert(self) -> DecoderConfig:
        """A narrower copy of the backbone's decoder with the same heads."""
        text = self.backbone.text_config
        width = int(text.hidden_size * self.config.expert_width_multiplier)
        inner = math.ceil(4 * (2 * width // 3) / _FEED_FORWARD_MULTIPLE) * _FEED_FORWARD_MULTIPLE
        return text.model_copy(update={"hidden_size": width, "intermediate_size": inner, "head_dim": text.head_width})

    @property
    def expert_layers(self) -> list[_ExpertLayer]:
        config = self.config
        count = config.num_expert_layers if config.num_expert_layers > 0 else self.backbone_layers
        stride, period = self.backbone_layers // count, config.self_attn_every_n_layers

        def cross_attends(backbone_index: int) -> bool:
            return config.attention_mode == "cross_attn" and not (period > 0 and backbone_index % period == 0)

        return [_ExpertLayer(index, index * stride, cross_attends(index * stride)) for index in range(count)]


def read(source: Repository, hints: Hints) -> Recipe:
    config = parse(SmolVLAConfig, source.json("config.json"), f"{source.name}/config.json", CheckpointError)
    tensors = read_weights(source, config, hints)
    processors = _processors(source, config, tensors)
    io = PolicyIO(source, config, processors, hints)
    spec, release = _spec(config, processors, io), read_release(source, hints)
    is_transformers_4, falls_short = _as_with_transformers_4(release, tensors)

    # A checkpoint holds the backbone's weights, but neither its configuration nor its tokenizer.
    try:
        backbone_source = pinned_repository(hints.backbone or config.vlm_model_name)
        where = f"{backbone_source.name}/config.json"
        backbone = parse(SmolVLMConfig, backbone_source.json("config.json"), where, CheckpointError)
        tokenizer = policy_tokenizer(source, processors, hints, is_transformers_4=is_transformers_4)
    except CheckpointError as error:
        raise CheckpointError(
            f"cannot use the backbone (vlm_model_name): {error}\n"
            "--backbone takes another id, or a folder with its config.json, tokenizer.json and tokenizer_config.json."
        ) from error

    backbone.vision_config.positions_fall_short = falls_short
    model = SmolVLAModel(config, backbone, spec, _marker_ids(tokenizer) if config.add_image_special_tokens else None)
    _skip_unused(tensors, model)
    tensors.skip(EMBEDDED_PATTERN)
    stages = [
        StageRecipe("resize", "camera", partial(resize_graph, spec.images.size)),
        vision_stage(spec, partial(_vision_graph, tensors, model)),
        StageRecipe("prefix", "encode", partial(_prefix_graph, tensors, model)),
        StageRecipe("step", "step", partial(_step_graph, tensors, model)),
    ]
    return policy_recipe("smolvla", spec, tokenizer, stages, tensors, release.notes + io.notes)


def _as_with_transformers_4(release: Release, tensors: Weights) -> tuple[bool, bool]:
    """Whether it was trained with transformers 4, and whether that moved the patches' positions.

    The published backbone runs in bfloat16, which rounds that fault away. LeRobot 0.3 had no transformers with it.
    """
    is_float32 = tensors.is_float32(f"{_BACKBONE}.vision_model.embeddings.patch_embedding.weight")
    may_fall_short = is_float32 and release.candidates[-1] >= (0, 4, 0)
    behaviour = "spaces before a digit are tokenized as transformers 4 did"
    if may_fall_short:
        behaviour += (
            ", and each patch takes the position before its own, as in transformers 4.55 to 4.57 (for an earlier "
            "transformers, give the release as 0.3.3)"
        )
    is_old = release.is_before(TRANSFORMERS_5, behaviour)
    return is_old, is_old and may_fall_short


def _processors(source: Repository, config: SmolVLAConfig, tensors: Weights) -> Processors:
    if source.find(PREPROCESSOR) is not None:
        if (processors := read_processors(source)).state_in_prompt:
            raise CheckpointError(f"{PREPROCESSOR} puts the state into the prompt, which only pi05 reads")
        return processors
    tokenizer = TokenizerStep(tokenizer_name=config.vlm_model_name, max_length=config.tokenizer_max_length)
    return Processors({}, "\n", tokenizer, *embedded_normalizers(config, tensors))


def _spec(config: SmolVLAConfig, processors: Processors, io: PolicyIO) -> PolicySpec:
    action, state = io.action(config.chunk_size, config.n_action_steps), io.state()
    if action.size > config.max_action_dim:
        raise CheckpointError(f"config.json: {ACTION} has {action.size} values, more than max_action_dim")
    if config.adapt_to_pi_aloha and min(action.size, state.size) < ALOHA_JOINT_COUNT:
        raise CheckpointError(f"config.json: adapt_to_pi_aloha needs a state and action of {ALOHA_JOINT_COUNT} joints")
    width, height = config.resize_imgs_with_padding
    return PolicySpec(
        cameras=io.cameras(config.cameras),
        images=Images(size=ImageSize(height=height, width=width), fit="pad_top_left"),
        state=state,
        instruction=instruction_of(processors),
        rename=io.rename(),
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


def _skip_unused(tensors: Weights, model: SmolVLAModel) -> None:
    """The backbone writes no text, so nothing after its last keys and values is ever read."""
    tensors.skip(r"model\.vlm_with_expert\.vlm\.lm_head\.weight")
    text = tensors / _BACKBONE / "text_model"
    text.skip(r"norm\.weight")
    last_layer = text / "layers" / (model.backbone_layers - 1)
    last_layer.skip(r"(self_attn\.[qo]_proj|post_attention_layernorm|mlp\.(gate|up|down)_proj)\.weight")


def _vision_graph(tensors: Weights, model: SmolVLAModel, images: int, portable: bool) -> Graph:
    graph = Graph.new("vision", portable=portable)
    size, vision, factor = model.spec.images.size, model.backbone.vision_config, model.backbone.scale_factor
    pixels = graph.input("pixels", [images, 3, size.height, size.width])
    x = siglip(graph, pixels, tensors / _BACKBONE / "vision_model", vision, model.patch_grid, images)

    # Each square of factor × factor patches becomes one token.
    side = math.isqrt(model.image_tokens)
    x = graph.op("Transpose", graph.reshape(x, images * side, factor, side, -1), perm=[0, 2, 1, 3])
    x = graph.reshape(x, images, model.image_tokens, -1)
    width = model.backbone.text_config.hidden_size
    connector = tensors / _BACKBONE / "connector.modality_projection.proj"
    weight = connector.take("weight", width, vision.hidden_size * factor**2) * np.float32(math.sqrt(width))
    graph.output("image_tokens", layers.affine(graph, x, weight), [images, model.image_tokens, width])
    return graph


def _prefix_graph(tensors: Weights, model: SmolVLAModel, portable: bool) -> Graph:
    graph = Graph.new("prefix", portable=portable)
    text = model.backbone.text_config
    x, rotary, mask = _prefix_tokens(graph, tensors, model)
    length = _prefix_axis(graph, model)

    cache = []
    for index in range(model.backbone_layers):
        layer = tensors / _BACKBONE / "text_model.layers" / index
        is_last = index == model.backbone_layers - 1
        *query, key, value = decoder.project(graph, x, layer, text, "kv" if is_last else "qkv")
        key = rotary.apply(graph, key, text.key_heads)
        cache.append((key, value))
        if not is_last:
            rotated = rotary.apply(graph, query[0], text.num_attention_heads)
            x = decoder.attend_and_mix(graph, x, layer, text, (rotated, key, value), mask)

    for expert_layer in model.expert_layers:
        key, value = cache[expert_layer.backbone_index]
        if expert_layer.cross_attends:
            # The expert's own projection of the cache is the same at every step, so it is made here.
            own, shape = tensors / _EXPERT / "layers" / expert_layer.index / "self_attn", (text.key_width,) * 2
            key = layers.linear(graph, key, own / "k_proj", shape, bias=False, quantizable=False)
            value = layers.linear(graph, value, own / "v_proj", shape, bias=False, quantizable=False)
        handed_on = KeyValueCache.of(graph, key, value, text.key_width, grows=not expert_layer.cross_attends)
        handed_on.hand_on(graph, expert_layer.index, length)
    values = graph.op("Concat", *(value for _, value in cache), axis=0)
    graph.output("latents", values, [model.backbone_layers, length, text.key_width])
    return graph


def _step_graph(tensors: Weights, model: SmolVLAModel, portable: bool) -> Graph:
    graph = Graph.new("step", portable=portable)
    expert, periods = model.expert, (model.config.min_period, model.config.max_period)
    x = decoder.embed_actions(graph, tensors / "model", model.spec, expert.hidden_size, periods)
    length = _prefix_axis(graph, model)
    caches = [
        KeyValueCache.given(graph, layer.index, length, expert.key_width, grows=not layer.cross_attends)
        for layer in model.expert_layers
    ]
    places = _place_chunk(graph, model, caches[0].parts[0])

    for layer, cache in zip(model.expert_layers, caches, strict=True):
        weights, (rotary, mask) = tensors / _EXPERT / "layers" / layer.index, places[layer.cross_attends]
        query, *own = decoder.project(graph, x, weights, expert, "q" if layer.cross_attends else "qkv")
        query = rotary.apply(graph, query, expert.num_attention_heads)
        seen = cache.followed_by(graph, rotary.apply(graph, own[0], expert.key_heads), own[1]) if own else cache
        x = decoder.attend_and_mix(graph, x, weights, expert, (query, *seen.keys_and_values(graph)), mask)

    x = layers.rms_norm(graph, x, tensors / _EXPERT / "norm", expert.hidden_size, expert.rms_norm_eps)
    shape = (model.config.max_action_dim, expert.hidden_size)
    velocity = layers.linear(graph, x, tensors / "model.action_out_proj", shape, bias=True, quantizable=False)
    graph.output("velocity", velocity, [1, *model.spec.noise_shape])
    return graph


def _prefix_axis(graph: Graph, model: SmolVLAModel) -> int | str:
    return _slots(model) if graph.portable else "prefix"


def _prefix_tokens(graph: Graph, tensors: Weights, model: SmolVLAModel) -> tuple[Value, Rotary, Value]:
    """The embedded images, instruction and state; their rotation; and their attention mask."""
    x, rotary = _embed(graph, tensors, model), _rotary(graph, model)
    # The state is the last token: it sees all the others, and none of them sees it.
    if graph.portable:
        present, slots = _slots_present(graph, model), _slots(model)
        positions = decoder.positions_of(graph, present, slots)
        asking = layers.mask_rows(graph, slots, model.backbone.text_config.group)[:, None]
        allowed = graph.op("And", (asking == slots - 1) | (np.arange(slots) < slots - 1), present)
        _hand_on_chunk(graph, model, rotary, present)
    else:
        positions = graph.op("Range", np.array(0), graph.op("Squeeze", _token_count(graph, x)), np.array(1))
        is_last = graph.op("Equal", positions, graph.op("ReduceMax", positions))
        allowed = graph.op("Or", graph.op("Unsqueeze", is_last, ints(1)), graph.op("Not", is_last))
    return x, rotary.at(graph, graph.op("Unsqueeze", positions, ints(0))), layers.attention_mask(graph, allowed)


def _place_chunk(graph: Graph, model: SmolVLAModel, cached: Value) -> dict[bool, tuple[Rotary, Value | None]]:
    """The rows' rotation and mask, by whether a layer sees only the prefix. If not, they come after it."""
    rows, rotary, kinds = model.config.chunk_size, _rotary(graph, model), _layer_kinds(model)
    from_zero = graph.constant(np.arange(rows, dtype=np.int64)[None])
    places: dict[bool, tuple[Rotary, Value | None]] = {}
    if True in kinds:
        mask = graph.input("prefix_mask", [1, _slots(model)]) if graph.portable else None
        places[True] = rotary.at(graph, from_zero), mask
    if False in kinds and graph.portable:
        mask = graph.input("chunk_mask", [rows * model.expert.group, _slots(model) + rows])
        places[False] = Rotary.given(graph, "chunk", rows, model.expert.head_width), mask
    elif False in kinds:
        length = _token_count(graph, cached)
        after_prefix = graph.op("Add", from_zero, length)
        key_count = graph.op("Squeeze", graph.op("Add", length, ints(rows)))
        key_positions = graph.op("Range", np.array(0), key_count, np.array(1))
        allowed = graph.op("LessOrEqual", key_positions, graph.reshape(after_prefix, rows, 1))
        places[False] = rotary.at(graph, after_prefix), layers.attention_mask(graph, allowed)
    return places


def _hand_on_chunk(graph: Graph, model: SmolVLAModel, rotary: Rotary, present: Value) -> None:
    """What `_place_chunk` reads is the same at every step, so the prefix makes it."""
    rows, slots, kinds = model.config.chunk_size, _slots(model), _layer_kinds(model)
    if True in kinds:
        graph.output("prefix_mask", layers.attention_mask(graph, graph.reshape(present, 1, -1)), [1, slots])
    if False in kinds:
        decoder.hand_on_chunk(graph, present, slots, rotary, np.tri(rows, dtype=bool), model.expert.group)


def _layer_kinds(model: SmolVLAModel) -> set[bool]:
    return {layer.cross_attends for layer in model.expert_layers}


def _rotary(graph: Graph, model: SmolVLAModel) -> Rotary:
    return Rotary.tables(graph, model.expert.head_width, _ROTARY_WAVELENGTH, model.max_positions)


def _token_count(graph: Graph, x: Value) -> Value:
    return graph.op("Shape", x, start=1, end=2)


def _slots(model: SmolVLAModel) -> int:
    return len(_cameras_needed(model)) + model.spec.max_tokens + 1


def _cameras_needed(model: SmolVLAModel) -> Array:
    """For each slot of the images: how many cameras a request must have for that slot to count."""
    spare = [0] * model.image_tokens
    if model.image_marker_ids is not None:
        empty = model.config.empty_cameras
        spare = [empty, empty, *spare, empty]
    return np.asarray(np.arange(1, len(model.spec.cameras) + 1)[:, None] - np.array(spare), np.int64).ravel()


def _slots_present(graph: Graph, model: SmolVLAModel) -> Value:
    images = graph.op("LessOrEqual", _cameras_needed(model), graph.input("camera_count", [1], ir.DataType.INT64))
    return graph.op("Concat", images, tokens_present(graph, model.spec), np.array([True]), axis=0)


def _embed(graph: Graph, tensors: Weights, model: SmolVLAModel) -> Value:
    text, spec = model.backbone.text_config, model.spec
    width = text.hidden_size
    table = tensors.take(f"{_BACKBONE}.text_model.embed_tokens.weight", text.vocab_size, width)
    cameras = len(spec.cameras) if graph.portable or all(camera.required for camera in spec.cameras) else "cameras"
    images = graph.input("image_tokens", [cameras, model.image_tokens, width])
    if model.image_marker_ids is not None:
        images = _mark_images(graph, images, table[list(model.image_marker_ids)], model)

    words = layers.embedding(graph, token_ids(graph, spec), table)
    with graph.in_float32():
        words = graph.op("Mul", words, np.array(math.sqrt(width), np.float32))

    # The state is padded with zeros, so the weights beyond its size never count.
    weight = tensors.take("model.state_proj.weight", width, model.config.max_state_dim)[:, : spec.state_size]
    state = graph.input("state", [1, 1, spec.state_size])
    state = layers.affine(graph, state, weight, tensors.take("model.state_proj.bias", width), quantizable=False)
    return graph.op("Concat", graph.reshape(images, 1, -1, width), words, state, axis=1)


def _mark_images(graph: Graph, images: Value, markers: Floats, model: SmolVLAModel) -> Value:
    """Put markers around each image. An empty camera's image is masked out, but its markers are not."""
    if graph.portable:
        before, after = (np.tile(markers[rows], (len(model.spec.cameras), 1, 1)) for rows in ([0, 1], [0]))
        return graph.op("Concat", before, images, after, axis=1)
    width = markers.shape[1]
    present = graph.op("Shape", images, end=1)
    empty = graph.op("Min", graph.op("Sub", ints(len(model.spec.cameras)), present), ints(model.config.empty_cameras))

    def repeated(rows: list[int], count: Value) -> Value:
        return graph.op("Tile", markers[rows][None], graph.op("Concat", count, ints(1, 1), axis=0))

    marked = graph.op("Concat", repeated([0, 1], present), images, repeated([0], present), axis=1)
    flattened = (graph.op("Flatten", tokens, axis=2) for tokens in (marked, repeated([0, 1, 0], empty)))
    return graph.reshape(graph.op("Concat", *flattened, axis=0), 1, -1, width)
