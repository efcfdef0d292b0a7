"""When each row of a log was taken."""

import itertools
import re
from dataclasses import dataclass

import numpy as np

from taktd.telemetry.errors import MeterLogError
from taktd.telemetry.meter import values
from taktd.telemetry.meter.columns import Column, candidates, given_unit, named
from taktd.telemetry.meter.options import MeterOptions
from taktd.telemetry.meter.table import Table
from taktd.telemetry.meter.units import Unit
from taktd.telemetry.series import Numbers

# From 2001 to 2096.
_EPOCH_RANGE_S = (1e9, 4e9)
_SPREADSHEET_DAYS = (36_000, 73_000)
_SECOND = Unit("time", 1)


@dataclass(frozen=True)
class Clock:
    seconds: Numbers
    """NaN where a row has no time."""
    is_epoch: bool
    description: str


def read_clock(table: Table, columns: list[Column], mark: str, options: MeterOptions) -> Clock:
    if options.interval_s is not None:
        return Clock(options.interval_s * np.arange(len(table.rows), dtype=np.float64), False, "--interval")
    found = [named(columns, options.time, "--time")] if options.time else _time_columns(table, columns)
    if not found:
        raise MeterLogError(
            "no column holds the time. Name one with --time, or give the seconds per row with --interval."
        )
    cells = {column: table.column(column.index) for column in found}
    dates = [column for column in found if re.fullmatch(r"\d+([-/.])\d+\1\d+", _first(cells[column]))]
    clocks = [column for column in found if re.match(r"\d+:\d\d", _first(cells[column]))]
    if len(dates) == len(clocks) == 1:
        joined = [f"{date} {time}".strip() for date, time in zip(cells[dates[0]], cells[clocks[0]], strict=True)]
        return Clock(
            *values.moments(joined, table.line_numbers, options.date_order), f"{dates[0].name} and {clocks[0].name}"
        )
    clocks_read = [
        _read(column, cells[column], table, mark, options) for column in found if column not in dates or len(found) == 1
    ]
    # Several clocks are no doubt as long as they agree. The finest is the best.
    lengths_s = [np.nanmax(clock.seconds) - np.nanmin(clock.seconds) for clock in clocks_read]
    if not clocks_read or max(lengths_s) - min(lengths_s) > 1 + 0.01 * max(lengths_s):
        raise MeterLogError(f"{', '.join(repr(column.name) for column in found)} could each be it. Choose with --time.")
    return max(clocks_read, key=lambda clock: (len(np.unique(clock.seconds)), clock.is_epoch))


def _time_columns(table: Table, columns: list[Column]) -> list[Column]:
    stamped = [
        column for column in columns if re.search(r"\d:\d\d|^\d+([-/.])\d+\1\d+$", _first(table.column(column.index)))
    ]
    return list(dict.fromkeys(itertools.chain(candidates(table, columns, "time"), stamped)))


def _read(column: Column, cells: list[str], table: Table, mark: str, options: MeterOptions) -> Clock:
    if not values.is_number(_first(cells)):
        return Clock(*values.moments(cells, table.line_numbers, options.date_order), column.name)
    unit = given_unit(options.time_unit, "--time-unit", "time") or column.unit
    numbers = values.numbers(cells, table.line_numbers, mark, _SECOND, unit.in_si if unit else 1)
    middle = float(np.nanmedian(numbers))
    if unit:
        return Clock(numbers, _EPOCH_RANGE_S[0] <= middle <= _EPOCH_RANGE_S[1], column.name)
    for size in (1, 1e-3, 1e-6, 1e-9):
        if _EPOCH_RANGE_S[0] <= middle * size <= _EPOCH_RANGE_S[1]:
            return Clock(numbers * size, True, f"{column.name}, since the epoch")
    steps = np.diff(np.unique(numbers[~np.isnan(numbers)]))
    step = float(np.median(steps)) if len(steps) else 1
    if step >= 10 or (_SPREADSHEET_DAYS[0] < middle < _SPREADSHEET_DAYS[1] and step < 0.005):
        raise MeterLogError(
            f"{column.name!r} has no unit, and steps of {step:g}. Give it with --time-unit s, ms, us or d."
        )
    return Clock(numbers, False, f"{column.name}, taken as seconds")


def _first(cells: list[str]) -> str:
    return next((text for text in cells if not values.is_missing(text)), "")
