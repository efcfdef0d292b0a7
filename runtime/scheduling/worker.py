"""A thread for each model, which loads it and runs it. The models of one device take turns, a step at a time.

A GPU's buffers and graphs belong to the thread that made them. So a new model loads while the old one answers.
"""

import threading
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager

from taktd.engines.errors import DeviceLostError
from taktd.robots.errors import TaktdError, failure
from taktd.runtime.scheduling.job import Job
from taktd.runtime.scheduling.schedule import Dropped, Schedule
from taktd.runtime.scheduling.served import ServedModel

# Background work that does not fit waits for a robot's request, or for the time at which that robot is given up.
_BLOCKED_POLL_S = 0.02


class DeviceQueue:
    """One device's schedule behind a lock, and whose step is running."""

    def __init__(self) -> None:
        self._schedule: Schedule[Job] = Schedule()
        self._lock = threading.Lock()
        self._calls: dict[ServedModel, threading.Condition] = {}
        self._retiring: set[ServedModel] = set()
        self.running: tuple[Job, float] | None = None
        """With the time at which its step began. Any thread may read it."""

    @property
    def waiting(self) -> int:
        return len(self._schedule)

    def join(self, model: ServedModel) -> None:
        with self._lock:
            self._calls[model] = threading.Condition(self._lock)

    def submit(self, job: Job) -> None:
        with self._lock:
            if job.model not in self._calls or job.model in self._retiring:
                dropped = [(job, _shutting_down())]
            else:
                # Handed on here, so that a worker that never takes its turn counts as hung.
                dropped = self._schedule.add(job.begin()) + self._hand_on()
                self._calls[job.model].notify()
        _refuse(dropped)

    def retire(self, model: ServedModel) -> None:
        """It takes no more requests, and finishes those that it has."""
        with self._lock:
            if model in self._calls:
                self._retiring.add(model)
                self._calls[model].notify()

    def refuse(self, model: ServedModel) -> None:
        """Those of its requests that are not in the middle of a step."""
        with self._lock:
            jobs = self._schedule.remove(lambda job: job.model is model)
        _refuse((job, _shutting_down()) for job in jobs)

    def leave(self, model: ServedModel) -> None:
        with self._lock:
            self._calls.pop(model, None)
            self._retiring.discard(model)
            if self.running and self.running[0].model is model:
                self.running = None
        self.refuse(model)

    def next_for(self, model: ServedModel, *, wait: bool) -> Job | None:
        """The job whose step it may now do. With `wait`, None means that it has retired and has none left."""
        while True:
            with self._lock:
                dropped = self._hand_on()
                job = self.running[0] if self.running and self.running[0].model is model else None
                has_work = job is not None or any(other.model is model for other in self._schedule)
                is_over = job is not None or not wait or (model in self._retiring and not has_work)
                if not is_over and not dropped:
                    self._calls[model].wait(_BLOCKED_POLL_S if has_work else None)
            _refuse(dropped)
            if is_over:
                return job

    def end_step(self, job: Job, *, is_last: bool) -> None:
        with self._lock:
            if is_last:
                self._schedule.finish(job.last_step_s, time.perf_counter())
            else:
                self._schedule.put_back(job.last_step_s, *job.next_step)
            self.running = None

    def _hand_on(self) -> Dropped[Job]:
        if self.running is not None:
            return []
        job, dropped = self._schedule.take(now_s := time.perf_counter())
        if job is not None:
            self.running = job, now_s
            self._calls[job.model].notify()
        return dropped


class Worker:
    """The thread of one model."""

    def __init__(
        self, model: ServedModel, queue: DeviceQueue, device: AbstractContextManager[object], on_end: Callable[[], None]
    ) -> None:
        self.model, self.queue, self._device, self._on_end = model, queue, device, on_end
        self.failure: BaseException | None = None
        self.finished = threading.Event()
        self._settled = threading.Event()
        self._has_started = self._is_stopping = False

    @property
    def is_running(self) -> bool:
        return self._has_started and not self.finished.is_set()

    def load(self) -> None:
        """Returns when the model is verified and takes requests. Raises if it is not."""
        self.queue.join(self.model)
        self._has_started = True
        threading.Thread(target=self._run, name="taktd-worker", daemon=True).start()
        self._settled.wait()
        if self.failure is not None:
            raise self.failure

    def retire(self) -> None:
        self.queue.retire(self.model)

    def stop(self) -> None:
        """Also refuses what it has accepted."""
        self._is_stopping = True
        self.retire()
        self.queue.refuse(self.model)

    def _run(self) -> None:
        try:
            with self._device:
                self.model.load()
                self._settled.set()
                while job := self.queue.next_for(self.model, wait=True):
                    self._stay_with(job)
                    del job  # Or an idle daemon would keep the last observation.
        except BaseException as error:
            self.failure = error
        self.queue.leave(self.model)
        self.finished.set()
        self._settled.set()
        self._on_end()
        if isinstance(self.failure, DeviceLostError):
            # PyCUDA would abort the process, before the last replies are out, if this thread ended with its context.
            threading.Event().wait()

    def _stay_with(self, job: Job) -> None:
        """Until it is done or another's turn has come."""
        with job.working():
            while (outcome := job.advance()) is None:
                self.queue.end_step(job, is_last=False)
                if self._is_stopping:
                    self.queue.refuse(self.model)
                if self.queue.next_for(self.model, wait=False) is not job:
                    return
        # Before the reply, so that whoever has the answer never finds the daemon busy with it.
        self.queue.end_step(job, is_last=True)
        job.end(outcome)
        if isinstance(outcome, TaktdError) and outcome.code == "device_lost":
            raise DeviceLostError(str(outcome))


def _refuse(dropped: Iterable[tuple[Job, TaktdError]]) -> None:
    for job, error in dropped:
        job.end(error)


def _shutting_down() -> TaktdError:
    return failure("shutting_down", "the daemon is shutting down")
