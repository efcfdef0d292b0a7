"""From a meter's log to energy over time. Nothing is assumed about a gap."""

import itertools
import math
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from taktd.telemetry.errors import MeterLogError
from taktd.telemetry.meter import values
from taktd.telemetry.meter.clock import read_clock
from taktd.telemetry.meter.columns import Column, choose, columns_of, given_unit, named, selected, with_known_header
from taktd.telemetry.meter.options import MeterOptions
from taktd.telemetry.meter.table import Table, read_table
from taktd.telemetry.meter.units import Quantity, Unit
from taktd.telemetry.sensors.totals import known_rails
from taktd.telemetry.series import Numbers, Series

# A pause of more than this many usual steps is a gap.
_GAP_STEPS = 5
# A logger's clock may be set back a little. More is another recording, or the end of summer time.
_MAX_STEP_BACK_S = 5.0
_SI_NAMES = {"power": "W", "volts": "V", "amps": "A"}


@dataclass(frozen=True)
class MeterLog:
    series: Series
    """Its times count from the first row."""
    epoch_s: float | None
    """Of the first row, if the log has dates."""
    rows: int
    read_as: str

    @property
    def gaps(self) -> int:
        missing = np.isnan(self.series.joules)
        return int(np.count_nonzero(missing & ~np.array([False, *missing[:-1]])))


def read_meter_log(path: Path, options: MeterOptions | None = None) -> MeterLog:
    try:
        return _read(path, options or MeterOptions())
    except MeterLogError as error:
        raise MeterLogError(f"{path}: {error}") from None


def _read(path: Path, options: MeterOptions) -> MeterLog:
    _check(options)
    table = selected(with_known_header(read_table(path)), options.select)
    if len(table.rows) < 2:
        raise MeterLogError("it needs at least two rows of readings")
    columns = columns_of(table)
    mark = options.decimal or values.decimal_mark(itertools.chain.from_iterable(table.rows), table.delimiter)
    reader = _Reader(table, columns, mark, options)
    readings, is_energy = reader.readings()
    clock = read_clock(table, columns, mark, options)
    times_s, readings = _in_order(clock.seconds, readings, table.line_numbers, sums=is_energy and options.per_interval)
    # Home Assistant writes a row only when the state changes, so a value holds until the next, however long.
    holds = "last_changed" in table.header
    if is_energy:
        series = _from_energy(times_s - times_s[0], readings, options)
    else:
        series = _from_power(times_s - times_s[0], readings, holds, options.max_gap_s)
    if not series.covered_s:
        raise MeterLogError("no two readings follow each other. See --max-gap, or name another column.")
    if series.total_j < 0:
        raise MeterLogError("its power is negative, as when a meter is wired backwards. Log it the other way round.")
    read_as = f"{' '.join(reader.used)} over {clock.description}"
    return MeterLog(series, float(times_s[0]) if clock.is_epoch else None, len(table.rows), read_as)


def _check(options: MeterOptions) -> None:
    for flag, value in (
        ("--supply-volts", options.supply_volts),
        ("--interval", options.interval_s),
        ("--max-gap", options.max_gap_s),
    ):
        if value is not None and not 0 < value < math.inf:
            raise MeterLogError(f"{flag}: expected a number above 0, got {value}")
    if options.decimal not in (None, ".", ",") or options.date_order not in (None, "dmy", "mdy"):
        raise MeterLogError("--decimal takes . or , and --date-order takes dmy or mdy")
    if sum(map(bool, (options.power, options.energy, options.amps or options.volts or options.supply_volts))) > 1:
        raise MeterLogError("give one of --power, --energy, and --amps with its volts")


