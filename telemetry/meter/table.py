"""From a file to a header and rows of text."""

import csv
import json
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from taktd.telemetry.errors import MeterLogError
from taktd.telemetry.meter.units import unit_named

MAX_BYTES = 64 * 2**20
_LINES_SNIFFED = 200
_DELIMITERS = ("\t", ";", "|", ",", " ")
_STARTS_LIKE_A_NUMBER = re.compile(r"""['="]*[-+−(]?[.,]?\d""")
_CLOCK = re.compile(r"\d{1,2}:\d\d")
_RAIL = re.compile(r"\b((?:VDD|VIN|POM)\w*) (\d+)(?:mW)?/\d+")
_TEGRASTATS_TIME = re.compile(r"(\d\d)-(\d\d)-(\d{4}) (\d\d:\d\d:\d\d)")


@dataclass(frozen=True)
class Table:
    header: list[str]
    """Empty texts if the file has none."""
    rows: list[list[str]]
    """Each as long as the header."""
    line_numbers: list[int]
    delimiter: str

    def column(self, index: int) -> list[str]:
        return [row[index] for row in self.rows]


def read_table(path: Path) -> Table:
    lines = [(number, line) for number, line in enumerate(re.split(r"\r\n|\r|\n", _text(path)), 1) if line.strip()]
    if sum(bool(_RAIL.search(line)) for _, line in lines[:_LINES_SNIFFED]) >= 2:
        return _tegrastats(lines)
    delimiter = max(_DELIMITERS, key=lambda candidate: _fitness(lines[:_LINES_SNIFFED], candidate))
    rows = [(number, cells) for number, line in lines if any(cells := _split(line, delimiter))]
    widths = Counter(len(cells) for _, cells in rows[:_LINES_SNIFFED] if _is_data(cells))
    if not widths:
        raise MeterLogError("it holds no rows of numbers. Export the log as CSV.")
    width = widths.most_common(1)[0][0]
    first = _first_data_row([cells for _, cells in rows], width)
    header = _header([cells for _, cells in rows[:first]], width, delimiter)
    # Comments, repeated headers and footers have no place in the table.
    data = [(number, cells) for number, cells in rows[first:] if _is_data(cells) and not _is_summary(cells)]
    for number, cells in data:
        if any(cells[len(header) :]):
            raise MeterLogError(
                f"line {number} has {len(cells)} cells, and the header {len(header)}. If the numbers have decimal "
                "commas, export with semicolons."
            )
    if len(data) > 2 and len(data[-1][1]) < min(len(data[-2][1]), len(data[-3][1])):
        data.pop()  # The logger was stopped in the middle of a line.
    padded = [(cells + [""] * len(header))[: len(header)] for _, cells in data]
    return Table(header, padded, [number for number, _ in data], delimiter)


def _text(path: Path) -> str:
    try:
        if not path.is_file() or path.stat().st_size > MAX_BYTES:
            raise MeterLogError(
                f"expected a file of at most {MAX_BYTES // 2**20} MiB. Check the path, or downsample it."
            )
        data = path.read_bytes()
    except OSError as cause:
        raise MeterLogError(f"cannot read it: {cause.strerror}") from cause
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise MeterLogError("this is a workbook or an archive. Export or unpack it as CSV.")
    # In Windows' own encodings, the only character that matters is the µ of a unit.
    return data.decode(json.detect_encoding(data), errors="replace").replace("\ufffd", "µ").rstrip("\x1a\0")


