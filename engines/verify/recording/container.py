"""MCAP's records, read one at a time by offset, so that a file that was cut short still gives all that it has."""

import io
import os
import struct
from collections.abc import Iterator
from typing import BinaryIO

from mcap.opcode import Opcode
from mcap.reader import SeekingReader
from mcap.records import Chunk, McapRecord
from mcap.stream_reader import StreamReader, breakup_chunk
from mcap.summary import Summary

MAGIC = b"\x89MCAP0\r\n"
_HEAD = struct.Struct("<BQ")
ENDING = _HEAD.pack(Opcode.DATA_END, 4) + bytes(4) + _HEAD.pack(Opcode.FOOTER, 20) + bytes(20) + MAGIC
"""What makes a file whole after any record, without an index."""
_WITH_CONTENT = (Opcode.CHUNK, Opcode.CHANNEL, Opcode.SCHEMA, Opcode.MESSAGE, Opcode.METADATA)
_MAX_RECORD_BYTES = 2**29


def spans(file: BinaryIO) -> Iterator[tuple[int, int]]:
    """The offset and the size of each whole record of the data section."""
    offset, end = len(MAGIC), os.fstat(file.fileno()).st_size
    while len(head := os.pread(file.fileno(), _HEAD.size, offset)) == _HEAD.size:
        opcode, length = _HEAD.unpack(head)
        # A loss of power can leave zeros at the end.
        if opcode in (0, Opcode.DATA_END, Opcode.FOOTER) or offset + _HEAD.size + length > end:
            return
        yield offset, _HEAD.size + length
        offset += _HEAD.size + length


def ends_after(file: BinaryIO, offset: int) -> bool:
    """Whether the data section ends there, and not somewhere beyond a length that is damaged."""
    return os.pread(file.fileno(), _HEAD.size, offset) == ENDING[: _HEAD.size]


def summary_of(file: BinaryIO) -> Summary | None:
    """A closed file repeats its channels there, and says where each chunk is."""
    try:
        file.seek(0)
        return SeekingReader(file, record_size_limit=_MAX_RECORD_BYTES).get_summary()
    except Exception:  # The library has no one class for a damaged file.
        return None


def is_chunk(file: BinaryIO, offset: int) -> bool:
    return offset < 2**62 and os.pread(file.fileno(), 1, offset) == bytes([Opcode.CHUNK])


def is_whole(file: BinaryIO) -> bool:
    size_bytes = os.fstat(file.fileno()).st_size
    return size_bytes > len(ENDING) and os.pread(file.fileno(), len(MAGIC), size_bytes - len(MAGIC)) == MAGIC


def records_at(file: BinaryIO, span: tuple[int, int]) -> list[McapRecord]:
    """The record, or those in it if it is a chunk. Raises ValueError if it is damaged."""
    offset, size_bytes = span
    if size_bytes > _MAX_RECORD_BYTES:
        raise ValueError(f"a record of {size_bytes} bytes")
    data = os.pread(file.fileno(), size_bytes, offset) if offset < 2**62 else b""
    if data[:1] and data[0] not in list(Opcode):  # No checksum covers this byte.
        raise ValueError(f"a record of the unknown kind {data[0]}")
    if data[:1] and data[0] not in _WITH_CONTENT:
        return []
    try:
        record = next(StreamReader(io.BytesIO(data), skip_magic=True, emit_chunks=True).records)
        if not isinstance(record, Chunk):
            return [record]
        if record.uncompressed_size > _MAX_RECORD_BYTES:
            raise ValueError(f"a chunk of {record.uncompressed_size} bytes")
        return breakup_chunk(record, validate_crc=True)
    except Exception as cause:  # The library and its two decompressors have no base class in common.
        raise ValueError(str(cause) or type(cause).__name__) from cause
