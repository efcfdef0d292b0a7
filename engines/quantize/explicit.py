"""Rewrites a portable graph at a lower precision, spelt out as casts and Q/DQ nodes the way TensorRT reads them."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from taktd.engines.arrays import Array, Floats
from taktd.engines.bundle.manifest import Precision, Role
from taktd.engines.graph.builder import TENSORRT_DOMAIN, Graph, Value, constant_array, ints, is_constant, only_consumer
from taktd.engines.graph.inference import FP4_DYNAMIC_QUANTIZE
from taktd.engines.quantize import formats
from taktd.engines.quantize.calibration import ChannelStatistics, StageStatistics, quantizable_products
from taktd.engines.quantize.conditioning import TINY, Conditioning, best_for_eight_bits, smoothing_for
from taktd.engines.quantize.convolutions import quantize_for_gpu
from taktd.engines.quantize.half import MAX_PEAK, halve

MAX_INT8_NOISE = 0.05
"""A product stays in float16 if one static INT8 scale would add more noise than this share of its usual result."""
# Room above what calibration saw. Against generated scenes, photographs took SmolVLA's norms to 1.4 times that, its
# attention and its gates to 3 times, and its image encoder's GELUs to 8 times. Room costs a float format no accuracy.
_BOUNDED_HEADROOM, _UNBOUNDED_HEADROOM, _FLOAT_HEADROOM = 1.25, 3, 8
# Four bits pay where reading the weights is the cost. An image encoder has too many tokens for that, and suffers most.
_FOR_CAMERAS: dict[Precision, Precision] = {"int4": "fp16", "nvfp4": "fp8"}


def lower_precision(graph: Graph, precision: Precision, role: Role, statistics: StageStatistics) -> None:
    products = quantizable_products(graph)
    weights = {name: constant_array(node.inputs[1]) for name, node in products.items()}
    halve(graph, statistics.peaks)
    quantize_for_gpu(graph, _FOR_CAMERAS.get(precision, precision), statistics.convolutions)
    if sees_frames := role in ("camera", "image"):
        precision = _FOR_CAMERAS.get(precision, precision)
    if precision == "fp16":
        return
    for name, node in products.items():
        is_too_wide = precision == "int8" and sees_frames and _source(node.inputs[0]) == "Gelu"
        if node.outputs[0].dtype == ir.DataType.FLOAT16 and not is_too_wide:
            _REWRITES[precision](_Product(graph, node, weights[name], statistics.products[name]))


def _source(x: Value | None) -> str:
    """The operator that computed the values. A product with a constant, as at the end of a norm, counts as none."""
    node = x.producer() if x else None
    if node is None or (node.op_type == "Mul" and any(map(is_constant, node.inputs))):
        return ""
    return _source(node.inputs[0]) if node.op_type in ("Cast", "Reshape", "Transpose") else node.op_type


class _Product:
    """x @ weight in float16, on its way to fewer bits. `weight` and the statistics follow each change to `x`."""

    def __init__(self, graph: Graph, node: ir.Node, weight: Floats, inputs: ChannelStatistics) -> None:
        assert node.inputs[0] is not None
        self.graph, self.x, self.weight, self.seen = graph, node.inputs[0], weight, inputs
        self.peak, self.mean, self.rms = float(inputs.peak.max()), inputs.mean, inputs.rms
        self._node = node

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

    def replace(self, x: Value, weight: Value, restored: Floats) -> None:
        """The average input meets the same rounding errors every time, so their effect is taken off as a bias."""
        self._node.replace_input_with(0, x)
        self._node.replace_input_with(1, weight)
        correction, result = self.mean @ (self.weight - restored), self._node.outputs[0]
        adder = only_consumer(result)
        if adder is not None and adder.op_type == "Add" and is_constant(adder.inputs[1]):
            bias = constant_array(adder.inputs[1])
            adder.replace_input_with(1, self.graph.constant((bias + correction).astype(bias.dtype)))
            return
        uses = list(result.uses())
        corrected = self.graph.op("Add", result, correction.astype(np.float16))
        for consumer, index in uses:
            consumer.replace_input_with(index, corrected)


def _int8(product: _Product) -> None:
    def steps(weight: Floats) -> Floats:
        return np.asarray(np.abs(weight).max(axis=0) / formats.INT8_MAX)

    headroom = _UNBOUNDED_HEADROOM if _source(product.x) in ("MatMul", "Mul", "Gelu", "Relu") else _BOUNDED_HEADROOM
    conditioning, noise = best_for_eight_bits(product.weight, product.seen, steps, per_token=False, headroom=headroom)
    if noise <= MAX_INT8_NOISE:
        product.condition(conditioning)
        scale = formats.half_scale(np.array(headroom * product.peak), formats.INT8_MAX)
        _eight_bits(product, scale, formats.to_int8(product.weight))


def _fp8(product: _Product) -> None:
    scale = formats.half_scale(np.array(_FLOAT_HEADROOM * product.peak), formats.FP8_MAX)
    _eight_bits(product, scale, formats.to_fp8(product.weight))


def _eight_bits(product: _Product, scale: Array, rounded: formats.Rounded) -> None:
    graph, dtype = product.graph, rounded.levels.dtype
    step, zero = graph.constant(scale), graph.constant(np.zeros((), dtype))
    x = graph.op("DequantizeLinear", graph.op("QuantizeLinear", product.x, step, zero), step, zero)
    weight = graph.op("DequantizeLinear", rounded.levels, rounded.scale, np.zeros(rounded.scale.shape, dtype), axis=1)
    product.replace(x, weight, rounded.restored)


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
    product.pad_to(formats.NVFP4_BLOCK)
    graph, rounded = product.graph, formats.to_nvfp4(product.weight, _importance(product))
    x = graph.op("Cast", product.x, to=ir.DataType.FLOAT)
    operands = nvfp4_operands(graph, x, _FLOAT_HEADROOM * product.peak, rounded)
    x, weight = (graph.op("Cast", operand, to=ir.DataType.FLOAT16) for operand in operands)
    product.replace(x, weight, rounded.restored)


def nvfp4_operands(graph: Graph, x: Value, peak: float, rounded: formats.Rounded) -> tuple[Value, Value]:
    """Both sides of a product, in the layout of NVIDIA's Model Optimizer: blocks along the last axis, and float32."""
    block = formats.NVFP4_BLOCK
    graph.require_opset(23)
    graph.ir.opset_imports[TENSORRT_DOMAIN] = 1

    def dequantized(levels: Value | Array, scales: Value | Array, global_scale: Value | Array | None) -> Value:
        scales = graph.op("DequantizeLinear", scales, global_scale)
        return graph.op("DequantizeLinear", levels, scales, axis=-1, block_size=block)

    global_scale = graph.constant(formats.nvfp4_global_scale(peak))
    settings = {"axis": -1, "block_size": block, "scale_type": int(ir.DataType.FLOAT8E4M3FN)}
    levels, scales = graph.node(FP4_DYNAMIC_QUANTIZE, (x, global_scale), TENSORRT_DOMAIN, settings, outputs=2)
    weight = dequantized(rounded.levels.T, rounded.scale.T, rounded.global_scale)
    return dequantized(levels, scales, global_scale), graph.op("Transpose", weight, perm=[1, 0])


def _importance(product: _Product) -> Floats:
    return np.asarray(product.rms / max(product.rms.max(), TINY), np.float32)


_REWRITES: dict[Precision, Callable[[_Product], None]] = {"int8": _int8, "fp8": _fp8, "int4": _int4, "nvfp4": _nvfp4}
