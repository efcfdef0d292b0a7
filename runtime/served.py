"""One model inside the daemon. The worker thread loads and runs it; the I/O thread reads its record."""

import logging
import threading
import time
from collections import Counter, deque
from dataclasses import replace
from functools import partial
from typing import Any

from taktd.engines.backends.placement import Choice
from taktd.engines.bundle.description import describe
from taktd.engines.bundle.store import MappedFiles
from taktd.engines.errors import DeviceError, DeviceLostError, InferenceError, InputError, OutOfMemoryError
from taktd.engines.model import Model
from taktd.engines.verify.compare import Report
from taktd.robots.errors import ErrorCode, ModelError, TaktdError, failure
from taktd.robots.jpeg import decode_jpegs
from taktd.robots.status import RobotStatus
from taktd.robots.wire import Message
from taktd.runtime.diagnosis import PaceWatch, likely_cause
from taktd.runtime.requests import PredictRequest
from taktd.runtime.roster import Roster
from taktd.telemetry.latency import percentiles_ms
from taktd.telemetry.ledger import Key
from taktd.telemetry.monitor import Monitor

_log = logging.getLogger("taktd")
_LATENCY_WINDOW = 1000
# The most specific first.
_CODES: dict[type[Exception], ErrorCode] = {
    InputError: "invalid_observation",
    DeviceLostError: "device_lost",
    OutOfMemoryError: "out_of_memory",
    DeviceError: "device_error",
    InferenceError: "inference_failed",
}
_DROPS = ("expired", "superseded", "busy", "shutting_down")
_LOADING: Key = ("(loading)",)
_IN_HEALTH = ("name", "kind", "family", "backend", "device", "precision", "emulated", "fingerprint")


