"""ONNX Runtime on the CPU, for the CPU's own variant of a model or to imitate a GPU's."""

import functools
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnxruntime

from taktd.engines.arrays import Array, Shape
from taktd.engines.backends.base import Backend, BackendOptions
from taktd.engines.backends.executor import HostExecutor, LoadedStage
from taktd.engines.backends.native.library import KernelLibrary, best_library
from taktd.engines.backends.registry import has_variant_for, variant_for
from taktd.engines.bundle.manifest import EMULATION, Stage, Variant
from taktd.engines.bundle.plan import ExecutionPlan, MapViews
from taktd.engines.bundle.scratch import scratch_folder
from taktd.engines.bundle.store import Bundle
from taktd.engines.errors import BundleError, InferenceError
from taktd.engines.progress import Progress

if TYPE_CHECKING:
    from taktd.engines.backends.native.fusion import FusedGraph

# ONNX Runtime's errors reach the user as exceptions; its log would only repeat them.
LOG_FATAL_ONLY = 4
ONNX_RUNTIME_KERNELS = "onnxruntime"


class CpuSession:
    """One graph in ONNX Runtime: as it was saved, or with a library's native kernels wherever they fit."""

    def __init__(self, path: Path, options: onnxruntime.SessionOptions, library: KernelLibrary | None = None) -> None:
        self._path = path
        try:
            fused = library and _with_native_kernels(path, options, library)
            model = fused.model if fused else path
            self._session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        except Exception as cause:  # ONNX Runtime's exceptions have no base class of their own.
            raise BundleError(f"ONNX Runtime {onnxruntime.__version__} cannot load {path}: {cause}") from cause
        self.instruction_set = library.instruction_set if library and fused else None
        """That of its native kernels, if it has any."""
        self._weights = fused.weights if fused else {}
        given = [item for item in self._session.get_inputs() if item.name not in self._weights]
        self.inputs: Mapping[str, Shape] = shapes_of(given)
        self.outputs: Mapping[str, Shape] = shapes_of(self._session.get_outputs())

    def run(self, tensors: Mapping[str, Array]) -> dict[str, Array]:
        try:
            results = self._session.run(None, {name: tensors[name] for name in self.inputs} | self._weights)
        except Exception as cause:
            raise InferenceError(f"{self._path.name} failed: {cause}") from cause
        return dict(zip(self.outputs, results, strict=True))

    def end_trace(self) -> list[dict[str, Any]]:
        """Stop tracing, and return the operator and tensor shapes of each kernel call so far."""
        events = json.loads(Path(self._session.end_profiling()).read_bytes())
        return [event["args"] for event in events if event["cat"] == "Node" and event["name"].endswith("_kernel_time")]


