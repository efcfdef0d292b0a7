"""What a running daemon keeps telling systemd: that its workers get on, and how it is."""

import logging
import math
from collections.abc import Callable
from typing import Any

from taktd.runtime.supervision.notify import Notifier

_log = logging.getLogger("taktd")

_STATUS_PERIOD_S = 2.0
_PINGS_PER_PERIOD = 4


class Supervisor:
    def __init__(self, notifier: Notifier, health: Callable[[], dict[str, Any]]) -> None:
        self._notifier, self._health = notifier, health
        self._ping_period_s = notifier.watchdog_s / _PINGS_PER_PERIOD
        self._ping_due_s = -math.inf if self._ping_period_s < math.inf else math.inf
        self._status_due_s = -math.inf if notifier.is_heard else math.inf
        self._status = ""

    def announce_ready(self) -> None:
        """After the start, and after each reload, be it a failed one."""
        self._status = self._look()
        self._notifier.send(self._status, READY=1)

    def tend(self, now_s: float, stuck_s: float) -> float:
        """`stuck_s` is the age of the oldest step under way. Returns when to call it again.

        A ping goes out early in any step, so one that is shorter than the watchdog's period is never cut short.
        """
        if now_s >= self._ping_due_s:
            if stuck_s < self._ping_period_s:
                self._notifier.send(WATCHDOG=1)
            self._ping_due_s = now_s + self._ping_period_s / 2
        if now_s >= self._status_due_s:
            self._status_due_s = now_s + _STATUS_PERIOD_S
            if (status := self._look()) != self._status and status:
                self._notifier.send(status)
            self._status = status
        return min(self._ping_due_s, self._status_due_s)

    def _look(self) -> str:
        """Empty during a reload, whose progress is the status. Nobody watches health, so causes go to the log."""
        if not self._notifier.is_heard:
            return ""
        report = self._health()
        causes = "; ".join(report["causes"])
        for cause in report["causes"]:
            _log.warning("degraded: %s", cause)
        if report["reload"]["under_way"]:
            return ""
        serving = f"serving {', '.join(model['name'] for model in report['models'])}"
        return "; ".join([f"degraded: {causes}" if causes else "ok", serving, *report["warnings"]])
