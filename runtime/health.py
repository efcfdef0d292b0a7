"""The daemon's state as one report. docs/health.md describes it."""

import time
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from taktd.runtime import diagnosis
from taktd.runtime.roster import Roster
from taktd.runtime.served import ServedModel
from taktd.runtime.worker import Worker
from taktd.telemetry.memory import resident_memory
from taktd.telemetry.monitor import Monitor


class Health:
    """Any thread may ask, and none waits for a model or a sensor."""

    def __init__(
        self, models: Sequence[ServedModel], worker: Worker, monitor: Monitor, roster: Roster, warnings: Sequence[str]
    ) -> None:
        self.version = version("taktd")
        self._models, self._worker, self._monitor, self._roster = models, worker, monitor, roster
        self._warnings, self._started_s = list(warnings), time.monotonic()

    def report(self) -> dict[str, Any]:
        now_s, ready = time.monotonic(), self._worker.ready
        energy, conditions = self._monitor.report(), self._monitor.conditions
        models = {model.name: model.health() for model in self._models}
        robots = self._roster.health(now_s)
        for name, model in models.items():
            model["energy"] = model_energy(energy, model, name)
        for robot in robots:
            robot["energy"] = model_energy(energy, models[robot["model"]], robot["model"], robot["name"])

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
            "busy": self._worker.busy,
            "waiting": self._worker.waiting,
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


def model_energy(
    energy: dict[str, Any], description: dict[str, Any], model: str, robot: str | None = None
) -> dict[str, Any]:
    """One account of the widest ledger, or the reason why there is none."""
    figures = dict.fromkeys(("active_j", "busy_s", "chunks", "j_per_chunk", "j_per_action", "boundary", "origin"))
    ledger = next(iter(energy["ledgers"]), None)
    if reason := why_unmetered(energy, description):
        return figures | {"reason": reason}
    for account in ledger["accounts"] if ledger else ():
        if (account["model"], account["robot"], account["episode"]) == (model, robot, None):
            return {key: (ledger | account)[key] for key in figures} | {"reason": None}
    return figures | {"reason": next(iter(ledger["notes"] if ledger else ()), "no request has been metered yet")}


def why_unmetered(energy: dict[str, Any], description: dict[str, Any]) -> str | None:
    """Why no waiting will give this model a figure."""
    live = (ledger for ledger in energy["ledgers"] if ledger["live"])
    widest = next(live, None) or energy["bridged"] or energy["measured"]
    if widest is None:
        return str(energy["reason"])
    if description["emulated"]:
        return "the model is emulated, so its energy says nothing"
    on_cpu = description["backend"] == "cpu"
    if widest["boundary"] == ("gpu" if on_cpu else "cpu"):
        return f"only the {widest['boundary'].upper()} is measured, and the model does not run there"
    return None
