"""The models in service, and how others take their places without a gap."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from taktd.engines.backends.base import BackendOptions
from taktd.engines.backends.placement import Choice, Placement
from taktd.engines.bundle.store import Bundle
from taktd.engines.errors import DeviceLostError, EngineError
from taktd.engines.kinds.registry import open_bundle
from taktd.engines.progress import Progress
from taktd.robots.errors import failure
from taktd.runtime.config.settings import Assignment
from taktd.runtime.errors import StartupError
from taktd.runtime.scheduling.job import Job
from taktd.runtime.scheduling.served import ServedModel
from taktd.runtime.scheduling.worker import DeviceQueue, Worker
from taktd.telemetry.monitor import Monitor


@dataclass(frozen=True)
class _WorkerSet:
    """The workers for a set of assignments, and what it takes to make another for one that fails to load."""

    workers: dict[str, Worker]
    placement: Placement
    bundles: Sequence[Bundle]


class ModelRegistry:
    """The models in service, each with its worker. Any thread may ask about it. Devices do not wait for each other."""

    def __init__(
        self,
        assignments: Mapping[str, Assignment],
        options: BackendOptions,
        monitor: Monitor,
        progress: Progress,
        on_change: Callable[[], None],
    ) -> None:
        """Reads the manifests and chooses the devices. `on_change` is called when it is ready, and as workers end."""
        self._options, self._monitor, self._progress, self._on_change = options, monitor, progress, on_change
        self._queues: dict[str, DeviceQueue] = defaultdict(DeviceQueue)
        self._swap = threading.Lock()
        self._serving: dict[str, Worker] = {}
        self._devices = {name: assignment.device for name, assignment in assignments.items()}
        self._others: list[Worker] = []
        """Those that are coming or going."""
        self._failure: BaseException | None = None
        self.ready = self.is_stopping = False
        self._first = self._workers_for(assignments)
        self._serving = self._first.workers

    @property
    def models(self) -> list[ServedModel]:
        return [worker.model for worker in self._serving.values()]

    @property
    def busy(self) -> bool:
        return self.longest_step() is not None

    @property
    def waiting(self) -> int:
        return sum(queue.waiting for queue in list(self._queues.values()))

    @property
    def is_serving(self) -> bool:
        return any(worker.is_running for worker in self._serving.values()) or self.busy or self.waiting > 0

    @property
    def finished(self) -> bool:
        return not any(worker.is_running for worker in (*self._serving.values(), *self._others))

    @property
    def failure(self) -> BaseException | None:
        """Why the daemon cannot go on. Until it is ready, a worker that has failed may yet be replaced."""
        ended = (worker.failure for worker in self._serving.values() if self.ready and worker.finished.is_set())
        return self._failure or next(filter(None, ended), None)

    def longest_step(self) -> tuple[str, float] | None:
        """The model whose step has been under way the longest, and for how many seconds."""
        steps = [running for queue in list(self._queues.values()) if (running := queue.running)]
        if not steps:
            return None
        job, began_s = min(steps, key=lambda step: step[1])
        return job.model.name, time.perf_counter() - began_s

    def start(self) -> None:
        threading.Thread(target=self._load_at_start, name="taktd-loader", daemon=True).start()

    @contextmanager
    def held(self) -> Iterator[Sequence[ServedModel]]:
        """No swap comes between choosing one of these and submitting to it."""
        with self._swap:
            yield self.models

    def submit(self, job: Job) -> None:
        if self.is_stopping:
            job.end(failure("shutting_down", "the daemon is shutting down"))
        elif not self.ready:
            job.end(failure("not_ready", "the daemon is still loading and verifying its models"))
        else:
            self._queues[job.model.device_id].submit(job)

    def replace(
        self,
        assignments: Mapping[str, Assignment],
        check_models: Callable[[list[dict[str, Any]]], None],
        check_room: Callable[[int], None],
    ) -> list[str]:
        """Load what has changed beside the old, and swap all of it or none. Returns the names that are new.

        It blocks, and only one thread may call it. `check_models` is given the descriptions of all that would be
        served, and `check_room` the bytes that the CPU's new models need.
        """
        worker_set, old = self._workers_for(assignments), self._serving
        wanted = worker_set.workers
        self._others = new = [worker for worker in wanted.values() if worker not in old.values()]
        try:
            check_models([worker.model.description for worker in wanted.values()])
            check_room(_cpu_bytes(new))
            self._load(worker_set, new, check_room)
            with self._swap:
                self._check_not_stopping()
                self._serving, self._others = (
                    wanted,
                    [worker for worker in old.values() if worker not in wanted.values()],
                )
                self._devices = {name: assignment.device for name, assignment in assignments.items()}
        finally:
            self._retire(self._others)
        return [worker.model.name for worker in new]

    def drain(self) -> None:
        """The policy requests that were accepted are answered. All others are refused."""
        with self._swap:
            self.is_stopping = True
        for worker in (*self._serving.values(), *self._others):
            worker.retire() if worker.model.preempts else worker.stop()

    def stop(self) -> None:
        for worker in (*self._serving.values(), *self._others):
            worker.stop()

    def _workers_for(self, assignments: Mapping[str, Assignment]) -> _WorkerSet:
        """Those that would serve the same again are kept."""
        # Resolved, so that a link that is turned to another bundle during the loading does not mix the two.
        bundles = {name: open_bundle(assignment.bundle.resolve()) for name, assignment in assignments.items()}
        others, workers = list(bundles.values()), {}
        for name, worker in self._serving.items():
            is_assigned = name in assignments and assignments[name].device == self._devices[name]
            if is_assigned and worker.model.is_as_good_as(bundles[name], others):
                workers[name] = worker
        names = [name for name in assignments if name not in workers]
        placement = Placement(
            [bundles[name] for name in names], self._options, [assignments[name].device for name in names]
        )
        for name, choice in zip(names, placement.choices, strict=True):
            workers[name] = self._worker(name, choice, placement, others)
        return _WorkerSet({name: workers[name] for name in assignments}, placement, others)

    def _worker(self, name: str, choice: Choice, placement: Placement, others: Sequence[Bundle]) -> Worker:
        model = ServedModel(name, choice, others, self._monitor, self._progress)
        return Worker(model, self._queues[model.device_id], placement.using(choice), self._on_change)

    def _load_at_start(self) -> None:
        worker_set = self._first
        del self._first  # Or the first models would stay in memory after a reload.
        try:
            self._load(worker_set, list(worker_set.workers.values()), lambda _: None)
            self.ready = not self.is_stopping
        except BaseException as error:
            self._failure = None if self.is_stopping else error
        self._on_change()

    def _load(self, worker_set: _WorkerSet, workers: list[Worker], check_room: Callable[[int], None]) -> None:
        """One at a time, since a build takes all the memory that it can get.

        Under `auto`, one that fails gives its place, here and in the set, to one with the next backend.
        """
        loaded = 0
        while loaded < len(workers):
            self._check_not_stopping()
            model = workers[loaded].model
            try:
                workers[loaded].load()
                loaded += 1
            except EngineError as error:
                choice = worker_set.placement.instead_of(model.choice, error)
                successor = self._worker(model.name, choice, worker_set.placement, worker_set.bundles)
                workers[loaded] = worker_set.workers[model.name] = successor
                check_room(_cpu_bytes(workers[loaded:]))

    def _check_not_stopping(self) -> None:
        if self.is_stopping:
            raise StartupError("the daemon is shutting down")

    def _retire(self, workers: Sequence[Worker]) -> None:
        for worker in workers:
            worker.retire()
        for worker in workers:
            if worker.is_running:
                worker.finished.wait()
            if isinstance(worker.failure, DeviceLostError):
                self._failure = worker.failure
        self._others = []


def _cpu_bytes(workers: Sequence[Worker]) -> int:
    return sum(worker.model.weight_bytes for worker in workers if worker.model.device_id == "cpu")
