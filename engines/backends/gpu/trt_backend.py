"""TensorRT 10.3 to 11. A whole request is one CUDA graph."""

import logging
import platform
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tensorrt as trt

from taktd.engines.backends.gpu.backend import GpuBackend
from taktd.engines.backends.gpu.capture import GraphUse
from taktd.engines.backends.gpu.device import Device
from taktd.engines.backends.gpu.driver import CudaCallError, Gpu
from taktd.engines.backends.gpu.pycuda_device import PyCudaDevice
from taktd.engines.backends.gpu.trt_build import PlanStore
from taktd.engines.backends.gpu.trt_engine import TensorRtEngine
from taktd.engines.backends.gpu.trt_log import LOGGER
from taktd.engines.bundle.manifest import PlanTarget, Stage, Variant
from taktd.engines.bundle.store import Bundle
from taktd.engines.errors import BackendError, FormatError
from taktd.engines.graph.tensorrt_rules import FIRST_WITH_FP4, NEWEST, OLDEST
from taktd.engines.progress import Progress

_log = logging.getLogger("taktd")

_REBUILD = (
    "Build it again on this device, with `trtexec --onnx=MODEL.onnx --saveEngine=MODEL.plan`, and convert that. "
    "A bundle that is made from the ONNX file instead builds itself on any device"
)


class TensorRtBackend(GpuBackend):
    name = "tensorrt"
    captures_requests = True

    def __init__(self, gpu: Gpu, cuda_graphs: bool = True, *, must_keep_plans: bool = False) -> None:
        super().__init__(gpu, cuda_graphs)
        self._version = tuple(map(int, re.findall(r"\d+", trt.__version__)[:2]))
        if self._version < OLDEST or self._version[0] > NEWEST[0]:
            raise BackendError(
                f"TensorRT {trt.__version__} is installed, and taktd needs 10.3 to 11. On a Jetson, install JetPack "
                "6.1 or later; elsewhere, run: pip install 'tensorrt>=10.3,<12'"
            )
        self._runtime: Any = None
        self._start_runtime()
        self._runtime = None  # That was a trial. The real one belongs in the thread that has the context.
        self._plans = PlanStore(gpu, must_keep_plans)
        self.target = PlanTarget(
            gpu=gpu.name, architecture=gpu.architecture, machine=platform.machine(), tensorrt=trt.__version__
        )

    def variant_of(self, bundle: Bundle) -> Variant:
        variant = super().variant_of(bundle)
        if variant.precision == "nvfp4" and self._version < FIRST_WITH_FP4:
            raise FormatError(f"{bundle.folder} is nvfp4, which needs TensorRT 10.8 or later, not {trt.__version__}.")
        if variant.built_for and _compatibility(variant.built_for) != _compatibility(self.target):
            raise FormatError(
                f"{bundle.folder} holds a plan for {_described(variant.built_for)}, and this is "
                f"{_described(self.target)}. {_REBUILD}: taktd build {shlex.quote(str(bundle.folder))}"
            )
        return variant

    def open_plan(self, path: Path) -> TensorRtEngine:
        """A plan that someone else has built."""
        try:
            return self._deserialize(path.name, memoryview(path.read_bytes()))
        except CudaCallError as cause:
            if cause.is_out_of_memory:
                raise
            raise FormatError(f"{path} does not load on {_described(self.target)}. {cause} {_REBUILD}.") from cause

    def _open_device(self) -> Device:
        return PyCudaDevice(self.gpu.index)

    def _load_engines(self, paths: Mapping[Stage, Path], graphs: GraphUse, progress: Progress) -> list[TensorRtEngine]:
        engines = [
            self.open_plan(path) if stage.is_plan else self._open_graph(stage.name, path, progress)
            for stage, path in paths.items()
        ]
        # The stages run one after another on one stream, so they can share their scratch memory.
        scratch = self.device.allocate(max(engine.scratch_bytes for engine in engines))
        self._owned.callback(self.device.free, scratch)
        for engine in engines:
            engine.scratch_address = scratch
        return engines

    def _open_graph(self, name: str, path: Path, progress: Progress) -> TensorRtEngine:
        try:
            return self._deserialize(name, self._plans.plan_for(name, path, progress))
        except _PlanRefusedError as cause:
            if cause.is_out_of_memory:
                raise
            _log.warning("%s Building it again.", cause)
        return self._deserialize(name, self._plans.plan_for(name, path, progress, rebuild=True))

    def _deserialize(self, name: str, plan: memoryview) -> TensorRtEngine:
        stream_handle = self.device.stream_handle
        if self._runtime is None:
            self._start_runtime()
            self._owned.callback(setattr, self, "_runtime", None)  # It must outlive its engines.
        engine = TensorRtEngine(name, self._runtime.deserialize_cuda_engine(plan), stream_handle)
        if engine.engine is None:
            raise _PlanRefusedError(
                f"TensorRT refuses the plan of {name}: {LOGGER.take_errors() or 'no reason given.'}"
            )
        self._owned.callback(engine.close)
        engine.read_tensors()
        return engine

    def _start_runtime(self) -> None:
        """A runtime that has logged an error looks like any other, and crashes when it is used."""
        LOGGER.take_errors()
        try:
            runtime, problem = trt.Runtime(LOGGER), LOGGER.take_errors()
        except TypeError as cause:  # How the bindings report a constructor that failed.
            runtime, problem = None, LOGGER.take_errors() or str(cause)
        if problem:
            cuda = self.gpu.cuda_version[0]
            raise BackendError(
                f"TensorRT {trt.__version__} cannot start: {problem} The driver supports CUDA {cuda}: update it, "
                f"or install the TensorRT that matches it with: pip install tensorrt-cu{cuda}"
            )
        if not trt.init_libnvinfer_plugins(LOGGER, ""):
            _log.warning("TensorRT's own plugins did not load: %s", LOGGER.take_errors())
        self._runtime = runtime


class _PlanRefusedError(CudaCallError):
    """As opposed to a build that failed, which would fail again."""


def _compatibility(target: PlanTarget) -> tuple[str, ...]:
    return target.architecture, target.machine, *target.tensorrt.split(".")[:3]


def _described(target: PlanTarget) -> str:
    return f"{target.gpu} ({target.architecture}, {target.machine}) with TensorRT {target.tensorrt}"
