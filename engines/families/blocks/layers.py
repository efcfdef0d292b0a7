"""Single layers. Activations are (batch, tokens, width); attention heads lie side by side in the width."""

from collections.abc import Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from taktd.engines.arrays import Array, Floats
from taktd.engines.families.blocks import portable
from taktd.engines.families.checkpoint.tensors import Tensors
from taktd.engines.graph.builder import ORT_DOMAIN, Graph, Operand, Value, ints

QUANTIZABLE = "taktd.quantizable"
"""Node metadata on each MatMul and Conv that quantization may replace."""
SQUARE_ATTENTION = "taktd.square_attention"
"""Node metadata on an attention that quantization may replace: its tokens, and a head's width."""


def affine(graph: Graph, x: Value, weight: Floats, bias: Operand = None, *, quantizable: bool = True) -> Value:
    """x @ weightᵀ + bias, with the weight in PyTorch's (out, in) layout."""
    product = marked(graph.op("MatMul", x, weight.T), quantizable)
    return product if bias is None else graph.op("Add", product, bias)


def linear(
    graph: Graph,
    x: Value,
    tensors: Tensors,
    shape: tuple[int, int],
    *,
    bias: bool,
    spare_inputs: int = 0,
    quantizable: bool = True,
) -> Value:
    """A torch.nn.Linear of shape (out, in), which ignores `spare_inputs` more columns of `x`."""
    weight = np.pad(tensors.take("weight", *shape), ((0, 0), (0, spare_inputs)))
    return affine(graph, x, weight, tensors.take("bias", shape[0]) if bias else None, quantizable=quantizable)


def linears(
    graph: Graph, x: Value, tensors: Tensors, outputs: Mapping[str, int], width: int, *, bias: bool, spare: int = 0
) -> Sequence[Value]:
    """Several Linears of one input as a single product, so that the input is packed or quantized once.

    Each result gets `spare` more columns, which are zero.
    """

    def stacked(parameter: str, *inputs: int) -> Floats:
        parts = ((tensors / name).take(parameter, size, *inputs) for name, size in outputs.items())
        return np.concatenate([rows for part in parts for rows in (part, np.zeros((spare, *inputs), np.float32))])

    product = affine(graph, x, stacked("weight", width), stacked("bias") if bias else None)
    return graph.split(product, [size + spare for size in outputs.values()]) if len(outputs) > 1 else [product]


