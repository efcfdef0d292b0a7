"""Which column holds what, and in which unit."""

import itertools
import re
from dataclasses import dataclass, replace

import numpy as np

from taktd.telemetry.errors import MeterLogError
from taktd.telemetry.meter.options import MeterOptions
from taktd.telemetry.meter.table import LogTable
from taktd.telemetry.meter.values import (
    Quantity,
    Unit,
    first_present,
    is_number,
    unit_in_cell,
    unit_in_header,
    unit_named,
)

_WORDS: dict[Quantity, str] = {
    "time": r"time|date|zeit|datum|elapsed|epoch|last.changed|last.updated|^ts?\b",
    "power": r"power|leistung|puissance|watt(?!.?h)|^p\b",
    "volts": r"volt|spannung|tension|vbus|^[uv]\b",
    "amps": r"current|strom|courant|ibus|^i\b",
    "energy": r"energ|consumption|verbrauch",
}
_NOT_A_READING = re.compile(
    r"(?i)limit|factor|apparent|reactive|returned|peak|(?<![a-z])(min|max)(?![a-z)\]])|\bvar?\b(?<!\bv)"
)
_GROUPS = ("entity_id", "index", "uuid", "pci.bus_id", "channel", "device", "sensor")
_MAX_LISTED = 12
_JOULESCOPE = ["time (s)", "current (A)", "voltage (V)", "power (W)", "charge (C)", "energy (J)"]


@dataclass(frozen=True)
class Column:
    """One column of a log, with its name and its unit."""

    index: int
    name: str
    unit: Unit | None
    """From the header, or else from its first cell."""
    first: str
    """Its first cell that holds anything, or empty."""


def with_known_header(table: LogTable) -> LogTable:
    """Joulescope's logger names no units, and may write no header. Its power is the product of two other columns."""
    is_named = [name.lower() for name in table.header] == [name.split()[0] for name in _JOULESCOPE]
    if not is_named and table.header == [""] * len(_JOULESCOPE):
        try:
            _, amps, volts, watts, *_ = np.array([_head(table, i) for i in range(len(_JOULESCOPE))], np.float64)
            is_named = bool(np.allclose(amps * volts, watts, rtol=0.05))
        except ValueError:
            pass
    return replace(table, header=_JOULESCOPE) if is_named else table


def selected(table: LogTable, choice: str | None) -> LogTable:
    """One device's rows, from a log of several."""
    for index, name in enumerate(table.header):
        count = _count_distinct(table, index) if name.lower() in _GROUPS else 0
        # An index that never repeats numbers the rows.
        if not count or count == table.rows or (count == 1 and choice is None):
            continue
        kept = [part for block in table.blocks for part in block.only([text == choice for text in block.column(index)])]
        if not kept:
            raise MeterLogError(f"it holds rows of {_listed(_first_distinct(table, index))}. Choose one with --select.")
        return replace(table, blocks=kept)
    if choice is not None:
        raise MeterLogError(f"--select: it has none of the columns {_listed(list(_GROUPS))}.")
    return table


def columns_of(table: LogTable) -> list[Column]:
    found = []
    for index, name in enumerate(table.header):
        first = first_present(table, index)
        found.append(Column(index, name or str(index + 1), unit_in_header(name) or unit_in_cell(first), first))
    return found


def named(columns: list[Column], name: str, flag: str) -> Column:
    def bare(text: str) -> str:
        return re.sub(r"\s*[(\[].*", "", text).casefold()

    for matches in (
        [column for column in columns if column.name == name],
        [column for column in columns if name == str(column.index + 1)],
        [column for column in columns if bare(column.name) == bare(name)],
    ):
        if len(matches) == 1:
            return matches[0]
    raise MeterLogError(
        f"{flag}: expected a number from 1, or one of {_listed([item.name for item in columns])}; got {name!r}"
    )


def candidates(table: LogTable, columns: list[Column], quantity: Quantity) -> list[Column]:
    """The columns that may hold the quantity: by name and unit, or else by one while the other does not object."""
    usable = [column for column in columns if not _NOT_A_READING.search(column.name.replace("_", " "))]
    usable = [column for column in usable if column.first]
    by_unit = [column for column in usable if column.unit and column.unit.quantity == quantity]
    by_name = [
        column
        for column in usable
        if re.search(_WORDS[quantity], column.name.replace("_", " "), re.IGNORECASE)
        and (not column.unit or column.unit.quantity == quantity)
    ]
    if quantity != "time":
        by_name = [column for column in by_name if any(map(is_number, _head(table, column.index)))]
    return [column for column in by_name if column.unit] or by_name or by_unit


def choose(table: LogTable, columns: list[Column], quantity: Quantity, options: MeterOptions) -> Column | None:
    if (name := getattr(options, quantity)) is not None:
        return named(columns, name, f"--{quantity}")
    found = candidates(table, columns, quantity)
    if len(found) > 1:
        raise MeterLogError(f"{_listed([column.name for column in found])} could each be it. Choose with --{quantity}.")
    return found[0] if found else None


def given_unit(text: str | None, flag: str, *quantities: Quantity) -> Unit | None:
    unit = unit_named(text) if text else None
    if text and (unit is None or unit.quantity not in quantities):
        examples = "s, ms, us or d" if "time" in quantities else "W, mW, kW, A, mA, uA, J, Wh or kWh"
        examples = "V or mV" if "volts" in quantities else examples
        raise MeterLogError(f"{flag}: expected a unit such as {examples}, got {text!r}")
    return unit


def _head(table: LogTable, index: int) -> list[str]:
    return list(itertools.islice(table.column(index), 50))


def _count_distinct(table: LogTable, index: int) -> int:
    """Counts the cells by their hashes: a set of millions of strings would take gigabytes."""
    found = np.fromiter(map(hash, table.column(index)), np.int64, table.rows)
    found.sort()
    return int(np.count_nonzero(found[1:] != found[:-1])) + bool(len(found))


def _first_distinct(table: LogTable, index: int) -> list[str]:
    found: dict[str, None] = {}
    for block in table.blocks:
        found |= dict.fromkeys(block.column(index))
        if len(found) > _MAX_LISTED:
            break
    return list(found)


def _listed(names: list[str]) -> str:
    return ", ".join(repr(name[:60]) for name in names[:_MAX_LISTED]) + (", ..." if len(names) > _MAX_LISTED else "")
