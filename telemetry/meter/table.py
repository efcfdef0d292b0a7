"""A log as batches of lines, and then as a header and rows of text.

The whole text is never in memory, and the rows are packed, since a Python string for each cell takes 30 times the file.
"""

import io
import itertools
import json
import math
from array import array
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from charset_normalizer import from_bytes

from taktd.telemetry.errors import MeterLogError
from taktd.telemetry.series import Float64Array

MAX_BYTES = 64 * 2**20
_BATCH_CHARS = 2**19
_MAX_LINE_CHARS = 2**16
_SAMPLE_BYTES = 2**16
# A log has too few letters to tell code pages apart, and numbers read the same in all. Latin-1 takes any bytes.
_NARROW_ENCODINGS = ["utf_8", "cp1252", "latin_1"]

# The arithmetic needs four arrays of this length at once.
MAX_ROWS = 8_000_000


class Lines(NamedTuple):
    """A batch of consecutive lines, with their numbers in the file."""

    numbers: range
    texts: list[str]


def read_lines(path: Path) -> Generator[Lines, None, None]:
    try:
        if not path.is_file() or path.stat().st_size > MAX_BYTES:
            raise MeterLogError(
                f"expected a file of at most {MAX_BYTES // 2**20} MiB. Check the path, or downsample it."
            )
        with path.open("rb") as file:
            start = b"".join(file.readlines(_SAMPLE_BYTES))
            if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
                raise MeterLogError("this is a workbook or an archive. Export or unpack it as CSV.")
            file.seek(0)
            with io.TextIOWrapper(file, _encoding_of(start), errors="replace") as stream:
                yield from _batches(stream)
    except OSError as cause:
        raise MeterLogError(f"cannot read it: {cause.strerror}") from cause


def _encoding_of(start: bytes) -> str:
    """The encoding of a log that begins so. Offered UTF-16, charset-normalizer takes some plain logs for Chinese."""
    if (encoding := json.detect_encoding(start)) != "utf-8":
        return encoding
    # It is to choose by which of them can decode the bytes, since a table of numbers looks like no language.
    matches = from_bytes(start, steps=1, chunk_size=1, threshold=math.inf, cp_isolation=_NARROW_ENCODINGS)
    return matches[0].encoding


def _batches(stream: io.TextIOBase) -> Iterator[Lines]:
    first, rest = 1, ""
    while text := stream.read(_BATCH_CHARS):
        *texts, rest = (rest + text).split("\n")
        rest = rest.rstrip("\x1a\0")  # A logger that lost its power leaves zeros.
        if max(map(len, [*texts, rest])) > _MAX_LINE_CHARS:
            number = first + next(i for i, line in enumerate([*texts, rest]) if len(line) > _MAX_LINE_CHARS)
            raise MeterLogError(
                f"line {number} has over {_MAX_LINE_CHARS:,} characters. Export the log as CSV, one reading to a line."
            )
        yield Lines(range(first, first + len(texts)), texts)
        first += len(texts)
    yield Lines(range(first, first + 1), [rest])


@dataclass(frozen=True)
class Block:
    """Some rows of a table, and at least one."""

    line_numbers: Sequence[int]
    packed: list[bytes]
    """Each column's cells, with line ends between them."""

    @classmethod
    def of(cls, line_numbers: Iterable[int], columns: Iterable[Iterable[str]]) -> "Block":
        numbers = line_numbers if isinstance(line_numbers, range) else array("i", line_numbers)
        return cls(numbers, ["\n".join(cells).encode() for cells in columns])

    def column(self, index: int) -> list[str]:
        return self.packed[index].decode().split("\n")

    def only(self, kept: Sequence[bool]) -> list["Block"]:
        """One block, or none if no row is kept."""
        columns = (itertools.compress(self.column(index), kept) for index in range(len(self.packed)))
        return [Block.of(itertools.compress(self.line_numbers, kept), columns)] if any(kept) else []


@dataclass(frozen=True)
class LogTable:
    """A log's header and its rows of text."""

    header: list[str]
    """Empty texts if the file has none."""
    blocks: list[Block]
    delimiter: str

    @property
    def rows(self) -> int:
        return sum(len(block.line_numbers) for block in self.blocks)

    def column(self, index: int) -> Iterator[str]:
        return itertools.chain.from_iterable(block.column(index) for block in self.blocks)

    def line_number(self, row: int) -> int:
        numbers = itertools.chain.from_iterable(block.line_numbers for block in self.blocks)
        return next(itertools.islice(numbers, row, None))

    def converted(self, convert: Callable[[Block], Float64Array]) -> Float64Array:
        """A number for each row."""
        numbers, start = np.empty(self.rows), 0
        for block in self.blocks:
            end = start + len(block.line_numbers)
            numbers[start:end], start = convert(block), end
        return numbers


def check_size(rows: int, columns: int) -> None:
    """A file whose rows are all as wide as its header cannot have more cells than bytes."""
    if rows > MAX_ROWS:
        raise MeterLogError(f"it has over {MAX_ROWS:,} rows. Downsample it, or split it.")
    if rows * columns > MAX_BYTES:
        raise MeterLogError(f"most of its rows are far shorter than its {columns} columns. Export fewer columns.")
