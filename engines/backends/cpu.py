"""ONNX Runtime on the CPU."""

import functools
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnxruntime

from taktd.engines.arrays import Array, Shape
from taktd.engines.backends.base import Backend
from taktd.engines.background.network import HostNetwork
from taktd.engines.bundle.manifest import EMULATION, Stage
from taktd.engines.bundle.store import Bundle
from taktd.engines.errors import BundleError, InferenceError
from taktd.engines.kinds.policy.host import HostRunner
from taktd.engines.kinds.policy.spec import PolicySpec
from taktd.engines.progress import Progress

# ONNX Runtime's errors reach the user as exceptions; its log would only repeat them.
LOG_FATAL_ONLY = 4


class CpuSession:
    def __init__(self, path: Path, options: onnxruntime.SessionOptions) -> None:
        self._path = path
        try:
            self._session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        except Exception as cause:  # ONNX Runtime's exceptions have no base class of their own.
            raise BundleError(f"ONNX Runtime {onnxruntime.__version__} cannot load {path}: {cause}") from cause
        self.inputs: Mapping[str, Shape] = shapes_of(self._session.get_inputs())
        self.outputs: Mapping[str, Shape] = shapes_of(self._session.get_outputs())

    def run(self, tensors: Mapping[str, Array]) -> dict[str, Array]:
        try:
            results = self._session.run(None, {name: tensors[name] for name in self.inputs})
        except Exception as cause:
            raise InferenceError(f"{self._path.name} failed: {cause}") from cause
        return dict(zip(self.outputs, results, strict=True))

    def end_trace(self) -> list[dict[str, Any]]:
        """Stop tracing, and return the operator and tensor shapes of each kernel call so far."""
        events = json.loads(Path(self._session.end_profiling()).read_bytes())
        return [event["args"] for event in events if event["cat"] == "Node" and event["name"].endswith("_kernel_time")]


class CpuBackend(Backend):
    name = "cpu"

    def __init__(self, threads: int | None = None, *, trace_folder: Path | None = None) -> None:
        self._threads = threads or _default_threads()
        self._trace_folder = trace_folder

    def suited_to(self, bundle: Bundle) -> Backend:
        if self.emulates != bundle.has_variant_for("cpu") or (self.emulates and bundle.has_variant_for(EMULATION)):
            return self
        from taktd.engines.backends.emulation import EmulatingBackend

        return CpuBackend(self._threads) if self.emulates else EmulatingBackend(self._threads)

    def runner(self, spec: PolicySpec, stages: Sequence[Stage], folder: Path, progress: Progress) -> HostRunner:
        lanes = self.lanes_for(sum(camera.required for camera in spec.cameras))
        loaded = [(stage, self.load(folder / stage.file, lanes if stage.role == "camera" else 1)) for stage in stages]
        return HostRunner(spec, loaded, lanes)

    def network(self, stages: Sequence[Stage], folder: Path, progress: Progress) -> HostNetwork:
        return HostNetwork([(stage, self.load(folder / stage.file)) for stage in stages])

    def lanes_for(self, frames: int) -> int:
        """How many of a request's frames to encode at the same time.

        Threads that share an operator wait for the slowest after each one. With a frame each, they never wait.
        """
        threads = self._threads or os.cpu_count() or 1
        return threads if frames and frames % threads == 0 else 1

    def load(self, path: Path, lanes: int = 1) -> CpuSession:
        """The session may be run from `lanes` threads at once."""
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
        return CpuSession(path, options)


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
