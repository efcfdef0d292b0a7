"""The robots that have asked lately. It keeps no clock."""

import math
import threading
from collections import OrderedDict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from taktd.robots.results import Outlier
from taktd.robots.status import RobotStatus

MAX_ROBOTS = 64
_LISTED_FOR_S = 60.0
_TROUBLE_SHOWS_FOR_S = 10.0
_OUTLIER_SHOWS_FOR_S = 30.0
_RECENT_REQUESTS = 20


@dataclass
class _Robot:
    status: RobotStatus
    model: str
    asked_s: deque[float] = field(default_factory=lambda: deque(maxlen=_RECENT_REQUESTS))
    margins_ms: deque[float] = field(default_factory=lambda: deque(maxlen=_RECENT_REQUESTS))
    deadline_misses: int = 0
    troubled_s: float = -math.inf
    outliers: dict[str, tuple[Outlier, float]] = field(default_factory=dict)
    """Each joint's last, with its time."""

    def recent_outliers(self, now_s: float) -> dict[str, tuple[Outlier, float]]:
        return {joint: last for joint, last in self.outliers.items() if now_s - last[1] < _OUTLIER_SHOWS_FOR_S}


class RobotTracker:
    """The status of each robot that has asked lately, for health."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._robots: OrderedDict[str, _Robot] = OrderedDict()

    def note_request(self, status: RobotStatus | None, peer: str, model: str, now_s: float) -> tuple[int, int | None]:
        """Returns the actions executed since the robot's last request, and that request's episode.

        A robot without a status goes by `peer`.
        """
        with self._lock:
            if status is not None:
                self._robots.pop(peer, None)  # A controller's first requests only time the model.
            status = status or RobotStatus(peer)
            robot = self._robots[status.name] = self._robots.get(status.name) or _Robot(status, model)
            self._robots.move_to_end(status.name)
            if len(self._robots) > MAX_ROBOTS:
                self._robots.popitem(last=False)
            before, robot.status, robot.model = robot.status, status, model
            robot.asked_s.append(now_s)
            if status.starved > before.starved:
                robot.troubled_s = now_s
            return max(status.executed - before.executed, 0), before.episode

    def note_answer(self, status: RobotStatus | None, took_ms: float, now_s: float) -> None:
        if status is None or status.margin_ms is None:
            return
        with self._lock:
            if (robot := self._robots.get(status.name)) is None:  # Others have pushed it out since it asked.
                return
            robot.margins_ms.append(status.margin_ms - took_ms)
            if took_ms > status.margin_ms:
                robot.deadline_misses, robot.troubled_s = robot.deadline_misses + 1, now_s

    def note_outliers(self, name: str, outliers: Sequence[Outlier], now_s: float) -> bool:
        """Returns whether one of these joints is not yet shown for that robot."""
        with self._lock:
            if (robot := self._robots.get(name)) is None:
                return False
            shown = robot.recent_outliers(now_s)
            robot.outliers = shown | {outlier.joint: (outlier, now_s) for outlier in outliers}
            return len(robot.outliers) > len(shown)

    def health(self, now_s: float) -> list[dict[str, Any]]:
        with self._lock:
            return [_row(robot, now_s) for robot in self._robots.values() if now_s - robot.asked_s[-1] < _LISTED_FOR_S]


def _row(robot: _Robot, now_s: float) -> dict[str, Any]:
    status, asked_s = robot.status, robot.asked_s
    return {
        "name": status.name,
        "model": robot.model,
        "hz": status.hz,
        "requests_per_s": (len(asked_s) - 1) / (asked_s[-1] - asked_s[0]) if asked_s[-1] > asked_s[0] else None,
        "margin_ms": min(robot.margins_ms, default=None),
        "deadline_misses": robot.deadline_misses,
        "starved_ticks": status.starved,
        "episode": status.episode,
        "silent_s": now_s - asked_s[-1],
        "starving": now_s - robot.troubled_s < _TROUBLE_SHOWS_FOR_S,
        "outliers": [
            vars(outlier) | {"age_s": now_s - seen_s}
            for outlier, seen_s in sorted(robot.recent_outliers(now_s).values(), key=lambda last: -last[0].widths)
        ],
    }
