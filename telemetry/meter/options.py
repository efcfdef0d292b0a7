"""What a user can say about a log that does not say it itself. docs/energy.md describes each."""

from dataclasses import dataclass


@dataclass(frozen=True)
class MeterOptions:
    """The user's choices of columns, units and formats for one log."""

    time: str | None = None
    power: str | None = None
    volts: str | None = None
    amps: str | None = None
    energy: str | None = None
    """Columns are given by name, or by number from 1."""
    unit: str | None = None
    time_unit: str | None = None
    supply_volts: float | None = None
    interval_s: float | None = None
    per_interval: bool = False
    select: str | None = None
    decimal: str | None = None
    date_order: str | None = None
    max_gap_s: float | None = None
    volts_unit: str | None = None
