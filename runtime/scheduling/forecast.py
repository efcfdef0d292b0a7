"""When each robot will next ask for actions, judged from when it has. It keeps no clock."""

import math
from collections import OrderedDict, deque
from collections.abc import Hashable
from dataclasses import dataclass, field

_MAX_ROBOTS, _INTERVALS = 64, 10
_ENOUGH_TO_DROP_A_STRAY = 4
_LONGEST_INTERVAL_S = 30.0
# How long after its time a robot is still waited for. One that has asked only once has no time yet.
_LEAST_PATIENCE_S, _FIRST_PATIENCE_S = 0.25, 1.0
# Beyond the jitter, nobody knows when it will come. Steps this short go on meanwhile.
_JITTER_S, _HARMLESS_S = 0.02, 0.002


@dataclass
class _Rhythm:
    connection: Hashable
    asked_s: float
    answered_s: float = -math.inf
    intervals_s: deque[float] = field(default_factory=lambda: deque(maxlen=_INTERVALS))

    def room_s(self, now_s: float) -> float:
        """The second shortest interval counts, so that one new episode does not."""
        if not self.intervals_s:
            return _HARMLESS_S if now_s < max(self.asked_s, self.answered_s) + _FIRST_PATIENCE_S else math.inf
        intervals_s, strays = sorted(self.intervals_s), int(len(self.intervals_s) >= _ENOUGH_TO_DROP_A_STRAY)
        soonest_s, usual_s = intervals_s[strays], intervals_s[(len(intervals_s) - 1) // 2]
        late_s = now_s - max(self.asked_s + usual_s, self.answered_s)
        if late_s > max(usual_s, _LEAST_PATIENCE_S):
            return math.inf
        return _HARMLESS_S if late_s > _JITTER_S else max(self.asked_s + soonest_s - now_s, 0)


class Forecast:
    def __init__(self) -> None:
        self._robots: OrderedDict[Hashable, _Rhythm] = OrderedDict()

    def note_request(self, robot: Hashable, connection: Hashable, now_s: float) -> None:
        rhythm = self._robots.pop(robot, None)
        if rhythm is None or now_s - rhythm.asked_s > _LONGEST_INTERVAL_S:
            rhythm = _Rhythm(connection, now_s)
        else:
            rhythm.intervals_s.append(now_s - rhythm.asked_s)
            rhythm.connection, rhythm.asked_s = connection, now_s
        self._robots[robot] = rhythm
        while (
            len(self._robots) > _MAX_ROBOTS or now_s - next(iter(self._robots.values())).asked_s > _LONGEST_INTERVAL_S
        ):
            self._robots.popitem(last=False)

    def note_answer(self, robot: Hashable, now_s: float) -> None:
        if robot in self._robots:
            self._robots[robot].answered_s = now_s

    def room_s(self, now_s: float, connection: Hashable) -> float:
        """The time until the next robot's request. One on this connection cannot ask before it has its answer."""
        others = (rhythm for rhythm in self._robots.values() if rhythm.connection != connection)
        return min((rhythm.room_s(now_s) for rhythm in others), default=math.inf)
