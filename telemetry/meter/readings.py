"""Each row's watts or joules, and its time: from which columns they come, and whether a missing unit can be assumed."""

import itertools
import re
from dataclasses import dataclass

import numpy as np

from taktd.telemetry.errors import MeterLogError
from taktd.telemetry.meter import values
from taktd.telemetry.meter.columns import Column, candidates, choose, given_unit, named
from taktd.telemetry.meter.layout import TEGRASTATS
from taktd.telemetry.meter.options import MeterOptions
from taktd.telemetry.meter.table import LogTable
from taktd.telemetry.meter.values import Quantity, Unit
from taktd.telemetry.sensors.domain import known_rails
from taktd.telemetry.series import Float64Array

_SI_NAMES = {"power": "W", "volts": "V", "amps": "A"}
# What a computer draws. A Jetson at work is above this range in mW, and a desktop below it in kW.
_PLAUSIBLE_W = (1.0, 1000.0)
_MAX_PLAUSIBLE_V = 500.0
_ROWS_SAMPLED = 100_000

# From 2001 to 2096.
_EPOCH_RANGE_S = (1e9, 4e9)
_SPREADSHEET_DAYS = (36_000, 73_000)
_SECOND = Unit("time", 1)


class PowerReader:
    """A reader that finds a table's power or energy, and notes which columns it has used."""

    def __init__(self, table: LogTable, columns: list[Column], mark: str, options: MeterOptions) -> None:
        self._table, self._columns, self._mark, self._options = table, columns, mark, options
        self._unit = given_unit(options.unit, "--unit", "power", "amps", "energy")
        self._volts_unit = given_unit(options.volts_unit, "--volts-unit", "volts")
        self._assumed: dict[Quantity, Column] = {}
        self.used: list[str] = []

    def readings(self) -> tuple[Float64Array, bool]:
        """Watts, or else joules. Power is preferred: a plug's counter may step by thousands of joules."""
        options, unit = self._options, self._unit
        allowed: list[Quantity] = ["power", "amps", "energy"]
        if options.power or options.energy or options.per_interval:
            allowed = ["power" if options.power else "energy"]
        elif options.amps or options.volts or options.supply_volts:
            allowed = ["amps"]
        elif unit:
            allowed = [unit.quantity]
        if self._table.delimiter == TEGRASTATS and not options.power:
            return self._rails(), False
        lacks_volts = False
        for quantity in allowed:
            column = choose(self._table, self._columns, quantity, options)
            if column is None and unit and unit.quantity == quantity:
                column = self._only_other_column()
            if column is None:
                continue
            if quantity != "amps":
                return self._check_assumed_units(self._numbers(column, quantity)), quantity == "energy"
            if (volts := self._volts()) is not None:
                return self._check_assumed_units(volts * self._numbers(column, quantity)), False
            lacks_volts = True
        if lacks_volts:
            raise MeterLogError("it has a current but no voltage. Give --supply-volts, or a column with --volts.")
        if column := self._only_other_column():
            raise MeterLogError(f"{column.name!r} has no unit. Give it with --unit, such as W or kWh.")
        names = ", ".join(repr(column.name[:40]) for column in self._columns[:12])
        raise MeterLogError(f"none of {names} is known as power. Name a column with --power, --amps or --energy.")

    def _volts(self) -> Float64Array | float | None:
        if self._options.supply_volts:
            self.used.append(f"{self._options.supply_volts:g} V ×")
            return self._options.supply_volts
        column = choose(self._table, self._columns, "volts", self._options)
        if column is None:
            return None
        volts = self._numbers(column, "volts")
        if "volts" in self._assumed and (high_v := _high_level(volts)) > _MAX_PLAUSIBLE_V:
            raise _question(column, f"{_shown(high_v)} V", "--volts-unit mV", "--volts-unit V")
        self.used.append("×")
        return volts

    def _rails(self) -> Float64Array:
        known = known_rails([column.name.split()[0] for column in self._columns])
        if known is None:
            raise MeterLogError("its rails are no set whose sum is known to be the whole. Choose one with --power.")
        watts = np.zeros(self._table.rows)
        for rail in known[1]:
            watts += self._numbers(named(self._columns, rail, "--power"), "power")
        self.used = [" + ".join(self.used)]
        return watts

    def _only_other_column(self) -> Column | None:
        found = [column for column in self._columns if column.name.lower() in ("state", "value", "reading")]
        return found[0] if len(found) == 1 else None

    def _numbers(self, column: Column, quantity: Quantity) -> Float64Array:
        unit = (self._volts_unit if quantity == "volts" else self._unit) or column.unit
        flag = "--volts-unit" if quantity == "volts" else "--unit"
        # A bracket that holds no known unit may hold an unknown one, such as dBm.
        says_nothing = column.name.isdecimal() or re.search(r"(?i)[(\[]|dbm", column.name)
        if unit is None and (quantity == "energy" or says_nothing or column is self._only_other_column()):
            raise MeterLogError(f"the column {column.name!r} has no unit that taktd knows. Give it with {flag}.")
        if unit is not None and unit.quantity != quantity:
            raise MeterLogError(
                f"the column {column.name!r} is in a unit of {unit.quantity}, not of {quantity}. See {flag}."
            )
        self.used.append(column.name if unit else f"{column.name}, taken as {_SI_NAMES[quantity]},")
        if unit is None:
            self._assumed[quantity] = column
        return values.numbers(self._table, column.index, self._mark, unit or Unit(quantity, 1))

    def _check_assumed_units(self, watts: Float64Array) -> Float64Array:
        """A unit that gives no computer's power is asked for."""
        high_w, (least_w, most_w) = _high_level(watts), _PLAUSIBLE_W
        if (column := self._assumed.get("power")) and high_w and not least_w <= high_w <= most_w:
            raise _question(column, f"{_shown(high_w)} W", "--unit mW" if high_w > most_w else "--unit kW", "--unit W")
        if (column := self._assumed.get("amps")) and high_w > most_w:
            raise _question(column, f"{_shown(high_w)} W", "--unit mA", "--unit A")
        return watts