class _Reader:
    def __init__(self, table: Table, columns: list[Column], mark: str, options: MeterOptions) -> None:
        self._table, self._columns, self._mark, self._options = table, columns, mark, options
        self._unit = given_unit(options.unit, "--unit", "power", "amps", "energy")
        self.used: list[str] = []

    def readings(self) -> tuple[Numbers, bool]:
        """Watts, or else joules. Power is preferred: a plug's counter may step by thousands of joules."""
        options, unit = self._options, self._unit
        allowed: list[Quantity] = ["power", "amps", "energy"]
        if options.power or options.energy or options.per_interval:
            allowed = ["power" if options.power else "energy"]
        elif options.amps or options.volts or options.supply_volts:
            allowed = ["amps"]
        elif unit:
            allowed = [unit.quantity]
        if self._table.delimiter == "tegrastats" and not options.power:
            return self._rails(), False
        lacks_volts = False
        for quantity in allowed:
            column = choose(self._table, self._columns, quantity, options)
            if column is None and unit and unit.quantity == quantity:
                column = self._only_other_column()
            if column is None:
                continue
            if quantity != "amps":
                return self._numbers(column, quantity), quantity == "energy"
            if (volts := self._volts()) is not None:
                return volts * self._numbers(column, quantity), False
            lacks_volts = True
        if lacks_volts:
            raise MeterLogError("it has a current but no voltage. Give --supply-volts, or a column with --volts.")
        if column := self._only_other_column():
            raise MeterLogError(f"{column.name!r} has no unit. Give it with --unit, such as W or kWh.")
        names = ", ".join(repr(column.name[:40]) for column in self._columns[:12])
        raise MeterLogError(f"none of {names} is known as power. Name a column with --power, --amps or --energy.")

    def _volts(self) -> Numbers | float | None:
        if self._options.supply_volts:
            self.used.append(f"{self._options.supply_volts:g} V ×")
            return self._options.supply_volts
        column = choose(self._table, self._columns, "volts", self._options)
        volts = None if column is None else self._numbers(column, "volts")
        self.used += [] if column is None else ["×"]
        return volts

    def _rails(self) -> Numbers:
        known = known_rails([column.name.split()[0] for column in self._columns])
        if known is None:
            raise MeterLogError("its rails are no set whose sum is known to be the whole. Choose one with --power.")
        parts = [self._numbers(named(self._columns, rail, "--power"), "power") for rail in known[1]]
        self.used = [" + ".join(self.used)]
        return np.sum(parts, axis=0)  # type: ignore[no-any-return]

    def _only_other_column(self) -> Column | None:
        found = [column for column in self._columns if column.name.lower() in ("state", "value", "reading")]
        return found[0] if len(found) == 1 else None

    def _numbers(self, column: Column, quantity: Quantity) -> Numbers:
        unit = self._unit if self._unit and quantity != "volts" else column.unit
        # A bracket that holds no known unit may hold an unknown one, such as dBm.
        says_nothing = column.name.isdecimal() or re.search(r"(?i)[(\[]|dbm", column.name)
        if unit is None and (quantity == "energy" or says_nothing or column is self._only_other_column()):
            raise MeterLogError(f"the column {column.name!r} has no unit that taktd knows. Give it with --unit.")
        if unit is not None and unit.quantity != quantity:
            raise MeterLogError(
                f"the column {column.name!r} is in a unit of {unit.quantity}, not of {quantity}. See --unit."
            )
        self.used.append(column.name if unit else f"{column.name}, taken as {_SI_NAMES[quantity]},")
        unit = unit or Unit(quantity, 1)
        return values.numbers(self._table.column(column.index), self._table.line_numbers, self._mark, unit, unit.in_si)


def _in_order(times_s: Numbers, readings: Numbers, lines: list[int], *, sums: bool) -> tuple[Numbers, Numbers]:
    """Rows that share a time become one."""
    timed = ~np.isnan(times_s)
    times_s, readings, numbers = times_s[timed], readings[timed], np.array(lines)[timed]
    steps_s = np.diff(times_s)
    if (steps_s < 0).sum() > (steps_s > 0).sum():  # The newest row comes first.
        steps_s = -steps_s
    if len(steps_s) and steps_s.min() < -max(_MAX_STEP_BACK_S, _GAP_STEPS * float(np.median(np.abs(steps_s)))):
        raise MeterLogError(
            f"at line {numbers[steps_s.argmin() + 1]} the time goes back by {-steps_s.min():.0f} s. If these are two "
            "recordings, split the file; if the rows are only out of order, sort it."
        )
    unique_s, group = np.unique(times_s, return_inverse=True)
    if len(unique_s) < 2:
        raise MeterLogError("all its rows have one time. Name another column with --time, or give --interval.")
    counts, totals = (np.bincount(group, weights) for weights in (~np.isnan(readings), np.nan_to_num(readings)))
    return unique_s, np.where(counts > 0, totals / (1 if sums else np.maximum(counts, 1)), np.nan)


def _is_gap(times_s: Numbers, max_gap_s: float | None) -> np.ndarray:
    steps_s = np.diff(times_s)
    # Some loggers write in bursts, so the usual step is the one that most of the rows stay under.
    usual_s = np.quantile(steps_s, 0.9 if len(steps_s) >= 50 else 0.5, method="lower")
    return np.asarray(steps_s > (max_gap_s or max(_GAP_STEPS * float(usual_s), 1.0)))


def _from_power(times_s: Numbers, watts: Numbers, holds: bool, max_gap_s: float | None) -> Series:
    if holds:
        too_long = np.diff(times_s) > (max_gap_s or math.inf)
        return Series(times_s, np.where(too_long, np.nan, watts[:-1] * np.diff(times_s)))
    # A row without a reading is as good as no row.
    times_s, watts = _readings_only(times_s, watts)
    joules = (watts[:-1] + watts[1:]) / 2 * np.diff(times_s)
    return Series(times_s, np.where(_is_gap(times_s, max_gap_s), np.nan, joules))


def _from_energy(times_s: Numbers, joules: Numbers, options: MeterOptions) -> Series:
    if options.per_interval:
        return Series(times_s, np.where(_is_gap(times_s, options.max_gap_s), np.nan, joules[1:]))
    times_s, joules = _readings_only(times_s, joules)
    gains = np.diff(joules)
    if (gains < 0).sum() > max(1, 0.05 * len(gains)) or not gains.any():
        raise MeterLogError(
            "its energy does not keep rising. If each row holds only its own share, add --per-interval."
        )
    # A counter knows what happened in a pause, but not across its own reset.
    return Series(times_s, np.where(gains < 0, np.nan, gains))


def _readings_only(times_s: Numbers, readings: Numbers) -> tuple[Numbers, Numbers]:
    known = ~np.isnan(readings)
    if known.sum() < 2:
        raise MeterLogError("it needs at least two rows of readings")
    return times_s[known], readings[known]
