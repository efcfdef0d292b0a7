"""Rewrites float32 products as 8-bit integer kernels for ONNX Runtime's CPU provider."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from taktd.engines.arrays import Array, Floats
from taktd.engines.graph.builder import ORT_DOMAIN, Graph, Value, constant_array, ints, is_constant, only_consumer
from taktd.engines.quantize.calibration import ChannelStatistics, quantizable_products
from taktd.engines.quantize.conditioning import NORMS, TINY, best_for_eight_bits

# Without VNNI, x86 adds the products of inputs 2i and 2i + 1 in 16 bits, and saturates. An input may be 255, so
# those two weights may add up to ±128.
UNPAIRED_LEVEL = 64
"""The most that is safe whatever the other weight of the pair is."""
_LARGEST_LEVEL = 127
_ZERO_LEVEL = np.array(128, np.uint8)


@dataclass(frozen=True)
class QuantizedWeight:
    """x @ weight ≈ x @ (levels × scale) + correction"""

    levels: Array
    scale: Floats
    correction: Floats


def weight_steps(weight: Floats) -> Floats:
    """For each output, the finest step at which no pair of weights can saturate."""
    pairs = np.abs(weight[:-1:2] + weight[1::2]).max(axis=0, initial=TINY)
    return np.asarray(
        np.maximum(np.maximum(weight.max(axis=0), -weight.min(axis=0)), pairs) / _LARGEST_LEVEL, np.float32
    )


def quantize_weight(weight: Floats, mean_input: Floats) -> QuantizedWeight:
    """`weight` is (in, out)."""
    scale = weight_steps(weight)
    levels = weight / scale
    np.rint(levels, out=levels)
    # The average input meets the same rounding errors every time, so their effect can be taken off as a bias.
    return QuantizedWeight(levels.astype(np.int8), scale, mean_input @ weight - mean_input @ levels * scale)


def quantize_graph(graph: Graph, statistics: Mapping[str, ChannelStatistics]) -> None:
    graph.ir.opset_imports[ORT_DOMAIN] = 1
    for name, node in quantizable_products(graph).items():
        x, weight, seen = node.inputs[0], constant_array(node.inputs[1]), statistics[name]
        assert x is not None
        # A norm gives tokens of much the same size, where a scale for each gains little.
        per_token = (producer := x.producer()) is None or producer.op_type not in NORMS
        conditioning, _ = best_for_eight_bits(weight, seen, weight_steps, per_token=per_token)
        quantized = quantize_weight(conditioning.weights(weight), conditioning.inputs(seen.mean))
        result, bias = node.outputs[0], quantized.correction
        adder = only_consumer(result)
        if adder is not None and adder.op_type == "Add" and is_constant(adder.inputs[1]):
            result, bias = adder.outputs[0], bias + constant_array(adder.inputs[1])
        with graph.in_rows_of(node):
            multiply = _integer_product_per_token if per_token else _integer_product
            result.replace_all_uses_with(multiply(graph, conditioning.apply(graph, x), quantized, bias))


def _integer_product(graph: Graph, x: Value, weight: QuantizedWeight, bias: Floats) -> Value:
    """The kernel finds one scale for the whole of `x`."""
    return graph.op("DynamicQuantizeMatMul", x, weight.levels, weight.scale, None, bias, domain=ORT_DOMAIN)


def _integer_product_per_token(graph: Graph, x: Value, weight: QuantizedWeight, bias: Floats) -> Value:
    highest, lowest = graph.op("ReduceMax", x, ints(-1)), graph.op("ReduceMin", x, ints(-1))
    peaks = graph.op("Max", highest, graph.op("Neg", lowest), np.array(TINY))
    steps = graph.op("Mul", peaks, np.array(1 / _LARGEST_LEVEL, np.float32))
    tokens, scales = graph.reshape(x, -1, len(weight.levels)), graph.reshape(steps, -1)
    zeros = graph.op("Expand", _ZERO_LEVEL, graph.op("Shape", scales))
    # ONNX Runtime 1.23, the last for Python 3.10, has no standard QuantizeLinear of opset 23.
    levels = graph.op("QuantizeLinear", tokens, scales, zeros, axis=0, domain=ORT_DOMAIN)
    levels, one = graph.op("Reshape", levels, graph.op("Shape", x)), np.array(1, np.float32)
    product = graph.op("MatMulIntegerToFloat", levels, weight.levels, one, weight.scale, _ZERO_LEVEL, domain=ORT_DOMAIN)
    return graph.op("Add", graph.op("Mul", product, steps), bias)
