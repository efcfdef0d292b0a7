"""Rewrites a graph that has a GPU's number formats as float32 arithmetic that rounds where the GPU would.

ONNX Runtime's CPU provider would not do: it has no FP4, and it runs chains of float16 nodes in float32, which hides
their rounding and overflow. Every node's result is rounded here, once: a product is summed in float32, as the graphs
ask of TensorRT. A GPU that fuses nodes may be closer, and one that sums a convolution in float16 further off.
"""

from collections.abc import Callable
from typing import cast

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import LiftConstantsToInitializersPass

from taktd.engines.arrays import Array
from taktd.engines.errors import BundleError
from taktd.engines.graph.builder import TENSORRT_DOMAIN, Graph, Operand, Value, constant_array, ints, is_constant
from taktd.engines.graph.inference import FP4_DYNAMIC_QUANTIZE, infer_types

_Type = ir.DataType
_HALVES = (_Type.FLOAT16, _Type.BFLOAT16)
_INTEGER_RANGES = {_Type.INT8: (-128, 127), _Type.UINT8: (0, 255), _Type.INT4: (-8, 7), _Type.UINT4: (0, 15)}
_QUANTIZE = ("QuantizeLinear", "TRT_FP8QuantizeLinear")
_DEQUANTIZE = ("DequantizeLinear", "TRT_FP8DequantizeLinear")
_KEEPS_VALUES = ("Reshape", "Transpose", "Split", "Concat", "Gather", "Slice", "Squeeze", "Unsqueeze", "Identity")
_FP4_MAX, _FP8_MAX = 6, 448


def emulate(graph: Graph) -> None:
    for node in graph.ir:
        if any(attribute.type == ir.AttributeType.GRAPH for attribute in node.attributes.values()):
            raise BundleError(
                f"cannot emulate the {node.op_type} node {node.name!r}. Export the model with fixed shapes, a batch of "
                "one and no loops, which a CUDA graph needs too."
            )
    LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(graph.model)
    graph.ir.sort()
    infer_types(graph)
    _Emulator(graph).rewrite()
    graph.ir.opset_imports.pop(TENSORRT_DOMAIN, None)


