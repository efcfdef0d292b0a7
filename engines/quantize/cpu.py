"""Rewrites products, attention and convolutions as 8-bit integer kernels for ONNX Runtime's CPU provider."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from taktd.engines.arrays import Array, Floats
from taktd.engines.graph.blockwise import attend_to_each_block
from taktd.engines.graph.builder import (
    ORT_DOMAIN,
    Graph,
    Operand,
    Value,
    constant_array,
    ints,
    is_constant,
    only_consumer,
)
from taktd.engines.graph.marks import LONG_ATTENTION, SQUARE_ATTENTION
from taktd.engines.graph.tiling import TILE_TOKENS, is_worth_tiling
from taktd.engines.quantize.calibration import (
    ChannelStatistics,
    ConvolutionRanges,
    quantizable,
    quantizable_products,
    tied_layers,
)
from taktd.engines.quantize.conditioning import NORMS, TINY, best_for_eight_bits

# Without VNNI, x86 adds the products of inputs 2i and 2i + 1 in 16 bits, and saturates. An input may be 255, so
# those two weights may add up to ±128.
_UNPAIRED_LEVEL = 64
"""The most that is safe whatever the other weight of the pair is."""
_LARGEST_LEVEL = 127
_ZERO_LEVEL = np.array(128, np.uint8)
# Room above what calibration saw.
_CONVOLUTION_HEADROOM = 1.1
_NEW_IN_OPSET_23 = ("Attention", "RMSNormalization", "RotaryEmbedding")


@dataclass(frozen=True)
class QuantizedWeight:
    """A weight in the CPU's eight bits: x @ weight ≈ x @ (levels × scale) + correction."""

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
    """Round a weight of (in, out) to eight bits."""
    scale = weight_steps(weight)
    levels = weight / scale
    np.rint(levels, out=levels)
    # The average input meets the same rounding errors every time, so their effect can be taken off as a bias.
    return QuantizedWeight(levels.astype(np.int8), scale, mean_input @ weight - mean_input @ levels * scale)


def quantize_graph(graph: Graph, statistics: Mapping[str, ChannelStatistics]) -> None:
    """Put the quantizable products in eight bits."""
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


def quantizable_attention(graph: Graph) -> dict[str, ir.Node]:
    marked = (node for node in graph.ir if node.metadata_props.keys() & {SQUARE_ATTENTION, LONG_ATTENTION})
    return {str(node.name): node for node in marked if is_worth_tiling(attention_shape(node)[0])}


def attention_shape(node: ir.Node) -> tuple[int, int, int, int]:
    """The queries, the keys, the heads, and a head's width."""
    *tokens, width = map(
        int, (node.metadata_props.get(LONG_ATTENTION) or node.metadata_props[SQUARE_ATTENTION]).split()
    )
    return tokens[0], tokens[-1], node.attributes.get_int("num_heads", 1), width


def quantize_attention(graph: Graph) -> None:
    """Put the products of each attention over many tokens in eight bits. This needs no calibration."""
    for node in quantizable_attention(graph).values():
        tokens, _, heads, width = attention_shape(node)
        if LONG_ATTENTION in node.metadata_props:
            node.outputs[0].replace_all_uses_with(_with_integer_scores(graph, node, width))
            continue
        query, key, value = node.inputs
        queries = graph.op("Transpose", graph.reshape(query, tokens, heads, width), perm=[1, 0, 2])
        keys, values = (
            graph.reshape(graph.op("Transpose", graph.reshape(x, tokens, -1)), heads, width, tokens)
            for x in (key, value)
        )
        mixed = graph.scan(partial(_head, graph, width), queries, keys, values)
        mixed = graph.op("Transpose", graph.reshape(mixed, heads, tokens, width), perm=[1, 0, 2])
        node.outputs[0].replace_all_uses_with(graph.reshape(mixed, 1, tokens, -1))


def _with_integer_scores(graph: Graph, scan: ir.Node, width: int) -> Value:
    """Its second product is much the smaller, and stays in float."""

    def scorer(graph: Graph, keys: Value) -> Callable[[Value], Value]:
        levels, steps, mean = _centred_levels(graph, graph.op("Transpose", keys), width)

        def scores(tile: Value) -> Value:
            centred = graph.op(
                "DynamicQuantizeMatMul", graph.op("Mul", tile, steps), levels, _number(1), domain=ORT_DOMAIN
            )
            # Blocks are weighed against each other, so here the mean key counts.
            return graph.op("Add", centred, graph.op("MatMul", tile, graph.reshape(mean, -1, 1)))

        return scores

    (over_tiles,), (keys, values) = scan.attributes["body"].as_graph(), scan.inputs
    tiles = over_tiles.inputs[0]
    assert tiles is not None and keys is not None and values is not None
    return attend_to_each_block(graph, tiles, keys, values, scorer)