def _high_level(readings: Float64Array) -> float:
    """What the readings reach under load, without their spikes. 0 if there are none."""
    sample = readings[:: len(readings) // _ROWS_SAMPLED + 1]
    sample = np.abs(sample[~np.isnan(sample)])
    return float(np.quantile(sample, 0.95, method="lower")) if len(sample) else 0.0


def _shown(value: float) -> str:
    return f"{value:,.0f}" if value > 100 else f"{value:.2g}"


def _question(column: Column, figure: str, likely: str, otherwise: str) -> MeterLogError:
    return MeterLogError(
        f"the column {column.name!r} has no unit, and would mean {figure}, which is unlikely. Give {likely} if that is "
        f"its unit, or {otherwise} if the figure is right."
    )


@dataclass(frozen=True)
class Clock:
    """The time of each row of a log."""

    seconds: Float64Array
    """NaN where a row has no time."""
    is_epoch: bool
    description: str


def read_clock(table: LogTable, columns: list[Column], mark: str, options: MeterOptions) -> Clock:
    if options.interval_s is not None:
        return Clock(options.interval_s * np.arange(table.rows, dtype=np.float64), False, "--interval")
    found = [named(columns, options.time, "--time")] if options.time else _time_columns(table, columns)
    if not found:
        raise MeterLogError(
            "no column holds the time. Name one with --time, or give the seconds per row with --interval."
        )
    dates = [column for column in found if re.fullmatch(r"\d+([-/.])\d+\1\d+", column.first)]
    clocks = [column for column in found if re.match(r"\d+:\d\d", column.first)]
    if len(dates) == len(clocks) == 1:
        moments = values.moments(table, [dates[0].index, clocks[0].index], options.date_order)
        return Clock(*moments, f"{dates[0].name} and {clocks[0].name}")
    if len(found) == 1:
        return _clock_in(found[0], table, mark, options)
    # Several clocks are no doubt as long as they agree. The finest is the best.
    best, best_rank, lengths_s = None, (-1, False), []
    for column in sorted(set(found) - set(dates), key=lambda column: column.index):
        clock = _clock_in(column, table, mark, options)
        lengths_s.append(np.nanmax(clock.seconds) - np.nanmin(clock.seconds))
        if (rank := (len(_steps(clock.seconds)), clock.is_epoch)) > best_rank:
            best, best_rank = clock, rank
    if best is None or max(lengths_s) - min(lengths_s) > 1 + 0.01 * max(lengths_s):
        names = ", ".join(repr(column.name) for column in found[:12])
        raise MeterLogError(f"{names} could each be it. Choose with --time.")
    return best


def _time_columns(table: LogTable, columns: list[Column]) -> list[Column]:
    stamped = [column for column in columns if re.search(r"\d:\d\d|^\d+([-/.])\d+\1\d+$", column.first)]
    return list(dict.fromkeys(itertools.chain(candidates(table, columns, "time"), stamped)))


def _clock_in(column: Column, table: LogTable, mark: str, options: MeterOptions) -> Clock:
    if not values.is_number(column.first):
        return Clock(*values.moments(table, [column.index], options.date_order), column.name)
    unit = given_unit(options.time_unit, "--time-unit", "time") or column.unit
    numbers = values.numbers(table, column.index, mark, Unit("time", unit.in_si) if unit else _SECOND)
    middle = _median(numbers[~np.isnan(numbers)], np.nan)
    if unit:
        return Clock(numbers, _EPOCH_RANGE_S[0] <= middle <= _EPOCH_RANGE_S[1], column.name)
    for size in (1, 1e-3, 1e-6, 1e-9):
        if _EPOCH_RANGE_S[0] <= middle * size <= _EPOCH_RANGE_S[1]:
            return Clock(numbers * size, True, f"{column.name}, since the epoch")
    step = _median(_steps(numbers), 1)
    if step >= 10 or (_SPREADSHEET_DAYS[0] < middle < _SPREADSHEET_DAYS[1] and step < 0.005):
        raise MeterLogError(
            f"{column.name!r} has no unit, and steps of {step:g}. Give it with --time-unit s, ms, us or d."
        )
    return Clock(numbers, False, f"{column.name}, taken as seconds")


def _steps(times: Float64Array) -> Float64Array:
    """The steps from each time that occurs to the next."""
    steps = np.diff(np.sort(times))
    return steps[steps > 0]


def _median(scratch: Float64Array, if_empty: float) -> float:
    return float(np.median(scratch, overwrite_input=True)) if len(scratch) else if_empty
