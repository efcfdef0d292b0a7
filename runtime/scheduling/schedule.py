"""Whose step runs next on one device. It keeps no clock.

Policies go first, and among them the robot that runs out of actions first. Background requests share what time is
left, and a step of theirs starts only if it will end before a robot is expected to ask.
"""

import math
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from taktd.robots.errors import TaktdError, failure

MAX_WAITING = 16
"""Of policy requests, and as many again in the background."""
PATIENCE_MS = 5000.0
"""The deadline of a request that has none. It comes due like any other, so moving robots cannot starve it."""
# A step that has found no gap in this time, and after this many policy answers, is not going to.
NO_ROOM_AFTER_S, NO_ROOM_AFTER_ANSWERS = 1.0, 3
_MAX_ROBOTS, _INTERVALS = 64, 10
_ENOUGH_TO_DROP_A_STRAY = 4
_LONGEST_INTERVAL_S = 30.0
# How long after its time a robot is still waited for. One that has asked only once has no time yet.
_LEAST_PATIENCE_S, _FIRST_PATIENCE_S = 0.25, 1.0
# Beyond the jitter, nobody knows when it will come. Steps this short go on meanwhile.
_JITTER_S, _HARMLESS_S = 0.02, 0.002

Work = TypeVar("Work")
Dropped = list[tuple[Work, TaktdError]]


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
    """The time at which each robot will next ask for actions, judged from when it has."""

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


@dataclass
class _Blockage:
    since_s: float
    answers: int = 0
    longest_gap_s: float = 0.0


@dataclass(eq=False)
class Waiting(Generic[Work]):
    """A request's place in the schedule."""

    work: Work
    sender: Hashable
    """One connection's requests of one kind to one model."""
    received_s: float
    budget_ms: float
    """After this the client has given up."""
    margin_ms: float | None
    """After this the robot has no actions left, and still wants the answer."""
    connection: Hashable = None
    robot: Hashable = None
    """Set if it comes from a control loop, whose next request can be foreseen."""
    background: bool = False
    exclusive: Hashable = None
    """Of the requests that share this, only one can be under way."""
    next_step: str = "prepare"
    next_step_s: float = 0.0
    started: bool = False
    share_s: float = 0.0
    """Grows with the device's time that it gets. In the background, the least goes first."""
    blockage: _Blockage | None = None

    @property
    def deadline_s(self) -> float:
        return self.received_s + min(PATIENCE_MS if self.margin_ms is None else self.margin_ms, self.budget_ms) / 1e3


class Schedule(Generic[Work]):
    """The requests that wait for one device.

    Each sender has one place to wait in, so a flood from one takes no room from the others.
    After each step of what `take` gave, call `put_back` or `finish`.
    """

    def __init__(self) -> None:
        self._queued: list[Waiting[Work]] = []
        self._running: Waiting[Work] | None = None
        self._forecast = Forecast()
        self._share_s = 0.0

    def __len__(self) -> int:
        return len(self._queued)

    def __iter__(self) -> Iterator[Work]:
        return (item.work for item in self._queued)

    def add(self, new: Waiting[Work]) -> Dropped[Work]:
        """Returns what is dropped, which may be the new request itself."""
        dropped = self._drop_hopeless(new.received_s)
        if new.robot is not None:
            self._forecast.note_request(new.robot, new.connection, new.received_s)
        for older in [item for item in self._queued if item.sender == new.sender and not item.started]:
            self._queued.remove(older)
            dropped.append((older.work, failure("superseded", "a newer request on this connection took its place")))
        if sum(item.background == new.background and not item.started for item in self._queued) < MAX_WAITING:
            new.share_s = self._share_s
            self._queued.append(new)
        else:
            problem = f"{MAX_WAITING} requests are already waiting; send the next when one is answered"
            dropped.append((new.work, failure("busy", problem)))
        return dropped

    def take(self, now_s: float) -> tuple[Work | None, Dropped[Work]]:
        """The next to do a step, if any may now, and what has been given up."""
        dropped = self._drop_hopeless(now_s)
        taken = {key for item in self._queued if item.started for key in (item.sender, item.exclusive)} - {None}
        under_way = Counter(item.background for item in self._queued if item.started)
        ready = []
        for item in self._queued:
            if item.started or (
                taken.isdisjoint((item.sender, item.exclusive)) and under_way[item.background] < MAX_WAITING
            ):
                ready.append(item)
            else:
                item.blockage = None  # It waits for its like, not for a gap.
        policies = [item for item in ready if not item.background]
        fitting = [item for item in ready if item.background and self._fits(item, now_s, bool(policies))]
        chosen = min(policies, key=lambda item: item.deadline_s, default=None)
        chosen = chosen or min(fitting, key=lambda item: item.share_s, default=None)
        self._running = chosen
        if chosen is None:
            return None, dropped
        self._queued.remove(chosen)
        chosen.started = True
        if chosen.background:
            # Time that it could not use is not saved up.
            chosen.share_s = self._share_s = max(chosen.share_s, self._share_s)
        return chosen.work, dropped

    def put_back(self, took_s: float, next_step: str, next_step_s: float) -> None:
        running, self._running = self._running, None
        assert running is not None
        running.share_s += took_s
        running.next_step, running.next_step_s = next_step, next_step_s
        self._queued.append(running)

    def finish(self, took_s: float, now_s: float) -> None:
        running, self._running = self._running, None
        assert running is not None
        if running.background:
            # Or a run of short requests would each begin at the same share, and pass a long one for ever.
            self._share_s = running.share_s + took_s
            return
        self._forecast.note_answer(running.robot, now_s)
        for item in self._queued:
            if item.blockage:
                item.blockage.answers += 1

    def remove(self, is_unwanted: Callable[[Work], bool]) -> list[Work]:
        removed = [work for work in self if is_unwanted(work)]
        self._queued = [item for item in self._queued if not is_unwanted(item.work)]
        return removed

    def _fits(self, item: Waiting[Work], now_s: float, policies_wait: bool) -> bool:
        room_s = 0 if policies_wait else self._forecast.room_s(now_s, item.connection)
        if item.next_step_s < room_s:
            item.blockage = None
            return True
        item.blockage = item.blockage or _Blockage(now_s)
        item.blockage.longest_gap_s = max(item.blockage.longest_gap_s, room_s)
        return False

    def _drop_hopeless(self, now_s: float) -> Dropped[Work]:
        dropped = []
        for item in list(self._queued):
            if error := _why_hopeless(item, now_s):
                self._queued.remove(item)
                dropped.append((item.work, error))
        return dropped


def _why_hopeless(item: Waiting[Work], now_s: float) -> TaktdError | None:
    waited_ms, blockage = 1e3 * (now_s - item.received_s), item.blockage
    is_over = waited_ms > item.budget_ms
    if (
        blockage
        and blockage.answers >= NO_ROOM_AFTER_ANSWERS
        and (is_over or now_s - blockage.since_s > NO_ROOM_AFTER_S)
    ):
        return failure(
            "no_room",
            f"its stage {item.next_step!r} takes {1e3 * item.next_step_s:.1f} ms, and policy requests leave gaps of at "
            f"most {1e3 * blockage.longest_gap_s:.1f} ms. Give the robots a longer horizon, convert the model with a "
            "lower --precision, or assign it to another device.",
        )
    if is_over:
        fate = "was not done after {:.0f} ms" if item.started else "waited {:.0f} ms behind other requests"
        return failure("expired", f"{fate.format(waited_ms)}, longer than the time-out")
    return None