def convolve(
    graph: Graph,
    x: Value,
    weight: Floats,
    bias: Floats,
    *,
    stride: int = 1,
    pads: tuple[int, int] | None = None,
    quantizable: bool = True,
) -> Value:
    """`pads` come before and after each axis. By default they keep the size."""
    before, after = pads or (weight.shape[-1] // 2,) * 2
    return marked(
        graph.op("Conv", x, weight, bias, strides=[stride] * 2, pads=[before, before, after, after]), quantizable
    )


def convolution(graph: Graph, x: Value, tensors: Tensors, shape: tuple[int, int, int, int], **options: Any) -> Value:
    """A torch.nn.Conv2d, with the options of `convolve`."""
    return convolve(graph, x, tensors.take("weight", *shape), tensors.take("bias", shape[0]), **options)


def marked(result: Value, quantizable: bool) -> Value:
    if quantizable and (node := result.producer()) is not None:
        node.metadata_props[QUANTIZABLE] = "1"
    return result


def spare_columns(graph: Graph, width: int) -> int:
    """How many zero columns to add to a hidden layer, which leaves its result as it is.

    Rows that lie a multiple of 4 KiB apart compete for one set of the CPU's cache, and a product over them
    takes about half as long again. One more cache line per row spreads them out.
    """
    return 16 if width % 1024 == 0 and not graph.portable else 0


def layer_norm(graph: Graph, x: Value, tensors: Tensors, width: int, eps: float) -> Value:
    return graph.op("LayerNormalization", x, tensors.take("weight", width), tensors.take("bias", width), epsilon=eps)


def standardized(graph: Graph, x: Value, groups: int, eps: float) -> Value:
    """Each group of (batch, groups, values) to a mean of 0 and a variance of 1."""
    return graph.op("InstanceNormalization", x, np.ones(groups, np.float32), np.zeros(groups, np.float32), epsilon=eps)


def rms_norm(graph: Graph, x: Value, tensors: Tensors, width: int, eps: float) -> Value:
    return rms_scaled(graph, x, tensors.take("weight", width), eps)


def rms_scaled(graph: Graph, x: Value, gain: Floats, eps: float) -> Value:
    if graph.portable:
        return portable.rms_norm(graph, x, gain, eps)
    return graph.op("RMSNormalization", x, gain, epsilon=eps)


def silu(graph: Graph, x: Value) -> Value:
    return graph.op("Mul", x, graph.op("Sigmoid", x))


def mish(graph: Graph, x: Value) -> Value:
    if graph.portable:  # ONNX Runtime's CUDA provider has no such operator.
        return graph.op("Mul", x, graph.op("Tanh", graph.op("Softplus", x)))
    return graph.op("Mish", x)


def zero_padded(graph: Graph, x: Value, shape: Sequence[int], pads: Mapping[int, tuple[int, int]]) -> Value:
    """`pads` has, by axis, how many zeros come before and after."""
    if not graph.portable:
        return graph.op("Pad", x, ints(*(pads.get(axis, (0, 0))[end] for end in (0, 1) for axis in range(len(shape)))))
    sizes = list(shape)
    for axis, ends in pads.items():  # In ONNX Runtime 1.23, the CUDA provider has no Pad of this opset.
        before, after = (np.zeros([*sizes[:axis], count, *sizes[axis + 1 :]], np.float32) for count in ends)
        x = graph.op("Concat", *[before][: ends[0]], x, *[after][: ends[1]], axis=axis)
        sizes[axis] += sum(ends)
    return x


def larger_of_pairs(graph: Graph, x: Value) -> Value:
    """(rows, 2, width) to (rows, 1, width)."""
    if graph.portable:  # In ONNX Runtime 1.23, the CUDA provider has no ReduceMax of this opset.
        return graph.op("Max", *graph.node("Split", (x, ints(1, 1)), "", {"axis": 1}, outputs=2))
    return graph.op("ReduceMax", x, ints(1))


def doubled_in_size(graph: Graph, x: Value, height: int, width: int) -> Value:
    """Each pixel of (1, channels, height, width) becomes four."""
    if graph.portable:  # In ONNX Runtime 1.23, the CUDA provider has no Resize of this opset.
        x = graph.op("Gather", x, np.arange(2 * height, dtype=np.int32) // 2, axis=2)
        return graph.op("Gather", x, np.arange(2 * width, dtype=np.int32) // 2, axis=3)
    rounding = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return graph.node("Resize", (x, None, np.array([1, 1, 2, 2], np.float32)), "", rounding, outputs=1)[0]


def embedding(graph: Graph, ids: Value, table: Floats) -> Value:
    """Look rows up in a table, which is stored as bfloat16 when that loses nothing."""
    if graph.portable:  # GPUs before Ampere have no bfloat16.
        return portable.product(graph, "Gather", table, ids)
    halved = table.astype(ml_dtypes.bfloat16)
    stored = halved if np.array_equal(halved.astype(np.float32), table) else table
    return graph.op("Cast", graph.op("Gather", stored, ids), to=ir.DataType.FLOAT)


def full_attention(
    graph: Graph, query: Value, key: Value, value: Value, heads: int, head_width: int, batch: int = 1
) -> Value:
    """Every token sees every token. The CPU's kernel works in tiles and never holds the whole score matrix."""
    if graph.portable:
        return portable.attention(graph, query, key, value, None, heads, heads, head_width, batch)
    return graph.op("MultiHeadAttention", query, key, value, domain=ORT_DOMAIN, num_heads=heads)


def self_attention(
    graph: Graph, projections: Sequence[Value], tokens: int, heads: int, head_width: int, batch: int = 1
) -> Value:
    """`full_attention` within sequences whose length is known."""
    query, key, value = projections
    result = full_attention(graph, query, key, value, heads, head_width, batch)
    if not graph.portable and (node := result.producer()) is not None:
        node.metadata_props[SQUARE_ATTENTION] = f"{tokens} {head_width}"
    return result


def grouped_attention(
    graph: Graph,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    heads: int,
    key_heads: int,
    head_width: int,
) -> Value:
    """Query heads share key heads in groups. `mask` is added to the scores: see `mask_rows`."""
    if graph.portable:
        return portable.attention(graph, query, key, value, mask, heads, key_heads, head_width)
    operands = (query, key, value) if mask is None else (query, key, value, mask)
    return graph.op("Attention", *operands, q_num_heads=heads, kv_num_heads=key_heads)


def mask_rows(graph: Graph, queries: int, group: int) -> Array:
    """The query that each row of a mask is for, when `group` heads share their keys."""
    return np.repeat(np.arange(queries), group if graph.portable else 1)


def attention_mask(graph: Graph, allowed: Value) -> Value:
    return graph.op("Where", allowed, np.array(0, np.float32), np.array(np.finfo(np.float32).min))
