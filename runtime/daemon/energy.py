"""A model's or a robot's joules, out of the energy report. It imports nothing, so commands can use it too."""

from typing import Any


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
