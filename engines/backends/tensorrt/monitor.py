"""Progress from inside a TensorRT build, and the way to interrupt one."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from taktd.engines.progress import Activity, Progress

_PROGRESS_PERIOD_S = 5.0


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
