"""Rewrites a portable graph at a lower precision, spelt out as casts and Q/DQ nodes the way TensorRT reads them."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike

from taktd.engines.arrays import Array, Floats
from taktd.engines.bundle.manifest import Precision, Role
from taktd.engines.graph.builder import (
    TENSORRT_DOMAIN,
    Graph,
    Value,
    constant_array,
    ints,
    is_constant,
    only_consumer,
    reroute,
)
from taktd.engines.graph.inference import FP4_DYNAMIC_QUANTIZE
from taktd.engines.graph.marks import REORDERS_CHANNELS
from taktd.engines.quantize import formats
from taktd.engines.quantize.calibration import (
    ChannelStatistics,
    ConvolutionRanges,
    StageStatistics,
    quantizable,
    quantizable_products,
)
from taktd.engines.quantize.conditioning import TINY, Conditioning, best_for_eight_bits, smoothing_for
from taktd.engines.quantize.half import MAX_PEAK, halve, narrowed

MAX_INT8_NOISE = 0.05
"""A product stays in float16 if INT8 would add more noise than this share of its usual result."""
# Room above what calibration saw. Against generated scenes, photographs took SmolVLA's norms to 1.4 times that, its
# attention and its gates to 3 times, and its image encoder's GELUs to 8 times. Room costs a float format no accuracy.
_BOUNDED_HEADROOM, _UNBOUNDED_HEADROOM, _FLOAT_HEADROOM = 1.25, 3, 8
_CONVOLUTION_HEADROOM: dict[Precision, float] = {"int8": 1.1, "fp8": 2}
_ACTIVATIONS = ("Mul", "Gelu", "Relu")
_LARGEST_HALF, _SMALLEST_NORMAL_HALF = 65504, np.array(2**-14, np.float16)
# Four bits pay where reading the weights is the cost. An image encoder has too many tokens for that, and suffers most.
_FOR_CAMERAS: dict[Precision, Precision] = {"int4": "fp16", "nvfp4": "fp8"}
_IMAGE_ROLES = ("camera", "image", "recall", "remember")


def lower_precision(
    graph: Graph,
    precision: Precision,
    role: Role,
    statistics: StageStatistics,
    *,
    half_tensors: Collection[str] = (),
    static_scales: bool = False,
) -> None:
    """Rewrite a stage at `precision`. `half_tensors` pass between stages in float16.

    `static_scales` is INT8 in its plainest form.
    """
    seen = _reordered_in_weights(graph, statistics.products)
    products = quantizable_products(graph)
    weights = {name: constant_array(node.inputs[1]) for name, node in products.items()}
    halve(graph, statistics.peaks, half_tensors)
    _quantize_convolutions(graph, _FOR_CAMERAS.get(precision, precision), statistics.convolutions, static_scales)
    if sees_frames := role in _IMAGE_ROLES or any(value.name == "pixels" for value in graph.ir.inputs):
        precision = _FOR_CAMERAS.get(precision, precision)
    if precision == "fp16":
        return
    rewrite = _static_int8 if static_scales else _REWRITES[precision]
    for name, node in products.items():
        if node.outputs[0].dtype == ir.DataType.FLOAT16:
            rewrite(_Product(graph, node, weights[name], seen[name], sees_frames))


def _reordered_in_weights(graph: Graph, seen: dict[str, ChannelStatistics]) -> dict[str, ChannelStatistics]:
    """Fold each reordering of channels into the weights after it, and return `seen` in the new order.

    A float32 graph cannot do this: it shares its weights with the CPU's.
    """
    seen = dict(seen)
    for gather in [node for node in graph.ir if REORDERS_CHANNELS in node.metadata_props]:
        product = only_consumer(gather.outputs[0])
        if product is None or product.op_type != "MatMul" or not is_constant(product.inputs[1]):
            continue
        order = np.argsort(constant_array(gather.inputs[1]))
        product.replace_input_with(0, gather.inputs[0])
        product.replace_input_with(1, graph.constant(constant_array(product.inputs[1])[order]))
        graph.ir.remove(gather, safe=True)
        if (name := str(product.name)) in seen:
            seen[name] = ChannelStatistics(*(figure[..., order] for figure in vars(seen[name]).values()))
    return seen


def _source(x: Value | None) -> str:
    """The operator that computed the values. A product with a constant, as at the end of a norm, counts as none."""
    node = x.producer() if x else None
    if node is None or (node.op_type == "Mul" and any(map(is_constant, node.inputs))):
        return ""
    return _source(node.inputs[0]) if node.op_type in ("Cast", "Reshape", "Transpose") else node.op_type


class _Product:
    """One product x @ weight in float16, on its way to fewer bits.

    `weight` and the statistics follow each change to `x`.
    """

    def __init__(
        self, graph: Graph, node: ir.Node, weight: Floats, inputs: ChannelStatistics, sees_frames: bool
    ) -> None:
        assert node.inputs[0] is not None
        self.graph, self.x, self.weight, self.seen = graph, node.inputs[0], weight, inputs
        self.peak, self.mean, self.rms = float(inputs.peak.max()), inputs.mean, inputs.rms
        self.source, self._node = _source(self.x), node
        self.is_unforeseeable = sees_frames and self.source == "Gelu"
        """Which of an image encoder's hidden units are large depends on the picture, so calibration cannot tell."""

    def condition(self, wanted: Conditioning) -> None:
        # Rounded first, so that the weights make up for exactly what the graph does.
        smallest = np.maximum(self.seen.peak, 1) / MAX_PEAK
        factor = (1 / wanted.divisor.clip(smallest, MAX_PEAK)).astype(np.float16)
        chosen = Conditioning(1 / factor.astype(np.float32), wanted.rotates)
        self.x, self.weight = chosen.apply(self.graph, self.x, np.float16), chosen.weights(self.weight)
        self.peak = chosen.peak(self.seen)
        self.mean, self.rms = chosen.inputs(self.mean), self.rms / chosen.divisor

    def pad_to(self, block: int) -> None:
        """Blocks must divide the inputs evenly."""
        if missing := -len(self.weight) % block:
            self.x = self.graph.op("Pad", self.x, ints(0, 0, 0, 0, 0, missing))
            self.weight = np.pad(self.weight, ((0, missing), (0, 0)))
            self.mean, self.rms = np.pad(self.mean, (0, missing)), np.pad(self.rms, (0, missing))

    def replace(
        self, x: Value, weight: Value, restored: Floats, finish: Callable[[Value], Value] | None = None
    ) -> None:
        """Give the product its new operands. `finish` makes the result of the new product's.

        The average input meets the same rounding errors every time, so their effect is taken off as a bias.
        """
        self._node.replace_input_with(0, x)
        self._node.replace_input_with(1, weight)
        correction, result = self.mean @ (self.weight - restored), self._node.outputs[0]
        uses, adder = list(result.uses()), only_consumer(result)
        result = finish(result) if finish else result
        if adder is not None and adder.op_type == "Add" and is_constant(adder.inputs[1]):
            bias = constant_array(adder.inputs[1])
            adder.replace_input_with(1, self.graph.constant((bias + correction).astype(bias.dtype)))
        else:
            result = self.graph.op("Add", result, correction.astype(np.float16))
        for consumer, index in uses:
            consumer.replace_input_with(index, result)


