"""From the texts in a log's header and cells to units, numbers and times."""

import functools
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Literal

import numpy as np
from dateutil import parser as dates

from taktd.telemetry.errors import MeterLogError
from taktd.telemetry.meter.table import Block, LogTable
from taktd.telemetry.series import Float64Array

Quantity = Literal["time", "power", "volts", "amps", "energy"]

_PREFIXES = {"": 1, "k": 1e3, "m": 1e-3, "u": 1e-6, "n": 1e-9, "kilo": 1e3, "milli": 1e-3, "micro": 1e-6, "nano": 1e-9}
# Also as it looks when UTF-8, or a DOS, Japanese, Chinese or Korean code page, is read as a Western one.
_MICRO = re.compile("[µμ\ufffd]+|Âµ|Î¼|æ|[ƒ\x83]?Ê|¦?Ì|¥?ì")
_BASES: dict[tuple[Quantity, float], str] = {
    ("power", 1): "w watt watts",
    ("volts", 1): "v volt volts",
    ("amps", 1): "a amp amps ampere amperes",
    ("energy", 1): "j ws joule joules",
    ("energy", 3600): "wh watthour watthours",
    ("time", 1): "s sec secs second seconds",
}

_NUMBER = re.compile(r"=?\"?([-+]?[.,]?\d(?:[\d.,]|[ '\u2019\u00a0\u202f](?=\d{3}))*(?:[eE][-+]?\d+)?)\"?\s*(\D*)")
_NO_READING = re.compile(
    r"(?i)\[?(|-+|\u2013|\u2014|\?|#?n/?a|nan|null|none|unavailable|unknown|not supported|err(or)?|#[\w/]+[!?])\]?"
)
_DURATION = re.compile(r"(?:(\d+):)?(\d+):(\d\d(?:[.,]\d+)?)(?:\s*([AaPp])[Mm])?")
_DAY_OR_MONTH_FIRST = re.compile(r"(\d{1,2})([-/.])(\d{1,2})\2\d{2}(?:\d\d)?(?!\d)")
_TIME_OF_DAY = re.compile(r"(?<=\d):([0-5]\d):([0-5]\d(?:[.,]\d+)?)(?![\d.,])")
_ONE_MARK_BEFORE_THREE_DIGITS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
# Only such a cell can show the decimal mark.
_MARKED_NUMBER = re.compile(r"^[-+−=\"\d '\u2019\u00a0\u202f]*[.,].*", re.MULTILINE)
_DAY_S = 86400
# No number or time is longer, and the patterns above would take minutes over a long text.
_MAX_CELL_CHARS = 100


@dataclass(frozen=True)
class Unit:
    """A unit of measurement, with its size in the SI unit of its quantity."""

    quantity: Quantity
    in_si: float


# Case does not count: no robot draws megawatts.
_UNITS = {
    prefix + name: Unit(quantity, factor * size)
    for (quantity, size), names in _BASES.items()
    for name in names.split()
    for prefix, factor in _PREFIXES.items()
    if prefix + name != "na"
} | {
    **dict.fromkeys(("min", "minutes"), Unit("time", 60)),
    **dict.fromkeys(("h", "hours"), Unit("time", 3600)),
    **dict.fromkeys(("d", "days"), Unit("time", 86400)),
    "millis": Unit("time", 1e-3),
}


@functools.lru_cache(256)
def unit_named(text: str) -> Unit | None:
    plain = _MICRO.sub("u", text.strip("()[] ")).lower()
    return Unit("amps", 1e-9) if text.strip("()[] ") == "nA" else _UNITS.get(re.sub(r"[-·* ]", "", plain))


def unit_in_header(name: str) -> Unit | None:
    """The unit in a column's brackets or last word: `Current(uA)`, `voltage_V`, `P/W`, `Watts`."""
    name = re.sub(r"(?i)((?:power|energy).*?)\s*\([ABC]\)$", r"\1", name)  # A phase.
    bracketed = re.findall(r"[(\[]([^)\]]*)[)\]]", name)
    words = re.findall(r"[^\W\d_]+", name)
    if bracketed and (unit := unit_named(bracketed[-1])):
        return unit
    # A lone letter may be a phase's or a channel's, as in `Power A`.
    if (
        bracketed
        or not words
        or (len(words) > 1 and words[-1].lower() in ("a", "d", "h", "min") and not _may_end_so(name))
    ):
        return None
    has_prefix = len(words) > 2 and words[-2].lower() in _PREFIXES
    return unit_named("".join(words[-2:]) if has_prefix else words[-1])


