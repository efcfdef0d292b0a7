"""SmolVLA's tokens: their order, their positions, and which may see which.

On the CPU only real tokens are computed. A portable graph has a slot for every camera and word that there could be.
As in LeRobot, an unused slot is masked and takes no position, so both give the same answer.
"""

import math

import numpy as np
import onnx_ir as ir

from taktd.engines.arrays import Array, Floats
from taktd.engines.checkpoint.tensors import Tensors
from taktd.engines.families.smolvla.architecture import BACKBONE, Architecture
from taktd.engines.graph import instruction, layers
from taktd.engines.graph.builder import Graph, Value, ints


def prefix_axis(graph: Graph, model: Architecture) -> int | str:
    return _slots(model) if graph.portable else "prefix"


def prefix(graph: Graph, tensors: Tensors, model: Architecture) -> tuple[Value, Value, Value]:
    """The embedded images, instruction and state; their positions; and their attention mask."""
    x = _embed(graph, tensors, model)
    # The state is the last token: it sees all the others, and none of them sees it.
    if graph.portable:
        present = _slots_present(graph, model)
        positions, order = instruction.positions_of(graph, present, _slots(model)), np.arange(_slots(model))
        is_state = order == order[-1]
        allowed = graph.op("And", graph.op("Or", is_state[:, None], ~is_state), present)
    else:
        positions = graph.op("Range", np.array(0), graph.op("Squeeze", _token_count(graph, x)), np.array(1))
        is_last = graph.op("Equal", positions, graph.op("ReduceMax", positions))
        allowed = graph.op("Or", graph.op("Unsqueeze", is_last, ints(1)), graph.op("Not", is_last))
    return x, graph.op("Unsqueeze", positions, ints(0)), layers.attention_mask(graph, allowed)


def chunk(graph: Graph, model: Architecture, cached: Value, from_zero: Value) -> tuple[Value, Value, Value | None]:
    """The rows' positions after the prefix; their mask over the prefix and each other; and over the prefix alone."""
    rows = model.config.chunk_size
    if graph.portable:
        counted = graph.input("present", [_slots(model)])
        length = graph.op("Cast", graph.op("ReduceSum", counted, ints(0)), to=ir.DataType.INT64)
        seen = graph.op("Mul", counted, np.ones((rows, 1), np.float32))
        with_rows = graph.op("Concat", seen, np.tri(rows, dtype=np.float32), axis=1)
        causal, across = (
            layers.attention_mask(graph, graph.op("Greater", ones, np.array(0.5, np.float32)))
            for ones in (with_rows, seen)
        )
        return graph.op("Add", from_zero, length), causal, across
    length = _token_count(graph, cached)
    after_prefix = graph.op("Add", from_zero, length)
    key_count = graph.op("Squeeze", graph.op("Add", length, ints(rows)))
    key_positions = graph.op("Range", np.array(0), key_count, np.array(1))
    allowed = graph.op("LessOrEqual", key_positions, graph.reshape(after_prefix, rows, 1))
    return after_prefix, layers.attention_mask(graph, allowed), None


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
