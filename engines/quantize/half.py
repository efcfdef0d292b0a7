"""Rewrites a portable graph in float16, with a cast wherever the type changes.

Matrix products and the cheap work between them are narrowed. Norms, softmax, rotary tables, positions, residual sums
and the tensors between stages are not.
"""

from collections.abc import Collection, Mapping

import numpy as np
import onnx_ir as ir

from taktd.engines.graph.builder import FLOAT32_ONLY, Graph, Value, constant_array, is_constant
from taktd.engines.graph.inference import infer_types
from taktd.engines.graph.layers import QUANTIZABLE
from taktd.engines.graph.portable import HALVABLE

# float16 ends at 65,504, and the robot will see larger values than calibration did.
MAX_PEAK = 65504 / 4

_MOVES_VALUES = frozenset(
    ("Reshape", "Transpose", "Split", "Concat", "Gather", "Slice", "Squeeze", "Unsqueeze", "Flatten", "Expand", "Pad")
)
_FOLLOWS_ITS_INPUTS = _MOVES_VALUES | {"Add", "Mul", "Gelu", "Sigmoid", "Relu"}


def values_at_risk(graph: Graph) -> list[Value]:
    """The values whose size decides what may be narrowed."""
    infer_types(graph)
    computing = (node for node in _nodes_to_narrow(graph, ()) if node.op_type not in _MOVES_VALUES)
    values = (value for node in computing for value in (*_float_inputs(node), *node.outputs))
    return list(dict.fromkeys(value for value in values if not is_constant(value)))


def halve(graph: Graph, peaks: Mapping[str, float]) -> None:
    """`peaks` are those of `values_at_risk`. A node that touches a large one stays in float32."""
    infer_types(graph)
    narrow = set(_nodes_to_narrow(graph, {name for name, peak in peaks.items() if not peak <= MAX_PEAK}))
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


def _nodes_to_narrow(graph: Graph, too_large: Collection[str]) -> list[ir.Node]:
    nodes: list[ir.Node] = []
    halves: set[Value] = set()
    for node in graph.ir:
        operands = _float_inputs(node)
        computed = [value for value in operands if not is_constant(value)]
        leads = node.op_type == "Conv" or not {QUANTIZABLE, HALVABLE}.isdisjoint(node.metadata_props)
        follows = node.op_type in _FOLLOWS_ITS_INPUTS and bool(computed) and halves.issuperset(computed)
        if not (leads or follows) or FLOAT32_ONLY in node.metadata_props:
            continue
        if all(_fits(value, too_large) for value in (*operands, *node.outputs)):
            nodes.append(node)
            halves.update(node.outputs)
    return nodes


def _fits(value: Value, too_large: Collection[str]) -> bool:
    return bool(np.abs(constant_array(value)).max() <= MAX_PEAK) if is_constant(value) else value.name not in too_large


def _float_inputs(node: ir.Node) -> list[Value]:
    return [value for value in node.inputs if value is not None and value.dtype == ir.DataType.FLOAT]


def _converted(graph: Graph, value: Value, dtype: ir.DataType) -> Value:
    if is_constant(value):
        return graph.constant(constant_array(value).astype(dtype.numpy()))
    return graph.op("Cast", value, to=dtype)
