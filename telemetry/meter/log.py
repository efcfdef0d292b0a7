"""From a meter's log to energy over time. Nothing is assumed about a gap.

The arithmetic works in place, since a copy of a long log's column is 64 MB.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from taktd.telemetry.errors import MeterLogError
from taktd.telemetry.meter import values
from taktd.telemetry.meter.columns import columns_of, selected, with_known_header
from taktd.telemetry.meter.layout import read_table
from taktd.telemetry.meter.options import MeterOptions
from taktd.telemetry.meter.readings import PowerReader, read_clock
from taktd.telemetry.series import Float64Array, Series

# More than a wall socket gives in most countries.
_SUSPECT_MEAN_W = 3000.0

# A pause of more than this many usual steps is a gap.
_GAP_STEPS = 5
# A logger's clock may be set back a little. More is another recording, or the end of summer time.
_MAX_STEP_BACK_S = 5.0


@dataclass(frozen=True)
class MeterLog:
    """A meter's log as energy over time, with a description of how it was read."""

    series: Series
    """Its times count from the first row."""
    epoch_s: float | None
    """Of the first row, if the log has dates."""
    rows: int
    read_as: str

    @property
    def gaps(self) -> int:
        missing = np.isnan(self.series.joules)
        return int(np.count_nonzero(missing & ~np.concatenate([[False], missing[:-1]])))

    @property
    def warnings(self) -> list[str]:
        """A unit that the log or the user names is believed, so this only warns."""
        if (mean_w := self.series.total_j / self.series.covered_s) <= _SUSPECT_MEAN_W:
            return []
        return [
            f"{mean_w:,.0f} W is more than a computer draws. If the log names a wrong unit, correct it with --unit."
        ]


def read_meter_log(path: Path, options: MeterOptions | None = None) -> MeterLog:
    try:
        return _read(path, options or MeterOptions())
    except MeterLogError as error:
        raise MeterLogError(f"{path}: {error}") from None


def _read(path: Path, options: MeterOptions) -> MeterLog:
    _check(options)
    table = selected(with_known_header(read_table(path)), options.select)
    if table.rows < 2:
        raise MeterLogError("it needs at least two rows of readings")
    columns = columns_of(table)
    mark = options.decimal or values.decimal_mark(table)
    reader = PowerReader(table, columns, mark, options)
    readings, is_energy = reader.readings()
    clock = read_clock(table, columns, mark, options)
    times_s, readings = _in_order(clock.seconds, readings, table.line_number, sums=is_energy and options.per_interval)
    first_s = float(times_s[0])
    times_s -= first_s
    # Home Assistant writes a row only when the state changes, so a value holds until the next, however long.
    holds = "last_changed" in table.header
    if is_energy:
        series = _from_energy(times_s, readings, options)
    else:
        series = _from_power(times_s, readings, holds, options.max_gap_s)
    if not series.covered_s:
        raise MeterLogError("no two readings follow each other. See --max-gap, or name another column.")
    if series.total_j < 0:
        raise MeterLogError("its power is negative, as when a meter is wired backwards. Log it the other way round.")
    read_as = f"{' '.join(reader.used)} over {clock.description}"
    return MeterLog(series, first_s if clock.is_epoch else None, table.rows, read_as)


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


def _in_order(
    times_s: Float64Array, readings: Float64Array, line_of_row: Callable[[int], int], *, sums: bool
) -> tuple[Float64Array, Float64Array]:
    """The times and readings, sorted by time. Rows that share a time become one."""
    timed = ~np.isnan(times_s)
    times_s, readings = _only(timed, times_s, readings)
    _check_direction(times_s, lambda row: line_of_row(int(np.flatnonzero(timed)[row])))
    if (times_s[1:] < times_s[:-1]).any():
        readings[:] = readings[np.argsort(times_s, kind="stable")]
        times_s.sort()
    is_new = np.concatenate([[True], times_s[1:] != times_s[:-1]])
    if is_new.sum() < 2:
        raise MeterLogError("all its rows have one time. Name another column with --time, or give --interval.")
    if is_new.all():
        return times_s, readings
    starts, known = np.flatnonzero(is_new), ~np.isnan(readings)
    readings[~known] = 0
    merged = readings[: len(starts)]
    merged[:] = np.add.reduceat(readings, starts)
    counts = np.add.reduceat(known, starts, dtype=np.int32)
    if not sums:
        np.divide(merged, counts, out=merged, where=counts > 0)
    merged[counts == 0] = np.nan
    return _only(is_new, times_s)[0], merged


def _from_power(times_s: Float64Array, watts: Float64Array, holds: bool, max_gap_s: float | None) -> Series:
    if holds:
        joules = np.diff(times_s)
        is_gap = joules > (max_gap_s or math.inf)
        joules *= watts[:-1]
    else:
        # A row without a reading is as good as no row.
        times_s, watts = _readings_only(times_s, watts)
        is_gap, joules = _is_gap(times_s, max_gap_s), np.diff(times_s)
        joules *= (watts[:-1] + watts[1:]) / 2
    joules[is_gap] = np.nan
    return Series(times_s, joules)


def _from_energy(times_s: Float64Array, joules: Float64Array, options: MeterOptions) -> Series:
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


def _check_direction(times_s: Float64Array, line_of_row: Callable[[int], int]) -> None:
    steps_s = np.diff(times_s)
    if (steps_s < 0).sum() > (steps_s > 0).sum():  # The newest row comes first.
        steps_s *= -1
    if not len(steps_s):
        return
    worst, back_s = int(steps_s.argmin()), -steps_s.min()
    usual_s = float(np.median(np.abs(steps_s, out=steps_s), overwrite_input=True))
    if back_s > max(_MAX_STEP_BACK_S, _GAP_STEPS * usual_s):
        raise MeterLogError(
            f"at line {line_of_row(worst + 1)} the time goes back by {back_s:.0f} s. If these are two "
            "recordings, split the file; if the rows are only out of order, sort it."
        )


def _is_gap(times_s: Float64Array, max_gap_s: float | None) -> NDArray[np.bool_]:
    steps_s = np.diff(times_s)
    # Some loggers write in bursts, so the usual step is the one that most of the rows stay under.
    usual_s = np.quantile(steps_s, 0.9 if len(steps_s) >= 50 else 0.5, method="lower")
    return np.asarray(steps_s > (max_gap_s or max(_GAP_STEPS * float(usual_s), 1.0)))


def _readings_only(times_s: Float64Array, readings: Float64Array) -> tuple[Float64Array, Float64Array]:
    known = ~np.isnan(readings)
    if known.sum() < 2:
        raise MeterLogError("it needs at least two rows of readings")
    times_s, readings = _only(known, times_s, readings)
    return times_s, readings


def _only(kept: NDArray[np.bool_], *arrays: Float64Array) -> list[Float64Array]:
    """Moves the kept rows to the front of each array."""
    count = np.count_nonzero(kept)
    for array in arrays:
        array[:count] = array[kept]
    return [array[:count] for array in arrays]
