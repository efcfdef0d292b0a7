"""The limits of a TensorRT release that TensorRT-RTX's compiler cannot tell, being newer and more lenient.

They are NVIDIA's published ones for operators, types and Q/DQ. They need no TensorRT, so they also decide whether a
user's own graph is offered to it. Whether a graph is well formed is for the compiler to say.
"""

import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from taktd.engines.graph.builder import TENSORRT_DOMAIN, Graph, Value
from taktd.engines.graph.inference import FP4_DYNAMIC_QUANTIZE, infer_types

TensorRtVersion = tuple[int, int]
OLDEST: TensorRtVersion = (10, 3)
FIRST_WITH_FP4: TensorRtVersion = (10, 8)
NEWEST: TensorRtVersion = (11, 4)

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
_TYPES = (*_QUANTIZED, _Type.FLOAT, _Type.FLOAT16, _Type.BFLOAT16, _Type.INT32, _Type.INT64, _Type.BOOL, _Type.UINT8)
_BLOCK_SIZES = {_Type.INT4: (64, 128), _Type.FLOAT4E2M1: (16,)}


def violations(graph: Graph, version: TensorRtVersion = OLDEST) -> list[str]:
    graph.ir.sort()
    found = [f"types or shapes do not fit at {problem}" for problem in infer_types(graph)]
    # Opset 21 came with INT4, and 23 with FP4.
    opset, newest_opset = graph.ir.opset_imports.get("", 0), 21 if version < FIRST_WITH_FP4 else 24
    if not 9 <= opset <= newest_opset:
        found.append(f"opset {opset} is outside 9 to {newest_opset}")
    for node in graph.ir:
        found += [f"{node.op_type} {node.name!r}: {problem}" for problem in _node_violations(node, version)]
    return found


def _node_violations(node: ir.Node, version: TensorRtVersion) -> Iterator[str]:
    if node.op_type.startswith("Random"):
        yield "TensorRT ignores its seed; make the noise an input"
    elif not _is_supported(node, version):
        yield f"TensorRT {version[0]}.{version[1]} has no such operator"
    for dtype in sorted({value.dtype for value in (*node.inputs, *node.outputs) if value and value.dtype is not None}):
        if dtype not in _TYPES or (dtype == _Type.FLOAT4E2M1 and version < FIRST_WITH_FP4):
            yield f"the type {dtype} is not supported"
    if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
        yield from _quantization_violations(node)


def _is_supported(node: ir.Node, version: TensorRtVersion) -> bool:
    if node.domain == "" and node.op_type in _OPERATORS:
        return True
    first = {"": _LATER_OPERATORS, TENSORRT_DOMAIN: _OWN_OPERATORS}.get(node.domain, {}).get(node.op_type)
    return first is not None and version >= first


def _quantization_violations(node: ir.Node) -> Iterator[str]:
    data, scale, zero, *_ = (*node.inputs, None)
    assert data is not None and scale is not None
    dtype = node.outputs[0].dtype if node.op_type == "QuantizeLinear" else data.dtype
    if dtype is not None and dtype not in _QUANTIZED:
        yield f"{dtype} is not one of TensorRT's quantized types"
    if zero and ((zeros := ir.convenience.get_const_tensor(zero)) is None or zeros.numpy().astype(np.float32).any()):
        yield "its zero point must be a constant zero"
    if dtype != _Type.FLOAT4E2M1 and not _is_weight(scale):
        yield "its scale must be constant"
    if data.shape is None or scale.shape is None or dtype is None:
        return
    if block := node.attributes.get_int("block_size", 0):
        if block not in _BLOCK_SIZES.get(dtype, ()):
            yield f"{dtype} has no blocks of {block}"
        if not isinstance(length := data.shape[node.attributes.get_int("axis", 1)], int) or length % block:
            yield f"blocks of {block} do not divide its axis of {length}"
    elif scale.shape.is_static() and math.prod(scale.shape.numpy()) > 1 and not _is_weight(data):
        yield "an activation may have only one scale"
    if dtype == _Type.INT4 and not _is_weight(data):
        yield "INT4 is for weights only"
    if dtype in _FOUR_BITS and isinstance(last := data.shape[-1], int) and last % 2:
        yield "four-bit data needs an even last axis"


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
