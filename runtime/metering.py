"""The energy of requests that a command has sent under a robot's name."""

import time
from collections.abc import Sequence
from typing import Any

from taktd.robots import Client
from taktd.runtime.health import model_energy, why_unmetered

_PATIENCE_S, _POLL_S = 10.0, 0.25
# A request's energy is spread over the time that a sensor averages.
_SMEAR_S = 0.6


def await_idle_power(client: Client, description: dict[str, Any]) -> None:
    """Returns at once where there is no sensor."""
    deadline_s = time.monotonic() + _PATIENCE_S
    while time.monotonic() < deadline_s and not why_unmetered(energy := client.energy(), description):
        if energy["ledgers"] and energy["ledgers"][0]["idle_w"] is not None:
            return
        time.sleep(_POLL_S)


def settled_energy(client: Client, owners: Sequence[tuple[dict[str, Any], str]]) -> list[dict[str, Any]]:
    """For each model's description and robot's name. Call it after the last request: the ledger runs behind."""
    ended_s = time.monotonic()
    while True:
        energy, waited_s = client.energy(), time.monotonic() - ended_s
        ledger = next(iter(energy["ledgers"]), None)
        is_settled = ledger and ledger["behind_s"] + _SMEAR_S < waited_s and not ledger["unsplit_j"]
        if is_settled or waited_s > _PATIENCE_S or all(why_unmetered(energy, description) for description, _ in owners):
            return [model_energy(energy, description, description["name"], robot) for description, robot in owners]
        time.sleep(_POLL_S)