def _weight_steps(weight: Floats) -> Floats:
    return np.asarray(np.abs(weight).max(axis=0) / formats.INT8_MAX)


def _int8(product: _Product) -> None:
    """Each token is divided by its own largest value, and its result multiplied by that. No range is assumed."""
    conditioning, noise = best_for_eight_bits(
        product.weight,
        product.seen,
        _weight_steps,
        per_token=True,
        may_smooth=not product.is_unforeseeable,
        may_rotate=product.source in _ACTIVATIONS,
    )
    # The inputs are then at most 1, which bounds the product.
    if noise > MAX_INT8_NOISE or np.abs(conditioning.weights(product.weight)).sum(axis=0).max() > _LARGEST_HALF:
        return
    product.condition(conditioning)
    graph, rounded = product.graph, formats.to_int8(product.weight)
    peaks = graph.op("Max", graph.op("ReduceMax", graph.op("Abs", product.x), ints(-1)), _SMALLEST_NORMAL_HALF)
    x = _quantized(graph, graph.op("Div", product.x, peaks), np.array(1 / formats.INT8_MAX, np.float16), np.int8)
    product.replace(x, _dequantized(graph, rounded, axis=1), rounded.restored, lambda y: graph.op("Mul", y, peaks))


def _static_int8(product: _Product) -> None:
    """One calibrated scale, and Q/DQ in float32, which is what every release of TensorRT has taken."""
    headroom = _UNBOUNDED_HEADROOM if product.source in ("MatMul", *_ACTIVATIONS) else _BOUNDED_HEADROOM
    conditioning, noise = best_for_eight_bits(
        product.weight, product.seen, _weight_steps, per_token=False, headroom=headroom
    )
    if noise > MAX_INT8_NOISE or product.is_unforeseeable:
        return
    product.condition(conditioning)
    graph, rounded = product.graph, formats.to_int8(product.weight)
    scale = formats.half_scale(np.array(headroom * product.peak), formats.INT8_MAX).astype(np.float32)
    x = _quantized(graph, graph.op("Cast", product.x, to=ir.DataType.FLOAT), scale, np.int8)
    weight = _dequantized(graph, rounded, axis=1, dtype=np.float32)
    product.replace(x, weight, rounded.restored, lambda y: narrowed(graph, y))