def _split(line: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        line = " ".join(line.split())
    try:
        cells = (
            next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            if '"' in line
            else line.split(delimiter)
        )
    except csv.Error:
        return []
    cells = [cell.strip().strip("'\u200b\ufeff") for cell in cells]
    if delimiter != " ":
        return cells
    joined: list[str] = []
    for cell in cells:
        follows_a_number = joined and _STARTS_LIKE_A_NUMBER.match(joined[-1])
        is_date = joined and re.fullmatch(r"\d+[-/.]\d+[-/.]\d+", joined[-1])
        is_tail = unit_named(cell) or cell.upper() in ("AM", "PM", "UTC")
        if (is_date and _CLOCK.match(cell)) or (follows_a_number and is_tail) or (joined and cell[:1] in ("(", "[")):
            joined[-1] += f" {cell}"
        else:
            joined.append(cell)
    return joined


def _fitness(lines: list[tuple[int, str]], delimiter: str) -> float:
    """How many lines it cuts into one number of cells. A comma or a space may be a cell's own, so others win a tie."""
    rows = (_split(line, delimiter) for _, line in lines)
    widths = Counter(len(cells) for cells in rows if len(cells) > 1 and _is_data(cells))
    return max(widths.values(), default=0) * {",": 0.7, " ": 0.4}.get(delimiter, 1) + 0.01 * (delimiter == "\t")


def _is_data(cells: list[str]) -> bool:
    return bool(cells) and not cells[0].startswith(("#", "//")) and any(map(_STARTS_LIKE_A_NUMBER.match, cells))


def _is_summary(cells: list[str]) -> bool:
    return bool(
        re.match(r"(?i)(grand |sub)?(total|sum|average|mean|min|max)(imum)?\b(?![._])", next(filter(None, cells)))
    )


def _first_data_row(rows: list[list[str]], width: int) -> int:
    """Title rows may hold numbers too, but they have words where the data has none."""
    sample = [cells for cells in rows[:_LINES_SNIFFED] if len(cells) == width and _is_data(cells)]
    numeric = [
        index
        for index in range(width)
        if 2 * sum(bool(_STARTS_LIKE_A_NUMBER.match(row[index])) for row in sample) > len(sample)
    ]

    def fits(cells: list[str]) -> bool:
        return (
            len(cells) == width
            and _is_data(cells)
            and all(_STARTS_LIKE_A_NUMBER.match(cells[index]) for index in numeric)
        )

    first = next((index for index, cells in enumerate(rows) if fits(cells)), 0)
    # Rows just before it that lack a reading are data too.
    while (
        first
        and len(rows[first - 1]) == width
        and any(_STARTS_LIKE_A_NUMBER.match(rows[first - 1][i]) for i in numeric)
    ):
        if any(re.search(r"(?i)time|date|start|interval|rate", cell) for cell in rows[first - 1]):
            break
        first -= 1
    return first


def _header(above: list[list[str]], width: int, delimiter: str) -> list[str]:
    """The last row of words that is about as wide as the data, joined with a row of units if there is one."""
    candidates = []
    for cells in above:
        cells = [cells[0].lstrip("#/ "), *cells[1:]]
        cells = cells[1:] if delimiter == " " and not cells[0] else cells
        if (
            (sum(map(bool, cells)) >= min(width, 2) or any(map(unit_named, cells)))
            and not _is_data(cells)
            and any(re.search(r"\w", cell) for cell in cells)
        ):
            candidates.append(cells)
    if not candidates:
        return [""] * width
    names = candidates[-1]
    units = [cell.strip("()[]- ") for cell in names]
    if len(candidates) > 1 and 2 * sum(unit_named(unit) is not None for unit in units) >= sum(map(bool, units)):
        pairs = zip(candidates[-2], units + [""] * width, strict=False)
        return [f"{name} ({unit})" if unit else name for name, unit in pairs]
    return names


def _tegrastats(lines: list[tuple[int, str]]) -> Table:
    records = [(number, _TEGRASTATS_TIME.search(line), dict(_RAIL.findall(line))) for number, line in lines]
    records = [record for record in records if record[2]]
    rails, has_time = list(records[0][2]), records[0][1] is not None
    rows = [
        [
            *([stamp.expand(r"\3-\1-\2 \4") if stamp else ""] if has_time else []),
            *(found.get(rail, "") for rail in rails),
        ]
        for _, stamp, found in records
    ]
    header = [*(["time"] if has_time else []), *(f"{rail} (mW)" for rail in rails)]
    return Table(header, rows, [number for number, _, _ in records], "tegrastats")
