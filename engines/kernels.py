"""Counts the matrix arithmetic that really runs, from ONNX Runtime's trace of one request."""

import math
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from taktd.engines.backends.cpu import CpuBackend
from taktd.engines.bundle.manifest import Kernel, Stage
from taktd.engines.bundle.policy_spec import PolicySpec
from taktd.engines.policy.pipeline import Policy
from taktd.engines.verify.cases import Case

_FLOAT_PRODUCTS = ("MatMul", "FusedMatMul", "Gemm", "FusedGemm")
_INTEGER_PRODUCTS = ("DynamicQuantizeMatMul", "MatMulIntegerToFloat", "MatMulInteger")
_ATTENTION = ("MultiHeadAttention", "Attention")


def trace_kernels(spec: PolicySpec, stages: Sequence[Stage], folder: Path, case: Case) -> list[Kernel]:
    """The trace is of the graphs as ONNX Runtime has optimised them, not of the files."""
    with tempfile.TemporaryDirectory() as scratch:
        backend = CpuBackend(trace_folder=Path(scratch))
        sessions = [(stage, backend.load(folder / stage.file)) for stage in stages]
        Policy(spec, sessions, folder).predict(case.observation, case.noise)
        traces = {stage.name: session.end_trace() for stage, session in sessions}
    kernels = []
    for stage, trace in traces.items():
        calls = Counter(call["op_name"] for call in trace)
        for operator, count in calls.items():
            operations = sum(_operations(call) for call in trace if call["op_name"] == operator)
            precision = "int8" if operator in _INTEGER_PRODUCTS else "fp32"
            if operations:
                kernels.append(
                    Kernel(stage=stage, operator=operator, precision=precision, calls=count, operations=operations)
                )
    return kernels


def _operations(call: dict[str, Any]) -> int:
    """A multiply-add counts as two. Element-wise work counts as none."""
    inputs, outputs = (
        [next(iter(tensor.values())) for tensor in call[side]] for side in ("input_type_shape", "output_type_shape")
    )
    if call["op_name"] in _FLOAT_PRODUCTS + _INTEGER_PRODUCTS:
        depth = inputs[0][-1]
    elif call["op_name"] in _ATTENTION:
        depth = 2 * inputs[1][1]  # Scores, then the weighted sum, each over all keys.
    elif call["op_name"] == "Conv":
        depth = math.prod(inputs[1][1:])
    else:
        return 0
    return int(2 * depth * math.prod(outputs[0]))
