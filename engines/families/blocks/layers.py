"""Single layers. Activations are (batch, tokens, width); attention heads lie side by side in the width.

In a portable graph the fused layers are spelt out, in operators that TensorRT 10.3 and ONNX Runtime's CUDA provider
both have.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from taktd.engines.arrays import Array, Floats
from taktd.engines.families.checkpoint.weights import Weights
from taktd.engines.graph.builder import ORT_DOMAIN, Graph, Operand, Value, ints
from taktd.engines.graph.marks import HALVABLE, QUANTIZABLE, REORDERS_CHANNELS, SQUARE_ATTENTION


def affine(graph: Graph, x: Value, weight: Floats, bias: Operand = None, *, quantizable: bool = True) -> Value:
    """x @ weightᵀ + bias, with the weight in PyTorch's (out, in) layout."""
    product = marked(graph.op("MatMul", x, weight.T), quantizable)
    return product if bias is None else graph.op("Add", product, bias)


def linear(
    graph: Graph,
    x: Value,
    tensors: Weights,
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
    graph: Graph, x: Value, tensors: Weights, outputs: Mapping[str, int], width: int, *, bias: bool, spare: int = 0
) -> Sequence[Value]:
    """Several Linears of one input as a single product, so that the input is packed or quantized once.

    Each result gets `spare` more columns, which are zero.
    """

    def stacked(parameter: str, *inputs: int) -> Floats:
        parts = ((tensors / name).take(parameter, size, *inputs) for name, size in outputs.items())
        return np.concatenate([rows for part in parts for rows in (part, np.zeros((spare, *inputs), np.float32))])

    product = affine(graph, x, stacked("weight", width), stacked("bias") if bias else None)
    return graph.split(product, [size + spare for size in outputs.values()]) if len(outputs) > 1 else [product]


