"""Work that can be put aside between its stages, so that something more urgent gets the device."""

import statistics
import time
from collections import deque
from collections.abc import Generator
from typing import Generic, NamedTuple, TypeVar

import numpy as np

Result = TypeVar("Result")

_REMEMBERED_RUNS = 5
_FIRST = "prepare"


class Step(NamedTuple):
    """A piece of work after which something more urgent may preempt the request."""

    name: str
    size_class: int = 0
    """Tells apart the runs of a step whose time grows with the request."""

    @classmethod
    def sized(cls, name: str, size: int) -> "Step":
        return cls(name, size.bit_length())


Steps = Generator[Step, None, Result]
"""Yields each step just before doing it. What comes before the first is called "prepare"."""


class StepTimes:
    """The recent durations of each step of one model on its device."""

    def __init__(self) -> None:
        self._recent_s: dict[Step, deque[float]] = {}
        self._best_s: dict[Step, float] = {}

    def add(self, step: Step, seconds: float) -> None:
        self._recent_s.setdefault(step, deque(maxlen=_REMEMBERED_RUNS)).append(seconds)
        self._best_s[step] = min(seconds, self._best_s.get(step, seconds))

    def expected_s(self, step: Step) -> float:
        """The median, so that neither a warm-up nor one spike counts. A new size goes by the next smaller one."""
        for size_class in range(step.size_class, -1, -1):
            if recent_s := self._recent_s.get(Step(step.name, size_class)):
                # Checking a request costs much the same at any size, unless it holds a JPEG.
                growth = 1 if step.name == _FIRST else 2.0 ** (step.size_class - size_class)
                return statistics.median_low(recent_s) * growth
        return 0.0

    def longest(self) -> tuple[str, float] | None:
        """The step that needs the longest gap, and its seconds. Any thread may ask."""
        times_s = {
            step: statistics.median_low(recent_s.copy()) for step, recent_s in self._recent_s.copy().items() if recent_s
        }
        return max(((step.name, seconds) for step, seconds in times_s.items()), key=lambda pair: pair[1], default=None)

    def reset_to_fastest(self) -> None:
        """Or a step that was slow on a busy machine would never be tried again, and so never be found fast."""
        for step, best_s in list(self._best_s.items()):
            self._recent_s[step] = deque([best_s], _REMEMBERED_RUNS)


class Stepper(Generic[Result]):
    """A request's steps, done and timed one at a time."""

    result: Result

    def __init__(self, steps: Steps[Result], times: StepTimes, request_size: int = 0) -> None:
        self.next_step = Step.sized(_FIRST, request_size)
        self.stages_ms: dict[str, float] = {}
        self._steps, self._times = steps, times

    @property
    def expected_s(self) -> float:
        return self._times.expected_s(self.next_step)

    # Overflow ends in each model's check for finite answers, with a better message than numpy's warning.
    @np.errstate(all="ignore")
    def advance(self) -> bool:
        """Do one step. Returns whether there is another."""
        step, started_s, has_more = self.next_step, time.perf_counter(), True
        try:
            self.next_step = next(self._steps)
        except StopIteration as end:
            self.result, has_more = end.value, False
        took_s = time.perf_counter() - started_s
        self._times.add(step, took_s)
        self.stages_ms[step.name] = self.stages_ms.get(step.name, 0.0) + 1e3 * took_s
        return has_more


def finish(steps: Steps[Result], times: StepTimes) -> Result:
    stepper = Stepper(steps, times)
    while stepper.advance():
        pass
    return stepper.result
