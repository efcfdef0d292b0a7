"""The fused layers, spelt out in operators that TensorRT 10.3 and ONNX Runtime's CUDA provider both have."""

import numpy as np

from taktd.engines.arrays import Floats
from taktd.engines.graph.builder import Graph, Operand, Value, ints

HALVABLE = "taktd.halvable"
"""Node metadata on work that gains from float16 and has no weights to quantize."""
REORDERS_CHANNELS = "taktd.reorders_channels"
"""Node metadata on a Gather that the product after it can do in its weights."""


def product(graph: Graph, operator: str, *operands: Operand) -> Value:
    result = graph.op(operator, *operands)
    if (node := result.producer()) is not None:
        node.metadata_props[HALVABLE] = "1"
    return result


def rms_norm(graph: Graph, x: Value, gain: Floats, eps: float) -> Value:
    with graph.in_float32():
        mean_square = graph.op("ReduceMean", graph.op("Pow", x, np.array(2, np.float32)), ints(-1))
        rms = graph.op("Sqrt", graph.op("Add", mean_square, np.array(eps, np.float32)))
        return graph.op("Mul", graph.op("Div", x, rms), gain)


def group_size(heads: int, key_heads: int) -> int:
    """How many query heads read one copy of a key head. TensorRT fuses no attention with a lone head: it gets two."""
    return heads // (2 if key_heads == 1 and heads % 2 == 0 else key_heads)


def attention(
    graph: Graph,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    heads: int,
    key_heads: int,
    width: int,
    batch: int = 1,
) -> Value:
    """`width` is one head's. The mask has one row, or `group_size` rows for each query.

    The heads of a group go in as more queries, so that keys are not copied for each.
    The order is one that TensorRT fuses.
    """
    group, shares_one_head = group_size(heads, key_heads), key_heads == 1
    if group * key_heads < heads:
        key, value, key_heads = graph.op("Concat", key, key, axis=2), graph.op("Concat", value, value, axis=2), 2
    # Without a batch axis of one, the compiler needs no kernel to move the queries and the result.
    lead = [batch] if batch > 1 else []

    def swapped(x: Value, order: list[int]) -> Value:
        return graph.op("Transpose", x, perm=[0, *(axis + 1 for axis in order)] if lead else order)

    def by_head(x: Value, order: list[int]) -> Value:
        return swapped(graph.reshape(x, *lead, -1, key_heads, width), order)

    reorders = group > 1 and not shares_one_head
    if reorders:
        query = graph.op("Transpose", graph.reshape(query, -1, key_heads, group, width), perm=[0, 2, 1, 3])
    query = graph.op("Mul", by_head(query, [1, 0, 2]), np.array(width**-0.5, np.float32))
    scores = product(graph, "MatMul", query, by_head(key, [1, 2, 0]))
    with graph.in_float32():
        weights = graph.op("Softmax", scores if mask is None else graph.op("Add", scores, mask), axis=-1)
    mixed = product(graph, "MatMul", weights, by_head(value, [1, 0, 2]))
    mixed = graph.reshape(swapped(mixed, [1, 0, 2]), batch, -1, heads * width)
    if not reorders:
        return mixed
    order = np.arange(heads * width, dtype=np.int32).reshape(group, key_heads, width).transpose(1, 0, 2)
    with graph.marking({REORDERS_CHANNELS: "1"}):
        return graph.op("Gather", mixed, order.ravel(), axis=2)
