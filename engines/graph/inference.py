"""What follows from a graph's inputs: each value's type and shape, by ONNX's own rules, and what depends on what."""

from collections.abc import Iterable

import onnx
import onnx_ir as ir

from taktd.engines.graph.builder import TENSORRT_DOMAIN, Graph, Value

FP4_DYNAMIC_QUANTIZE = "TRT_FP4DynamicQuantize"
# Only constants this small can hold a shape.
_MAX_SHAPE_VALUES = 64
_REFUSALS = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, onnx.defs.SchemaError, ValueError)


def infer_types(graph: Graph) -> list[str]:
    """Give each value its type and shape, and return ONNX's objections. The nodes must be in order.

    It goes node by node: ONNX's pass over a whole model would stop at TensorRT's own operators.
    """
    problems = []
    for node in graph.ir:
        if node.domain == TENSORRT_DOMAIN:
            _infer_tensorrt_node(node)
        elif node.domain == "" and all(value is None or value.type for value in node.inputs):
            try:
                _infer_node(node, graph.model)
            except _REFUSALS as cause:
                problems.append(f"{node.op_type} {node.name!r}: {' '.join(str(cause).split())}")
    return problems


def nodes_reading(graph: Graph, values: Iterable[Value]) -> list[ir.Node]:
    """The nodes whose results depend on `values`. The nodes must be in order."""
    reached, nodes = set(values), []
    for node in graph.ir:
        if not reached.isdisjoint(node.inputs):
            reached.update(node.outputs)
            nodes.append(node)
    return nodes


def _infer_node(node: ir.Node, model: ir.Model) -> None:
    if any(attribute.type == ir.AttributeType.GRAPH for attribute in node.attributes.values()):
        return
    opset = model.opset_imports[""]
    inputs = {str(value.name): value for value in node.inputs if value is not None}
    constants = {name: ir.convenience.get_const_tensor(value) for name, value in inputs.items()}
    found = onnx.shape_inference.infer_node_outputs(
        onnx.defs.get_schema(node.op_type, opset),
        ir.serde.serialize_node(node),
        {name: _type_proto(value) for name, value in inputs.items()},
        {name: _tensor_proto(tensor) for name, tensor in constants.items() if tensor is not None and _is_small(tensor)},
        opset_imports=[onnx.helper.make_opsetid("", opset)],
        ir_version=model.ir_version,
    )
    for value in node.outputs:
        if (proto := found.get(str(value.name))) is not None and proto.tensor_type.elem_type:
            value.dtype = ir.DataType(proto.tensor_type.elem_type)
            shape = ir.serde.deserialize_type_proto_for_shape(proto)
            # An exporter may have known more, from shapes that the graph computes.
            if shape is not None and (value.shape is None or shape.is_static()):
                value.shape = shape


def _infer_tensorrt_node(node: ir.Node) -> None:
    x, result = node.inputs[0], node.outputs[0]
    assert x is not None
    result.shape = x.shape
    if node.op_type == FP4_DYNAMIC_QUANTIZE:
        scales = node.outputs[1]
        result.dtype, scales.dtype = ir.DataType.FLOAT4E2M1, ir.DataType.FLOAT8E4M3FN
        if x.shape is not None and isinstance(x.shape[-1], int):
            scales.shape = ir.Shape([*x.shape[:-1], x.shape[-1] // node.attributes.get_int("block_size", 16)])
    elif node.op_type == "TRT_FP8QuantizeLinear":
        result.dtype = ir.DataType.FLOAT8E4M3FN
    elif node.op_type == "TRT_FP8DequantizeLinear" and (scale := node.inputs[1]) is not None:
        result.type = scale.type


def _is_small(tensor: ir.TensorProtocol) -> bool:
    return tensor.size <= _MAX_SHAPE_VALUES


def _type_proto(value: Value) -> onnx.TypeProto:
    return ir.serde.serialize_value(value).type


def _tensor_proto(tensor: ir.TensorProtocol) -> onnx.TensorProto:
    return ir.serde.serialize_tensor(ir.Tensor(tensor.numpy(), tensor.dtype))
