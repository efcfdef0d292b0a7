"""What is told of each request as it starts and ends: the robots' tracker, the energy accounts and the statistics."""

import logging
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

from taktd.robots.errors import TaktdError
from taktd.robots.results import Outlier
from taktd.robots.wire import Message
from taktd.runtime.scheduling.diagnosis import outside_training
from taktd.runtime.scheduling.requests import Request
from taktd.runtime.scheduling.served import ServedModel
from taktd.runtime.scheduling.tracker import RobotTracker
from taktd.telemetry.accounting.ledger import AccountKey
from taktd.telemetry.monitor import Monitor

_log = logging.getLogger("taktd")


@dataclass
class RequestRecord:
    """What is known of a request so far. Its job writes it, and observers read it."""

    model: ServedModel
    request: Request
    received_s: float
    """On the perf_counter clock."""
    steps_done: int = 0
    is_answered: bool = False
    input_shapes: tuple[object, ...] = ()
    decode_ms: float = 0.0
    worked_ms: float = 0.0
    took_ms: float = 0.0
    """From its arrival to its end."""
    executed: tuple[int, int | None] = (0, None)
    """The actions that the robot has executed since its last request, and their episode. `RobotObserver` sets it."""

    @property
    def engine_ms(self) -> float:
        return self.worked_ms - self.decode_ms


class RequestObserver:
    """Something that follows every request. It is called in the request's own thread, so it must not wait."""

    def started(self, record: RequestRecord) -> None:
        """The first step is about to run. A request that is dropped from the queue never starts."""

    def working(self, record: RequestRecord) -> AbstractContextManager[None]:
        """The context of each stretch of steps."""
        return nullcontext()

    def ended(self, record: RequestRecord, outcome: Message | TaktdError) -> None:
        """The reply is about to be sent, so whoever gets it will find this call's effects."""

    def replied(self, record: RequestRecord, outcome: Message | TaktdError) -> None:
        """The reply has been handed on."""


class RobotObserver(RequestObserver):
    """The observer that keeps the tracker up to date on each robot that waits for its answers."""

    def __init__(self, tracker: RobotTracker) -> None:
        self._tracker = tracker

    def started(self, record: RequestRecord) -> None:
        if record.model.preempts:
            request, arrived_s = record.request, time.monotonic() - (time.perf_counter() - record.received_s)
            record.executed = self._tracker.note_request(request.robot, request.peer, record.model.name, arrived_s)

    def ended(self, record: RequestRecord, outcome: Message | TaktdError) -> None:
        if isinstance(outcome, TaktdError):
            return
        request = record.request
        self._tracker.note_answer(request.robot, record.took_ms, time.monotonic())
        if outliers := [Outlier.read(entry) for entry in outcome.header.get("outliers", ())]:
            name = request.robot.name if request.robot else request.peer
            if self._tracker.note_outliers(name, outliers, time.monotonic()):
                _log.warning("%s", outside_training(name, record.model.name, outliers))


class EnergyObserver(RequestObserver):
    """The observer that charges each stretch of work to its model, robot and episode."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor

    @contextmanager
    def working(self, record: RequestRecord) -> Iterator[None]:
        robot = record.request.robot
        executed, episode = (0, None) if record.steps_done else record.executed
        if robot and executed and episode != robot.episode:  # Those were the last episode's last actions.
            with self._monitor.busy(_account(record, episode)) as span:
                span.actions, executed = executed, 0
        with self._monitor.busy(_account(record, robot.episode if robot else None)) as span:
            span.actions = executed
            yield
            span.chunks = int(record.is_answered)


class StatisticsObserver(RequestObserver):
    """The observer that counts each model's answers, errors and missed deadlines, for its health."""

    def ended(self, record: RequestRecord, outcome: Message | TaktdError) -> None:
        request, worked_ms = record.request, record.worked_ms
        if isinstance(outcome, TaktdError):
            record.model.count(outcome, too_slow=outcome.code == "expired" and worked_ms > request.budget_ms / 2)
            return
        deadline_ms = request.budget_ms if request.margin_ms is None else min(request.margin_ms, request.budget_ms)
        late_by = None if record.took_ms <= deadline_ms else "engine" if worked_ms > deadline_ms else "queue"
        record.model.note_answer((request.operation, record.input_shapes, record.steps_done), record.engine_ms, late_by)


def _account(record: RequestRecord, episode: int | None) -> AccountKey:
    if (robot := record.request.robot) is None:
        return (record.model.name,)
    return (record.model.name, robot.name, *(() if episode is None else (str(episode),)))
