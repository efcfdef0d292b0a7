"""A log's lines, in batches, so that the whole text is never in memory."""

import io
import json
import math
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import NamedTuple

from charset_normalizer import from_bytes

from taktd.telemetry.errors import MeterLogError

MAX_BYTES = 64 * 2**20
_BATCH_CHARS = 2**19
_MAX_LINE_CHARS = 2**16
_SAMPLE_BYTES = 2**16
# A log has too few letters to tell code pages apart, and numbers read the same in all. Latin-1 takes any bytes.
_NARROW_ENCODINGS = ["utf_8", "cp1252", "latin_1"]


class Lines(NamedTuple):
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
