"""Rewrites a portable graph in float16, with a cast wherever the type changes.

Matrix products, the cheap work between them and a cache of keys and values are narrowed. Norms, softmax, rotary
tables, positions and the other tensors between stages are not. A sum is narrowed only if both of its terms are.
"""

from collections.abc import Collection, Mapping
from functools import partial

import onnx_ir as ir

from taktd.engines.graph.builder import Graph, Value, constant_array, is_constant, reroute
from taktd.engines.graph.inference import infer_types
from taktd.engines.graph.marks import CACHED, FLOAT32_ONLY, HALVABLE, QUANTIZABLE

# float16 ends at 65,504, and the robot will see larger values than calibration did.
MAX_PEAK = 65504 / 4

_MOVES_VALUES = frozenset(
    ("Reshape", "Transpose", "Split", "Concat", "Gather", "Slice", "Squeeze", "Unsqueeze", "Flatten", "Expand", "Pad")
)
_FOLLOWS_ITS_INPUTS = _MOVES_VALUES | {"Add", "Mul", "Max", "MaxPool", "Gelu", "Sigmoid", "Relu"}
_KEEPS_EVERY_VALUE = frozenset(("Reshape", "Transpose", "Concat"))


def values_at_risk(graph: Graph) -> list[Value]:
    """The values whose size decides what may be narrowed."""
    infer_types(graph)
    caches = _caches(graph)
    computing = (node for node in _nodes_to_narrow(graph, (), caches) if node.op_type not in _MOVES_VALUES)
    values = (value for node in computing for value in (*_float_inputs(node), *node.outputs))
    return list(dict.fromkeys(value for value in values if not is_constant(value)))


def caches_that_fit(graph: Graph, peaks: Mapping[str, float]) -> set[str]:
    """The names of the outputs that can pass to later stages in float16."""
    return {name for name in _caches(graph) if peaks[name] <= MAX_PEAK}


def halve(graph: Graph, peaks: Mapping[str, float], half_tensors: Collection[str] = ()) -> None:
    """Narrow a graph to float16. `peaks` are those of `values_at_risk`, and a node that touches a large one stays.

    The inputs and outputs that `half_tensors` names become float16.
    """
    infer_types(graph)
    too_large = {name for name, peak in peaks.items() if not peak <= MAX_PEAK}
    narrow = set(_nodes_to_narrow(graph, too_large, half_tensors))
    for given in (value for value in graph.ir.inputs if value.name in half_tensors):
        given.type = ir.TensorType(ir.DataType.FLOAT16)
    converted: dict[Value, Value] = {}
    for node in list(graph.ir):
        wanted = ir.DataType.FLOAT16 if node in narrow else ir.DataType.FLOAT
        for index, value in enumerate(node.inputs):
            if value is not None and value.dtype in (ir.DataType.FLOAT, ir.DataType.FLOAT16) and value.dtype != wanted:
                if value not in converted:
                    converted[value] = _converted(graph, value, wanted)
                node.replace_input_with(index, converted[value])
        if node in narrow:
            for result in node.outputs:
                result.type = ir.TensorType(wanted)


def sum_in_float32(graph: Graph) -> None:
    """TensorRT may sum a product of halves in float16, unless casts around it ask for more. They cost no kernel."""
    graph.ir.sort()
    infer_types(graph)
    for node in [node for node in graph.ir if node.op_type == "MatMul" and not _is_quantized(node.inputs[1])]:
        if (result := node.outputs[0]).dtype != ir.DataType.FLOAT16:
            continue
        for index, operand in enumerate(node.inputs):
            node.replace_input_with(index, graph.op("Cast", operand, to=ir.DataType.FLOAT))
        reroute(result, partial(narrowed, graph))


def narrowed(graph: Graph, result: Value) -> Value:
    """The float16 of a result that had that type until its operands became float32."""
    result.type = ir.TensorType(ir.DataType.FLOAT)
    return graph.op("Cast", result, to=ir.DataType.FLOAT16)


def _is_quantized(weight: Value | None) -> bool:
    node = weight.producer() if weight else None
    if node is not None and node.op_type in ("Cast", "Transpose"):
        return _is_quantized(node.inputs[0])
    return node is not None and node.op_type == "DequantizeLinear"


def _caches(graph: Graph) -> list[str]:
    return [str(node.outputs[0].name) for node in graph.ir if CACHED in node.metadata_props]


def _nodes_to_narrow(graph: Graph, too_large: Collection[str], half_tensors: Collection[str]) -> list[ir.Node]:
    narrow: set[ir.Node] = set()
    halves = {value for value in graph.ir.inputs if value.name in half_tensors}
    for node in graph.ir:
        operands = _float_inputs(node)
        computed = [value for value in operands if not is_constant(value)]
        leads = node.op_type == "Conv" or not {QUANTIZABLE, HALVABLE}.isdisjoint(node.metadata_props)
        follows = node.op_type in _FOLLOWS_ITS_INPUTS and bool(computed) and halves.issuperset(computed)
        if node.op_type == "Concat":  # What joins a cache is rounded as the cache was.
            follows |= any(value.is_graph_input() for value in halves.intersection(computed))
        fits = (leads or follows) and all(_fits(value, too_large) for value in (*operands, *node.outputs))
        is_handed_on = CACHED in node.metadata_props and node.outputs[0].name in half_tensors
        if is_handed_on or (fits and FLOAT32_ONLY not in node.metadata_props):
            narrow.add(node)
            halves.update(node.outputs)
    # Values that are only moved on their way to float16 are rounded first, which halves what is moved.
    for node in reversed(graph.ir):
        moves = node.op_type in _KEEPS_EVERY_VALUE and FLOAT32_ONLY not in node.metadata_props
        if moves and node.outputs[0].dtype == ir.DataType.FLOAT and narrow.issuperset(node.outputs[0].consumers()):
            narrow.add(node)
    return [node for node in graph.ir if node in narrow]


def _fits(value: Value, too_large: Collection[str]) -> bool:
    if not is_constant(value):
        return value.name not in too_large
    array = constant_array(value)
    return bool(max(array.max(), -array.min()) <= MAX_PEAK)


def _float_inputs(node: ir.Node) -> list[Value]:
    return [value for value in node.inputs if value is not None and value.dtype == ir.DataType.FLOAT]


def _converted(graph: Graph, value: Value, dtype: ir.DataType) -> Value:
    if is_constant(value):
        return graph.constant(constant_array(value).astype(dtype.numpy()))
    return graph.op("Cast", value, to=dtype)
