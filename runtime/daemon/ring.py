"""The flight recorder's files: a folder of numbered MCAP files whose total size is capped."""

import contextlib
import errno
import fcntl
import json
import os
import re
from collections.abc import Callable
from datetime import datetime, timezone
from importlib.metadata import version
from pathlib import Path
from typing import IO, Any, cast

from foxglove_schemas_protobuf.CompressedImage_pb2 import CompressedImage
from foxglove_schemas_protobuf.RawImage_pb2 import RawImage
from google.protobuf.descriptor import FileDescriptor
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from mcap.writer import CompressionType, Writer

from taktd.engines.errors import ConfigError
from taktd.engines.verify.recording import container, messages

ImageMessage = RawImage | CompressedImage

# The number gives the order, since a device without a battery boots with any date.
_NAME = re.compile(r"taktd-([0-9]{6,})-[0-9]{8}T[0-9]{6}Z\.mcap")
_FILES, _MAX_FILE_BYTES = 8, 128 * 10**6
KEPT_FREE_BYTES = 64 * 10**6
"""For the journal and the rest of the machine."""


class _Pending:
    """What the MCAP writer takes for its file."""

    def __init__(self) -> None:
        self.data, self.offset = bytearray(), 0

    def write(self, data: bytes) -> None:
        self.data += data

    def tell(self) -> int:
        return self.offset + len(self.data)

    def flush(self) -> None:
        """The RecordingFile decides when the bytes go to the disk."""


class RecordingFile:
    """One MCAP file of the ring. After each write it is whole, and lacks only its index until it is closed.

    Any method may raise OSError. Then only `abandon` is left.
    """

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

    def add(self, topic: str, message: ImageMessage | messages.Part, time_ns: int, sequence: int) -> None:
        if isinstance(message, messages.Part):
            encoding, data = "json", message.model_dump_json(exclude_none=True).encode()
        else:
            message.timestamp.FromNanoseconds(time_ns)
            encoding, data = "protobuf", message.SerializeToString()
        if topic not in self._channels:
            self._channels[topic] = self._writer.register_channel(topic, encoding, self._schema_of(message))
        self._writer.add_message(self._channels[topic], time_ns, data, time_ns, sequence % 2**32)

    def commit(self) -> None:
        """Writes what was added, which then survives the end of the process."""
        cast("Any", self._writer).flush()
        self._write(container.ENDING)

    def sync(self) -> None:
        """Flushes what was committed, which then survives a loss of power."""
        os.fsync(self._descriptor)
        if hasattr(os, "posix_fadvise"):  # Or the recording would push the models' weights out of the page cache.
            os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_DONTNEED)

    def close(self) -> None:
        cast("Any", self._writer).finish()
        self._write(b"")
        self.sync()
        os.close(self._descriptor)

    def abandon(self) -> None:
        """Goes back to the last commit, which needs no more space than that had."""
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

    def _schema_of(self, message: ImageMessage | messages.Part) -> int:
        if (kind := type(message)) not in self._schemas:
            if isinstance(message, messages.Part):
                schema = message.schema_name, "jsonschema", json.dumps(messages.json_schema(type(message))).encode()
            else:
                files = _with_imports(message.DESCRIPTOR.file, FileDescriptorSet())
                schema = message.DESCRIPTOR.full_name, "protobuf", files.SerializeToString()
            self._schemas[kind] = self._writer.register_schema(*schema)
        return self._schemas[kind]


class RecordingRing:
    """The folder of recordings. It makes room by deleting the oldest, and only files with its own kind of name."""

    def __init__(self, folder: Path, limit_bytes: int) -> None:
        self.folder, self.limit_bytes = folder, limit_bytes
        self.file_bytes = min(limit_bytes // _FILES, _MAX_FILE_BYTES)
        self.size_bytes = 0
        self._closed: dict[Path, int] = {}
        self._lock: int | None = None

    def claim(self) -> None:
        """Locks the folder, or two daemons would delete each other's files. Raises OSError if it cannot be had."""
        self.folder.mkdir(parents=True, exist_ok=True)
        if self._lock is not None and os.path.samestat(os.fstat(self._lock), self.folder.stat()):
            return
        self.release()  # The folder has been moved away, to be kept.
        if not os.access(self.folder, os.W_OK):
            raise OSError(errno.EACCES, "it is not writable")
        self._lock = os.open(self.folder, os.O_RDONLY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as cause:
            self.release()
            raise ConfigError(f"another daemon records into {self.folder}. Give each a folder of its own.") from cause

    def release(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
        self._lock = None

    def mend_last(self) -> None:
        for _, path in self._files()[-1:]:
            mend(path)

    def new_file(self, time_ns: int) -> RecordingFile:
        self.claim()
        files = self._files()
        self._closed = {path: path.stat().st_size for _, path in files}
        stamp = datetime.fromtimestamp(time_ns / 1e9, timezone.utc).strftime("%Y%m%dT%H%M%SZ")
        return RecordingFile(
            self.folder / f"taktd-{files[-1][0] + 1 if files else 1:06d}-{stamp}.mcap", self._make_room
        )

    def _files(self) -> list[tuple[int, Path]]:
        return sorted((int(name[1]), path) for path in self.folder.iterdir() if (name := _NAME.fullmatch(path.name)))

    def _make_room(self, open_bytes: int) -> None:
        while self._closed and sum(self._closed.values()) + open_bytes > self.limit_bytes:
            (oldest := next(iter(self._closed))).unlink(missing_ok=True)
            del self._closed[oldest]
        assert self._lock is not None
        disk = os.fstatvfs(self._lock)  # Not by its name, which it may just have lost.
        if disk.f_bavail * disk.f_frsize < KEPT_FREE_BYTES:
            raise OSError(errno.ENOSPC, f"the disk has less than {KEPT_FREE_BYTES // 10**6} MB free")
        self.size_bytes = sum(self._closed.values()) + open_bytes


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