def feed_forward(
    graph: Graph, x: Value, tensors: Weights, names: tuple[str, str], widths: tuple[int, int, int], approximate: str
) -> Value:
    """Two Linears with a GELU between them. `widths` are those of the input, the hidden layer and the result."""
    spare = spare_columns(graph, widths[1])
    (x,) = linears(graph, x, tensors, {names[0]: widths[1]}, widths[0], bias=True, spare=spare)
    x = graph.op("Gelu", x, approximate=approximate)
    return linear(graph, x, tensors / names[1], (widths[2], widths[1]), bias=True, spare_inputs=spare)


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
    """A 2-D convolution. `pads` come before and after each axis, and by default they keep the size."""
    before, after = pads or (weight.shape[-1] // 2,) * 2
    return marked(
        graph.op("Conv", x, weight, bias, strides=[stride] * 2, pads=[before, before, after, after]), quantizable
    )


def convolution(graph: Graph, x: Value, tensors: Weights, shape: tuple[int, int, int, int], **options: Any) -> Value:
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


def layer_norm(graph: Graph, x: Value, tensors: Weights, width: int, eps: float) -> Value:
    return graph.op("LayerNormalization", x, tensors.take("weight", width), tensors.take("bias", width), epsilon=eps)


def standardized(graph: Graph, x: Value, groups: int, eps: float) -> Value:
    """Bring each group of (batch, groups, values) to a mean of 0 and a variance of 1."""
    return graph.op("InstanceNormalization", x, np.ones(groups, np.float32), np.zeros(groups, np.float32), epsilon=eps)


def rms_norm(graph: Graph, x: Value, tensors: Weights, width: int, eps: float) -> Value:
    return rms_scaled(graph, x, tensors.take("weight", width), eps)


def rms_scaled(graph: Graph, x: Value, gain: Floats, eps: float) -> Value:
    if not graph.portable:
        return graph.op("RMSNormalization", x, gain, epsilon=eps)
    with graph.in_float32():
        mean_square = graph.op("ReduceMean", graph.op("Pow", x, np.array(2, np.float32)), ints(-1))
        rms = graph.op("Sqrt", graph.op("Add", mean_square, np.array(eps, np.float32)))
        return graph.op("Mul", graph.op("Div", x, rms), gain)


def silu(graph: Graph, x: Value) -> Value:
    return graph.op("Mul", x, graph.op("Sigmoid", x))


def mish(graph: Graph, x: Value) -> Value:
    if graph.portable:  # ONNX Runtime's CUDA provider has no such operator.
        return graph.op("Mul", x, graph.op("Tanh", graph.op("Softplus", x)))
    return graph.op("Mish", x)


def zero_padded(graph: Graph, x: Value, shape: Sequence[int], pads: Mapping[int, tuple[int, int]]) -> Value:
    """`x` with zeros around it. `pads` has, by axis, how many zeros come before and after."""
    if not graph.portable:
        return graph.op("Pad", x, ints(*(pads.get(axis, (0, 0))[end] for end in (0, 1) for axis in range(len(shape)))))
    sizes = list(shape)
    for axis, ends in pads.items():  # In ONNX Runtime 1.23, the CUDA provider has no Pad of this opset.
        before, after = (np.zeros([*sizes[:axis], count, *sizes[axis + 1 :]], np.float32) for count in ends)
        x = graph.op("Concat", *[before][: ends[0]], x, *[after][: ends[1]], axis=axis)
        sizes[axis] += sum(ends)
    return x


def larger_of_pairs(graph: Graph, x: Value) -> Value:
    """The maximum over the middle axis, from (rows, 2, width) to (rows, 1, width)."""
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
        return _halvable(graph, "Gather", table, ids)
    halved = table.astype(ml_dtypes.bfloat16)
    stored = halved if np.array_equal(halved.astype(np.float32), table) else table
    return graph.op("Cast", graph.op("Gather", stored, ids), to=ir.DataType.FLOAT)


def full_attention(
    graph: Graph, query: Value, key: Value, value: Value, heads: int, head_width: int, batch: int = 1
) -> Value:
    """Every token sees every token. The CPU's kernel works in tiles and never holds the whole score matrix."""
    if graph.portable:
        return portable_attention(graph, query, key, value, None, heads, heads, head_width, batch)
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
    """Attention whose query heads share key heads in groups. `mask` is added to the scores: see `mask_rows`."""
    if graph.portable:
        return portable_attention(graph, query, key, value, mask, heads, key_heads, head_width)
    operands = (query, key, value) if mask is None else (query, key, value, mask)
    return graph.op("Attention", *operands, q_num_heads=heads, kv_num_heads=key_heads)


def mask_rows(graph: Graph, queries: int, group: int) -> Array:
    """The query that each row of a mask is for, when `group` heads share their keys."""
    return np.repeat(np.arange(queries), group if graph.portable else 1)


def attention_mask(graph: Graph, allowed: Value) -> Value:
    return graph.op("Where", allowed, np.array(0, np.float32), np.array(np.finfo(np.float32).min))


def group_size(heads: int, key_heads: int) -> int:
    """How many query heads read one copy of a key head. TensorRT fuses no attention with a lone head: it gets two."""
    return heads // (2 if key_heads == 1 and heads % 2 == 0 else key_heads)


def portable_attention(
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
    """Attention in plain operators. `width` is a head's. The mask has one row, or `group_size` rows for each query.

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
    scores = _halvable(graph, "MatMul", query, by_head(key, [1, 2, 0]))
    with graph.in_float32():
        weights = graph.op("Softmax", scores if mask is None else graph.op("Add", scores, mask), axis=-1)
    mixed = _halvable(graph, "MatMul", weights, by_head(value, [1, 0, 2]))
    mixed = graph.reshape(swapped(mixed, [1, 0, 2]), batch, -1, heads * width)
    if not reorders:
        return mixed
    order = np.arange(heads * width, dtype=np.int32).reshape(group, key_heads, width).transpose(1, 0, 2)
    with graph.marking({REORDERS_CHANNELS: "1"}):
        return graph.op("Gather", mixed, order.ravel(), axis=2)


def _halvable(graph: Graph, operator: str, *operands: Operand) -> Value:
    result = graph.op(operator, *operands)
    if (node := result.producer()) is not None:
        node.metadata_props[HALVABLE] = "1"
    return result