class _Emulator:
    """A rewrite that builds a twin of each node beside it. Halves and quantized levels are all held as float32."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._op = graph, graph.op
        self._twins: dict[Value, Value] = {}

    def rewrite(self) -> None:
        graph, originals = self._graph, list(self._graph.ir)
        for node in originals:
            self._twins.update(zip(node.outputs, self._results(node), strict=True))
        for index, value in enumerate(list(graph.ir.outputs)):
            result = self._op("Cast", self._twin(value), to=value.dtype)
            name, value.name = value.name, f"unused:{value.name}"
            result.name, result.type, result.shape = name, value.type, value.shape
            graph.ir.outputs[index] = result
        graph.ir.remove(originals, safe=True)

    def _twin(self, value: Value) -> Value:
        if value not in self._twins and value.dtype in _HALVES:
            self._twins[value] = self._levels(value)
        return self._twins.get(value, value)

    def _levels(self, value: Value) -> Value:
        if value in self._twins:
            return self._twins[value]
        if is_constant(value):
            return self._folded(lambda array: array.astype(np.float32), value)
        return self._op("Cast", value, to=_Type.FLOAT)

    def _folded(self, compute: Callable[..., Array], *constants: Value) -> Value:
        """A constant that is computed from others, and has the first one's shape."""
        tensors = [value.const_value for value in constants if value.const_value is not None]
        return self._graph.lazy_constant(lambda: compute(*(each.numpy() for each in tensors)), tensors[0].shape.numpy())

    def _results(self, node: ir.Node) -> list[Value]:
        dtype = node.outputs[0].dtype
        if node.op_type in _QUANTIZE:
            return [self._quantize(node)]
        if node.op_type in _DEQUANTIZE:
            return [self._rounded(self._dequantize(node), dtype)]
        if node.op_type == FP4_DYNAMIC_QUANTIZE:
            return self._dynamic_fp4(node)
        attributes = dict(node.attributes)
        if node.op_type == "Cast" and dtype in _HALVES:
            attributes["to"] = ir.AttrInt64("to", _Type.FLOAT)
        operands = [None if value is None else self._twin(value) for value in node.inputs]
        results = self._graph.node(node.op_type, operands, node.domain, attributes, len(node.outputs))
        if node.op_type in _KEEPS_VALUES:
            return list(results)
        return [self._rounded(result, value.dtype) for result, value in zip(results, node.outputs, strict=True)]

    def _rounded(self, x: Value, dtype: ir.DataType | None) -> Value:
        if dtype is None or dtype not in (*_HALVES, _Type.FLOAT8E4M3FN):
            return x
        if is_constant(x):
            return self._folded(lambda array: array.astype(dtype.numpy()).astype(np.float32), x)
        return self._op("Cast", self._op("Cast", x, to=dtype), to=_Type.FLOAT)

    def _quantize(self, node: ir.Node) -> Value:
        x, scale, zero = _operands(node)
        dtype = node.outputs[0].dtype
        ratio = self._op("Div", self._levels(x), self._spread(node, self._levels(scale)))
        if dtype == _Type.FLOAT4E2M1:
            return self._fp4(ratio)
        if dtype == _Type.FLOAT8E4M3FN:
            return self._rounded(self._clipped(ratio, -_FP8_MAX, _FP8_MAX), dtype)
        if dtype is None or dtype not in _INTEGER_RANGES:
            raise BundleError(f"cannot emulate {node.name!r}, which quantizes to {dtype}")
        levels = self._op("Round", ratio)
        if zero is not None:
            levels = self._op("Add", levels, self._spread(node, self._levels(zero)))
        return self._clipped(levels, *_INTEGER_RANGES[dtype])

    def _dequantize(self, node: ir.Node) -> Value:
        x, scale, zero = _operands(node)
        levels, scales = self._levels(x), self._spread(node, self._levels(scale))
        if zero is not None:
            levels = self._op("Sub", levels, self._spread(node, self._levels(zero)))
        if is_constant(levels) and is_constant(scales):
            return self._folded(np.multiply, levels, scales)
        return self._op("Mul", levels, scales)

    def _spread(self, node: ir.Node, scale: Value) -> Value:
        """A scale or zero point, shaped to broadcast against the node's data."""
        x, axis, block = (
            _operands(node)[0],
            node.attributes.get_int("axis", 1),
            node.attributes.get_int("block_size", 0),
        )
        if not block and is_constant(scale) and constant_array(scale).size == 1:
            return self._graph.constant(constant_array(scale).reshape(()))
        if x.shape is None or (block and not isinstance(x.shape[axis], int)):
            raise BundleError(f"cannot emulate {node.name!r}: the shape of its data is not known")
        if block:
            places = np.arange(cast("int", x.shape[axis])) // block
            if is_constant(scale):
                return self._graph.constant(constant_array(scale).take(places, axis))
            return self._op("Gather", scale, places, axis=axis)
        shape = (-1, *[1] * (len(x.shape) - 1 - axis % len(x.shape)))
        if is_constant(scale):
            return self._graph.constant(constant_array(scale).reshape(shape))
        return self._graph.reshape(scale, *shape)

    def _dynamic_fp4(self, node: ir.Node) -> list[Value]:
        op, (x, global_scale, _) = self._op, _operands(node)
        data, scale = self._levels(x), self._levels(global_scale)
        blocked = op("Concat", op("Shape", data, end=-1), ints(-1, node.attributes.get_int("block_size", 16)), axis=0)
        blocks = op("Reshape", data, blocked)
        exact = op("Div", op("ReduceMax", op("Abs", blocks), ints(-1)), op("Mul", scale, _number(_FP4_MAX)))
        scales = self._rounded(self._clipped(exact, 0, _FP8_MAX), _Type.FLOAT8E4M3FN)
        # A block whose scale rounds to zero comes back as zeros, whatever its levels.
        steps = op("Max", op("Mul", scales, scale), _number(np.finfo(np.float32).tiny))
        return [op("Reshape", self._fp4(op("Div", blocks, steps)), op("Shape", data)), op("Squeeze", scales, ints(-1))]

    def _fp4(self, x: Value) -> Value:
        """E2M1 has steps of 0.5 up to 2, of 1 up to 4, and then 6. Ties go to the even one."""
        op, x = self._op, self._clipped(x, -_FP4_MAX, _FP4_MAX)
        size = op("Abs", x)
        coarse = op("Where", op("Less", size, _number(4)), _number(1), _number(2))
        step = op("Where", op("Less", size, _number(2)), _number(0.5), coarse)
        return op("Mul", op("Round", op("Div", x, step)), step)

    def _clipped(self, x: Operand, lowest: int, highest: int) -> Value:
        return self._op("Clip", x, _number(lowest), _number(highest))


def _operands(node: ir.Node) -> tuple[Value, Value, Value | None]:
    """The data, the scale, and the zero point unless it is zero."""
    x, scale, zero, *_ = (*node.inputs, None)
    assert x is not None and scale is not None
    return x, scale, None if is_constant(zero) and not constant_array(zero).astype(np.float32).any() else zero


def _number(value: float | np.floating) -> Array:
    return np.array(value, np.float32)
