"""One MCAP file of the ring. After each write it is a whole file, which lacks only its index until it is closed."""

import contextlib
import json
import os
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import IO, Any, cast

from google.protobuf.descriptor import FileDescriptor
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from mcap.writer import CompressionType, Writer

from taktd.engines.verify.recording import container, messages
from taktd.runtime.recorder.entry import Image


class _Pending:
    """What the MCAP writer takes for its file."""

    def __init__(self) -> None:
        self.data, self.offset = bytearray(), 0

    def write(self, data: bytes) -> None:
        self.data += data

    def tell(self) -> int:
        return self.offset + len(self.data)

    def flush(self) -> None:
        """The segment decides when the bytes go to the disk."""


class Segment:
    """Any method may raise OSError. Then only `abandon` is left."""

    def __init__(self, path: Path, make_room: Callable[[int], None]) -> None:
        """`make_room` is told the size that the file is about to have."""
        self.path, self._make_room = path, make_room
        self._pending = _Pending()
        self._writer = Writer(cast("IO[Any]", self._pending), compression=CompressionType.LZ4)
        self._writer.start(library=f"taktd {version('taktd')}")
        self._writer.add_metadata(messages.METADATA_NAME, {"format_version": str(messages.FORMAT_VERSION)})
        self._schemas: dict[type, int] = {}
        self._channels: dict[str, int] = {}
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o640)

    @property
    def size_bytes(self) -> int:
        return self._pending.tell()

    def add(self, topic: str, message: Image | messages.Part, time_ns: int, sequence: int) -> None:
        if isinstance(message, messages.Part):
            encoding, data = "json", message.model_dump_json(exclude_none=True).encode()
        else:
            message.timestamp.FromNanoseconds(time_ns)
            encoding, data = "protobuf", message.SerializeToString()
        if topic not in self._channels:
            self._channels[topic] = self._writer.register_channel(topic, encoding, self._schema_of(message))
        self._writer.add_message(self._channels[topic], time_ns, data, time_ns, sequence % 2**32)

    def commit(self) -> None:
        """From here on it survives the end of the process."""
        cast("Any", self._writer).flush()
        self._write(container.ENDING)

    def sync(self) -> None:
        """And from here on a loss of power."""
        os.fsync(self._descriptor)
        if hasattr(os, "posix_fadvise"):  # Or the recording would push the models' weights out of the page cache.
            os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_DONTNEED)

    def close(self) -> None:
        cast("Any", self._writer).finish()
        self._write(b"")
        self.sync()
        os.close(self._descriptor)

    def abandon(self) -> None:
        """Back to the last commit, which needs no more space than that had."""
        with contextlib.suppress(OSError):
            if committed := self._pending.offset:
                os.ftruncate(self._descriptor, committed + len(container.ENDING))
                os.pwrite(self._descriptor, container.ENDING, committed)
            else:
                self.path.unlink()
        with contextlib.suppress(OSError):
            os.close(self._descriptor)

    def _write(self, ending: bytes) -> None:
        pending, end = self._pending, self._pending.tell()
        self._make_room(end + len(ending))
        pending.data += ending
        written = 0
        while written < len(pending.data):
            written += os.pwrite(self._descriptor, memoryview(pending.data)[written:], pending.offset + written)
        pending.data, pending.offset = bytearray(), end

    def _schema_of(self, message: Image | messages.Part) -> int:
        if (kind := type(message)) not in self._schemas:
            if isinstance(message, messages.Part):
                schema = (
                    f"taktd.{kind.__name__}",
                    "jsonschema",
                    json.dumps(messages.json_schema(type(message))).encode(),
                )
            else:
                files = _with_imports(message.DESCRIPTOR.file, FileDescriptorSet())
                schema = message.DESCRIPTOR.full_name, "protobuf", files.SerializeToString()
            self._schemas[kind] = self._writer.register_schema(*schema)
        return self._schemas[kind]


def mend(path: Path) -> None:
    """Cut off a write that was interrupted, so that other programs open the file too. Raises OSError."""
    with path.open("r+b") as file:
        if not container.is_whole(file) and file.read(len(container.MAGIC)) == container.MAGIC:
            end = max(map(sum, container.spans(file)), default=0)
            if end:
                file.truncate(end)
                os.pwrite(file.fileno(), container.ENDING, end)


def _with_imports(file: FileDescriptor, files: FileDescriptorSet) -> FileDescriptorSet:
    for dependency in file.dependencies:
        _with_imports(dependency, files)
    file.CopyToProto(files.file.add())
    return files
