"""From an ONNX graph to a plan for this GPU, built once and then found in the cache."""

import logging
import platform
import signal
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from taktd.engines.backends.cuda.driver import CudaCallError, Gpu
from taktd.engines.backends.cuda.executor import MAX_FRAME_PIXELS
from taktd.engines.backends.cuda.memory import available_bytes
from taktd.engines.backends.tensorrt import plan_cache
from taktd.engines.backends.tensorrt.engine import Library
from taktd.engines.errors import BuildError, BundleError, CacheError
from taktd.engines.progress import Activity, Progress

_log = logging.getLogger("taktd")

# The least, the usual and the most, for the only input whose shape may vary.
_SHAPE_RANGES = {"frame_pixels": ((1, 3), (480 * 640, 3), (MAX_FRAME_PIXELS, 3))}
# Part of each plan's key: change it with the builder's settings.
_SETTINGS = "strongly typed, no TF32, detailed"
_PROGRESS_PERIOD_S = 5.0


class PlanStore(ABC):
    """One backend's part of the cache."""

    def __init__(self, library: Library, gpu: Gpu, must_keep: bool) -> None:
        """With `must_keep`, a cache that cannot be written is an error instead of a warning."""
        self._library, self._trt, self._gpu = library, library.trt, gpu
        self._folder, self._must_keep = plan_cache.cache_folder(), must_keep
        self._target = (str(library), gpu.name, gpu.architecture, platform.machine())
        self._keys = {plan_cache.key_of(self._target)}
        """Of the entries that it has used. The first is that of what all builds share."""
        self._unwritten: dict[Path, memoryview] = {}

    def prepare(self, name: str, graph: Path, progress: Progress) -> Path:
        """Builds the plan unless the cache has it, and returns its entry. Nothing of it stays in memory."""
        key = plan_cache.key_of([*plan_cache.contents_of(graph), _SHAPE_RANGES, _SETTINGS, *self._target])
        self._keys.add(key)
        entry = self._folder / f"{key}.plan"
        if not plan_cache.has_entry(entry):
            plan = self._build(name, graph, progress)
            if not self.keep(entry, plan):
                self._unwritten[entry] = plan
        return entry

    def take(self, entry: Path) -> memoryview | None:
        """None if it is damaged."""
        return self._unwritten.pop(entry, None) or plan_cache.read_entry(entry)

    def rebuild(self, name: str, graph: Path, entry: Path, progress: Progress) -> memoryview:
        self.keep(entry, plan := self._build(name, graph, progress))
        return plan

    def keep(self, entry: Path, content: memoryview) -> bool:
        try:
            plan_cache.write_entry(entry, content)
        except OSError as cause:
            problem = f"cannot write to {self._folder}: {cause.strerror}. Set TAKTD_CACHE_DIR to a folder with room"
            if self._must_keep:
                raise CacheError(f"{problem}.") from cause
            _log.warning("%s, or every start will build again.", problem)
            return False
        return True

    def discard(self) -> None:
        """The timings go too, or the next build would choose the same kernels."""
        try:
            for key in self._keys:
                plan_cache.remove_entries(self._folder, key)
        except OSError as cause:
            _log.warning("cannot drop the plans that failed from %s: %s. Delete them.", self._folder, cause.strerror)
        else:
            _log.warning("%s's plans for that model are dropped from %s", self._library.title, self._folder)

    @abstractmethod
    def _configured(self, config: Any) -> AbstractContextManager[None]:
        """Around a build: what only one of the two libraries needs."""

    def _build(self, name: str, graph: Path, progress: Progress) -> memoryview:
        library, trt = self._library, self._trt
        progress(f"Building the {name} engine with {library}; this happens once", Activity.BUILDING_ENGINE)
        try:
            builder = trt.Builder(library.logger)
        except TypeError as cause:  # How the bindings report a constructor that failed.
            raise BuildError(f"{library.title}'s builder cannot start: {library.take_errors() or cause}") from cause
        # The flag's number differs between TensorRT 10 and 11.
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = trt.OnnxParser(library.checked(network, "make a network"), library.logger)
        if not parser.parse_from_file(str(graph)):
            reasons = "; ".join(str(parser.get_error(index)) for index in range(parser.num_errors))
            raise BuildError(f"{library} cannot read {graph}: {reasons or library.take_errors()}")

        config = builder.create_builder_config()
        # TF32 would give float32 products the ten bits of float16.
        config.clear_flag(trt.BuilderFlag.TF32)
        # Otherwise the inspector shows a whole transformer as one layer.
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
        self._add_shape_ranges(builder, network, config)
        with monitored(trt, name, progress) as monitor, self._within_memory(config), self._configured(config):
            config.progress_monitor = monitor
            return memoryview(library.checked(builder.build_serialized_network(network, config), f"build {graph}"))

    @contextmanager
    def _within_memory(self, config: Any) -> Iterator[None]:
        """On a Jetson the builder would take 75% of all memory, however much is in use, and be killed for it."""
        pool, free = self._trt.MemoryPoolType.TACTIC_DRAM, available_bytes() if self._gpu.unified_memory else None
        if not free or free >= config.get_memory_pool_limit(pool):
            yield
            return
        limit = 1 << (free.bit_length() - 1)  # It refuses any size but a power of two.
        config.set_memory_pool_limit(pool, limit)
        try:
            yield
        except CudaCallError as cause:
            raise CudaCallError(
                f"{cause} The build was held to {limit / 1e9:.2f} GB, since {free / 1e9:.2f} GB is available. "
                "`taktd build` has more while nothing else runs"
            ) from cause

    def _add_shape_ranges(self, builder: Any, network: Any, config: Any) -> None:
        inputs = (network.get_input(index) for index in range(network.num_inputs))
        varying = [tensor.name for tensor in inputs if -1 in tuple(tensor.shape)]
        if unknown := [name for name in varying if name not in _SHAPE_RANGES]:
            raise BundleError(f"the input {unknown[0]!r} has no fixed shape, which a GPU's graph needs. Convert again.")
        if varying:
            profile = builder.create_optimization_profile()
            for name in varying:
                profile.set_shape(name, *_SHAPE_RANGES[name])
            self._library.checked(config.add_optimization_profile(profile) >= 0, "take the range of frame sizes")


@contextmanager
def monitored(trt: Any, what: str, progress: Progress) -> Iterator[Any]:
    """Yields a progress monitor. An exception would be lost inside the build, so it is kept until that has ended."""
    interruptions: list[BaseException] = []
    steps: dict[str, int] = {}

    class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
        _shown_s = -_PROGRESS_PERIOD_S

        def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
            steps[phase_name] = num_steps

        def step_complete(self, phase_name: str, step: int) -> bool:
            try:
                if time.monotonic() - self._shown_s >= _PROGRESS_PERIOD_S:
                    self._shown_s = time.monotonic()
                    progress(
                        f"Building {what}: {phase_name}, {step + 1} of {steps.get(phase_name, '?')}",
                        Activity.BUILDING_ENGINE,
                    )
            except BaseException as error:
                interruptions.append(error)
            return not interruptions

        def phase_finish(self, phase_name: str) -> None:
            steps.pop(phase_name, None)

    def handle(number: int, frame: Any) -> None:
        """It runs in whichever callback comes next."""
        try:
            handlers[number](number, frame)
        except BaseException as error:
            interruptions.append(error)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    handlers: dict[int, Any] = {number: found for number in numbers if callable(found := signal.getsignal(number))}
    for number in handlers:
        signal.signal(number, handle)
    try:
        yield Monitor()
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if interruptions:
            raise interruptions[-1]
