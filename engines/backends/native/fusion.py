"""Puts the native kernels into an int8 graph as it is loaded, in the place of what quantize/cpu.py wrote.

They work in integers only where the graph does, so a mixed-precision plan holds. What is not recognised stays as it is.
"""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx
from onnx.helper import make_node

from taktd.engines.arrays import Array
from taktd.engines.backends.native.library import (
    MOST_OUTPUTS,
    WIDEST_INTEGER_HEAD,
    Activation,
    KernelLibrary,
    Norm,
    WeightShape,
    aligned_bytes,
)
from taktd.engines.backends.native.patterns import Constant, Found, Op, SavedGraph, attributes_of
from taktd.engines.graph.marks import SQUARE_ATTENTION

DOMAIN = "taktd"
_FEWEST_ROUNDED_TOKENS = 512
PACKED_WEIGHTS = "taktd:packed_weights"
"""The input that holds them all. As a constant, ONNX Runtime might copy it."""


def _ints(*values: int) -> Array:
    return np.array(values, np.int64)


def _number(value: float) -> Array:
    return np.array(value, np.float32)


_WEIGHT, _BIAS, _ZERO_LEVEL = (Constant("levels"), Constant("scale")), Constant("bias"), np.array(128, np.uint8)
_PEAKS = Op("ReduceMax", "x", _ints(-1)), Op("Neg", Op("ReduceMin", "x", _ints(-1)))
_STEPS = Op("Mul", Op("Max", *_PEAKS, Constant("tiny")), _number(1 / 127))
_TOKENS = Op("Reshape", "x", Constant("rows")), Op("Reshape", _STEPS, _ints(-1))
_LEVELS = Op("Reshape", Op("QuantizeLinear", *_TOKENS, Op("Expand", _ZERO_LEVEL, "count"), axis=0), Op("Shape", "x"))
_PRODUCTS = (
    Op("DynamicQuantizeMatMul", "x", *_WEIGHT, None, _BIAS),
    Op(
        "Add",
        Op("Mul", Op("MatMulIntegerToFloat", _LEVELS, _WEIGHT[0], _number(1), _WEIGHT[1], _ZERO_LEVEL), _STEPS),
        _BIAS,
    ),
)

_QUARTER = 0.5 - np.eye(4, dtype=np.float32)
_ROTATED = Op(
    "Reshape", Op("MatMul", Op("Reshape", "x", Constant("blocks")), np.kron(_QUARTER, _QUARTER)), Constant("whole")
)
_SMOOTHED = Op("Mul", "x", Constant("smoothing"))
_NORMS = (
    (
        Norm.LAYER,
        Op("LayerNormalization", "x", Constant("gain"), Constant("shift"), label="norm", epsilon=..., axis=...),
    ),
    (Norm.RMS, Op("RMSNormalization", "x", Constant("gain"), label="norm", epsilon=..., axis=...)),
)
_SPLIT = Op("Split", "x", Constant("widths"), axis=-1)
# With how often each reads its input.
_ACTIVATIONS = (
    (Activation.RELU, Op("Relu", "x"), 1),
    (Activation.SILU, Op("Mul", "x", Op("Sigmoid", "x")), 2),
    (Activation.TANH_GELU, Op("Gelu", "x", approximate=b"tanh"), 1),
    (Activation.ERF_GELU, Op("Gelu", "x", approximate=b"none"), 1),
    (Activation.ERF_GELU, Op("Gelu", "x"), 1),
)

_OVER_HEADS = Op(
    "Scan",
    Op("Transpose", Op("Reshape", "query", Constant("shape")), perm=[1, 0, 2]),
    *(Op("Reshape", Op("Transpose", Op("Reshape", x, Constant("rows"))), Constant("heads")) for x in ("key", "value")),
    label="loop",
    body=...,
    num_scan_inputs=3,
)
_INTEGER_ATTENTION = Op(
    "Reshape", Op("Transpose", Op("Reshape", _OVER_HEADS, Constant("heads")), perm=[1, 0, 2]), Constant("joined")
)
_HEAD = Op("Add", Op("Scan", "tiles", label="loop", body=..., num_scan_inputs=1), Op("Reshape", "mean", _ints(-1)))
_SOFTMAX = Op("Softmax", Op("DynamicQuantizeMatMul", "tile", "keys", Constant("scale")))
_ROUNDED_SOFTMAX = Op("QuantizeLinear", _SOFTMAX, "steps", Constant("zeros"), axis=0)
_TILE = Op("Mul", Op("MatMulIntegerToFloat", _ROUNDED_SOFTMAX, "values", _number(1), "value_steps"), "row_steps")
_STACK = Op("Reshape", "x", Constant("shape"))
_FLOAT_ATTENTION = (
    Op("MultiHeadAttention", "query", "key", "value", num_heads=...),
    Op("Attention", "query", "key", "value", q_num_heads=..., kv_num_heads=...),
    Op("Attention", "query", "key", "value", "mask", q_num_heads=..., kv_num_heads=...),
)


