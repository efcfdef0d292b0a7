"""The last seconds of every domain as cumulative energy, whatever its sensor reports. It keeps no clock."""

import math
import threading
from bisect import bisect_right
from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import Any

from taktd.telemetry.sensors.domain import CPU_LOAD, Metered, PowerDomain, SensorError, widest

STALE_S = 3.0
"""After a longer silence a sensor counts as hung, and nothing is assumed about the gap."""
_KEPT_S = 20.0
# More than this from a counter is a reset that looks like a wrap.
_MAX_WATTS = 5000


class _Trace:
    def __init__(self, domain: PowerDomain) -> None:
        self.domain = domain
        self.times_s: list[float] = []
        self.joules: list[float] = []
        self.read_s = -math.inf
        self.error: SensorError | None = None
        self._value = 0.0

    def add(self, now_s: float, value: float) -> None:
        elapsed_s = now_s - self.read_s
        if self.domain.origin == "counter":
            gained = value - self._value
            if gained < 0 and self.domain.wraps_at_j:
                gained += self.domain.wraps_at_j
        else:
            # Held, not averaged with the next: a request that ends the idle wait must not count for that wait.
            gained = self._value * elapsed_s
        continues = self.times_s and elapsed_s <= STALE_S and 0 <= gained <= _MAX_WATTS * max(elapsed_s, 0.2)
        if not continues:
            self.times_s, self.joules = [], []
        self.times_s.append(now_s - self.domain.lag_s)
        self.joules.append(self.joules[-1] + gained if continues else 0.0)
        self.read_s, self._value, self.error = now_s, value, None
        if self.times_s[0] < now_s - 2 * _KEPT_S:
            old = bisect_right(self.times_s, now_s - _KEPT_S) - 1
            del self.times_s[:old], self.joules[:old]

    def until(self, time_s: float) -> float:
        after = min(bisect_right(self.times_s, time_s), len(self.times_s) - 1)
        (start_s, end_s), (start_j, end_j) = self.times_s[after - 1 : after + 1], self.joules[after - 1 : after + 1]
        return start_j + (end_j - start_j) * (time_s - start_s) / max(end_s - start_s, 1e-9)

    def joules_between(self, start_s: float, end_s: float) -> float | None:
        if len(self.times_s) < 2 or start_s < self.times_s[0] or end_s > self.times_s[-1]:
            return None
        return self.until(end_s) - self.until(start_s)

    def recent_watts(self, over_s: float) -> float | None:
        if len(self.times_s) < 2:
            return None if self.domain.origin == "counter" else self._value
        start_s, end_s = max(self.times_s[0], self.times_s[-1] - over_s), self.times_s[-1]
        watts = (self.until(end_s) - self.until(start_s)) / max(end_s - start_s, 1e-9)
        # A counter that stands still is stuck, or has not been updated yet.
        return watts if watts or self.domain.origin != "counter" or self.domain == CPU_LOAD else None

    def problem(self, now_s: float) -> SensorError | None:
        if now_s - self.read_s <= STALE_S and (self.times_s or self.error is None):
            return None
        return self.error or SensorError("hung", f"it has not answered for {now_s - self.read_s:.0f} s")


class Traces:
    """The recent cumulative energy of every domain.

    Any thread may use it, and none waits for a sensor while it does.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._traces: dict[str, _Trace] = {}

    def add(self, domain: PowerDomain, now_s: float, reading: float | SensorError) -> None:
        """One failed read between good ones leaves no gap."""
        with self._lock:
            trace = self._traces.get(domain.name)
            if trace is None or trace.domain != domain:
                trace = self._traces[domain.name] = _Trace(domain)
            if isinstance(reading, SensorError):
                trace.error = reading
            else:
                trace.add(now_s, reading)

    def domains(self, now_s: float) -> tuple[list[PowerDomain], list[PowerDomain]]:
        """The domains that work, and those that do not."""
        with self._lock:
            problems = {trace.domain: trace.problem(now_s) for trace in self._traces.values()}
        return [key for key in problems if not problems[key]], [key for key in problems if problems[key]]

    def metered(self, now_s: float) -> Metered | None:
        return widest(*self.domains(now_s))

    def span_s(self, names: Collection[str]) -> tuple[float, float]:
        """The time that all of them cover."""
        with self._lock:
            times = [self._traces[name].times_s or [math.inf, -math.inf] for name in names]
            return max(item[0] for item in times), min(item[-1] for item in times)

    def joules(self, name: str, start_s: float, end_s: float) -> float | None:
        with self._lock:
            return self._traces[name].joules_between(start_s, end_s) if name in self._traces else None

    def holds(self, name: str, start_s: float, end_s: float) -> list[tuple[float, float]]:
        """When each reading that counts in that stretch was taken, and for how long it counts."""
        with self._lock:
            times_s = self._traces[name].times_s
            times_s = times_s[max(bisect_right(times_s, start_s) - 1, 0) : bisect_right(times_s, end_s) + 1]
        return [(taken_s, min(next_s, end_s) - max(taken_s, start_s)) for taken_s, next_s in pairwise(times_s)]

    def watts(self, names: Sequence[str], over_s: float) -> list[float] | None:
        with self._lock:
            found = [self._traces[name].recent_watts(over_s) for name in names]
        return None if None in found else [watts or 0.0 for watts in found]

    def describe(self, now_s: float, over_s: float) -> list[dict[str, Any]]:
        rows = []
        with self._lock:
            for trace in self._traces.values():
                domain, problem = trace.domain, trace.problem(now_s)
                watts = None if problem else trace.recent_watts(over_s)
                if watts is None:
                    problem = problem or SensorError("failed", "its counter has not advanced")
                row = {key: getattr(domain, key) for key in ("name", "source", "boundary", "origin")} | {"watts": watts}
                rows.append(row | {"cause": problem and problem.cause, "reason": problem and str(problem)})
        return [row for row in rows if row["name"] != CPU_LOAD.name]
