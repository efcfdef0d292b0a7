"""The daemon's state as one report. docs/health.md describes it."""

import time
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from taktd.runtime import diagnosis
from taktd.runtime.metering import model_energy
from taktd.runtime.roster import Roster
from taktd.runtime.served import ServedModel
from taktd.runtime.worker import Workers
from taktd.telemetry.memory import resident_memory
from taktd.telemetry.monitor import Monitor


class Health:
    """Any thread may ask, and none waits for a model or a sensor."""

    def __init__(
        self, models: Sequence[ServedModel], workers: Workers, monitor: Monitor, roster: Roster, warnings: Sequence[str]
    ) -> None:
        self.version = version("taktd")
        self._models, self._workers, self._monitor, self._roster = models, workers, monitor, roster
        self._warnings, self._started_s = list(warnings), time.monotonic()

    def report(self) -> dict[str, Any]:
        now_s, ready = time.monotonic(), self._workers.ready
        energy, conditions = self._monitor.report(), self._monitor.conditions
        models = {model.name: model.health() for model in self._models}
        robots = self._roster.health(now_s)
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
        warnings = (
            self._warnings + [text for model in self._models for text in model.warnings()] + energy.pop("warnings")
        )
        for ledger in energy["ledgers"]:
            del ledger["accounts"]  # They are with the models and the robots.
        return {
            "status": "starting" if not ready else "degraded" if causes else "ok",
            "version": self.version,
            "uptime_s": now_s - self._started_s,
            "busy": self._workers.busy,
            "waiting": self._workers.waiting,
            "memory": resident_memory(),
            "causes": causes,
            "warnings": warnings,
            "models": list(models.values()),
            "robots": robots,
            "energy": energy,
        }

    def energy(self) -> dict[str, Any]:
        report = self._monitor.report(detailed=True)
        for ledger in report["ledgers"]:
            for row in ledger["history"]:
                row["end_s"] -= self._started_s
        return report
