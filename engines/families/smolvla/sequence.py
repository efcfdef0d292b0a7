"""SmolVLA's tokens: their order, their positions, and which may see which.

On the CPU only real tokens are computed. A portable graph has a slot for every camera and word that there could be.
As in LeRobot, an unused slot is masked and takes no position, so both give the same answer.
"""

import math

import numpy as np
import onnx_ir as ir

from taktd.engines.arrays import Array, Floats
from taktd.engines.families.blocks import instruction, layers
from taktd.engines.families.blocks.rotary import Rotary
from taktd.engines.families.checkpoint.tensors import Tensors
from taktd.engines.families.smolvla.architecture import BACKBONE, Architecture
from taktd.engines.graph.builder import Graph, Value, ints

# LeRobot rotates with its own constant, not with the backbone's rope_theta.
_ROTARY_WAVELENGTH = 10_000


def prefix_axis(graph: Graph, model: Architecture) -> int | str:
    return _slots(model) if graph.portable else "prefix"


def prefix(graph: Graph, tensors: Tensors, model: Architecture) -> tuple[Value, Rotary, Value]:
    """The embedded images, instruction and state; their rotation; and their attention mask."""
    x, rotary = _embed(graph, tensors, model), _rotary(graph, model)
    # The state is the last token: it sees all the others, and none of them sees it.
    if graph.portable:
        present, slots = _slots_present(graph, model), _slots(model)
        positions = instruction.positions_of(graph, present, slots)
        asking = layers.mask_rows(graph, slots, model.backbone.text_config.group)[:, None]
        allowed = graph.op("And", (asking == slots - 1) | (np.arange(slots) < slots - 1), present)
        _hand_on_chunk(graph, model, rotary, present)
    else:
        positions = graph.op("Range", np.array(0), graph.op("Squeeze", _token_count(graph, x)), np.array(1))
        is_last = graph.op("Equal", positions, graph.op("ReduceMax", positions))
        allowed = graph.op("Or", graph.op("Unsqueeze", is_last, ints(1)), graph.op("Not", is_last))
    return x, rotary.at(graph, graph.op("Unsqueeze", positions, ints(0))), layers.attention_mask(graph, allowed)


def chunk(graph: Graph, model: Architecture, cached: Value) -> dict[bool, tuple[Rotary, Value | None]]:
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


def _hand_on_chunk(graph: Graph, model: Architecture, rotary: Rotary, present: Value) -> None:
    """What `chunk` reads is the same at every step, so the prefix makes it."""
    rows, slots, kinds = model.config.chunk_size, _slots(model), _layer_kinds(model)
    if True in kinds:
        graph.output("prefix_mask", layers.attention_mask(graph, graph.reshape(present, 1, -1)), [1, slots])
    if False in kinds:
        instruction.hand_on_chunk(graph, present, slots, rotary, np.tri(rows, dtype=bool), model.expert.group)


def _layer_kinds(model: Architecture) -> set[bool]:
    return {layer.cross_attends for layer in model.expert_layers}


def _rotary(graph: Graph, model: Architecture) -> Rotary:
    return Rotary.tables(graph, model.expert.head_width, _ROTARY_WAVELENGTH, model.max_positions)


def _token_count(graph: Graph, x: Value) -> Value:
    return graph.op("Shape", x, start=1, end=2)


def _slots(model: Architecture) -> int:
    return len(_cameras_needed(model)) + model.spec.max_tokens + 1


def _cameras_needed(model: Architecture) -> Array:
    """For each slot of the images: how many cameras a request must have for that slot to count."""
    spare = [0] * model.image_tokens
    if model.image_marker_ids is not None:
        empty = model.config.empty_cameras
        spare = [empty, empty, *spare, empty]
    return np.asarray(np.arange(1, len(model.spec.cameras) + 1)[:, None] - np.array(spare), np.int64).ravel()


def _slots_present(graph: Graph, model: Architecture) -> Value:
    images = graph.op("LessOrEqual", _cameras_needed(model), graph.input("camera_count", [1], ir.DataType.INT64))
    return graph.op("Concat", images, instruction.tokens_present(graph, model.spec), np.array([True]), axis=0)


def _embed(graph: Graph, tensors: Tensors, model: Architecture) -> Value:
    text, spec = model.backbone.text_config, model.spec
    width = text.hidden_size
    table = tensors.take(f"{BACKBONE}.text_model.embed_tokens.weight", text.vocab_size, width)
    cameras = len(spec.cameras) if graph.portable or all(camera.required for camera in spec.cameras) else "cameras"
    images = graph.input("image_tokens", [cameras, model.image_tokens, width])
    if model.image_marker_ids is not None:
        images = _mark_images(graph, images, table[list(model.image_marker_ids)], model)

    words = layers.embedding(graph, instruction.token_ids(graph, spec), table)
    with graph.in_float32():
        words = graph.op("Mul", words, np.array(math.sqrt(width), np.float32))

    # The state is padded with zeros, so the weights beyond its size never count.
    weight = tensors.take("model.state_proj.weight", width, model.config.max_state_dim)[:, : spec.state.size]
    state = graph.input("state", [1, 1, spec.state.size])
    state = layers.affine(graph, state, weight, tensors.take("model.state_proj.bias", width), quantizable=False)
    return graph.op("Concat", graph.reshape(images, 1, -1, width), words, state, axis=1)


def _mark_images(graph: Graph, images: Value, markers: Floats, model: Architecture) -> Value:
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