class ServedModel:
    def __init__(self, name: str, choice: Choice, monitor: Monitor, roster: Roster) -> None:
        self._monitor, self._roster, self._pace = monitor, roster, PaceWatch(lambda: monitor.conditions)
        self._misses: Counter[str] = Counter()
        self.name = name
        self._choice, self._bundle = choice, choice.bundle
        self.description = {"name": name} | choice.summary | describe(choice.bundle)
        self._model: Model | None = None
        self._verification: Report | None = None
        self._lock = threading.Lock()
        self._answered = 0
        self._errors: Counter[str] = Counter()
        self._engine_ms: deque[float] = deque(maxlen=_LATENCY_WINDOW)
        self._fault: str | None = None

    def load(self) -> None:
        with self._monitor.busy(_LOADING):
            self._load()

    def _load(self) -> None:
        _log.info("%s: loading %s as %s", self.name, self._bundle.folder, self._choice)
        self._files = MappedFiles(self._bundle)
        model = Model.load(self._bundle, self._choice.backend, partial(_log.info, "%s: %s", self.name))
        _log.info("%s: replaying %d reference cases", self.name, len(self._bundle.manifest.cases))
        self._verification = model.prove()
        self._model = model
        _log.info("%s: verified, with an RMS error of %.2g σ", self.name, self._verification.action_rms_sigma)
        for warning in self.warnings():
            _log.warning("%s", warning)

    def warnings(self) -> list[str]:
        """Ways in which it runs slower than it could."""
        warnings = []
        if self._choice.backend.emulates:
            precision = self.description["precision"]
            warnings.append(f"{self.name} is emulated on the CPU, which shows {precision}'s accuracy and not its speed")
        if self._choice.leaves_a_gpu_unused:
            warnings.append(f"{self.name} runs on the CPU, though this machine has a GPU: {self._choice.reason}")
        if (graphs := self._cuda_graphs()) not in (None, "on", "off"):
            warnings.append(f"{self.name} runs without CUDA graphs, since their capture {graphs}")
        return warnings

    def answer(self, request: PredictRequest, received_s: float) -> Message:
        """`received_s` is on the perf_counter clock."""
        try:
            return self._predict(request, received_s)
        except TaktdError as error:
            refusal = error
        except (InputError, InferenceError) as error:
            refusal = failure(next(code for kind, code in _CODES.items() if isinstance(error, kind)), str(error))
        except Exception as error:  # One request's bug must not take the daemon from the other robots.
            _log.exception("%s: unexpected failure", self.name)
            refusal = failure("internal", f"unexpected {type(error).__name__} in the daemon; its log has the details")
        self.count(refusal)
        raise refusal

    def count(self, error: TaktdError) -> None:
        with self._lock:
            self._errors[error.code] += 1
            if isinstance(error, ModelError):
                self._fault = str(error)

    def health(self) -> dict[str, Any]:
        with self._lock:
            answered, errors, engine_ms, fault = self._answered, dict(self._errors), list(self._engine_ms), self._fault
            misses = dict(self._misses)
        causes = [f"{self.name} failed its last inference: {fault}"] if fault else []
        if slow := self._pace.slowdown(time.monotonic()):
            cause = likely_cause(self._monitor.conditions, slow.conditions_then)
            causes.append(
                f"{self.name} takes {slow.now_ms:.0f} ms, against {slow.best_ms:.0f} ms before. Likely cause: {cause}"
            )
        verification = None
        if report := self._verification:
            figures = ("passed", "action_max_sigma", "action_rms_sigma", "latent_drift")
            sources = sorted({case.answers_from for case in self._bundle.manifest.cases})
            verification = {name: getattr(report, name) for name in figures} | {"answers_from": sources}
        return {key: self.description[key] for key in _IN_HEALTH} | {
            "backend_reason": self._choice.reason,
            "cuda_graphs": self._cuda_graphs(),
            "status": "starting" if self._model is None else "degraded" if causes else "ok",
            "causes": causes,
            "fault": fault,
            "verification": verification,
            "answered": answered,
            "errors": errors,
            "drops": {code: errors[code] for code in _DROPS if code in errors},
            "deadline_misses": misses,
            "engine_ms": percentiles_ms(engine_ms),
        }

    def _cuda_graphs(self) -> str | None:
        return self._model.policy.runner.cuda_graphs if self._model else None

    def _account_of(self, robot: RobotStatus | None) -> Key:
        if robot is None:
            return (self.name,)
        return (self.name, robot.name) if robot.episode is None else (self.name, robot.name, str(robot.episode))

    def _note_answer(self, request: PredictRequest, engine_ms: float, queue_ms: float, took_ms: float) -> None:
        self._roster.note_answer(request.robot, took_ms, time.monotonic())
        deadline_ms = request.budget_ms if request.margin_ms is None else min(request.margin_ms, request.budget_ms)
        with self._lock:
            self._answered += 1
            self._engine_ms.append(engine_ms)
            self._fault = None
            if took_ms > deadline_ms:
                self._misses["engine" if took_ms - queue_ms > deadline_ms else "queue"] += 1

    def _predict(self, request: PredictRequest, received_s: float) -> Message:
        assert self._model is not None
        started_s = time.perf_counter()
        queue_ms = 1e3 * (started_s - received_s)
        robot, arrived_s = request.robot, time.monotonic() - queue_ms / 1e3
        executed, episode = self._roster.note_request(robot, request.peer, self.name, arrived_s)
        if robot and executed and episode != robot.episode:  # Those were the last episode's last actions.
            with self._monitor.busy(self._account_of(replace(robot, episode=episode))) as span:
                span.actions, executed = executed, 0
        with self._monitor.busy(self._account_of(robot)) as span:
            span.actions = executed
            observation = decode_jpegs(request.observation)
            decoded_s = time.perf_counter()
            self._files.check_unchanged()
            prediction = self._model.policy.predict(observation, request.noise, request.prefix, with_latents=False)
            self._files.check_unchanged()
            span.chunks = 1
        engine_ms = 1e3 * (time.perf_counter() - decoded_s)
        shapes = tuple(getattr(value, "shape", None) for value in observation.values())
        self._pace.add(shapes, engine_ms, span.end_s)
        self._note_answer(request, engine_ms, queue_ms, 1e3 * (time.perf_counter() - received_s))
        reply = Message()
        reply.header = {
            "model": self.name,
            "fingerprint": self.description["fingerprint"],
            "actions": reply.attach("actions", prediction.actions),
            "warnings": prediction.warnings,
            "timing": {
                "daemon_ms": 1e3 * (time.perf_counter() - received_s),
                "queue_ms": queue_ms,
                "decode_ms": 1e3 * (decoded_s - started_s),
                "engine_ms": engine_ms,
                "stages_ms": prediction.stages_ms,
            },
        }
        return reply
