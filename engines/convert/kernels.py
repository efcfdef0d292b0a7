"""Counts a request's matrix arithmetic: on the CPU from ONNX Runtime's trace, for a GPU from the graphs."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir

from taktd.engines.backends.cpu import CpuBackend
from taktd.engines.backends.executor import HostGraph, LoadedStage
from taktd.engines.bundle.manifest import Kernel, Stage
from taktd.engines.bundle.scratch import scratch_folder
from taktd.engines.graph.builder import Graph, Value, only_consumer
from taktd.engines.graph.inference import infer_types

_FLOAT_PRODUCTS = ("MatMul", "FusedMatMul", "Gemm", "FusedGemm")
_INTEGER_PRODUCTS = ("DynamicQuantizeMatMul", "MatMulIntegerToFloat", "MatMulInteger")
_INTEGER_CONVOLUTION = "QLinearConv"
_ATTENTION = ("MultiHeadAttention", "Attention")
_FORMATS = {
    ir.DataType.FLOAT: "fp32",
    ir.DataType.FLOAT16: "fp16",
    ir.DataType.BFLOAT16: "bf16",
    ir.DataType.INT8: "int8",
    ir.DataType.FLOAT8E4M3FN: "fp8",
    ir.DataType.INT4: "int4",
    ir.DataType.FLOAT4E2M1: "nvfp4",
}


def trace_kernels(
    stages: Sequence[Stage], folder: Path, run: Callable[[Sequence[LoadedStage[HostGraph]]], object]
) -> list[Kernel]:
    """The trace is of the graphs as ONNX Runtime has optimised them, not of the files."""
    with scratch_folder() as scratch:
        backend = CpuBackend(trace_folder=scratch)
        sessions = [LoadedStage(stage, backend.session(folder / stage.file)) for stage in stages]
        run(sessions)
        traces = {loaded.stage: loaded.graph.end_trace() for loaded in sessions}
    kernels = []
    for stage, trace in traces.items():
        calls = Counter(call["op_name"] for call in trace)
        for operator, count in calls.items():
            operations = sum(_operations(call) for call in trace if call["op_name"] == operator)
            if operator == _INTEGER_CONVOLUTION:
                operations = count * _mean_convolution(Graph.load(folder / stage.file))
            precision = "int8" if operator in (*_INTEGER_PRODUCTS, _INTEGER_CONVOLUTION) else "fp32"
            if operations:
                kernels.append(
                    Kernel(stage=stage.name, operator=operator, precision=precision, calls=count, operations=operations)
                )
    return kernels


def written_kernels(stages: Sequence[Stage], folder: Path, runs_per_request: Callable[[str], int]) -> list[Kernel]:
    """What the graphs ask for, by the format of each product's weights. The GPU's builder picks the kernels."""
    calls: Counter[tuple[str, str, str]] = Counter()
    operations: Counter[tuple[str, str, str]] = Counter()
    for stage in (stage for stage in stages if not stage.is_plan):
        graph, runs = Graph.load(folder / stage.file), runs_per_request(stage.role)
        infer_types(graph)
        for node in graph.ir:
            if count := written_operations(node):
                key = stage.name, node.op_type, _weight_format(node)
                calls[key] += runs
                operations[key] += runs * count
    return [
        Kernel(stage=key[0], operator=key[1], precision=key[2], calls=calls[key], operations=count)
        for key, count in operations.items()
    ]


def _mean_convolution(graph: Graph) -> int:
    """The trace leaves out the shape of weights that have been packed."""
    infer_types(graph)
    counts = [written_operations(node) for node in graph.ir if node.op_type == _INTEGER_CONVOLUTION]
    return sum(counts) // len(counts)


def _weight_format(product: ir.Node) -> str:
    weight: Value | None = product.inputs[1]
    assert weight is not None
    dtype = weight.dtype
    while weight and (source := weight.producer()) and source.op_type in ("Cast", "Transpose", "DequantizeLinear"):
        weight = source.inputs[0]
        if weight and source.op_type == "DequantizeLinear":
            dtype = weight.dtype
            break
        if weight and weight.dtype == ir.DataType.FLOAT16 and _is_rounded_at_once(product):
            dtype = weight.dtype
    return _FORMATS.get(dtype or ir.DataType.UNDEFINED, "other")


def _is_rounded_at_once(product: ir.Node) -> bool:
    """With casts up before it, that is how a product of halves asks for a float32 sum."""
    cast = only_consumer(product.outputs[0])
    return cast is not None and cast.op_type == "Cast" and cast.outputs[0].dtype == ir.DataType.FLOAT16


def written_operations(node: ir.Node) -> int:
    if node.op_type not in ("MatMul", "Gemm", "Conv", _INTEGER_CONVOLUTION):
        return 0
    weight = node.inputs[3 if node.op_type == _INTEGER_CONVOLUTION else 1]
    shapes = [value.shape if value else None for value in (node.inputs[0], weight, node.outputs[0])]
    known = [list(shape.numpy()) for shape in shapes if shape is not None and shape.is_static()]
    return (
        _product_operations(node.op_type.removeprefix("QLinear"), known[:2], known[2])
        if len(known) == len(shapes)
        else 0
    )


def _operations(call: dict[str, Any]) -> int:
    inputs, outputs = (
        [next(iter(tensor.values())) for tensor in call[side]] for side in ("input_type_shape", "output_type_shape")
    )
    return _product_operations(call["op_name"], inputs, outputs[0])


def _product_operations(operator: str, inputs: list[list[int]], output: list[int]) -> int:
    """A multiply-add counts as two. Element-wise work counts as none."""
    if operator in _FLOAT_PRODUCTS + _INTEGER_PRODUCTS:
        depth = inputs[0][-1]
    elif operator in _ATTENTION:
        depth = 2 * inputs[1][1]  # Scores, then the weighted sum, each over all keys.
    elif operator in ("Conv", "FusedConv"):
        depth = math.prod(inputs[1][1:])
    else:
        return 0
    return int(2 * depth * math.prod(output))