class CpuBackend(Backend):
    """The backend that runs a bundle's CPU variant."""

    name = "cpu"

    def __init__(
        self, threads: int | None = None, *, native_kernels: bool = True, trace_folder: Path | None = None
    ) -> None:
        self._native_kernels, self.has_loaded_native_kernels = native_kernels, False
        self._threads = threads or _default_threads()
        self._trace_folder = trace_folder

    @classmethod
    def open(cls, options: BackendOptions, gpu_index: int) -> Backend:
        return cls(options.threads, native_kernels=options.native_kernels)

    def suited_to(self, bundle: Bundle) -> Backend:
        if self.emulates != has_variant_for(bundle, "cpu") or (self.emulates and has_variant_for(bundle, EMULATION)):
            return self
        return (CpuBackend if self.emulates else EmulatingBackend)(self._threads, native_kernels=self._native_kernels)

    def load(self, stages: Sequence[Stage], folder: Path, plan: ExecutionPlan, progress: Progress) -> HostExecutor:
        lanes = self.lanes_by_role(plan)
        loaded = [
            LoadedStage(stage, self.session(folder / stage.file, lanes.get(stage.role, 1), self._library_for(stage)))
            for stage in stages
        ]
        executor = HostExecutor(loaded, plan, max(lanes.values(), default=1))
        executor.cpu_kernels = next(filter(None, (each.graph.instruction_set for each in loaded)), ONNX_RUNTIME_KERNELS)
        self.has_loaded_native_kernels |= executor.cpu_kernels != ONNX_RUNTIME_KERNELS
        return executor

    def lanes_by_role(self, plan: ExecutionPlan) -> dict[str, int]:
        """How many of a request's views to encode at the same time.

        Threads that share an operator wait for the slowest after each one. With a view each, they never wait.
        """
        threads = self._threads or os.cpu_count() or 1
        views = {part.role: part.required_views for part in plan.parts if isinstance(part, MapViews)}
        return {role: threads if count and count % threads == 0 else 1 for role, count in views.items()}

    def session(self, path: Path, lanes: int = 1, library: KernelLibrary | None = None) -> CpuSession:
        """Load one graph. It may be run from `lanes` threads at once."""
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self._threads if lanes == 1 else 1
        options.log_severity_level = LOG_FATAL_ONLY
        # Each graph has its own threads. Left spinning, they would slow the next graph and burn power when idle.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        _register_shared_arena()
        options.add_session_config_entry("session.use_env_allocators", "1")
        options.enable_mem_pattern = False
        if self._trace_folder is not None:
            options.enable_profiling = True
            options.profile_file_prefix = str(self._trace_folder / path.stem)
        return CpuSession(path, options, library)

    def _library_for(self, stage: Stage) -> KernelLibrary | None:
        """Float32 graphs stay with ONNX Runtime: they are what the others are judged by."""
        wanted = self._native_kernels and not self.emulates and stage.file.startswith("int8/")
        return library if wanted and isinstance(library := best_library(), KernelLibrary) else None


class EmulatingBackend(CpuBackend):
    """The backend that runs a GPU's variant on the CPU, with its rounding, to judge its accuracy."""

    emulates = True

    def variant_of(self, bundle: Bundle) -> Variant:
        return variant_for(bundle, EMULATION)

    def session(self, path: Path, lanes: int = 1, library: KernelLibrary | None = None) -> CpuSession:
        from taktd.engines.graph.builder import Graph  # Late: a daemon on a CPU needs no onnx-ir.
        from taktd.engines.graph.emulation import emulate

        graph = Graph.load(path)
        emulate(graph)
        try:
            # The weights stay mapped after their file is gone.
            with scratch_folder() as scratch:
                graph.save(Path(scratch, path.name))
                graph.release()
                return super().session(Path(scratch, path.name), lanes)
        except OSError as cause:
            raise BundleError(f"cannot emulate {path}: {cause}. TMPDIR needs room for its float32 weights.") from cause


def _with_native_kernels(
    path: Path, options: onnxruntime.SessionOptions, library: KernelLibrary
) -> "FusedGraph | None":
    from taktd.engines.backends.native.fusion import fuse  # Late: a float32 model needs no onnx.

    if fused := fuse(path, library):
        options.register_custom_ops_library(str(library.path))
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(path.parent))
    return fused


@functools.cache
def _register_shared_arena() -> None:
    """With an arena each, the stages would all keep the most that they ever needed."""
    arena = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR
    memory = onnxruntime.OrtMemoryInfo("Cpu", arena, 0, onnxruntime.OrtMemType.DEFAULT)
    onnxruntime.create_and_register_allocator(memory, onnxruntime.OrtArenaCfg({}))


def _default_threads() -> int:
    """0 lets ONNX Runtime take one per physical core, but it would ignore taskset and systemd's CPUAffinity."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 0
    return allowed if allowed < (os.cpu_count() or 0) else 0


def shapes_of(arguments: list[Any]) -> dict[str, Shape]:
    return {item.name: tuple(size if isinstance(size, int) else None for size in item.shape) for item in arguments}
