"""TensorRT-RTX's builder, for a GPU that need not be in this machine.

A plan's kernels are read from the builder's verbose log. Without a GPU, nothing else lists them.
"""

import importlib.util
import math
import multiprocessing
import re
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

from taktd.engines.errors import BackendError, BundleError

Architecture = Literal["sm86", "sm89", "sm120"]

# What the builder logs when it finds no driver, before it goes on without one.
_NO_DRIVER = "cudaError 35"
_INSTALL = f"Run: {sys.executable} -m pip install 'taktd[rtx]'"
_VARYING_SIZES = (1, 2, 4096)
_LAYER = re.compile(r"^Name: (.*?), LayerType: (\w+),(.*?)Outputs:(.*)$", re.MULTILINE)
_TENSOR = re.compile(r"Dimensions: \[([-\d,]*)\].*?Datatype: (\w+)")
_NODE = re.compile(r"\[ONNX Layer: (.*?)\](?=[\x1e\x1f]|$)")
_LAUNCHES_NOTHING = ("NoOp", "shape_call", "signal", "wait")
_BITS = {"Double": 64, "Int64": 64, "Float": 32, "Int32": 32, "Half": 16, "BFloat16": 16, "Int4": 4, "FP4E2M1": 4}
# NVFP4 comes first, since its scales are FP8.
_NARROW_FORMATS = {"FP4E2M1": "nvfp4", "FP8": "fp8", "Int8": "int8"}


class KernelTensor(NamedTuple):
    """The size and type of a tensor that a kernel reads or writes."""

    elements: int
    dtype: str


@dataclass(frozen=True)
class CompiledKernel:
    """One GPU kernel of a plan, as the builder's log lists it."""

    name: str
    is_generated: bool
    """Made by the compiler for element-wise work and reductions, as opposed to a product or a convolution."""
    reads: tuple[KernelTensor, ...]
    writes: tuple[KernelTensor, ...]
    nodes: frozenset[str]
    """The ONNX nodes that it does some of."""

    @property
    def is_fused_attention(self) -> bool:
        return "_mha" in self.name

    @property
    def traffic_bytes(self) -> float:
        """The bytes that it moves: each tensor once, less a table's unread rows. Caches are ignored."""
        looks_up = self.is_generated and "Gath" in self.name
        most = max((tensor.elements for tensor in self.writes), default=0) if looks_up else math.inf
        return sum(min(elements, most) * _BITS.get(dtype, 8) / 8 for elements, dtype in (*self.reads, *self.writes))

    @property
    def number_format(self) -> str:
        """The format of its products. Both operands must arrive in it, except that INT4 is for weights alone."""
        operands = Counter(dtype for elements, dtype in self.reads if elements > 1)
        for dtype, name in _NARROW_FORMATS.items():
            if operands[dtype] > 1 and not self.is_generated:
                return name
        if operands["Int4"] and not self.is_generated:
            return "int4"
        if operands["BFloat16"] > 1:
            return "bf16"
        return "fp16" if sum(operands[dtype] for dtype in ("Half", *_NARROW_FORMATS)) > 1 else "fp32"


def kernels_in(log: str) -> list[CompiledKernel]:
    return [
        CompiledKernel(name, kind == "kgen", _tensors_in(reads), _tensors_in(rest), frozenset(_NODE.findall(rest)))
        for name, kind, reads, rest in _LAYER.findall(log)
        if kind not in _LAUNCHES_NOTHING
    ]


def _tensors_in(text: str) -> tuple[KernelTensor, ...]:
    """The tensors that a part of the log lists. An axis that varies counts as one."""
    return tuple(
        KernelTensor(math.prod(abs(int(size)) for size in shape.split(",") if size), dtype)
        for shape, dtype in _TENSOR.findall(text)
    )


def is_installed() -> bool:
    return importlib.util.find_spec("tensorrt_rtx") is not None


class Compiler:
    """TensorRT-RTX's builder in a process of its own, so that a crash is an error and its logger is no backend's."""

    def __init__(self) -> None:
        if not is_installed():
            raise BackendError(f"compiling for a GPU needs TensorRT-RTX. {_INSTALL}")
        self._process: ProcessPoolExecutor | None = None

    def version(self) -> str:
        return self._started().submit(_version).result()

    def kernels(self, graph: Path, architecture: Architecture) -> list[CompiledKernel]:
        try:
            return self._started().submit(_compile, graph, architecture).result()
        except BrokenProcessPool as cause:
            self.close()
            raise BundleError(f"TensorRT-RTX crashed or ran out of memory on {graph}") from cause

    def close(self) -> None:
        if self._process:
            self._process.shutdown(cancel_futures=True)
        self._process = None

    def _started(self) -> ProcessPoolExecutor:
        self._process = self._process or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        return self._process


@cache
def _library() -> tuple[Any, Any]:
    try:
        import tensorrt_rtx as trt
    except (ImportError, OSError) as cause:
        raise BackendError(f"cannot import tensorrt_rtx ({cause}). {_INSTALL}") from cause

    class Log(trt.ILogger):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.lines: list[str] = []
            self.errors: list[str] = []

        def log(self, severity: Any, msg: str) -> None:
            self.lines.append(msg)
            if int(severity) <= int(trt.ILogger.Severity.ERROR) and _NO_DRIVER not in msg:
                self.errors.append(" ".join(msg.split()))

    return trt, Log()


def _version() -> str:
    return str(_library()[0].__version__)


def _compile(graph: Path, architecture: Architecture) -> list[CompiledKernel]:
    trt, log = _library()
    log.lines, log.errors = [], []
    builder = trt.Builder(log)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, log)
    if not parser.parse_from_file(str(graph)):
        reasons = "; ".join(str(parser.get_error(index)) for index in range(parser.num_errors))
        raise BundleError(f"TensorRT-RTX cannot read {graph}: {reasons or ' '.join(log.errors)}")
    config = builder.create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)
    config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
    config.num_compute_capabilities = 1
    config.set_compute_capability(getattr(trt.ComputeCapability, architecture.upper()), 0)
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    if varying := [tensor for tensor in inputs if -1 in tuple(tensor.shape)]:
        profile = builder.create_optimization_profile()
        for tensor in varying:
            shapes = ([size if length == -1 else length for length in tensor.shape] for size in _VARYING_SIZES)
            profile.set_shape(tensor.name, *shapes)
        config.add_optimization_profile(profile)
    if builder.build_serialized_network(network, config) is None:
        raise BundleError(f"TensorRT-RTX cannot build {graph} for {architecture}: {' '.join(log.errors[-2:])}")
    return kernels_in("\n".join(log.lines))