def _fp8(product: _Product) -> None:
    graph, rounded = product.graph, formats.to_fp8(product.weight)
    scale = formats.half_scale(np.array(_FLOAT_HEADROOM * product.peak), formats.FP8_MAX)
    x = _quantized(graph, product.x, scale, rounded.levels.dtype)
    product.replace(x, _dequantized(graph, rounded, axis=1), rounded.restored)


def _int4(product: _Product) -> None:
    if product.weight.shape[1] % 2:  # Two values share a byte.
        return
    product.graph.require_opset(21)
    product.condition(Conditioning(smoothing_for(product.weight, product.rms, 0.5)))
    product.pad_to(formats.INT4_BLOCK)
    rounded = formats.to_int4(product.weight, _importance(product))
    weight = product.graph.op("DequantizeLinear", rounded.levels, rounded.scale, axis=0, block_size=formats.INT4_BLOCK)
    product.replace(product.x, weight, rounded.restored)


def _nvfp4(product: _Product) -> None:
    product.condition(Conditioning(smoothing_for(product.weight, product.rms, 0.5)))
    # TensorRT takes a lone block's scale for a tensor's, so there are at least two.
    product.pad_to(formats.NVFP4_BLOCK * (2 if len(product.weight) <= formats.NVFP4_BLOCK else 1))
    graph, rounded = product.graph, formats.to_nvfp4(product.weight, _importance(product))
    operands = nvfp4_operands(graph, product.x, _FLOAT_HEADROOM * product.peak, rounded)
    x, weight = (graph.op("Cast", operand, to=ir.DataType.FLOAT16) for operand in operands)
    product.replace(x, weight, rounded.restored)


def nvfp4_operands(graph: Graph, x: Value, peak: float, rounded: formats.RoundedWeight) -> tuple[Value, Value]:
    """Both sides of a product, in the layout of NVIDIA's Model Optimizer: blocks along the last axis, float32 out."""
    block = formats.NVFP4_BLOCK
    graph.require_opset(23)
    graph.ir.opset_imports[TENSORRT_DOMAIN] = 1

    def restored(levels: Value | Array, scales: Value | Array, global_scale: Value | Array | None) -> Value:
        scales = graph.op("DequantizeLinear", scales, global_scale)
        return graph.op("DequantizeLinear", levels, scales, axis=-1, block_size=block)

    global_scale = graph.constant(formats.nvfp4_global_scale(peak))
    settings = {"axis": -1, "block_size": block, "scale_type": int(ir.DataType.FLOAT8E4M3FN)}
    levels, scales = graph.node(FP4_DYNAMIC_QUANTIZE, (x, global_scale), TENSORRT_DOMAIN, settings, outputs=2)
    weight = restored(rounded.levels.T, rounded.scale.T, rounded.global_scale)
    return restored(levels, scales, global_scale), graph.op("Transpose", weight, perm=[1, 0])


