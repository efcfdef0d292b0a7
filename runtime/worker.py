"""The thread that owns the device: it loads the models, then runs one request at a time."""

import queue
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from taktd.engines.backends.placement import Placement
from taktd.engines.errors import DeviceLostError
from taktd.robots.errors import TaktdError, failure
from taktd.robots.wire import Message
from taktd.runtime.requests import PredictRequest
from taktd.runtime.served import ServedModel

MAX_WAITING = 16


@dataclass(frozen=True)
class Job:
    model: ServedModel
    request: PredictRequest
    received_s: float
    respond: Callable[[Message | TaktdError], None]
    """Called exactly once, from the worker thread."""


class Worker:
    def __init__(self, models: Sequence[ServedModel], devices: Placement, on_change: Callable[[], None]) -> None:
        """`on_change` is called when the worker becomes ready, and when it has finished."""
        self._devices = devices
        self.ready = self.busy = self.finished = False
        self.failure: BaseException | None = None
        self._models = models
        self._on_change = on_change
        self._stopping = False
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="taktd-worker", daemon=True)

    @property
    def waiting(self) -> int:
        return self._jobs.qsize()

    def start(self) -> None:
        self._thread.start()

    def submit(self, job: Job) -> None:
        if self._stopping:
            raise _shutting_down()
        if not self.ready:
            raise failure("not_ready", "the daemon is still loading and verifying its models")
        if self.waiting >= MAX_WAITING:
            raise failure("busy", f"{MAX_WAITING} requests are already waiting; send the next when one is answered")
        self._jobs.put(job)

    def stop(self) -> None:
        """The running request is finished; those that wait are refused."""
        self._stopping = True
        self._jobs.put(None)

    def _run(self) -> None:
        try:
            with self._devices:
                self._work()
        except BaseException as error:
            self.failure = error
        self._stopping = self.finished = True
        self._on_change()
        if isinstance(self.failure, DeviceLostError):
            # PyCUDA would abort the process, before the last replies are out, if this thread ended with its context.
            threading.Event().wait()

    def _work(self) -> None:
        for model in self._models:
            model.load()
        self.ready = True
        self._on_change()
        lost = None
        while (job := self._jobs.get()) is not None:
            outcome = self._outcome(job)
            if isinstance(outcome, TaktdError) and outcome.code == "device_lost":
                lost = DeviceLostError(str(outcome))
                self.stop()
            job.respond(outcome)
        if lost:
            raise lost

    def _outcome(self, job: Job) -> Message | TaktdError:
        if self._stopping:
            job.model.count(refusal := _shutting_down())
            return refusal
        self.busy = True
        try:
            return job.model.answer(job.request, job.received_s)
        except TaktdError as error:
            return error
        finally:
            self.busy = False


def _shutting_down() -> TaktdError:
    return failure("shutting_down", "the daemon is shutting down")
