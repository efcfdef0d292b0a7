"""One model inside the daemon. Its worker loads and runs it; the I/O thread reads its record."""

import logging
import math
import threading
import time
from collections import Counter, deque
from collections.abc import Hashable, Sequence
from typing import Any

from taktd.engines.backends.placement import Choice
from taktd.engines.bundle.mapped import MappedFiles
from taktd.engines.bundle.store import Bundle
from taktd.engines.errors import InferenceError
from taktd.engines.kinds.registry import describe, kind_of
from taktd.engines.progress import Progress
from taktd.engines.verify.loaded import LoadedBundle, load_bundle
from taktd.robots.errors import ModelError, TaktdError
from taktd.runtime.scheduling.diagnosis import PaceWatch, likely_cause
from taktd.telemetry.accounting.ledger import AccountKey
from taktd.telemetry.latency import percentiles_ms
from taktd.telemetry.monitor import Monitor

_log = logging.getLogger("taktd")
_LATENCY_WINDOW = 1000
_DROPS = ("expired", "superseded", "busy", "no_room", "shutting_down")
_NO_ROOM_SHOWS_FOR_S = 30.0
_LOADING: AccountKey = ("(loading)",)
_IN_HEALTH = ("name", "kind", "family", "backend", "device", "device_id", "precision", "emulated", "fingerprint")


class ServedModel:
    """A bundle under its name in the daemon, with its description and its health."""

    loaded: LoadedBundle

    def __init__(
        self, name: str, choice: Choice, others: Sequence[Bundle], monitor: Monitor, progress: Progress
    ) -> None:
        self._progress = progress.about(name)
        self._monitor, self._pace = monitor, PaceWatch(lambda: monitor.conditions)
        self.name, self.preempts, self.device_id = name, kind_of(choice.bundle).preempts, choice.backend.device_id
        self.choice, self._bundle, self._encoder = choice, choice.bundle, kind_of(choice.bundle).encoder_among(others)
        self.description: dict[str, Any] = {"name": name} | choice.summary | describe(choice.bundle)
        if self._encoder:
            # It is part of the policy, so a controller must see a change of it as a change of the model.
            self.description["fingerprint"] = self._bundle.fingerprint[:8] + self._encoder.fingerprint[:8]
            encoding = Choice(self._encoder, choice.backend.suited_to(self._encoder), choice.reason).summary
            self.description["encoder"] |= {key: encoding[key] for key in ("precision", "emulated")}
        self._verification: dict[str, Any] | None = None
        self._lock = threading.Lock()
        self._answered = 0
        self._errors: Counter[str] = Counter()
        self._misses: Counter[str] = Counter()
        self._engine_ms: deque[float] = deque(maxlen=_LATENCY_WINDOW)
        self._fault: str | None = None
        self._no_room = "", -math.inf

    @property
    def weight_bytes(self) -> int:
        return sum(stage.weight_bytes for stage in self.choice.backend.variant_of(self._bundle).stages)

    def is_as_good_as(self, bundle: Bundle, others: Sequence[Bundle]) -> bool:
        """Whether loading that bundle beside those others would change nothing."""
        try:
            self.check_files()
        except InferenceError:
            return False
        own, theirs = (self._bundle, self._encoder), (bundle, kind_of(bundle).encoder_among(others))
        # The folder counts, since the old one may now be written over.
        return self._fault is None and own == theirs

    def load(self) -> None:
        self._progress(f"loading {self._bundle.folder} as {self.choice}")
        encoders = [self._encoder] if self._encoder else []
        self._files = [MappedFiles(bundle) for bundle in (self._bundle, *encoders)]
        with self._monitor.busy(_LOADING):
            self.loaded = load_bundle(self._bundle, self.choice.backend, self._progress, encoders)
            self._progress(f"replaying {len(self._bundle.manifest.cases)} reference cases")
            figures = self.loaded.self_test().figures
        sources = sorted({case.answers_from for case in self._bundle.manifest.cases})
        always = dict.fromkeys(("action_max_sigma", "action_rms_sigma", "latent_drift"))
        self._verification = {"passed": True, **always, **figures, "answers_from": sources}
        _log.info("%s: verified: %s", self.name, ", ".join(f"{name} {value:.2g}" for name, value in figures.items()))
        for warning in self.warnings():
            _log.warning("%s", warning)

    def check_files(self) -> int:
        """Raises if a file's content has changed. Returns a revision, which rises with any write."""
        return sum(files.check_unchanged() for files in self._files)

    def warnings(self) -> list[str]:
        """Ways in which it runs slower than it could."""
        parts = {self.name: self.description, f"{self.name}'s encoder": self.description.get("encoder")}
        warnings = [
            f"{name} is emulated on the CPU, which shows {part['precision']}'s accuracy and not its speed"
            for name, part in parts.items()
            if part and part["emulated"]
        ]
        if self.choice.leaves_a_gpu_unused:
            warnings.append(f"{self.name} runs on the CPU, though this machine has a GPU: {self.choice.reason}")
        elif self.choice.failures:
            warnings.append(f"{self.name} runs on {self.choice.backend.name}, as a second choice: {self.choice.reason}")
        if (graphs := self._cuda_graphs()) not in (None, "on", "off"):
            warnings.append(f"{self.name} runs without CUDA graphs, since their capture {graphs}")
        return warnings

    def count(self, error: TaktdError, *, too_slow: bool = False) -> None:
        """Count a failed request. `too_slow` means that it expired mostly while it was being worked on."""
        with self._lock:
            self._errors[error.code] += 1
            self._misses.update(["engine"] * too_slow)
            if isinstance(error, ModelError):
                self._fault = str(error)
        if isinstance(error, ModelError) and error.code != "internal":
            _log.error("%s failed: %s", self.name, error)
        if error.code == "no_room":
            _log.warning("%s has no room: %s", self.name, error)
            self._no_room = str(error), time.monotonic()
            self.loaded.model.times.reset_to_fastest()

    def note_answer(self, kind_of_request: Hashable, engine_ms: float, late_by: str | None) -> None:
        self._pace.add(kind_of_request, engine_ms, time.monotonic())
        with self._lock:
            self._answered += 1
            self._engine_ms.append(engine_ms)
            self._fault = None
            if late_by:
                self._misses[late_by] += 1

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
        if time.monotonic() - self._no_room[1] < _NO_ROOM_SHOWS_FOR_S:
            causes.append(f"{self.name} has no room: {self._no_room[0]}")
        longest = self.loaded.model.times.longest() if self._verification else None
        return {key: self.description[key] for key in _IN_HEALTH} | {
            "backend_reason": self.choice.reason,
            "cuda_graphs": self._cuda_graphs(),
            "cpu_kernels": self.loaded.model.executor.cpu_kernels if self._verification else None,
            "status": "starting" if self._verification is None else "degraded" if causes else "ok",
            "causes": causes,
            "fault": fault,
            "verification": self._verification,
            "answered": answered,
            "errors": errors,
            "drops": {code: errors[code] for code in _DROPS if code in errors},
            "deadline_misses": misses,
            "engine_ms": percentiles_ms(engine_ms),
            "longest_stage": longest and {"name": longest[0], "ms": 1e3 * longest[1]},
            **(self.loaded.model.status() if self._verification else {}),
        }

    def _cuda_graphs(self) -> str | None:
        return self.loaded.model.executor.cuda_graphs if self._verification else None
