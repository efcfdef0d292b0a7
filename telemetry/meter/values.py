"""From a column's texts to numbers and times."""

import re
import warnings
from collections.abc import Iterable, Sequence
from datetime import datetime, timezone

import numpy as np
from dateutil import parser as dates

from taktd.telemetry.errors import MeterLogError
from taktd.telemetry.meter.units import Unit, unit_named
from taktd.telemetry.series import Numbers

_NUMBER = re.compile(r"=?\"?([-+]?[.,]?\d(?:[\d.,]|[ '\u2019\u00a0\u202f](?=\d{3}))*(?:[eE][-+]?\d+)?)\"?\s*(\D*)")
_NO_READING = re.compile(
    r"(?i)\[?(|-+|\u2013|\u2014|\?|#?n/?a|nan|null|none|unavailable|unknown|not supported|err(or)?|#\w+[!?])\]?"
)
_DURATION = re.compile(r"(?:(\d+):)?(\d+):(\d\d(?:[.,]\d+)?)(?:\s*([AaPp])[Mm])?")
_DAY_OR_MONTH_FIRST = re.compile(r"(\d{1,2})([-/.])(\d{1,2})\2\d{2}(?:\d\d)?(?!\d)")
_DAY_S = 86400


def is_missing(text: str) -> bool:
    return bool(_NO_READING.fullmatch(text))


def is_number(text: str) -> bool:
    match = _NUMBER.fullmatch(text.replace("−", "-"))
    return bool(match and (not match[2] or unit_named(match[2])) and not re.fullmatch(r"\d+\.\d\d?\.\d+", match[1]))


def unit_in_cell(text: str) -> Unit | None:
    return unit_named(match[2]) if (match := _NUMBER.fullmatch(text)) and match[2] else None


def decimal_mark(cells: Iterable[str], delimiter: str) -> str:
    """From the first number that can be read only one way."""
    doubtful = None
    for match in filter(None, map(_NUMBER.fullmatch, filter(is_number, cells))):
        digits = match[1].lstrip("+-")
        if not (marks := re.findall("[.,]", digits)):
            continue
        if len(set(marks)) == 1 and len(marks) > 1:
            return "," if marks[0] == "." else "."
        if len(set(marks)) > 1 or not re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", digits):
            return str(marks[-1])
        doubtful = digits
    # Only a spreadsheet that writes semicolons would group with points.
    if doubtful and ("," in doubtful or delimiter == ";"):
        raise MeterLogError(
            f"{doubtful} may have decimals or thousands. Say which mark is for decimals with --decimal."
        )
    return "."


def numbers(cells: Sequence[str], lines: Sequence[int], mark: str, unit: Unit, default_si: float | None) -> Numbers:
    """In SI units, with NaN for no reading. A cell's own unit wins over `default_si`."""
    if mark == "." and default_si is not None:
        try:
            return _finite(np.array(cells, np.float64)) * default_si
        except ValueError:
            pass
    grouping = "," if mark == "." else "."
    well_formed = re.compile(
        rf"[-+]?(\d*|[1-9]\d{{0,2}}(\d{{2}}|[{grouping} '\u2019\u00a0\u202f]\d{{3}})*)(\{mark}\d*)?([eE].*)?"
    )
    values = np.full(len(cells), np.nan)
    for index, text in enumerate(cells):
        if is_missing(text):
            continue
        match = _NUMBER.fullmatch(text.replace("−", "-"))
        own = unit_named(match[2]) if match and match[2] else None
        size = own.in_si if own else default_si
        if (
            not match
            or not well_formed.fullmatch(match[1])
            or size is None
            or (match[2] and (own or Unit("time", 0)).quantity != unit.quantity)
        ):
            raise MeterLogError(
                f"line {lines[index]}: cannot read {text[:40]!r} as {unit.quantity} with the decimal mark {mark!r}. "
                "Correct it, or see --decimal and --unit."
            )
        values[index] = float(re.sub(rf"[{grouping} '\u2019\u00a0\u202f]", "", match[1]).replace(",", ".")) * size
    return _finite(values)


def moments(cells: Sequence[str], lines: Sequence[int], order: str | None) -> tuple[Numbers, bool]:
    """Seconds from dates or clock times, and whether they count from the epoch. No zone means this machine's."""
    present = [text for text in cells if not is_missing(text)]
    if all(map(_DURATION.fullmatch, present)):
        seconds = np.array([np.nan if is_missing(text) else _clock_s(text) for text in cells])
        known = ~np.isnan(seconds)
        # A time of day starts again at midnight. A spreadsheet's minutes and seconds do so each hour.
        seconds[known] = np.unwrap(seconds[known], period=_DAY_S if present[0].count(":") == 2 else 3600)
        if present[0].count(":") == 1 and not any(re.search("[.,]", text) for text in present):
            raise MeterLogError(f"{present[0]!r} may be hours and minutes, or minutes and seconds. Give --interval.")
        return seconds, False
    day_first, is_certain = _day_first(present, order)
    seconds = np.full(len(cells), np.nan)
    for index, text in enumerate(cells):
        if not is_missing(text):
            seconds[index] = _epoch_s(text, lines[index], day_first)
    return seconds, is_certain


def _clock_s(text: str) -> float:
    match = _DURATION.fullmatch(text)
    assert match is not None
    hours = int(match[1] or 0)
    if match[4]:
        hours = hours % 12 + 12 * (match[4] in "Pp")
    return 3600 * hours + 60 * int(match[2]) + float(match[3].replace(",", "."))


def _day_first(cells: Sequence[str], order: str | None) -> tuple[bool, bool]:
    """And whether that is certain. Within one day, the order changes no joule."""
    found = {(int(match[1]), match[2], int(match[3])) for match in map(_DAY_OR_MONTH_FIRST.match, cells) if match}
    if order or not found:
        return order == "dmy", True
    if any(first > 12 or mark == "." for first, mark, _ in found):
        return True, True
    if any(second > 12 for _, _, second in found):
        return False, True
    if len(found) > 1:
        raise MeterLogError(
            f"{cells[0]!r} may begin with the day or the month. Say which with --date-order dmy or mdy."
        )
    return False, all(first == second for first, _, second in found)


def _epoch_s(text: str, line: int, day_first: bool) -> float:
    try:
        try:
            moment = datetime.fromisoformat(text.replace("Z", "+00:00"))
        except ValueError:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", dates.UnknownTimezoneWarning)
                moment = dates.parse(text, dayfirst=day_first and bool(_DAY_OR_MONTH_FIRST.match(text)))
        return moment.astimezone(timezone.utc).timestamp()
    except (ValueError, OverflowError, OSError) as cause:
        raise MeterLogError(
            f"line {line}: cannot read {text[:40]!r} as a time. Name the right column with --time."
        ) from cause


def _finite(values: Numbers) -> Numbers:
    """Instruments write 9.9e37 for an overload."""
    return np.where(np.abs(values) < 1e30, values, np.nan)
