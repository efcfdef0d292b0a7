"""A thread for each device: it loads that device's models, then does one step of a request at a time."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from taktd.engines.backends.placement import Placement
from taktd.engines.errors import DeviceLostError
from taktd.robots.errors import TaktdError, failure
from taktd.runtime.job import Job
from taktd.runtime.schedule import Schedule
from taktd.runtime.served import ServedModel

# Background work that does not fit waits for a robot's request, or for the time at which that robot is given up.
_BLOCKED_POLL_S = 0.02


class Worker:
    def __init__(
        self, models: Sequence[ServedModel], device: AbstractContextManager[object], on_change: Callable[[], None]
    ) -> None:
        """`on_change` is called when the worker becomes ready, and when it has finished."""
        self.ready = self.busy = self.finished = False
        self.failure: BaseException | None = None
        self._models, self._device, self._on_change = models, device, on_change
        self._stopping = False
        self._schedule: Schedule[Job] = Schedule()
        self._changed = threading.Condition()

    @property
    def waiting(self) -> int:
        return len(self._schedule)

    def start(self, loading: threading.Lock) -> None:
        threading.Thread(target=self._run, args=[loading], name="taktd-worker", daemon=True).start()

    def submit(self, job: Job) -> None:
        with self._changed:
            if self._stopping:
                dropped = [(job, _shutting_down())]
            elif not self.ready:
                dropped = [(job, failure("not_ready", "the daemon is still loading and verifying its models"))]
            else:
                dropped = self._schedule.add(job.begin())
                self._changed.notify()
        _refuse(dropped)

    def stop(self, *, at_once: bool = False) -> None:
        """Policy requests that are under way are finished, unless `at_once`. The others are refused."""
        with self._changed:
            self._stopping, waiting = True, self._schedule.clear(keep_policies_under_way=not at_once)
            self._changed.notify()
        _refuse((job, _shutting_down()) for job in waiting)

    def _run(self, loading: threading.Lock) -> None:
        try:
            with self._device:
                with loading:
                    for model in self._models:
                        if not self._stopping:
                            model.load()
                self.ready = not self._stopping
                self._on_change()
                self._work()
        except BaseException as error:
            self.failure = error
        self.stop(at_once=True)
        self.finished = True
        self._on_change()
        if isinstance(self.failure, DeviceLostError):
            # PyCUDA would abort the process, before the last replies are out, if this thread ended with its context.
            threading.Event().wait()

    def _work(self) -> None:
        while job := self._next(wait=True):
            while job:
                job = self._stay_with(job)

    def _stay_with(self, job: Job) -> Job | None:
        """Until it is done or another's turn has come. Returns that other."""
        with self._working(), job.metered():
            while (outcome := job.advance()) is None:
                with self._changed:
                    self._schedule.put_back(job.last_step_s, *job.next_step)
                if self._stopping:
                    self.stop()
                if (following := self._next(wait=False)) is not job:
                    return following
        with self._changed:
            self._schedule.finish(job.last_step_s, time.perf_counter())
        job.end(outcome)
        if isinstance(outcome, TaktdError) and outcome.code == "device_lost":
            raise DeviceLostError(str(outcome))
        return self._next(wait=False)

    @contextmanager
    def _working(self) -> Iterator[None]:
        """It ends before the reply goes out, so that whoever has the answer never finds the daemon busy with it."""
        self.busy = True
        try:
            yield
        finally:
            self.busy = False

    def _next(self, *, wait: bool) -> Job | None:
        """With `wait`, None means that it is time to stop."""
        while True:
            with self._changed:
                job, dropped = self._schedule.take(time.perf_counter())
                is_over = job is not None or self._stopping or not wait
                if not is_over and not dropped:
                    self._changed.wait(_BLOCKED_POLL_S if len(self._schedule) else None)
            _refuse(dropped)
            if is_over:
                return job


class Workers:
    """Devices do not wait for each other."""

    def __init__(self, models: Sequence[ServedModel], placement: Placement, on_change: Callable[[], None]) -> None:
        self._by_device = {
            device: Worker([model for model in models if model.device_id == device], placement.using(device), on_change)
            for device in placement.device_ids
        }
        self._all = self._by_device.values()

    @property
    def ready(self) -> bool:
        return all(worker.ready for worker in self._all)

    @property
    def busy(self) -> bool:
        return any(worker.busy for worker in self._all)

    @property
    def waiting(self) -> int:
        return sum(worker.waiting for worker in self._all)

    @property
    def finished(self) -> bool:
        return all(worker.finished for worker in self._all)

    @property
    def failure(self) -> BaseException | None:
        return next((worker.failure for worker in self._all if worker.finished and worker.failure), None)

    def start(self) -> None:
        # One at a time, since a build takes all the memory that it can get and its log would be mixed with another's.
        loading = threading.Lock()
        for worker in self._all:
            worker.start(loading)

    def submit(self, job: Job) -> None:
        self._by_device[job.model.device_id].submit(job)

    def stop(self) -> None:
        for worker in self._all:
            worker.stop()


def _refuse(dropped: Iterable[tuple[Job, TaktdError]]) -> None:
    for job, error in dropped:
        job.end(error)


def _shutting_down() -> TaktdError:
    return failure("shutting_down", "the daemon is shutting down")