@dataclass(frozen=True)
class FusedGraph:
    """A model with native operators, and the further input that they read. Other weights stay in their file."""

    model: bytes
    weights: dict[str, Array]


@dataclass(frozen=True)
class _Layer:
    """A product with the steps around it that one kernel can take over. Values go by their names."""

    x: str
    weight: Found
    shape: WeightShape
    last: onnx.NodeProto
    norm: Norm = Norm.NONE
    epsilon: float = 0
    gain: str = ""
    shift: str = ""
    smoothing: str = ""
    rotates: bool = False
    activation: Activation = Activation.NONE
    residual: str = ""


def fuse(path: Path, library: KernelLibrary) -> FusedGraph | None:
    """None if the kernels have nothing to do in that graph."""
    graph = SavedGraph(path)
    if graph.has_loops and not graph.is_taktds:  # ONNX Runtime could no longer infer the shapes of their results.
        return None
    layers = [layer for node in graph.nodes if (layer := _product_at(graph, node))]
    # Which of two products takes their sum shows only as they are packed, and it changes no size.
    sizes = [library.packed_bytes(_with_later_steps(graph, layer).shape) for layer in layers]
    packed, offset_bytes = aligned_bytes(sum(sizes)), 0
    for product, size in zip(layers, sizes, strict=True):
        layer = _with_later_steps(graph, _with_earlier_steps(graph, product))
        levels, scale, bias = (graph.array(layer.weight[part]) for part in ("levels", "scale", "bias"))
        if size and library.pack(layer.shape, levels, scale, bias, packed[offset_bytes:]):
            graph.replace(layer.last, _product_node(layer, offset_bytes))
            offset_bytes += size
    attention = [
        (node, new) for node in graph.nodes if (new := _integer_attention(graph, node) or _float_attention(graph, node))
    ]
    for node, new in attention:
        graph.replace(node, new)
    if not (offset_bytes or attention):
        return None
    _declare_tiles(graph)
    model = graph.rewritten()
    model.opset_import.append(onnx.helper.make_opsetid(DOMAIN, 1))
    model.graph.input.append(onnx.helper.make_tensor_value_info(PACKED_WEIGHTS, onnx.TensorProto.UINT8, [len(packed)]))
    return FusedGraph(model.SerializeToString(), {PACKED_WEIGHTS: packed})


def _product_at(graph: SavedGraph, node: onnx.NodeProto) -> _Layer | None:
    if not (found := next(filter(None, (graph.match(each, node.output[0]) for each in _PRODUCTS)), None)):
        return None
    levels = found["levels"]
    if levels.data_type != onnx.TensorProto.INT8 or len(levels.dims) != 2:
        return None
    inputs, columns = levels.dims
    fits = _are_vectors(columns, found["scale"], found["bias"])
    return _Layer(found["x"], found, WeightShape(inputs, [columns]), node) if fits else None


def _with_earlier_steps(graph: SavedGraph, layer: _Layer) -> _Layer:
    inputs = layer.shape.inputs
    if found := graph.match(_ROTATED, layer.x):
        shapes = [graph.array(found[name]).tolist() for name in ("blocks", "whole")]
        if shapes == [[0, 0, inputs / 16, 16], [0, 0, inputs]]:
            layer = replace(layer, x=found["x"], rotates=True)
    if (found := graph.match(_SMOOTHED, layer.x)) and _are_vectors(inputs, found["smoothing"]):
        layer = replace(layer, x=found["x"], smoothing=found["smoothing"].name)
    for norm, pattern in _NORMS:
        if found := graph.match(pattern, layer.x):
            parameters, options = (
                {part: found[part] for part in ("gain", "shift") if part in found},
                attributes_of(found["norm"]),
            )
            if options.get("axis", -1) == -1 and _are_vectors(inputs, *parameters.values()):
                names = {part: tensor.name for part, tensor in parameters.items()}
                return replace(layer, x=found["x"], norm=norm, epsilon=options.get("epsilon", 1e-5), **names)
    return layer


def _with_later_steps(graph: SavedGraph, layer: _Layer) -> _Layer:
    if split := graph.reader(layer.last.output[0], _SPLIT):
        return _with_split(graph, layer, split[0], graph.array(split[1]["widths"]).tolist())
    if activated := _activation_of(graph, layer.last.output[0]):
        layer = replace(layer, activation=activated[0], last=activated[1])
    for pattern in (Op("Add", "x", "residual"), Op("Add", "residual", "x")):
        if added := graph.reader(layer.last.output[0], pattern):
            return replace(layer, last=added[0], residual=added[1]["residual"])
    return layer


