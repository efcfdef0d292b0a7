"""What the backends for TensorRT and TensorRT-RTX share. A whole request is one CUDA graph."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from taktd.engines.backends.base import BackendOptions
from taktd.engines.backends.cuda.backend import GpuBackend
from taktd.engines.backends.cuda.device import Device, DriverDevice
from taktd.engines.backends.cuda.driver import CudaCallError, Gpu, GraphUse
from taktd.engines.backends.tensorrt.building import PlanStore
from taktd.engines.backends.tensorrt.engine import Library, TensorRtEngine
from taktd.engines.bundle.manifest import Stage
from taktd.engines.errors import BackendError
from taktd.engines.progress import Progress

_log = logging.getLogger("taktd")


class PlanRefusedError(CudaCallError):
    """A plan that does not load, as opposed to a build that failed and would fail again."""


@dataclass(frozen=True)
class Fusion:
    """The count of a stage's attentions and of its fused kernels. A plan that someone else built may say neither."""

    softmax_nodes: int | None
    fused_attention_kernels: int | None


class PlanBackend(GpuBackend):
    """A backend that builds a TensorRT plan for each stage, and caches it."""

    captures_requests = True

    def __init__(self, gpu: Gpu, options: BackendOptions, library: Library, plans: PlanStore, driver_fix: str) -> None:
        """`driver_fix` says what to do if the library does not start."""
        super().__init__(gpu, options)
        self.library, self._trt, self._plans, self._driver_fix = library, library.trt, plans, driver_fix
        self._engines: dict[Path, TensorRtEngine] = {}
        self._runtime: Any = None
        self._start_runtime()
        self._runtime = None  # That was a trial. The real one belongs in the thread that has the context.

    def fusion_of(self, stage: Stage, folder: Path) -> Fusion:
        """For a stage that it has loaded."""
        path, softmaxes = folder / stage.file, None
        if not stage.is_plan:
            softmaxes = sum(node.op_type in ("Softmax", "Attention") for node in ir.load(path).graph.all_nodes())
        with self.device.guarded():
            return Fusion(softmaxes, self._engines[path].count_fused_attention())

    def discard_plans(self) -> None:
        self._plans.discard()

    def _open_device(self) -> Device:
        try:
            from taktd.engines.backends.cuda.pycuda_device import PyCudaDevice
        except (ImportError, OSError) as cause:  # It is compiled on installation, so it may be missing or stale.
            _log.info("the GPU is driven through cuda-bindings, since PyCUDA does not import: %s", cause)
            return DriverDevice(self.gpu.index)
        return PyCudaDevice(self.gpu.index)

    def _load_engines(self, paths: Mapping[Stage, Path], graphs: GraphUse, progress: Progress) -> list[TensorRtEngine]:
        # All are built before any is loaded, which would take memory from the builder.
        entries = {
            stage: self._plans.prepare(stage.name, path, progress) for stage, path in paths.items() if not stage.is_plan
        }
        engines = [self._open_stage(stage.name, path, entries.get(stage), progress) for stage, path in paths.items()]
        self._engines.update(zip(paths.values(), engines, strict=True))
        # The stages run one after another on one stream, so they can share their scratch memory.
        scratch = self.device.allocate(max(engine.scratch_bytes for engine in engines))
        self._owned.callback(self.device.free, scratch)
        for engine in engines:
            engine.scratch_address = scratch
        return engines

    def _open_stage(self, name: str, path: Path, entry: Path | None, progress: Progress) -> TensorRtEngine:
        """`entry` is the place of its plan in the cache."""
        assert entry is not None, "only TensorRT takes a plan that someone else has built"
        try:
            if plan := self._plans.take(entry):
                return self._deserialize(name, plan, entry)
        except PlanRefusedError as cause:
            if cause.is_out_of_memory:
                raise
            _log.warning("%s Building it again.", cause)
        return self._deserialize(name, self._plans.rebuild(name, path, entry, progress), entry)

    def _deserialize(self, name: str, plan: memoryview, entry: Path | None) -> TensorRtEngine:
        stream_handle = self.device.stream_handle
        if self._runtime is None:
            self._start_runtime()
            self._owned.callback(setattr, self, "_runtime", None)  # It must outlive its engines.
        engine = self._new_engine(name, plan, entry, stream_handle)
        if engine.engine is None:
            raise PlanRefusedError(
                f"{self.library.title} refuses the plan of {name}: {self.library.take_errors() or 'no reason given.'}"
            )
        self._owned.callback(engine.close)
        engine.prepare()
        return engine

    def _new_engine(self, name: str, plan: memoryview, entry: Path | None, stream_handle: int) -> TensorRtEngine:
        return TensorRtEngine(self.library, name, self._runtime.deserialize_cuda_engine(plan), stream_handle)

    def _start_runtime(self) -> None:
        """A runtime that has logged an error looks like any other, and crashes when it is used."""
        library = self.library
        library.take_errors()
        try:
            runtime, problem = self._trt.Runtime(library.logger), library.take_errors()
        except TypeError as cause:  # How the bindings report a constructor that failed.
            runtime, problem = None, library.take_errors() or str(cause)
        if problem:
            raise BackendError(f"{library} cannot start: {problem} {self._driver_fix}")
        self._runtime = runtime
