"""TensorRT-RTX's builder, for a GPU that need not be in this machine."""

import importlib.util
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import cache
from pathlib import Path
from typing import Any, Literal

from taktd.engines.convert.compiler.listing import CompiledKernel, kernels_in
from taktd.engines.errors import BackendError, BundleError

Architecture = Literal["sm86", "sm89", "sm120"]

# What the builder logs when it finds no driver, before it goes on without one.
_NO_DRIVER = "cudaError 35"
_INSTALL = f"Run: {sys.executable} -m pip install 'taktd[rtx]'"
_VARYING_SIZES = (1, 2, 4096)


def is_installed() -> bool:
    return importlib.util.find_spec("tensorrt_rtx") is not None


class Compiler:
    """It builds in a process of its own, so that a crash is an error, and its logger is not a backend's."""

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
