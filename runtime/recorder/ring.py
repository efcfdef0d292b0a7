"""A folder of numbered files whose total size is capped. It deletes only files that have its own kind of name."""

import errno
import fcntl
import os
import re
from datetime import datetime, timezone
from pathlib import Path

from taktd.engines.errors import ConfigError
from taktd.runtime.recorder.segment import Segment, mend

# The number gives the order, since a device without a battery boots with any date.
_NAME = re.compile(r"taktd-([0-9]{6,})-[0-9]{8}T[0-9]{6}Z\.mcap")
_SEGMENTS, _MAX_SEGMENT_BYTES = 8, 128 * 10**6
KEPT_FREE_BYTES = 64 * 10**6
"""For the journal and the rest of the machine."""


class Ring:
    def __init__(self, folder: Path, limit_bytes: int) -> None:
        self.folder, self.limit_bytes = folder, limit_bytes
        self.segment_bytes = min(limit_bytes // _SEGMENTS, _MAX_SEGMENT_BYTES)
        self.size_bytes = 0
        self._closed: dict[Path, int] = {}
        self._lock: int | None = None

    def claim(self) -> None:
        """Two daemons would delete each other's files. Raises OSError if the folder cannot be had."""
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

    def new_segment(self, time_ns: int) -> Segment:
        self.claim()
        files = self._files()
        self._closed = {path: path.stat().st_size for _, path in files}
        stamp = datetime.fromtimestamp(time_ns / 1e9, timezone.utc).strftime("%Y%m%dT%H%M%SZ")
        return Segment(self.folder / f"taktd-{files[-1][0] + 1 if files else 1:06d}-{stamp}.mcap", self._make_room)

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
