"""The watch on a served bundle. Weights stay mapped into memory, so a file that is written over changes the model."""

import os
import threading
import time
import weakref
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from taktd.engines.bundle.manifest import FileRecord
from taktd.engines.bundle.store import Bundle, record_contents
from taktd.engines.errors import InferenceError

# Two of the kernel's longest ticks. Writes within one tick get the same time.
_TICKS_S = 0.02


class _Mark(NamedTuple):
    size_bytes: int
    modified_ns: int
    changed_ns: int
    """No program can set this one back."""
    is_deleted: bool


class MappedFiles:
    """A bundle's files, held open so that they are followed under any name. Any thread may check them."""

    def __init__(self, bundle: Bundle) -> None:
        """Make it before checking the files, so that no change falls between the two."""
        stack = ExitStack()
        weakref.finalize(self, stack.close)
        self._files: dict[Path, tuple[BinaryIO, FileRecord]] = {}
        # The cases are read only while loading.
        for name in bundle.manifest.files.keys() - {case.file for case in bundle.manifest.cases}:
            with suppress(OSError):  # `check_files` reports it.
                path = bundle.folder.resolve() / name
                self._files[path] = stack.enter_context(path.open("rb", buffering=0)), bundle.manifest.files[name]
        self._marks = {path: _mark(file) for path, (file, _) in self._files.items()}
        self._lock, self._revision = threading.Lock(), 0
        self._problem: str | None = None

    def check_unchanged(self) -> int:
        """Raises from the moment that a file's content differs. Returns a revision.

        If the revision rises during an inference, a file may have held other bytes for a part of it.
        """
        with self._lock:
            try:
                self._problem = self._problem or self._find_change()
            except OSError as cause:
                self._problem = f"the bundle that is being served can no longer be read: {cause.strerror}"
            if self._problem:
                raise InferenceError(f"{self._problem}. Reload the daemon.")
            return self._revision

    def _find_change(self) -> str | None:
        marks = {path: _mark(file) for path, (file, _) in self._files.items()}
        if doubtful := [path for path, mark in marks.items() if _may_differ(self._marks[path], mark)]:
            time.sleep(_TICKS_S)  # So that a write is either read below, or gives a new mark.
        for path in doubtful:
            file, expected = self._files[path]
            if marks[path].size_bytes != expected.size_bytes or record_contents(file) != expected:
                return f"{path} was written over while it was being served"
        self._revision += any(marks[path].modified_ns != self._marks[path].modified_ns for path in doubtful)
        self._marks = marks
        return None


def _mark(file: BinaryIO) -> _Mark:
    status = os.fstat(file.fileno())
    return _Mark(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_nlink == 0)


def _may_differ(before: _Mark, now: _Mark) -> bool:
    # Replacing a bundle deletes its files, which live on unchanged while they are mapped. That must cost no pause.
    was_only_deleted = now.is_deleted and (now.size_bytes, now.modified_ns) == (before.size_bytes, before.modified_ns)
    return now != before and not was_only_deleted
