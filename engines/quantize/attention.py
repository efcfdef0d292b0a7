"""Attention over many tokens with both of its products in eight bits, for the CPU. It needs no calibration."""

from functools import partial

import numpy as np
import onnx_ir as ir

from taktd.engines.arrays import Array
from taktd.engines.families.blocks.layers import SQUARE_ATTENTION
from taktd.engines.graph.builder import ORT_DOMAIN, Graph, Value, ints
from taktd.engines.graph.tiling import TILE_TOKENS, is_worth_tiling
from taktd.engines.quantize.conditioning import TINY
from taktd.engines.quantize.int8 import UNPAIRED_LEVEL


def quantizable_attention(graph: Graph) -> dict[str, ir.Node]:
    marked = (node for node in graph.ir if SQUARE_ATTENTION in node.metadata_props)
    return {str(node.name): node for node in marked if is_worth_tiling(attention_shape(node)[0])}


def attention_shape(node: ir.Node) -> tuple[int, int, int]:
    """The tokens, the heads, and a head's width."""
    tokens, head_width = map(int, node.metadata_props[SQUARE_ATTENTION].split())
    return tokens, node.attributes.get_int("num_heads", 1), head_width


def quantize_attention(graph: Graph) -> None:
    for node in quantizable_attention(graph).values():
        tokens, heads, width = attention_shape(node)
        query, key, value = node.inputs
        queries = graph.op("Transpose", graph.reshape(query, tokens, heads, width), perm=[1, 0, 2])
        keys, values = (
            graph.reshape(graph.op("Transpose", graph.reshape(x, tokens, -1)), heads, width, tokens)
            for x in (key, value)
        )
        mixed = graph.scan(partial(_head, graph, width), queries, keys, values)
        mixed = graph.op("Transpose", graph.reshape(mixed, heads, tokens, width), perm=[1, 0, 2])
        node.outputs[0].replace_all_uses_with(graph.reshape(mixed, 1, tokens, -1))


def _head(graph: Graph, width: int, queries: Value, keys: Value, values: Value) -> Value:
    """Queries are (tokens, width), and the other two (width, tokens).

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
    steps = graph.op("Mul", peaks, _number(1 / UNPAIRED_LEVEL))
    levels = graph.op("QuantizeLinear", centred, steps, np.zeros(width, np.int8), axis=0, domain=ORT_DOMAIN)
    return levels, steps, graph.reshape(mean, -1)


def _number(value: float) -> Array:
    return np.array(value, np.float32)
