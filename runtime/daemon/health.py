"""The daemon's state as one report. docs/health.md describes it."""

import logging
import time
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any, Protocol

from taktd.robots.results import Outlier
from taktd.runtime.daemon.energy import model_energy
from taktd.runtime.daemon.recorder import FlightRecorder
from taktd.runtime.daemon.reload import Reloader
from taktd.runtime.scheduling import diagnosis
from taktd.runtime.scheduling.registry import ModelRegistry
from taktd.runtime.scheduling.tracker import RobotTracker
from taktd.telemetry.memory import resident_memory
from taktd.telemetry.monitor import Monitor

_log = logging.getLogger("taktd")

_HUNG_AFTER_S = 20.0


class Listening(Protocol):
    """A listener of any protocol, as the health report sees it."""

    @property
    def endpoint(self) -> str: ...

    @property
    def is_open_to_all(self) -> bool: ...

    def health(self) -> dict[str, Any]: ...


class Health:
    """The source of the health and energy reports. Any thread may ask, and none waits for a model or a sensor."""

    def __init__(
        self,
        registry: ModelRegistry,
        monitor: Monitor,
        tracker: RobotTracker,
        warnings: Sequence[str],
        reloader: Reloader,
        recorder: FlightRecorder | None,
    ) -> None:
        self.version = version("taktd")
        self._registry, self._monitor, self._tracker = registry, monitor, tracker
        self._reloader, self._recorder = reloader, recorder
        self._listeners: list[Listening] = []
        self._warnings, self._started_s = list(warnings), time.monotonic()

    def watch(self, listeners: Sequence[Listening]) -> None:
        self._listeners += listeners
        for listener in listeners:
            if listener.is_open_to_all:
                self._warnings.append(f"{listener.endpoint} is open to the network, without authentication")
                _log.warning("%s", self._warnings[-1])

    def report(self) -> dict[str, Any]:
        reload, recorder = self._reloader.health(), self._recorder and self._recorder.health()
        now_s, ready, served = time.monotonic(), self._registry.ready, self._registry.models
        energy, conditions = self._monitor.report(), self._monitor.conditions
        models = {model.name: model.health() for model in served}
        robots = [robot for robot in self._tracker.health(now_s) if robot["model"] in models]
        for model in models.values():
            model["energy"] = model_energy(energy, model)
        for robot in robots:
            robot["energy"] = model_energy(energy, models[robot["model"]], robot["name"])

        causes = [cause for model in models.values() for cause in model["causes"]]
        causes += [
            diagnosis.robot_trouble(item, models[item["model"]], conditions) for item in robots if item["starving"]
        ]
        if throttling := diagnosis.harmful_throttling(conditions):
            causes.append(f"the clocks are throttled ({', '.join(throttling)}). Check the cooling and the supply")
        if (step := self._registry.longest_step()) and step[1] > _HUNG_AFTER_S:
            causes.append(f"{step[0]} has been in one stage for {step[1]:.0f} s, and may be hung. Restart the daemon")
        if reload["error"]:
            causes.append(f"the last reload failed, and the old models go on: {reload['error']}")
        warnings = self._warnings + [text for model in served for text in model.warnings()] + energy.pop("warnings")
        warnings += [
            diagnosis.outside_training(item["name"], item["model"], list(map(Outlier.read, item["outliers"])))
            for item in robots
            if item["outliers"]
        ]
        warnings += reload.pop("unusable_keys")
        if reload["needs_restart"]:
            warnings.append(f"a change of {', '.join(reload['needs_restart'])} takes effect only after a restart")
        if recorder and recorder["problem"]:
            warnings.append(recorder["problem"])
        for ledger in energy["ledgers"]:
            del ledger["accounts"]  # They are with the models and the robots.
        return {
            "status": "starting" if not ready else "degraded" if causes else "ok",
            "version": self.version,
            "uptime_s": now_s - self._started_s,
            "busy": self._registry.busy,
            "waiting": self._registry.waiting,
            "memory": resident_memory(),
            "causes": causes,
            "warnings": warnings,
            "models": list(models.values()),
            "robots": robots,
            "energy": energy,
            "listeners": [listener.health() for listener in self._listeners],
            "reload": reload,
            "recorder": recorder,
        }

    def energy(self) -> dict[str, Any]:
        report = self._monitor.report(detailed=True)
        for ledger in report["ledgers"]:
            for row in ledger["history"]:
                row["end_s"] -= self._started_s
        return report
