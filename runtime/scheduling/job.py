"""One request on its way through a model, a step at a time."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from taktd.engines.stepping import Stepper, Steps
from taktd.robots.errors import TaktdError
from taktd.robots.transport.jpeg import decode_jpegs
from taktd.robots.wire import Message
from taktd.runtime.scheduling.observers import RequestObserver, RequestRecord
from taktd.runtime.scheduling.requests import Request, reply_message, wire_error
from taktd.runtime.scheduling.schedule import Waiting
from taktd.runtime.scheduling.served import ServedModel


class Job:
    """A request that a model has accepted. The queue decides when it does each step."""

    def __init__(
        self,
        model: ServedModel,
        request: Request,
        received_s: float,
        respond: Callable[[Message | TaktdError], None],
        observers: Sequence[RequestObserver],
    ) -> None:
        """`received_s` is on the perf_counter clock. `respond` is called exactly once, from any thread."""
        self.model, self._respond, self._observers = model, respond, observers
        self._record = RequestRecord(model, request, received_s)
        self.last_step_s = 0.0

    @property
    def next_step(self) -> tuple[str, float]:
        """Its name, and how long it will take."""
        return self._stepper.next_step.name, self._stepper.expected_s

    def begin(self) -> "Waiting[Job]":
        """Its place in the schedule. No work is done yet."""
        request, model, robot = self._record.request, self.model, self._record.request.robot
        self._stepper = Stepper(self._answering(), model.loaded.model.times, request.size_bytes)
        return Waiting(
            self,
            (request.peer, model.name, request.operation),
            self._record.received_s,
            request.budget_ms,
            request.margin_ms,
            connection=request.peer,
            robot=(robot.name, model.name) if robot and robot.hz else None,
            background=not model.preempts,
            exclusive=None if model.loaded.model.interleaves else model.name,
        )

    @contextmanager
    def working(self) -> Iterator[None]:
        """The context of each stretch of steps, which lasts until the job ends or is preempted."""
        if not self._record.steps_done:
            for observer in self._observers:
                observer.started(self._record)
        with ExitStack() as stack:
            for observer in self._observers:
                stack.enter_context(observer.working(self._record))
            yield

    def advance(self) -> Message | TaktdError | None:
        """Do a step. Returns the outcome, if that was the last."""
        record, started_s = self._record, time.perf_counter()
        try:
            record.is_answered = not self._stepper.advance()
            return self._stepper.result if record.is_answered else None
        except Exception as error:
            return wire_error(error)
        finally:
            self.last_step_s = time.perf_counter() - started_s
            record.worked_ms += 1e3 * self.last_step_s
            record.steps_done += 1

    def end(self, outcome: Message | TaktdError) -> None:
        """Send the outcome, with the observers told before and after."""
        self._record.took_ms = 1e3 * (time.perf_counter() - self._record.received_s)
        if isinstance(outcome, Message):
            identity = {"model": self.model.name, "fingerprint": self.model.description["fingerprint"]}
            outcome.header = identity | outcome.header | {"timing": self._timing()}
        # The steps refer back to this job, and hold tensors that should not have to wait for the garbage collector.
        vars(self).pop("_stepper", None)
        for observer in self._observers:
            observer.ended(self._record, outcome)
        self._respond(outcome)
        for observer in self._observers:
            observer.replied(self._record, outcome)

    def _answering(self) -> Steps[Message]:
        record, model, started_s = self._record, self.model.loaded.model, time.perf_counter()
        inputs = decode_jpegs(record.request.task.inputs)
        record.decode_ms = 1e3 * (time.perf_counter() - started_s)
        record.input_shapes = tuple(getattr(value, "shape", None) for value in inputs.values())
        before, after = None, self.model.check_files()
        task, warnings = record.request.task.repeatable(model, self.model.description["fingerprint"])
        record.request = replace(record.request, task=task)
        # Weights that were written to meanwhile are right again, but may not have been throughout.
        while before != after:
            reply = reply_message((yield from task.run(model, inputs)))
            before, after = after, self.model.check_files()
        reply.header["warnings"] = [*reply.header.get("warnings", ()), *warnings]
        reply.check_size()
        return reply

    def _timing(self) -> dict[str, object]:
        record, stages_ms = self._record, self._stepper.stages_ms
        stages_ms["prepare"] -= record.decode_ms
        return {
            "daemon_ms": record.took_ms,
            "queue_ms": record.took_ms - record.worked_ms,
            "decode_ms": record.decode_ms,
            "engine_ms": record.engine_ms,
            "stages_ms": stages_ms,
        }
