"""One request on its way through a model, a step at a time."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from taktd.engines import errors
from taktd.engines.model import Model
from taktd.engines.stepping import Stepper, Steps
from taktd.robots.errors import ErrorCode, TaktdError, failure
from taktd.robots.results.chunk import Outlier
from taktd.robots.status import RobotStatus
from taktd.robots.transport.jpeg import decode_jpegs
from taktd.robots.wire import Message
from taktd.runtime.errors import as_failure
from taktd.runtime.recorder.entry import Entry
from taktd.runtime.recorder.recorder import Recorder
from taktd.runtime.scheduling.diagnosis import outside_training
from taktd.runtime.scheduling.operations import answering
from taktd.runtime.scheduling.requests import Predict, Request
from taktd.runtime.scheduling.schedule import Waiting
from taktd.runtime.scheduling.served import ServedModel
from taktd.runtime.scheduling.tracker import RobotTracker
from taktd.telemetry.accounting.ledger import Key
from taktd.telemetry.monitor import Monitor

_log = logging.getLogger("taktd")

# The most specific first.
_CODES: dict[type[Exception], ErrorCode] = {
    errors.PromptError: "invalid_prompt",
    errors.LatentError: "invalid_latent",
    errors.ActionsError: "invalid_actions",
    errors.TooLargeError: "too_large",
    errors.UnsupportedError: "incompatible_model",
    errors.InputError: "invalid_observation",
    errors.DeviceLostError: "device_lost",
    errors.OutOfMemoryError: "out_of_memory",
    errors.DeviceError: "device_error",
    errors.InferenceError: "inference_failed",
}


class Job:
    def __init__(
        self,
        model: ServedModel,
        request: Request,
        received_s: float,
        respond: Callable[[Message | TaktdError], None],
        monitor: Monitor,
        tracker: RobotTracker,
        recorder: Recorder | None,
    ) -> None:
        """`received_s` is on the perf_counter clock. `respond` is called exactly once, from any thread."""
        self.model, self._request, self._received_s, self._respond = model, request, received_s, respond
        self._monitor, self._tracker, self._recorder = monitor, tracker, recorder
        self._is_policy = isinstance(request.task, Predict)
        self.last_step_s = self._worked_s = self._decode_s = 0.0
        self._steps_done, self._is_answered = 0, False
        self._shapes: tuple[object, ...] = ()

    @property
    def next_step(self) -> tuple[str, float]:
        """Its name, and how long it will take."""
        return self._stepper.next_step.name, self._stepper.expected_s

    def begin(self) -> "Waiting[Job]":
        """Its place in the schedule. No work is done yet."""
        request, model, robot = self._request, self.model, self._request.robot
        self._stepper = Stepper(self._answering(), model.times, request.size_bytes)
        return Waiting(
            self,
            (request.peer, model.name, type(request.task).__name__),
            self._received_s,
            request.budget_ms,
            request.margin_ms,
            connection=request.peer,
            robot=(robot.name, model.name) if robot and robot.hz else None,
            background=not self._is_policy,
            exclusive=None if model.interleaves else model.name,
        )

    @contextmanager
    def metered(self) -> Iterator[None]:
        """Around each stretch of steps."""
        executed = self._note_arrival() if self._is_policy and not self._steps_done else 0
        with self._monitor.busy(self._account_of(self._request.robot)) as span:
            span.actions = executed
            yield
            span.chunks = int(self._is_answered)

    def advance(self) -> Message | TaktdError | None:
        """Do a step. Returns the outcome, if that was the last."""
        started_s = time.perf_counter()
        try:
            self._is_answered = not self._stepper.advance()
            return self._stepper.result if self._is_answered else None
        except TaktdError as error:
            return error
        except (errors.InputError, errors.InferenceError) as error:
            return failure(next(code for kind, code in _CODES.items() if isinstance(error, kind)), str(error))
        except Exception as error:
            return as_failure(error)
        finally:
            self.last_step_s = time.perf_counter() - started_s
            self._worked_s, self._steps_done = self._worked_s + self.last_step_s, self._steps_done + 1

    def end(self, outcome: Message | TaktdError) -> None:
        if isinstance(outcome, TaktdError):
            self.model.count(
                outcome, too_slow=outcome.code == "expired" and 1e3 * self._worked_s > self._request.budget_ms / 2
            )
        else:
            identity = {"model": self.model.name, "fingerprint": self.model.description["fingerprint"]}
            outcome.header = identity | outcome.header | {"timing": self._note_answer()}
            if entries := outcome.header.get("outliers"):
                self._note_outliers([Outlier.read(entry) for entry in entries])
        # The steps refer back to this job, and hold tensors that should not have to wait for the garbage collector.
        vars(self).pop("_stepper", None)
        self._respond(outcome)
        # A flood of requests that never ran would push the robot's own out of the ring.
        is_a_robots = self._request.robot and isinstance(outcome, TaktdError) and outcome.code == "expired"
        if self._recorder and self._is_policy and (self._steps_done or is_a_robots):
            self._recorder.offer(Entry(self.model.description, self._request, self._received_s, outcome))

    def _answering(self) -> Steps[Message]:
        started_s = time.perf_counter()
        observation = decode_jpegs(self._request.observation)
        self._decode_s = time.perf_counter() - started_s
        self._shapes = tuple(getattr(value, "shape", None) for value in observation.values())
        before, after = None, self.model.check_files()
        warnings = self._settle_prediction()
        # Weights that were written to meanwhile are right again, but may not have been throughout.
        while before != after:
            reply = yield from answering(self.model.loaded, self._request.task, observation)
            before, after = after, self.model.check_files()
        reply.header["warnings"] = [*reply.header.get("warnings", ()), *warnings]
        reply.check_size()
        return reply

    def _settle_prediction(self) -> list[str]:
        """Makes the request what the model will really be given, which is what a replay needs. Returns warnings."""
        task, loaded, warnings = self._request.task, self.model.loaded, []
        if isinstance(task, Predict) and isinstance(loaded, Model):
            if task.prefix and task.prefix_from not in (None, self.model.description["fingerprint"]):
                task, warnings = replace(task, prefix=None), ["ignored the prefix, which is from another model"]
            noise = loaded.policy.draw_noise() if task.noise is None else task.noise
            self._request = replace(self._request, task=replace(task, noise=noise))
        return warnings

    def _note_arrival(self) -> int:
        """Returns the actions that the robot has executed since its last request, in this episode."""
        robot, arrived_s = self._request.robot, time.monotonic() - (time.perf_counter() - self._received_s)
        executed, episode = self._tracker.note_request(robot, self._request.peer, self.model.name, arrived_s)
        if robot and executed and episode != robot.episode:  # Those were the last episode's last actions.
            with self._monitor.busy(self._account_of(replace(robot, episode=episode))) as span:
                span.actions, executed = executed, 0
        return executed

    def _note_answer(self) -> dict[str, object]:
        request, stages_ms = self._request, self._stepper.stages_ms
        took_ms, worked_ms, decode_ms = (
            1e3 * s for s in (time.perf_counter() - self._received_s, self._worked_s, self._decode_s)
        )
        stages_ms["prepare"] -= decode_ms
        self._tracker.note_answer(request.robot, took_ms, time.monotonic())
        deadline_ms = request.budget_ms if request.margin_ms is None else min(request.margin_ms, request.budget_ms)
        late_by = None if took_ms <= deadline_ms else "engine" if worked_ms > deadline_ms else "queue"
        self.model.note_answer(
            (type(request.task).__name__, self._shapes, self._steps_done), worked_ms - decode_ms, late_by
        )
        return {
            "daemon_ms": took_ms,
            "queue_ms": took_ms - worked_ms,
            "decode_ms": decode_ms,
            "engine_ms": worked_ms - decode_ms,
            "stages_ms": stages_ms,
        }

    def _note_outliers(self, outliers: list[Outlier]) -> None:
        name = self._request.robot.name if self._request.robot else self._request.peer
        if self._tracker.note_outliers(name, outliers, time.monotonic()):
            _log.warning("%s", outside_training(name, self.model.name, outliers))

    def _account_of(self, robot: RobotStatus | None) -> Key:
        if robot is None:
            return (self.model.name,)
        return (self.model.name, robot.name, *(() if robot.episode is None else (str(robot.episode),)))