def _importance(product: _Product) -> Floats:
    return np.asarray(product.rms / max(product.rms.max(), TINY), np.float32)


_REWRITES: dict[Precision, Callable[[_Product], None]] = {"int8": _int8, "fp8": _fp8, "int4": _int4, "nvfp4": _nvfp4}


def _quantize_convolutions(
    graph: Graph, precision: Precision, ranges: Mapping[str, ConvolutionRanges], float32_scales: bool
) -> None:
    """Put a float16 graph's convolutions in eight bits, with one scale for each input. TensorRT has none in four."""
    if precision not in _CONVOLUTION_HEADROOM:
        return
    to_format, largest = (
        (formats.to_int8, formats.INT8_MAX) if precision == "int8" else (formats.to_fp8, formats.FP8_MAX)
    )
    dtype = np.float32 if float32_scales else np.float16
    rounded_inputs: dict[Value, Value] = {}
    for name, node in quantizable(graph, "Conv").items():
        x, weight, bias, *_ = (*node.inputs, None)
        if x is None or node.outputs[0].dtype != ir.DataType.FLOAT16:
            continue
        weights = constant_array(weight).astype(np.float32)
        rounded = to_format(weights.reshape(len(weights), -1).T)
        rounded = replace(rounded, levels=rounded.levels.T.reshape(weights.shape))
        if x not in rounded_inputs:
            scale = formats.half_scale(_CONVOLUTION_HEADROOM[precision] * np.abs(ranges[name].inputs).max(), largest)
            given = graph.op("Cast", x, to=ir.DataType.FLOAT) if float32_scales else x
            rounded_inputs[x] = _quantized(graph, given, scale.astype(dtype), rounded.levels.dtype)
        node.replace_input_with(0, rounded_inputs[x])
        node.replace_input_with(1, _dequantized(graph, rounded, axis=0, dtype=dtype))
        if float32_scales:
            reroute(node.outputs[0], partial(narrowed, graph))
            if bias is not None:
                node.replace_input_with(2, graph.constant(constant_array(bias).astype(dtype)))
    if not float32_scales:
        _round_skip_branches(rounded_inputs)


def _round_skip_branches(rounded_inputs: Mapping[Value, Value]) -> None:
    """A block's input is added to its result. Unless that is in eight bits too, it must be written twice."""
    for x, rounded in rounded_inputs.items():
        for node, index in list(x.uses()):
            if node.op_type == "Add" and (other := node.inputs[1 - index]) and _is_convolved(other):
                node.replace_input_with(index, rounded)


def _is_convolved(x: Value) -> bool:
    return (node := x.producer()) is not None and node.op_type == "Conv"


def _quantized(graph: Graph, x: Value, scale: Array, levels: DTypeLike) -> Value:
    """`x` rounded to the type `levels`, and back. `scale` has the type of `x`.

    TensorRT does a product in eight bits if both of its operands come from a DequantizeLinear.
    """
    step, zero = graph.constant(scale), graph.constant(np.zeros((), levels))
    return graph.op("DequantizeLinear", graph.op("QuantizeLinear", x, step, zero), step, zero)


def _dequantized(graph: Graph, weight: formats.RoundedWeight, *, axis: int, dtype: DTypeLike = np.float16) -> Value:
    zeros = np.zeros(weight.scale.shape, weight.levels.dtype)
    return graph.op("DequantizeLinear", weight.levels, weight.scale.astype(dtype), zeros, axis=axis)
