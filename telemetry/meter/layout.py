"""From a file to a table. Its first lines settle the format, the delimiter, the header and where the data begins."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import closing
from pathlib import Path

from taktd.telemetry.errors import MeterLogError
from taktd.telemetry.meter.table import Block, Lines, LogTable, check_size, read_lines
from taktd.telemetry.meter.values import unit_named

_LINES_SNIFFED = 200
_MAX_NAME_CHARS = 200
_DELIMITERS = ("\t", ";", "|", ",", " ")
_STARTS_LIKE_A_NUMBER = re.compile(r"""['="]*[-+−(]?[.,]?\d""")
_CLOCK = re.compile(r"\d{1,2}:\d\d")
_DATE = re.compile(r"\d+[-/.]\d+[-/.]\d+")
_SUMMARY = re.compile(r"(?i)(grand |sub)?(total|sum|average|mean|min|max)(imum)?\b(?![._])")
_ONLY_NUMBERS = re.compile(r"[-+.,\d\s]*")
_NO_DIGIT_FIRST = re.compile(r"\n *[^\d ]")
_QUOTES = "'\u200b\ufeff"

TEGRASTATS = "tegrastats"
# Its milliwatts: `2000/2000` until JetPack 4, and then `2000mW`, with up to two more figures after slashes.
_READING = r" (\d{1,9})(?:mW|/\d+\b)"
_RAIL = re.compile(rf"\b([A-Z][A-Z0-9_]*){_READING}")
_TELLING_RAIL = re.compile(rf"\b(?:VDD|VIN|POM|SYS5V)\w*{_READING}")
_TEGRASTATS_MEMORY = re.compile(r"\bRAM \d+/\d+MB \(lfb ")
_TEGRASTATS_TIME = re.compile(r"(\d\d)-(\d\d)-(\d{4}) (\d\d:\d\d:\d\d)")
_MAX_RAILS = 32


def read_table(path: Path) -> LogTable:
    with closing(read_lines(path)) as source:
        filled = (batch for batch in source if any(map(str.strip, batch.texts)))
        start = list(itertools.islice(filled, 2))
        lines = ((number, line) for batch in start for number, line in zip(*batch, strict=True) if line.strip())
        head = dict(itertools.islice(lines, _LINES_SNIFFED))
        texts, batches = list(head.values()), itertools.chain(start, filled)
        return _read_tegrastats(texts, batches) if _is_tegrastats(texts) else _read_delimited(head, batches)


def _read_delimited(head: dict[int, str], batches: Iterable[Lines]) -> LogTable:
    delimiter = max(_DELIMITERS, key=lambda candidate: _fitness(head.values(), candidate))
    rows = [(number, cells) for number, line in head.items() if any(cells := _split(line, delimiter))]
    widths = Counter(len(cells) for _, cells in rows if _is_data(cells))
    if not widths:
        raise MeterLogError("it holds no rows of numbers. Export the log as CSV.")
    width = widths.most_common(1)[0][0]
    first = _first_data_row([cells for _, cells in rows], width)
    header = [name[:_MAX_NAME_CHARS] for name in _header([cells for _, cells in rows[:first]], width, delimiter)]
    packer = _Packer(delimiter, len(header))
    for numbers, texts in batches:
        above = max(rows[first][0] - numbers.start, 0)
        packer.add(Lines(numbers[above:], texts[above:]))
    return LogTable(header, packer.finish(), delimiter)


class _Packer:
    """Cuts lines into blocks of rows, each as wide as the header."""

    def __init__(self, delimiter: str, width: int) -> None:
        self._delimiter, self._width = delimiter, width
        self._blocks: list[Block] = []
        self._rows = 0
        self._last_widths: list[int] = []

    def add(self, lines: Lines) -> None:
        if (cells := self._plain_cells(lines.texts)) is None:
            self._add_each(lines)
            return
        self._count([self._width] * len(lines.texts))
        columns = (map(str.strip, cells[index :: self._width]) for index in range(self._width))
        self._blocks.append(Block.of(lines.numbers, columns))

    def finish(self) -> list[Block]:
        if len(self._last_widths) == 3 and self._last_widths[-1] < min(self._last_widths[:2]):
            last = self._blocks.pop()  # The logger was stopped in the middle of a line.
            self._blocks += last.only([True] * (len(last.line_numbers) - 1) + [False])
        return self._blocks

    def _plain_cells(self, texts: list[str]) -> list[str] | None:
        """If every line is a full row with no quotes, as in most of a long log, all can be cut at once."""
        whole = "\n".join(["", *texts, "0"])
        if self._delimiter == " " or _NO_DIGIT_FIRST.search(whole) or any(mark in whole for mark in f'"{_QUOTES}'):
            return None
        if {text.count(self._delimiter) for text in texts} != {self._width - 1}:
            return None
        return self._delimiter.join(texts).split(self._delimiter)

    def _add_each(self, lines: Lines) -> None:
        numbers, rows = [], []
        for number, line in zip(*lines, strict=True):
            cells = _split(line, self._delimiter)
            # Comments, repeated headers and footers have no place in the table.
            if not _is_data(cells) or _SUMMARY.match(next(filter(None, cells))):
                continue
            if any(cells[self._width :]):
                raise MeterLogError(
                    f"line {number} has {len(cells)} cells, and the header {self._width}. If the numbers have decimal "
                    "commas, export with semicolons."
                )
            numbers.append(number)
            rows.append(tuple(cells))  # The garbage collector soon stops looking through a tuple of strings.
        self._count(list(map(len, rows)))
        if rows:
            columns = itertools.chain(itertools.zip_longest(*rows, fillvalue=""), itertools.repeat([""] * len(rows)))
            self._blocks.append(Block.of(numbers, itertools.islice(columns, self._width)))

    def _count(self, widths: list[int]) -> None:
        self._rows, self._last_widths = self._rows + len(widths), (self._last_widths + widths)[-3:]
        check_size(self._rows, self._width)


def _split(line: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        if _ONLY_NUMBERS.fullmatch(line):
            return line.split()
        line = " ".join(line.split())
    try:
        cells = (
            next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            if '"' in line
            else line.split(delimiter)
        )
    except csv.Error:
        return []
    cells = [cell.strip().strip(_QUOTES) for cell in cells]
    if delimiter != " ":
        return cells
    joined: list[str] = []
    for cell in cells:
        if joined and _continues(joined[-1], cell):
            joined[-1] += f" {cell}"
        else:
            joined.append(cell)
    return joined


def _continues(before: str, word: str) -> bool:
    """Whether a space between the two lies inside one cell."""
    if word[:1] in ("(", "[") or (_CLOCK.match(word) and _DATE.fullmatch(before)):
        return True
    is_tail = not word[:1].isdigit() and (unit_named(word) or word.upper() in ("AM", "PM", "UTC"))
    return bool(is_tail and _STARTS_LIKE_A_NUMBER.match(before))


def _fitness(lines: Iterable[str], delimiter: str) -> float:
    """How many lines it cuts into one number of cells. A comma or a space may be a cell's own, so others win a tie."""
    rows = (_split(line, delimiter) for line in lines)
    widths = Counter(len(cells) for cells in rows if len(cells) > 1 and _is_data(cells))
    return max(widths.values(), default=0) * {",": 0.7, " ": 0.4}.get(delimiter, 1) + 0.01 * (delimiter == "\t")


def _is_data(cells: list[str]) -> bool:
    return bool(cells) and not cells[0].startswith(("#", "//")) and any(map(_STARTS_LIKE_A_NUMBER.match, cells))


def _first_data_row(rows: list[list[str]], width: int) -> int:
    """Title rows may hold numbers too, but they have words where the data has none."""
    sample = [cells for cells in rows if len(cells) == width and _is_data(cells)]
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


def _is_tegrastats(head: Sequence[str]) -> bool:
    return sum(bool(_TELLING_RAIL.search(line) or _TEGRASTATS_MEMORY.search(line)) for line in head) >= 2


def _read_tegrastats(head: Sequence[str], batches: Iterable[Lines]) -> LogTable:
    """The power rails in a log of tegrastats, from the Jetson TX1 to Thor."""
    # The first line may have lost its beginning.
    fullest = max(head, key=lambda line: (len(_RAIL.findall(line)), bool(_TEGRASTATS_TIME.search(line))))
    rails, has_time = list(dict(_RAIL.findall(fullest)))[:_MAX_RAILS], bool(_TEGRASTATS_TIME.search(fullest))
    if not rails:
        raise MeterLogError("this log of tegrastats has no power rails. Record it again with `sudo tegrastats`.")
    blocks, rows = [], 0
    for batch in batches:
        records = [
            (number, line, found) for number, line in zip(*batch, strict=True) if (found := dict(_RAIL.findall(line)))
        ]
        check_size(rows := rows + len(records), len(rails))
        times = [[_tegrastats_time(line) for _, line, _ in records]] if has_time else []
        columns = [[found.get(rail, "") for _, _, found in records] for rail in rails]
        blocks += [Block.of((number for number, _, _ in records), times + columns)] if records else []
    return LogTable(["time"] * has_time + [f"{rail} (mW)" for rail in rails], blocks, TEGRASTATS)


def _tegrastats_time(line: str) -> str:
    return f"{stamp[3]}-{stamp[1]}-{stamp[2]} {stamp[4]}" if (stamp := _TEGRASTATS_TIME.search(line)) else ""
