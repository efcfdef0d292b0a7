"""What the daemon tells systemd, by sd_notify(3): its progress, its status, and that its workers get on."""

import logging
import math
import os
import socket
from collections.abc import Callable, Mapping
from typing import Any

from taktd.engines.progress import Activity, ProgressEvent

_log = logging.getLogger("taktd")

VARIABLES = ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID")
# How long a step of loading may stay silent. TensorRT reports from inside a build, but one step may time many kernels.
_LOADING_PATIENCE_S, _BUILDING_PATIENCE_S = 600, 3600
_MAX_STATUS_CHARS = 1000
_SEND_TIMEOUT_S = 0.1


_STATUS_PERIOD_S = 2.0
_PINGS_PER_PERIOD = 4


class Notifier:
    """The channel to systemd. Any thread may use it, and without systemd it does nothing."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        address = environment.get("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        microseconds = environment.get("WATCHDOG_USEC", "")
        is_ours = environment.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
        is_watched = address and is_ours and microseconds.isdecimal() and int(microseconds) > 0
        self.watchdog_s = int(microseconds) / 1e6 if is_watched else math.inf

    @property
    def is_heard(self) -> bool:
        return bool(self._address)

    def progress(self, event: ProgressEvent) -> None:
        """Each step of loading buys more time. One that hangs runs out of it."""
        patience_s = _BUILDING_PATIENCE_S if event.activity is Activity.BUILDING_ENGINE else _LOADING_PATIENCE_S
        self.send(event.text, EXTEND_TIMEOUT_USEC=patience_s * 10**6)

    def send(self, status: str | None = None, **fields: int) -> None:
        if not self._address:
            return
        lines = [f"{name}={value}" for name, value in fields.items()]
        if status is not None:  # A new line in a robot's name would be a command.
            lines.append("STATUS=" + "".join(c if c.isprintable() else " " for c in status[:_MAX_STATUS_CHARS]))
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
                channel.settimeout(_SEND_TIMEOUT_S)
                channel.connect(self._address)  # Only a connected socket can wait for room in the other's queue.
                channel.send("\n".join(lines).encode())
        except OSError as error:
            _log.warning("cannot notify systemd: %s", error)


class StatusReporter:
    """The sender of a running daemon's status and of the watchdog's pings."""

    def __init__(self, notifier: Notifier, health: Callable[[], dict[str, Any]]) -> None:
        self._notifier, self._health = notifier, health
        self._ping_period_s = notifier.watchdog_s / _PINGS_PER_PERIOD
        self._ping_due_s = -math.inf if self._ping_period_s < math.inf else math.inf
        self._status_due_s = -math.inf if notifier.is_heard else math.inf
        self._status = ""

    def announce_ready(self) -> None:
        """Reports readiness: after the start, and after each reload, be it a failed one."""
        self._status = self._look()
        self._notifier.send(self._status, READY=1)

    def tend(self, now_s: float, stuck_s: float) -> float:
        """Sends what is due, and returns when to call it again.

        `stuck_s` is the age of the oldest step under way. A ping goes out early in any step, so one that is shorter
        than the watchdog's period is never cut short.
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
        """The status line. It is empty during a reload, whose progress is the status.

        Nobody watches health, so the causes also go to the log.
        """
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