def _with_split(graph: SavedGraph, layer: _Layer, split: onnx.NodeProto, widths: list[int]) -> _Layer:
    if len(widths) > MOST_OUTPUTS or sum(widths) != layer.shape.columns or min(widths) < 1:
        return layer
    if widths == widths[:1] * 2 and (activated := _activation_of(graph, split.output[0])):
        gated = graph.reader(activated[1].output[0], Op("Mul", "x", "up"))
        if gated and gated[1]["up"] == split.output[1] and graph.reader(split.output[1], Op("Mul", "gate", "x")):
            shape = WeightShape(layer.shape.inputs, widths[:1], is_gated=True)
            return replace(layer, shape=shape, activation=activated[0], last=gated[0])
    return replace(layer, shape=WeightShape(layer.shape.inputs, widths), last=split)


def _activation_of(graph: SavedGraph, value: str) -> tuple[Activation, onnx.NodeProto] | None:
    readers = ((activation, graph.reader(value, pattern, reads)) for activation, pattern, reads in _ACTIVATIONS)
    return next(((activation, reader[0]) for activation, reader in readers if reader), None)


def _product_node(layer: _Layer, offset_bytes: int) -> onnx.NodeProto:
    return make_node(
        "NativeProduct",
        [layer.x, PACKED_WEIGHTS, layer.gain, layer.shift, layer.smoothing, layer.residual],
        layer.last.output,
        layer.last.name,
        domain=DOMAIN,
        offset_bytes=offset_bytes,
        input_width=layer.shape.inputs,
        widths=layer.shape.widths,
        is_gated=layer.shape.is_gated,
        norm=layer.norm,
        epsilon=float(layer.epsilon),
        rotates=layer.rotates,
        activation=layer.activation,
    )


def _integer_attention(graph: SavedGraph, node: onnx.NodeProto) -> onnx.NodeProto | None:
    if not (found := graph.match(_INTEGER_ATTENTION, node.output[0])):
        return None
    head = graph.match(_HEAD, _result_of(found["loop"]))
    if not (head and graph.match(_TILE, _result_of(head["loop"]))):
        return None
    _, heads, width = graph.array(found["shape"]).tolist()
    return _attention_node(node, found, heads, heads, in_integers=True) if width <= WIDEST_INTEGER_HEAD else None


def _float_attention(graph: SavedGraph, node: onnx.NodeProto) -> onnx.NodeProto | None:
    """Only in taktd's own graphs: a user's may give these operators other layouts, which show only at run time."""
    found = next(filter(None, (graph.match(each, node.output[0]) for each in _FLOAT_ATTENTION)), None)
    if not found or not graph.is_taktds:
        return None
    counts = attributes_of(node)
    heads, key_heads = (counts.get(name) or counts["num_heads"] for name in ("q_num_heads", "kv_num_heads"))
    marks = {mark.key: mark.value for mark in node.metadata_props}
    tokens, width = map(int, marks.get(SQUARE_ATTENTION, "0 0").split())
    in_integers = tokens >= _FEWEST_ROUNDED_TOKENS and width <= WIDEST_INTEGER_HEAD
    return _attention_node(node, found, heads, key_heads, in_integers=in_integers)


def _attention_node(
    last: onnx.NodeProto, found: Found, heads: int, key_heads: int, *, in_integers: bool
) -> onnx.NodeProto:
    inputs = [found.get(name, "") for name in ("query", "key", "value", "mask")]
    return make_node(
        "NativeAttention",
        inputs,
        last.output,
        last.name,
        domain=DOMAIN,
        heads=heads,
        key_heads=key_heads,
        in_integers=in_integers,
    )


def _declare_tiles(graph: SavedGraph) -> None:
    """A Scan must know how many axes its results have, which no native operator says. A tile is (1, tokens, width)."""
    for loop in (node for node in graph.nodes if node.op_type == "Scan"):
        if (found := graph.match(_STACK, loop.input[0])) and list(found["shape"].dims) == [4]:
            for result in attributes_of(loop)["body"].output:
                result.type.CopyFrom(onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [None] * 3))


def _result_of(loop: onnx.NodeProto) -> str:
    return str(attributes_of(loop)["body"].output[0].name)


def _are_vectors(length: int, *tensors: onnx.TensorProto) -> bool:
    return all(tensor.data_type == onnx.TensorProto.FLOAT and list(tensor.dims) == [length] for tensor in tensors)
