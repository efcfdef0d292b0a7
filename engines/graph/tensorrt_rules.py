"""Holds a graph to the rules that NVIDIA publishes for TensorRT's ONNX parser and for explicit quantization.

It needs no TensorRT. Passing shows that a graph breaks none of these rules, not that a builder has accepted it.
"""

import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from taktd.engines.arrays import Floats
from taktd.engines.graph.builder import TENSORRT_DOMAIN, Graph, Value
from taktd.engines.graph.inference import FP4_DYNAMIC_QUANTIZE, infer_types

Version = tuple[int, int]
OLDEST: Version = (10, 3)
FIRST_WITH_FP4: Version = (10, 8)
NEWEST: Version = (11, 4)

_Type = ir.DataType
_OPERATORS = frozenset(
    """Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh AveragePool BatchNormalization Cast CastLike Ceil Celu
    Clip Concat Constant ConstantOfShape Conv ConvTranspose Cos Cosh CumSum DepthToSpace DequantizeLinear Div Dropout
    Einsum Elu Equal Erf Exp Expand EyeLike Flatten Floor Gather GatherElements GatherND Gelu Gemm GlobalAveragePool
    GlobalLpPool GlobalMaxPool Greater GreaterOrEqual GridSample GroupNormalization GRU HardSigmoid HardSwish Hardmax
    Identity If InstanceNormalization IsInf IsNaN LayerNormalization LeakyRelu Less LessOrEqual Log LogSoftmax Loop
    LpNormalization LpPool LRN LSTM MatMul Max MaxPool Mean MeanVarianceNormalization Min Mish Mod Mul Neg
    NonMaxSuppression NonZero Not OneHot Or Pad Pow PRelu QuantizeLinear Range Reciprocal ReduceL1 ReduceL2 ReduceLogSum
    ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu Reshape Resize
    ReverseSequence RNN RoiAlign Round Scan ScatterElements ScatterND Selu Shape Shrink Sigmoid Sign Sin Sinh Size Slice
    Softmax Softplus Softsign SpaceToDepth Split Sqrt Squeeze Sub Sum Tan Tanh ThresholdedRelu Tile TopK Transpose Trilu
    Unsqueeze Upsample Where Xor""".split()  # noqa: SIM905
)
# The first release that they are known to be in; some may be in earlier ones.
_LATER_OPERATORS = dict.fromkeys(("Attention", "RMSNormalization", "RotaryEmbedding"), (10, 15))
_OWN_OPERATORS = {
    FP4_DYNAMIC_QUANTIZE: FIRST_WITH_FP4,
    "TRT_FP8QuantizeLinear": OLDEST,
    "TRT_FP8DequantizeLinear": OLDEST,
}
_FOUR_BITS = (_Type.INT4, _Type.FLOAT4E2M1)
_QUANTIZED = (_Type.INT8, _Type.FLOAT8E4M3FN, *_FOUR_BITS)
_SCALES = (_Type.FLOAT, _Type.FLOAT16, _Type.BFLOAT16)
_TYPES = (*_QUANTIZED, *_SCALES, _Type.INT32, _Type.INT64, _Type.BOOL, _Type.UINT8)
_BLOCK_SIZES = {_Type.INT4: (64, 128), _Type.FLOAT4E2M1: (16,)}


def violations(graph: Graph, version: Version = OLDEST) -> list[str]:
    graph.ir.sort()
    found = [f"types or shapes do not fit at {problem}" for problem in infer_types(graph)]
    # Opset 21 came with INT4, and 23 with FP4.
    opset, newest_opset = graph.ir.opset_imports.get("", 0), 21 if version < FIRST_WITH_FP4 else 24
    if not 9 <= opset <= newest_opset:
        found.append(f"opset {opset} is outside 9 to {newest_opset}")
    for node in graph.ir:
        found += [f"{node.op_type} {node.name!r}: {problem}" for problem in _node_violations(node, version)]
    return found


def _node_violations(node: ir.Node, version: Version) -> Iterator[str]:
    if node.op_type.startswith("Random"):
        yield "TensorRT ignores its seed; make the noise an input"
    elif not _is_supported(node, version):
        yield f"TensorRT {version[0]}.{version[1]} has no such operator"
    yield from _type_violations(node, version)
    if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
        yield from _quantization_violations(node)
    elif node.op_type == FP4_DYNAMIC_QUANTIZE:
        yield from _dynamic_quantization_violations(node)
    elif node.op_type.startswith("Reduce") and any(_values(axes) is None for axes in node.inputs[1:] if axes):
        yield "its axes must be constant"
    elif node.op_type == "LayerNormalization" and any(value.uses() for value in node.outputs[1:]):
        yield "only its first output is supported"
    elif node.op_type == "Resize" and node.attributes.get_int("antialias") == 1:
        yield "antialiasing is not supported"


