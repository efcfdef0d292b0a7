"""A daemon's energy ledger as commands use it: waiting for its figures, and writing them as CSV or as a picture."""

import csv
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from taktd.robots import Client
from taktd.runtime.daemon.energy import model_energy, why_unmetered

_PATIENCE_S, _POLL_S = 10.0, 0.25
# A request's energy is spread over the time that a sensor averages.
_SMEAR_S = 0.6


_COLUMNS = ("model", "robot", "episode", "joules", "busy_s", "chunks", "actions", "j_per_chunk", "j_per_action")


def await_idle_power(client: Client, description: dict[str, Any]) -> None:
    """Waits until the daemon knows its idle power. Returns at once where there is no sensor."""
    deadline_s = time.monotonic() + _PATIENCE_S
    while time.monotonic() < deadline_s and not why_unmetered(energy := client.energy(), description):
        if energy["ledgers"] and energy["ledgers"][0]["idle_w"] is not None:
            return
        time.sleep(_POLL_S)


def settled_energy(client: Client, owners: Sequence[tuple[dict[str, Any], str | None]]) -> list[dict[str, Any]]:
    """The joules of each model and robot in `owners`. Call it after the last request: it waits for the ledger."""
    ended_s = time.monotonic()
    while True:
        energy, waited_s = client.energy(), time.monotonic() - ended_s
        ledger = next(iter(energy["ledgers"]), None)
        is_settled = ledger and ledger["behind_s"] + _SMEAR_S < waited_s and not ledger["unsplit_j"]
        if is_settled or waited_s > _PATIENCE_S or all(why_unmetered(energy, description) for description, _ in owners):
            return [model_energy(energy, description, robot) for description, robot in owners]
        time.sleep(_POLL_S)


def account_rows(ledger: dict[str, Any]) -> list[dict[str, Any]]:
    """Each model, with its robots and their episodes below it, which are parts of it. Then the idle energy."""

    def order(account: dict[str, Any]) -> tuple[str, str, int]:
        return account["model"], account["robot"] or "", int(account["episode"] or -1)

    rows = [account | {"joules": account["active_j"]} for account in sorted(ledger["accounts"], key=order)]
    rows += [
        {"model": f"({kind})", "joules": ledger[f"{kind}_j"]} for kind in ("idle", "unsplit") if ledger[f"{kind}_j"]
    ]
    return [{column: row.get(column) for column in _COLUMNS} for row in rows]


def write_csv(ledgers: list[dict[str, Any]], path: Path) -> None:
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["boundary", "origin", *_COLUMNS])
        for ledger in ledgers:
            for row in account_rows(ledger):
                writer.writerow([ledger["boundary"], ledger["origin"], *map(_as_text, row.values())])


def plot_ledger(ledger: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    over_time, by_model = figure.subplots(1, 2, width_ratios=[2, 1])
    history = ledger["history"]
    starts, widths = [row["end_s"] - row["seconds"] for row in history], [row["seconds"] for row in history]
    for label, key in (("total", "joules"), ("above idle", "active_j")):
        watts = [min(row[key], row["joules"]) / row["seconds"] for row in history]
        over_time.bar(starts, watts, widths, align="edge", label=label)
    over_time.set(title=f"{ledger['boundary']} ({ledger['origin']})", xlabel="seconds since the start", ylabel="watts")
    over_time.legend()
    rows = [row for row in account_rows(ledger) if row["robot"] is None]
    by_model.barh([row["model"].replace("$", r"\$") for row in rows], [row["joules"] for row in rows])
    by_model.set(xlabel="joules")
    figure.savefig(path, dpi=110)


def _as_text(value: object) -> object:
    """A spreadsheet would run a name that begins like a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip()[:1] in ("=", "+", "-", "@") else value
