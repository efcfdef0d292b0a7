"""The threads that read sensors. Each kind of sensor has its own, so that one which hangs holds up no other."""

import logging
import math
import random
import threading
import time
from collections.abc import Callable, Collection

from taktd.telemetry.sensors.domain import Channel, SensorError
from taktd.telemetry.sensors.traces import STALE_S, Traces

_log = logging.getLogger("taktd")

IDLE_PERIOD_S = 1.0
_SEARCH_PERIOD_S = 3.0


class Repeater:
    """A thread that calls `work` for ever, after the pause that it last returned. It is a daemon, as it may hang."""

    def __init__(self, name: str, work: Callable[[], float]) -> None:
        self.name, self._work = name, work
        self.error: SensorError | None = None
        self.has_run = threading.Event()
        self._began_s = math.inf
        self._woken, self._stopped = threading.Event(), False
        self._thread = threading.Thread(target=self._run, name=f"taktd-{name}", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        self._woken.set()

    def stop(self) -> None:
        self._stopped = True
        self.wake()

    def problem(self, now_s: float) -> SensorError | None:
        if now_s - self._began_s > (STALE_S if self.has_run.is_set() else IDLE_PERIOD_S):
            return SensorError("hung", f"it has not answered for {now_s - self._began_s:.0f} s")
        return self.error

    def _run(self) -> None:
        while not self._stopped:
            self._began_s, pause_s = time.monotonic(), _SEARCH_PERIOD_S
            try:
                pause_s, self.error = self._work(), None
            except SensorError as error:
                self.error = error
            except Exception as error:  # A driver's surprise must not end the sampling for good.
                if self.error is None or self.error.cause != "failed":
                    _log.exception("telemetry: %s failed", self.name)
                self.error = SensorError("failed", repr(error))
            self._began_s = math.inf
            self.has_run.set()
            if self._woken.wait(pause_s):
                self._woken.clear()


class PowerSampler:
    """A sampler that reads the `wanted` domains about every `period_s`, and the others once a second."""

    def __init__(
        self, find: Callable[[], list[Channel]], period_s: float, traces: Traces, wanted: Callable[[], Collection[str]]
    ) -> None:
        self._find, self._period_s, self._traces, self._wanted = find, period_s, traces, wanted
        self._channels: list[Channel] = []
        self._searched_s = self._all_read_s = -math.inf
        self._was_slow = self._search_again = True

    def __call__(self) -> float:
        now_s, wanted = time.monotonic(), self._wanted()
        is_fast = any(channel.domain.name in wanted for channel in self._channels)
        if self._was_slow and any(
            item.domain.name in wanted and item.domain.shows_an_instant for item in self._channels
        ):
            # A request has just woken it. A counter must be read now, but an instant would always fall into a request.
            self._was_slow = False
            return random.uniform(0, self._period_s)
        if now_s - self._searched_s >= _SEARCH_PERIOD_S * (1 if self._search_again or not is_fast else 10):
            self._channels = []
            self._channels, self._searched_s, self._search_again = self._find(), now_s, False
        reads_all = not is_fast or now_s - self._all_read_s >= IDLE_PERIOD_S
        self._all_read_s = now_s if reads_all else self._all_read_s
        for channel in self._channels:
            if reads_all or channel.domain.name in wanted:
                self._read(channel)
        self._was_slow = not is_fast
        # Irregular, so that it cannot keep step with a robot's requests.
        return random.uniform(0.5, 1.5) * self._period_s if is_fast else IDLE_PERIOD_S

    def _read(self, channel: Channel) -> None:
        reading: float | SensorError
        try:
            reading = channel.read()
        except SensorError as error:
            reading, self._search_again = error, True
        self._traces.add(channel.domain, time.monotonic(), reading)