def _may_end_so(name: str) -> bool:
    return bool(re.search(r"(?i)(curr|amp|^i[^a-z]).*a$|(time|elapsed|^t[^a-z]).*(d|h|min)$", name))


def is_missing(text: str) -> bool:
    return bool(_NO_READING.fullmatch(text))


def first_present(table: LogTable, index: int) -> str:
    """The column's first cell that holds anything, or an empty text."""
    texts = (text for block in table.blocks for text in dict.fromkeys(block.column(index)))
    return next((text for text in texts if not is_missing(text)), "")


def is_number(text: str) -> bool:
    match = _match_number(text)
    return bool(match and (not match[2] or unit_named(match[2])) and not re.fullmatch(r"\d+\.\d\d?\.\d+", match[1]))


def unit_in_cell(text: str) -> Unit | None:
    return unit_named(match[2]) if (match := _match_number(text)) and match[2] else None


def decimal_mark(table: LogTable) -> str:
    """The decimal mark, from the first number that can be read only one way."""
    doubtful = None
    for match in filter(None, map(_match_number, filter(is_number, _marked_cells(table)))):
        digits = match[1].lstrip("+-")
        if not (marks := re.findall("[.,]", digits)):
            continue
        if len(set(marks)) == 1 and len(marks) > 1:
            return "," if marks[0] == "." else "."
        if len(set(marks)) > 1 or not _ONE_MARK_BEFORE_THREE_DIGITS.fullmatch(digits):
            return str(marks[-1])
        doubtful = digits
    # Only a spreadsheet that writes semicolons would group with points.
    if doubtful and ("," in doubtful or table.delimiter == ";"):
        raise MeterLogError(
            f"{doubtful} may have decimals or thousands. Say which mark is for decimals with --decimal."
        )
    return "."


def numbers(table: LogTable, index: int, mark: str, unit: Unit) -> Float64Array:
    """A column's numbers in SI units, with NaN for no reading. A cell's own unit wins over `unit`."""
    grouping = "," if mark == "." else "."
    separators = f"{grouping} '\u2019\u00a0\u202f"
    well_formed = re.compile(rf"[-+]?(\d*|[1-9]\d{{0,2}}(\d{{2}}|[{separators}]\d{{3}})*)(\{mark}\d*)?([eE].*)?")
    to_plain = str.maketrans(mark, ".", separators)

    @functools.lru_cache(2**16)
    def value_of(text: str) -> float | None:
        if (match := _match_number(text)) is None:
            return np.nan if is_missing(text) else None
        own = unit_named(match[2]) if match[2] else unit
        if own is None or own.quantity != unit.quantity or not well_formed.fullmatch(match[1]):
            return None
        return float(match[1].translate(to_plain)) * own.in_si

    def convert(block: Block) -> Float64Array:
        if grouping not in (whole := block.packed[index].decode()):
            with suppress(ValueError):
                return _finite(np.array(whole.replace(mark, ".").split("\n"), np.float64)) * unit.in_si
        values = list(map(value_of, cells := block.column(index)))
        if None in values:
            row = values.index(None)
            raise MeterLogError(
                f"line {block.line_numbers[row]}: cannot read {cells[row][:40]!r} as {unit.quantity} with the decimal "
                f"mark {mark!r}. Correct it, or see --decimal and --unit."
            )
        return _finite(np.array(values, np.float64))

    return table.converted(convert)


def moments(table: LogTable, indices: Sequence[int], order: str | None) -> tuple[Float64Array, bool]:
    """Seconds from dates or clock times, and whether they count from the epoch. No zone means this machine's.

    The columns' texts are joined, as for a date beside a time.
    """

    def cells(block: Block) -> list[str]:
        return [" ".join(parts).strip() for parts in zip(*map(block.column, indices), strict=True)]

    def present() -> Iterator[str]:
        return (text for block in table.blocks for text in dict.fromkeys(cells(block)) if not is_missing(text))

    if not (first := next(present(), "")):
        raise MeterLogError("its column of times is empty. Name another with --time, or give --interval.")
    if all(len(text) <= _MAX_CELL_CHARS and _DURATION.fullmatch(text) for text in present()):
        if first.count(":") == 1 and not any("." in text or "," in text for text in present()):
            raise MeterLogError(f"{first!r} may be hours and minutes, or minutes and seconds. Give --interval.")
        seconds = table.converted(lambda block: np.array(list(map(_clock_s, cells(block)))))
        # A time of day starts again at midnight. A spreadsheet's minutes and seconds do so each hour.
        _unwrap(seconds, _DAY_S if first.count(":") == 2 else 3600)
        return seconds, False
    day_first, is_certain = _day_first(first, (text for block in table.blocks for text in cells(block)), order)
    seconds = table.converted(lambda block: _epochs_s(cells(block), block.line_numbers, day_first))
    return seconds, is_certain


