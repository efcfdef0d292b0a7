"""A model's or a robot's joules, from a daemon's energy report; and how a command waits for them."""

import time
from collections.abc import Sequence
from typing import Any

from taktd.robots import Client

_PATIENCE_S, _POLL_S = 10.0, 0.25
# A request's energy is spread over the time that a sensor averages.
_SMEAR_S = 0.6


def model_energy(energy: dict[str, Any], description: dict[str, Any], robot: str | None = None) -> dict[str, Any]:
    """One account of the widest ledger, or the reason why there is none."""
    figures = dict.fromkeys(("active_j", "busy_s", "chunks", "j_per_chunk", "j_per_action", "boundary", "origin"))
    ledger = next(iter(energy["ledgers"]), None)
    if reason := why_unmetered(energy, description):
        return figures | {"reason": reason}
    for account in ledger["accounts"] if ledger else ():
        if (account["model"], account["robot"], account["episode"]) == (description["name"], robot, None):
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


def await_idle_power(client: Client, description: dict[str, Any]) -> None:
    """Returns at once where there is no sensor."""
    deadline_s = time.monotonic() + _PATIENCE_S
    while time.monotonic() < deadline_s and not why_unmetered(energy := client.energy(), description):
        if energy["ledgers"] and energy["ledgers"][0]["idle_w"] is not None:
            return
        time.sleep(_POLL_S)


def settled_energy(client: Client, owners: Sequence[tuple[dict[str, Any], str | None]]) -> list[dict[str, Any]]:
    """For each model's description and robot's name. Call it after the last request: the ledger runs behind."""
    ended_s = time.monotonic()
    while True:
        energy, waited_s = client.energy(), time.monotonic() - ended_s
        ledger = next(iter(energy["ledgers"]), None)
        is_settled = ledger and ledger["behind_s"] + _SMEAR_S < waited_s and not ledger["unsplit_j"]
        if is_settled or waited_s > _PATIENCE_S or all(why_unmetered(energy, description) for description, _ in owners):
            return [model_energy(energy, description, robot) for description, robot in owners]
        time.sleep(_POLL_S)