def _is_supported(node: ir.Node, version: Version) -> bool:
    if node.domain == "" and node.op_type in _OPERATORS:
        return True
    first = {"": _LATER_OPERATORS, TENSORRT_DOMAIN: _OWN_OPERATORS}.get(node.domain, {}).get(node.op_type)
    return first is not None and version >= first


def _type_violations(node: ir.Node, version: Version) -> Iterator[str]:
    values = [value for value in (*node.inputs, *node.outputs) if value is not None]
    for dtype in sorted({value.dtype for value in values if value.dtype is not None}):
        if dtype not in _TYPES or (dtype == _Type.FLOAT4E2M1 and version < FIRST_WITH_FP4):
            yield f"the type {dtype} is not supported"
    for value in values:
        at_the_edge = value.is_graph_input() or value.is_graph_output()
        if value.dtype == _Type.UINT8 and not (node.op_type == "Cast" and at_the_edge):
            yield "UINT8 may only be cast from the network's input or to its output"
            break


def _quantization_violations(node: ir.Node) -> Iterator[str]:
    data, scale, zero, *_ = (*node.inputs, None)
    assert data is not None and scale is not None
    quantizes = node.op_type == "QuantizeLinear"
    dtype = node.outputs[0].dtype if quantizes else data.dtype
    if dtype is not None and dtype not in _QUANTIZED:
        yield f"{dtype} is not one of TensorRT's quantized types"
    if zero is not None and ((zeros := _values(zero)) is None or zeros.any()):
        yield "its zero point must be a constant zero"
    if scale.dtype not in _SCALES:
        yield f"its scale must be a float, not {scale.dtype}"
    if (scales := _values(scale)) is not None and not ((scales > 0) & np.isfinite(scales)).all():
        yield "its scales must be finite and above zero"
    if scales is None and dtype != _Type.FLOAT4E2M1 and not _is_weight(scale):
        yield "its scale must be constant"
    if data.shape is None or scale.shape is None or dtype is None:
        return
    if block := node.attributes.get_int("block_size", 0):
        yield from _block_violations(node, data.shape, scale.shape, dtype, block)
    elif scale.shape.is_static() and math.prod(scale.shape.numpy()) > 1:
        if not _is_weight(data):
            yield "an activation may have only one scale"
        elif list(scale.shape) != [data.shape[node.attributes.get_int("axis", 1)]]:
            yield f"its scale of shape {scale.shape} does not match its axis of {data.shape}"
    if dtype == _Type.INT4 and not _is_weight(data):
        yield "INT4 is for weights only"
    if dtype in _FOUR_BITS and isinstance(last := data.shape[-1], int) and last % 2:
        yield "four-bit data needs an even last axis"


def _block_violations(node: ir.Node, data: ir.Shape, scale: ir.Shape, dtype: ir.DataType, block: int) -> Iterator[str]:
    axis = node.attributes.get_int("axis", 1) % len(data)
    if block not in _BLOCK_SIZES.get(dtype, ()):
        yield f"{dtype} has no blocks of {block}"
    if axis < len(data) - 2:
        yield "only one of the last two axes may be blocked"
    if not isinstance(length := data[axis], int) or length % block:
        yield f"blocks of {block} do not divide its axis of {length}"
    elif list(scale) != [length // block if index == axis else size for index, size in enumerate(data)]:
        yield f"its scale of shape {scale} does not match blocks of {block} over {data}"


def _dynamic_quantization_violations(node: ir.Node) -> Iterator[str]:
    data, scale = node.inputs
    assert data is not None and scale is not None
    if (scales := _values(scale)) is None or scales.size != 1 or scale.dtype != _Type.FLOAT or not scales.item() > 0:
        yield "its global scale must be one float32 constant above zero"
    if (block := node.attributes.get_int("block_size", 16)) != 16:
        yield f"NVFP4 has no blocks of {block}"
    elif data.shape is not None:
        length = data.shape[node.attributes.get_int("axis", -1)]
        if not isinstance(length, int) or length % block:
            yield f"blocks of {block} do not divide its axis of {length}"


def _values(value: Value) -> Floats | None:
    tensor = ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy().astype(np.float32)


def _is_weight(value: Value) -> bool:
    """Whether it is known when the engine is built."""
    pending, seen = [value], set()
    while pending:
        if (node := (value := pending.pop()).producer()) is None:
            if value.const_value is None:
                return False
        elif node not in seen:
            seen.add(node)
            pending += [operand for operand in node.inputs if operand is not None]
    return True