def _match_number(text: str) -> re.Match[str] | None:
    return _NUMBER.fullmatch(text.replace("−", "-")) if len(text) <= _MAX_CELL_CHARS else None


def _marked_cells(table: LogTable) -> Iterator[str]:
    """The cells that begin like a number and have a point or a comma, row by row, and each once in a block."""
    for block in table.blocks:
        columns = [block.column(i) for i, packed in enumerate(block.packed) if _MARKED_NUMBER.search(packed.decode())]
        yield from dict.fromkeys(text for row in zip(*columns, strict=True) for text in row)


def _unwrap(seconds: Float64Array, period_s: float) -> None:
    """Unwraps a clock in place and in parts, since numpy would make five copies."""
    last_s = np.empty(0)
    for part in np.array_split(seconds, len(seconds) // 2**16 + 1):
        known = ~np.isnan(part)
        unwrapped = np.unwrap(np.concatenate([last_s, part[known]]), period=period_s)
        part[known], last_s = unwrapped[len(last_s) :], unwrapped[-1:]


def _clock_s(text: str) -> float:
    if (match := _DURATION.fullmatch(text)) is None:
        return np.nan
    hours = int(match[1] or 0)
    if match[4]:
        hours = hours % 12 + 12 * (match[4] in "Pp")
    return 3600 * hours + 60 * int(match[2]) + float(match[3].replace(",", "."))


def _day_first(example: str, cells: Iterable[str], order: str | None) -> tuple[bool, bool]:
    """Whether the day comes first, and whether that is certain. Within one day, the order changes no joule."""
    found = {(int(match[1]), match[2], int(match[3])) for match in map(_DAY_OR_MONTH_FIRST.match, cells) if match}
    if order or not found:
        return order == "dmy", True
    if any(first > 12 or mark == "." for first, mark, _ in found):
        return True, True
    if any(second > 12 for _, _, second in found):
        return False, True
    if len(found) > 1:
        raise MeterLogError(f"{example!r} may begin with the day or the month. Say which with --date-order dmy or mdy.")
    return False, all(first == second for first, _, second in found)


def _epochs_s(cells: Sequence[str], lines: Sequence[int], day_first: bool) -> Float64Array:
    """dateutil is slow, so it is asked once for each hour, to which the minutes and seconds are added."""
    epoch_s = functools.cache(functools.partial(_epoch_s, day_first=day_first))
    seconds = []
    for text, line in zip(cells, lines, strict=True):
        try:
            if time := _TIME_OF_DAY.search(text):
                hour = f"{text[: time.start()]}:00:00{text[time.end() :]}"
                seconds.append(epoch_s(hour) + (60 * int(time[1]) + float(time[2].replace(",", "."))))
            else:
                seconds.append(np.nan if is_missing(text) else epoch_s(text))
        except (ValueError, OverflowError, OSError) as cause:
            raise MeterLogError(
                f"line {line}: cannot read {text[:40]!r} as a time. Name the right column with --time."
            ) from cause
    return np.array(seconds)


def _epoch_s(text: str, day_first: bool) -> float:
    if len(text) > _MAX_CELL_CHARS:
        raise ValueError("too long")
    try:
        moment = datetime.fromisoformat(text.replace("Z", "+00:00"))
    except ValueError:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", dates.UnknownTimezoneWarning)
            moment = dates.parse(text, dayfirst=day_first and bool(_DAY_OR_MONTH_FIRST.match(text)))
    return moment.astimezone(timezone.utc).timestamp()


def _finite(values: Float64Array) -> Float64Array:
    """Instruments write 9.9e37 for an overload."""
    return np.where(np.abs(values) < 1e30, values, np.nan)
