"""The instruction as a graph reads it: as long as it is, or padded to a fixed length in a portable graph."""

import numpy as np
import onnx_ir as ir

from taktd.engines.arrays import Array
from taktd.engines.families.blocks import layers
from taktd.engines.families.blocks.rotary import Rotary
from taktd.engines.graph.builder import Graph, Value, ints
from taktd.engines.kinds.policy.spec import PolicySpec


def token_ids(graph: Graph, spec: PolicySpec) -> Value:
    if graph.portable:
        return graph.input("padded_token_ids", [1, spec.max_tokens], ir.DataType.INT64)
    return graph.input("token_ids", [1, "tokens"], ir.DataType.INT64)


def tokens_present(graph: Graph, spec: PolicySpec) -> Value:
    """(max_tokens,) bool: False for the padding."""
    count = graph.input("token_count", [1], ir.DataType.INT64)
    return graph.op("Less", np.arange(spec.max_tokens, dtype=np.int64), count)


def positions_of(graph: Graph, present: Value, slots: int) -> Value:
    """Of a portable graph's slots, of which an unused one takes none. `present` also becomes an output."""
    counted, order = graph.op("Cast", present, to=ir.DataType.FLOAT), np.arange(slots)
    graph.output("present", counted, [slots])
    # A running sum, without CumSum: TensorRT 10.3 makes that a loop, which a CUDA graph cannot hold.
    earlier = graph.op("Where", graph.op("Less", order, order[:, None]), counted, np.array(0, np.float32))
    return graph.op("Cast", graph.op("ReduceSum", earlier, ints(1), keepdims=0), to=ir.DataType.INT64)


def hand_on_chunk(graph: Graph, present: Value, slots: int, rotary: Rotary, among: Array, group: int) -> None:
    """The rotation and the mask of tokens that follow the slots. `among` says which of them see which, in rows."""
    tokens, counted = among.shape[1], graph.op("Cast", present, to=ir.DataType.FLOAT)
    length = graph.op("Cast", graph.op("ReduceSum", counted, ints(0)), to=ir.DataType.INT64)
    rotary.at(graph, graph.op("Add", np.arange(tokens, dtype=np.int64)[None], length)).hand_on(graph, "chunk", tokens)
    among = among if len(among) == 1 else among[layers.mask_rows(graph, tokens, group)]
    seen = graph.op("Concat", present, np.ones(tokens, bool), axis=0)
    allowed = graph.op("And", np.pad(among, ((0, 0), (slots, 0)), constant_values=True), seen)
    graph.output("chunk_mask", layers.attention_mask(graph, allowed), [len(among), slots + tokens])
