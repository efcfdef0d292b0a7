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
from taktd.engines.quantize.convolutions import quantize_for_gpu
from taktd.engines.quantize.half import MAX_PEAK, halve
from taktd.engines.quantize.smoothing import TINY, folded_into_norm, smoothing_for

MAX_INT8_NOISE = 0.05
"""A product stays in float16 if one static INT8 scale would add more noise than this share of its usual result."""
# Room above what calibration saw. It costs a floating-point format no accuracy.
_FLOAT_HEADROOM = 2
# Four bits pay where reading the weights is the cost. An image encoder has too many tokens for that, and suffers most.
_FOR_CAMERAS: dict[Precision, Precision] = {"int4": "fp16", "nvfp4": "fp8"}


def lower_precision(graph: Graph, precision: Precision, role: Role, statistics: StageStatistics) -> None:
    products = quantizable_products(graph)
    weights = {name: constant_array(node.inputs[1]) for name, node in products.items()}
    halve(graph, statistics.peaks)
    quantize_for_gpu(graph, _FOR_CAMERAS.get(precision, precision), statistics.convolutions)
    if role in ("camera", "image"):
        precision = _FOR_CAMERAS.get(precision, precision)
    if precision == "fp16":
        return
    for name, node in products.items():
        if node.outputs[0].dtype == ir.DataType.FLOAT16:
            _REWRITES[precision](_Product(graph, node, weights[name], statistics.products[name]))


class _Product:
    """x @ weight in float16, on its way to fewer bits. `weight` and the statistics follow each change to `x`."""

    def __init__(self, graph: Graph, node: ir.Node, weight: Floats, inputs: ChannelStatistics) -> None:
        assert node.inputs[0] is not None and inputs.magnitude is not None
        self.graph, self.x, self.weight = graph, node.inputs[0], weight
        self.peak, self.mean, self.magnitude = inputs.peak, inputs.mean, inputs.magnitude
        self._node = node

    def smooth(self, divisor: Floats) -> None:
        # Rounded first, so that the weights make up for exactly what the graph does.
        smallest = np.maximum(self.peak, 1) / MAX_PEAK
        factor = (1 / divisor.clip(smallest, MAX_PEAK)).astype(np.float16)
        divisor = 1 / factor.astype(np.float32)
        if not folded_into_norm(self.graph, self.x, divisor):
            self.x = self.graph.op("Mul", self.x, factor)
        self.weight = self.weight * divisor[:, None]
        self.peak, self.mean, self.magnitude = self.peak / divisor, self.mean / divisor, self.magnitude / divisor

    def pad_to(self, block: int) -> None:
        """Blocks must divide the inputs evenly."""
        if missing := -len(self.weight) % block:
            self.x = self.graph.op("Pad", self.x, ints(0, 0, 0, 0, 0, missing))
            self.weight = np.pad(self.weight, ((0, missing), (0, 0)))
            self.mean, self.magnitude = np.pad(self.mean, (0, missing)), np.pad(self.magnitude, (0, missing))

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
    divisor = smoothing_for(product.weight, product.peak)
    row_sizes = np.linalg.norm(product.weight, axis=1)
    noise = (product.peak / divisor).max() / formats.INT8_MAX / np.sqrt(12) * np.linalg.norm(row_sizes * divisor)
    if noise <= MAX_INT8_NOISE * np.linalg.norm(row_sizes * product.magnitude):
        product.smooth(divisor)
        scale = formats.half_scale(product.peak.max(), formats.INT8_MAX)
        _eight_bits(product, scale, formats.to_int8(product.weight))


def _fp8(product: _Product) -> None:
    scale = formats.half_scale(_FLOAT_HEADROOM * product.peak.max(), formats.FP8_MAX)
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
    product.smooth(smoothing_for(product.weight, product.magnitude))
    product.pad_to(formats.INT4_BLOCK)
    rounded = formats.to_int4(product.weight, _importance(product))
    weight = product.graph.op("DequantizeLinear", rounded.levels, rounded.scale, axis=0, block_size=formats.INT4_BLOCK)
    product.replace(product.x, weight, rounded.restored)


def _nvfp4(product: _Product) -> None:
    product.smooth(smoothing_for(product.weight, product.magnitude))
    product.pad_to(formats.NVFP4_BLOCK)
    graph, rounded = product.graph, formats.to_nvfp4(product.weight, _importance(product))
    x = graph.op("Cast", product.x, to=ir.DataType.FLOAT)
    operands = nvfp4_operands(graph, x, _FLOAT_HEADROOM * float(product.peak.max()), rounded)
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
    return np.asarray(product.magnitude / max(product.magnitude.max(), TINY), np.float32)


_REWRITES: dict[Precision, Callable[[_Product], None]] = {"int8": _int8, "fp8": _fp8, "int4": _int4, "nvfp4": _nvfp4}
