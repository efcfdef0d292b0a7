"""The fused layers, spelt out in operators that TensorRT 10.3 and ONNX Runtime's CUDA provider both have."""

import numpy as np

from taktd.engines.arrays import Floats
from taktd.engines.graph.builder import Graph, Operand, Value, constant_array, ints

HALVABLE = "taktd.halvable"
"""Node metadata on work that gains from float16 and has no weights to quantize."""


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
    """`width` is one head's. The order is the one that TensorRT fuses: the scale comes before the first product."""

    def by_head(x: Value, count: int, order: list[int]) -> Value:
        x = graph.op("Transpose", graph.reshape(x, batch, -1, count, width), perm=order)
        return x if count == heads else graph.op("Gather", x, np.arange(heads) // (heads // count), axis=1)

    query = graph.op("Mul", by_head(query, heads, [0, 2, 1, 3]), np.array(width**-0.5, np.float32))
    scores = product(graph, "MatMul", query, by_head(key, key_heads, [0, 2, 3, 1]))
    with graph.in_float32():
        weights = graph.op("Softmax", scores if mask is None else graph.op("Add", scores, mask), axis=-1)
    mixed = product(graph, "MatMul", weights, by_head(value, key_heads, [0, 2, 1, 3]))
    return graph.reshape(graph.op("Transpose", mixed, perm=[0, 2, 1, 3]), batch, -1, heads * width)


def rotate(graph: Graph, x: Value, cos: Value, sin: Value, positions: Operand, heads: int) -> Value:
    half = constant_array(cos).shape[1]
    with graph.in_float32():
        cos, sin = (graph.reshape(graph.op("Gather", table, positions), 1, -1, 1, half) for table in (cos, sin))
        first, second = graph.split(graph.reshape(x, 1, -1, heads, 2 * half), [half, half])
        low = graph.op("Sub", graph.op("Mul", first, cos), graph.op("Mul", second, sin))
        high = graph.op("Add", graph.op("Mul", second, cos), graph.op("Mul", first, sin))
        return graph.reshape(graph.op("Concat", low, high, axis=-1), 1, -1, heads * 2 * half)
