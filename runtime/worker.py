"""The thread that owns the device: it loads the models, then runs one request at a time."""

import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from taktd.engines.backends.placement import Placement
from taktd.engines.errors import DeviceLostError
from taktd.robots.errors import TaktdError, failure
from taktd.robots.wire import Message
from taktd.runtime.requests import PredictRequest
from taktd.runtime.schedule import Schedule, Waiting
from taktd.runtime.served import ServedModel


@dataclass(frozen=True)
class Job:
    model: ServedModel
    request: PredictRequest
    received_s: float
    """On the perf_counter clock."""
    respond: Callable[[Message | TaktdError], None]
    """Called exactly once, from any thread."""


class Worker:
    def __init__(self, models: Sequence[ServedModel], devices: Placement, on_change: Callable[[], None]) -> None:
        """`on_change` is called when the worker becomes ready, and when it has finished."""
        self.ready = self.busy = self.finished = False
        self.failure: BaseException | None = None
        self._models, self._devices, self._on_change = models, devices, on_change
        self._stopping = False
        self._schedule: Schedule[Job] = Schedule()
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._run, name="taktd-worker", daemon=True)

    @property
    def waiting(self) -> int:
        return len(self._schedule)

    def start(self) -> None:
        self._thread.start()

    def submit(self, job: Job) -> None:
        request = job.request
        waiting = Waiting(job, (request.peer, job.model.name), job.received_s, request.budget_ms, request.margin_ms)
        with self._changed:
            if self._stopping:
                dropped = [(job, _shutting_down())]
            elif not self.ready:
                dropped = [(job, failure("not_ready", "the daemon is still loading and verifying its models"))]
            else:
                dropped = self._schedule.add(waiting)
                self._changed.notify()
        _refuse(dropped)

    def stop(self) -> None:
        """The running request is finished; those that wait are refused."""
        with self._changed:
            self._stopping, waiting = True, self._schedule.clear()
            self._changed.notify()
        _refuse((job, _shutting_down()) for job in waiting)

    def _run(self) -> None:
        try:
            with self._devices:
                self._work()
        except BaseException as error:
            self.failure = error
        self.stop()
        self.finished = True
        self._on_change()
        if isinstance(self.failure, DeviceLostError):
            # PyCUDA would abort the process, before the last replies are out, if this thread ended with its context.
            threading.Event().wait()

    def _work(self) -> None:
        for model in self._models:
            model.load()
        self.ready = True
        self._on_change()
        while not self._stopping:
            with self._changed:
                self._changed.wait_for(lambda: self._stopping or len(self._schedule))
                job, expired = self._schedule.take(time.perf_counter())
            _refuse(expired)
            if job is not None:
                job.respond(outcome := self._outcome(job))
                if isinstance(outcome, TaktdError) and outcome.code == "device_lost":
                    raise DeviceLostError(str(outcome))

    def _outcome(self, job: Job) -> Message | TaktdError:
        self.busy = True
        try:
            return job.model.answer(job.request, job.received_s)
        except TaktdError as error:
            return error
        finally:
            self.busy = False


def _refuse(dropped: Iterable[tuple[Job, TaktdError]]) -> None:
    for job, error in dropped:
        job.model.count(error)
        job.respond(error)


def _shutting_down() -> TaktdError:
    return failure("shutting_down", "the daemon is shutting down")