def _head(graph: Graph, width: int, queries: Value, keys: Value, values: Value) -> Value:
    """One head's attention. Queries are (tokens, width), and the other two (width, tokens).

    The mean key moves all of a query's scores alike, which softmax ignores. The mean value is added back at the end,
    and so also stands in for the tokens whose weight rounds to zero.
    """
    op = graph.op
    key_levels, key_steps, _ = _centred_levels(graph, keys, width)
    value_levels, value_steps, mean_value = _centred_levels(graph, values, width)
    value_levels = op("Transpose", value_levels)

    def attend(tile: Value) -> Value:
        weights = op("Softmax", op("DynamicQuantizeMatMul", tile, key_levels, _number(width**-0.5), domain=ORT_DOMAIN))
        steps = op("Mul", op("ReduceMax", weights, ints(1)), _number(1 / 255))
        zeros = np.zeros(TILE_TOKENS, np.uint8)
        levels = op("QuantizeLinear", weights, graph.reshape(steps, -1), zeros, axis=0, domain=ORT_DOMAIN)
        mixed = op("MatMulIntegerToFloat", levels, value_levels, _number(1), value_steps, domain=ORT_DOMAIN)
        return op("Mul", mixed, steps)

    tiles = graph.reshape(op("Mul", queries, key_steps), -1, TILE_TOKENS, width)
    return op("Add", graph.scan(attend, tiles), mean_value)


def _centred_levels(graph: Graph, channels: Value, width: int) -> tuple[Value, Value, Value]:
    """The levels, and each channel's step and mean."""
    mean = graph.op("ReduceMean", channels, ints(1))
    centred = graph.op("Sub", channels, mean)
    peaks = graph.op("Max", graph.op("ReduceMax", graph.op("Abs", centred), ints(1), keepdims=0), np.array(TINY))
    steps = graph.op("Mul", peaks, _number(1 / _UNPAIRED_LEVEL))
    levels = graph.op("QuantizeLinear", centred, steps, np.zeros(width, np.int8), axis=0, domain=ORT_DOMAIN)
    return levels, steps, graph.reshape(mean, -1)


def quantize_for_cpu(graph: Graph, ranges: Mapping[str, ConvolutionRanges]) -> None:
    """Put the convolutions in eight bits, with one calibrated scale for an input and one for each output channel."""
    # ONNX Runtime 1.23, the last for Python 3.10, has no QuantizeLinear of opset 23.
    if ranges and graph.ir.opset_imports[""] == 23 and all(node.op_type not in _NEW_IN_OPSET_23 for node in graph.ir):
        graph.ir.opset_imports[""] = 22
    tied = tied_layers(graph)
    for name, node in quantizable(graph, "Conv").items():
        x, weight, bias, *_ = (*node.inputs, None)
        given, result = (_unsigned(*bounds) for bounds in (ranges[name].inputs, ranges[name].outputs))
        weights = constant_array(weight)
        scale = np.maximum(np.abs(weights).max((1, 2, 3)), TINY) / _UNPAIRED_LEVEL
        offsets = np.zeros_like(scale) if bias is None else constant_array(bias)
        # The bias must fit 32 bits, wherever these weights are used.
        finest = min(float(_unsigned(*ranges[other].inputs)[0]) for other in tied[name])
        scale = np.maximum(scale, np.abs(offsets) / np.float32(finest) / 2**30)
        levels = np.rint(weights / scale[:, None, None, None]).astype(np.int8)
        operands: list[Operand] = [
            graph.op("QuantizeLinear", x, *given),
            *given,
            levels,
            scale,
            np.zeros(len(scale), np.int8),
            *result,
        ]
        operands.append(np.rint(offsets / scale / given[0]).astype(np.int32))
        (product,) = graph.node("QLinearConv", operands, "", dict(node.attributes), outputs=1)
        graph.replace(node.outputs[0], graph.op("DequantizeLinear", product, *result))


def _unsigned(lowest: float, highest: float) -> tuple[Array, Array]:
    """The scale and the zero point that fit a range into uint8."""
    low, high = _CONVOLUTION_HEADROOM * min(lowest, 0), _CONVOLUTION_HEADROOM * max(highest, 0)
    scale = max((high - low) / 255, 1e-12)
    return np.array(scale, np.float32), np.array(round(-low / scale), np.uint8)


def _number(value: float) -> Array:
    return np.array(value, np.float32)
