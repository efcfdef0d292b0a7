"""Rewrites float32 products as 8-bit integer kernels for ONNX Runtime's CPU provider."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from taktd.engines.arrays import Array, Floats
from taktd.engines.graph.builder import ORT_DOMAIN, Graph, Value, ints
from taktd.engines.quantize.calibration import ChannelStatistics, quantizable_products

# Without VNNI, x86 adds pairs of uint8 × int8 products in 16 bits and saturates: 2 × 255 × 64 is the most that fits.
MAX_WEIGHT_LEVEL = 64

# A channel that calibration found nearly silent may not be so on the robot; this bounds how far it is amplified.
_QUIETEST_CHANNEL = 1e-3
_TINY = np.float32(1e-20)
_NORMS = ("LayerNormalization", "RMSNormalization")
# These give tokens of much the same size, where a scale for each gains little and costs four more passes.
_EVEN_TOKENS = (*_NORMS, "MultiHeadAttention", "Attention")


@dataclass(frozen=True)
class QuantizedWeight:
    """x @ weight ≈ (x / smoothing) @ (levels × scale) + correction"""

    smoothing: Floats
    levels: Array
    scale: Floats
    correction: Floats


def quantize_weight(weight: Floats, inputs: ChannelStatistics) -> QuantizedWeight:
    """`weight` is (in, out)."""
    # A few input channels are far larger than the rest. Move half of that spread into the weights (SmoothQuant).
    smoothing = np.sqrt(_floored(inputs.peak) / _floored(np.abs(weight).max(axis=1)))
    smoothing /= np.median(smoothing)
    smoothed = weight * smoothing[:, None]
    scale = np.maximum(np.abs(smoothed).max(axis=0), _TINY) / MAX_WEIGHT_LEVEL
    levels = np.rint(smoothed / scale)
    # The average input meets the same rounding errors every time, so their effect can be taken off as a bias.
    correction = (inputs.mean / smoothing) @ (smoothed - levels * scale)
    return QuantizedWeight(smoothing, levels.astype(np.int8), scale, correction)


def quantize_graph(graph: Graph, statistics: Mapping[str, ChannelStatistics]) -> None:
    for name, node in quantizable_products(graph).items():
        x, weight = node.inputs
        assert x is not None
        quantized = quantize_weight(_array(weight), statistics[name])
        result, bias = node.outputs[0], quantized.correction
        adder = _only_consumer(result)
        if adder is not None and adder.op_type == "Add" and _is_constant(adder.inputs[1]):
            result, bias = adder.outputs[0], bias + _array(adder.inputs[1])
        producer = x.producer()
        multiply = _integer_product if producer and producer.op_type in _EVEN_TOKENS else _integer_product_per_token
        result.replace_all_uses_with(multiply(graph, _divided(graph, x, quantized.smoothing), quantized, bias))


def _integer_product(graph: Graph, x: Value, weight: QuantizedWeight, bias: Floats | None) -> Value:
    """The kernel finds one scale for the whole of `x`."""
    return graph.op("DynamicQuantizeMatMul", x, weight.levels, weight.scale, None, bias, domain=ORT_DOMAIN)


def _integer_product_per_token(graph: Graph, x: Value, weight: QuantizedWeight, bias: Floats) -> Value:
    """Dividing each token by its own peak gives it a scale of its own."""
    highest, lowest = graph.op("ReduceMax", x, ints(-1)), graph.op("ReduceMin", x, ints(-1))
    peak = graph.op("Max", highest, graph.op("Neg", lowest), np.array(_TINY))
    product = _integer_product(graph, graph.op("Mul", x, graph.op("Reciprocal", peak)), weight, None)
    return graph.op("Add", graph.op("Mul", product, peak), bias)


def _divided(graph: Graph, x: Value, divisor: Floats) -> Value:
    """Free when `x` comes from a norm that feeds nothing else: its gain and bias are divided instead."""
    norm = x.producer()
    if norm is None or norm.op_type not in _NORMS or _only_consumer(x) is None:
        return graph.op("Mul", x, 1 / divisor)
    for index in range(1, len(norm.inputs)):
        norm.replace_input_with(index, graph.constant(_array(norm.inputs[index]) / divisor))
    return x


def _floored(peaks: Floats) -> Floats:
    return np.asarray(np.maximum(peaks, max(_QUIETEST_CHANNEL * peaks.max(), _TINY)), np.float32)


def _only_consumer(value: Value) -> ir.Node | None:
    return value.consumers()[0] if len(value.uses()) == 1 else None


def _is_constant(value: Value | None) -> bool:
    return value is not None and value.const_value is not None


def _array(value: Value | None) -> Floats:
    assert value is not None and value.const_value is not None
    return value.const_value.numpy()
