"""From an ONNX graph to a TensorRT plan for this GPU, built once and then found in the cache."""

import logging
import platform
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tensorrt as trt

from taktd.engines.backends.gpu import plan_cache
from taktd.engines.backends.gpu.driver import Gpu
from taktd.engines.backends.gpu.runner import MAX_FRAME_PIXELS
from taktd.engines.backends.gpu.trt_log import LOGGER
from taktd.engines.errors import BackendError, BundleError
from taktd.engines.progress import Progress

_log = logging.getLogger("taktd")

# The least, the usual and the most, for the only input whose shape may vary.
_SHAPE_RANGES = {"frame_pixels": ((1, 3), (480 * 640, 3), (MAX_FRAME_PIXELS, 3))}
# Part of each plan's key: change it with the builder's settings.
_SETTINGS = "strongly typed, no TF32"
_PROGRESS_PERIOD_S = 5.0


class _Monitor(trt.IProgressMonitor):  # type: ignore[misc]
    """TensorRT calls it from inside the build, where an exception would be lost."""

    def __init__(self, what: str, progress: Progress) -> None:
        trt.IProgressMonitor.__init__(self)
        self.interruption: BaseException | None = None
        self._what, self._progress = what, progress
        self._steps: dict[str, int] = {}
        self._shown_s = -_PROGRESS_PERIOD_S

    def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
        self._steps[phase_name] = num_steps

    def step_complete(self, phase_name: str, step: int) -> bool:
        try:
            if time.monotonic() - self._shown_s >= _PROGRESS_PERIOD_S:
                self._shown_s = time.monotonic()
                self._progress(f"Building {self._what}: {phase_name}, {step + 1} of {self._steps.get(phase_name, '?')}")
        except BaseException as error:
            self.interruption = error
        return self.interruption is None

    def phase_finish(self, phase_name: str) -> None:
        self._steps.pop(phase_name, None)

    @contextmanager
    def holding_interruptions(self) -> Iterator[None]:
        """A signal's handler runs in whichever callback comes next, so what it raises is kept until the build ends."""

        def handle(number: int, frame: Any) -> None:
            try:
                handlers[number](number, frame)
            except BaseException as error:
                self.interruption = error

        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        handlers: dict[int, Any] = {number: found for number in numbers if callable(found := signal.getsignal(number))}
        for number in handlers:
            signal.signal(number, handle)
        try:
            yield
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
            if self.interruption is not None:
                raise self.interruption


class PlanStore:
    def __init__(self, gpu: Gpu, must_keep: bool) -> None:
        """With `must_keep`, a cache that cannot be written is an error instead of a warning."""
        self._folder, self._must_keep = plan_cache.cache_folder(), must_keep
        self._target = (trt.__version__, gpu.name, gpu.architecture, platform.machine())
        self._timings = self._folder / f"{plan_cache.key_of(self._target)}.timings"

    def plan_for(self, name: str, graph: Path, progress: Progress, *, rebuild: bool = False) -> memoryview:
        key = plan_cache.key_of([*plan_cache.contents_of(graph), _SHAPE_RANGES, _SETTINGS, *self._target])
        path = self._folder / f"{key}.plan"
        plan = None if rebuild else plan_cache.read_entry(path)
        if plan is None:
            progress(f"Building the {name} engine with TensorRT {trt.__version__}; this happens once")
            monitor = _Monitor(name, progress)
            with monitor.holding_interruptions():
                plan = self._build(graph, monitor)
            self._keep(path, plan)
        return plan

    def _build(self, graph: Path, monitor: _Monitor) -> memoryview:
        try:
            builder = trt.Builder(LOGGER)
        except TypeError as cause:  # How the bindings report a constructor that failed.
            raise BackendError(f"TensorRT's builder cannot start: {LOGGER.take_errors() or cause}") from cause
        # The flag's number differs between TensorRT 10 and 11.
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = trt.OnnxParser(LOGGER.checked(network, "make a network"), LOGGER)
        if not parser.parse_from_file(str(graph)):
            reasons = "; ".join(str(parser.get_error(index)) for index in range(parser.num_errors))
            raise BundleError(f"TensorRT {trt.__version__} cannot read {graph}: {reasons or LOGGER.take_errors()}")

        config = builder.create_builder_config()
        # TF32 would give float32 products the ten bits of float16.
        config.clear_flag(trt.BuilderFlag.TF32)
        config.progress_monitor = monitor
        _add_shape_ranges(builder, network, config)
        timings = self._attach_timings(config)
        plan = builder.build_serialized_network(network, config)
        LOGGER.checked(plan, f"build {graph}")
        self._keep(self._timings, memoryview(LOGGER.checked(timings.serialize(), "save its timings")))
        return memoryview(plan)

    def _attach_timings(self, config: Any) -> Any:
        """The cache must outlive the build. One that TensorRT does not take is replaced."""
        if stored := plan_cache.read_entry(self._timings):
            timings = config.create_timing_cache(stored)
            if timings is not None and config.set_timing_cache(timings, False):
                return timings
        timings = LOGGER.checked(config.create_timing_cache(b""), "start a timing cache")
        LOGGER.checked(config.set_timing_cache(timings, False), "use a timing cache")
        return timings

    def _keep(self, path: Path, content: memoryview) -> None:
        try:
            plan_cache.write_entry(path, content)
        except OSError as cause:
            problem = f"cannot write to {self._folder}: {cause.strerror}. Set TAKTD_CACHE_DIR to a folder with room"
            if self._must_keep:
                raise BackendError(f"{problem}.") from cause
            _log.warning("%s, or every start will build again.", problem)


def _add_shape_ranges(builder: Any, network: Any, config: Any) -> None:
    inputs = (network.get_input(index) for index in range(network.num_inputs))
    varying = [tensor.name for tensor in inputs if -1 in tuple(tensor.shape)]
    if unknown := [name for name in varying if name not in _SHAPE_RANGES]:
        raise BundleError(f"the input {unknown[0]!r} has no fixed shape, which a GPU's graph needs. Convert again.")
    if varying:
        profile = builder.create_optimization_profile()
        for name in varying:
            profile.set_shape(name, *_SHAPE_RANGES[name])
        LOGGER.checked(config.add_optimization_profile(profile) >= 0, "take the range of frame sizes")
