"""Rewrites float32 products as 8-bit integer kernels for ONNX Runtime's CPU provider."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from taktd.engines.arrays import Array, Floats
from taktd.engines.graph.builder import ORT_DOMAIN, Graph, Value, constant_array, ints, is_constant, only_consumer
from taktd.engines.quantize.calibration import ChannelStatistics, quantizable_products
from taktd.engines.quantize.smoothing import NORMS, TINY, folded_into_norm, smoothing_for

# Without VNNI, x86 adds pairs of uint8 × int8 products in 16 bits and saturates: 2 × 255 × 64 is the most that fits.
MAX_WEIGHT_LEVEL = 64

# These give tokens of much the same size, where a scale for each gains little and costs four more passes.
_EVEN_TOKENS = (*NORMS, "MultiHeadAttention", "Attention")


@dataclass(frozen=True)
class QuantizedWeight:
    """x @ weight ≈ (x / smoothing) @ (levels × scale) + correction"""

    smoothing: Floats
    levels: Array
    scale: Floats
    correction: Floats


def quantize_weight(weight: Floats, inputs: ChannelStatistics) -> QuantizedWeight:
    """`weight` is (in, out)."""
    smoothing = smoothing_for(weight, inputs.peak)
    smoothed = weight * smoothing[:, None]
    scale = np.maximum(np.abs(smoothed).max(axis=0), TINY) / MAX_WEIGHT_LEVEL
    levels = np.rint(smoothed / scale)
    # The average input meets the same rounding errors every time, so their effect can be taken off as a bias.
    correction = (inputs.mean / smoothing) @ (smoothed - levels * scale)
    return QuantizedWeight(smoothing, levels.astype(np.int8), scale, correction)


def quantize_graph(graph: Graph, statistics: Mapping[str, ChannelStatistics]) -> None:
    graph.ir.opset_imports[ORT_DOMAIN] = 1
    for name, node in quantizable_products(graph).items():
        x, weight = node.inputs
        assert x is not None
        quantized = quantize_weight(constant_array(weight), statistics[name])
        result, bias = node.outputs[0], quantized.correction
        adder = only_consumer(result)
        if adder is not None and adder.op_type == "Add" and is_constant(adder.inputs[1]):
            result, bias = adder.outputs[0], bias + constant_array(adder.inputs[1])
        producer = x.producer()
        multiply = _integer_product if producer and producer.op_type in _EVEN_TOKENS else _integer_product_per_token
        if not folded_into_norm(graph, x, quantized.smoothing):
            x = graph.op("Mul", x, 1 / quantized.smoothing)
        result.replace_all_uses_with(multiply(graph, x, quantized, bias))


def _integer_product(graph: Graph, x: Value, weight: QuantizedWeight, bias: Floats | None) -> Value:
    """The kernel finds one scale for the whole of `x`."""
    return graph.op("DynamicQuantizeMatMul", x, weight.levels, weight.scale, None, bias, domain=ORT_DOMAIN)


def _integer_product_per_token(graph: Graph, x: Value, weight: QuantizedWeight, bias: Floats) -> Value:
    """Dividing each token by its own peak gives it a scale of its own."""
    highest, lowest = graph.op("ReduceMax", x, ints(-1)), graph.op("ReduceMin", x, ints(-1))
    peak = graph.op("Max", highest, graph.op("Neg", lowest), np.array(TINY))
    product = _integer_product(graph, graph.op("Mul", x, graph.op("Reciprocal", peak)), weight, None)
    return graph.op("Add", graph.op("Mul", product, peak), bias)
