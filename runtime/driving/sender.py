"""The one way from a run to the motors, so that every command is logged and the last one is known."""

import json
import logging
import os
import queue
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from datetime import datetime, timezone
from numbers import Real
from pathlib import Path
from typing import Literal

from taktd.runtime.driving.hardware import Hardware, driver_message
from taktd.runtime.errors import StartupError

FORMAT, FORMAT_VERSION = "taktd-commands", 1

_log = logging.getLogger("taktd.run")

_RETRY_AFTER_S = 0.02


_BACKLOG_LINES = 10_000
_SYNC_EVERY_S, _CLOSING_S = 1.0, 5.0


@dataclass(frozen=True)
class CommandReason:
    """What the log says of a command besides its figures."""

    phase: Literal["control", "stop", "return"]
    reason: str | None
    detail: str
    latched: bool = False
    clamped: Sequence[str] = ()


class CommandLog:
    """A file with a header, then one line of JSON for each command. docs/run.md has the format.

    A thread writes each line at once and unbuffered, so that a crash loses little and a slow disk delays nothing.
    """

    def __init__(self, path: Path, header: Mapping[str, object]) -> None:
        """In a folder, the file is named after the time."""
        started, self._started_s = datetime.now(timezone.utc), time.monotonic()
        self._count = self._written = self._size_bytes = 0
        self._backlog: queue.SimpleQueue[Mapping[str, object] | None] = queue.SimpleQueue()
        self.path = path
        try:
            if path.is_dir():
                self.path = path / f"commands-{started:%Y%m%dT%H%M%S.%f}Z.jsonl"
            self._file = self.path.open("xb", buffering=0)
        except FileExistsError as cause:
            fix = "Give --command-log a new name, or a folder."
            raise StartupError(f"{self.path} exists, and a log is never overwritten. {fix}") from cause
        except OSError as cause:
            raise self._unwritable(cause) from cause
        try:
            self._append({"format": FORMAT, "format_version": FORMAT_VERSION, "started": started.isoformat(), **header})
        except OSError as cause:
            self._file.close()
            self.path.unlink()
            raise self._unwritable(cause) from cause
        self._writer = threading.Thread(target=self._write, name="taktd-command-log", daemon=True)
        self._writer.start()

    def add(self, sent_s: float, entry: Mapping[str, object]) -> None:
        """Queues a line, and never waits or raises. A line that is lost leaves a gap in `index`."""
        if self._backlog.qsize() < _BACKLOG_LINES:
            self._backlog.put({"index": self._count, "time_s": round(sent_s - self._started_s, 6), **entry})
        self._count += 1

    def close(self) -> None:
        self._backlog.put(None)
        self._writer.join(_CLOSING_S)
        if lost := self._count - self._written:
            _log.warning("%s lacks %d of the %d commands.", self.path, lost, self._count)
        elif not self._count:  # It would only be in the way of the next attempt.
            with suppress(OSError):
                self.path.unlink()

    def _unwritable(self, cause: OSError) -> StartupError:
        return StartupError(f"cannot write {self.path}: {cause.strerror}. Give --command-log another place.")

    def _write(self) -> None:
        synced_s, has_warned = time.monotonic(), False
        while (entry := self._backlog.get()) is not None:
            try:
                self._append(entry)
                self._written += 1
                if time.monotonic() - synced_s > _SYNC_EVERY_S:
                    os.fsync(self._file.fileno())
                    synced_s = time.monotonic()
            except OSError as error:
                if not has_warned:
                    _log.warning("cannot write %s: %s. The run goes on.", self.path, error.strerror)
                has_warned = True
        with suppress(OSError), self._file:
            os.fsync(self._file.fileno())

    def _append(self, entry: Mapping[str, object]) -> None:
        """Writes the whole line or none of it, so that the file can be read after the disk was full."""
        line, done = json.dumps(entry).encode() + b"\n", 0
        try:
            while done < len(line):
                done += os.pwrite(self._file.fileno(), line[done:], self._size_bytes + done)
        except OSError:
            self._file.truncate(self._size_bytes)
            raise
        self._size_bytes += done


class CommandSender:
    """The gate through which every command passes to the hardware and to the log."""

    def __init__(self, hardware: Hardware, log: CommandLog | None, dry_run: bool) -> None:
        self._hardware, self._log, self._dry_run = hardware, log, dry_run
        self.last: dict[str, float] = {}
        """Even if it failed, since some motors may have taken it."""

    def send(self, action: dict[str, float], measured: dict[str, float] | None, why: CommandReason) -> None:
        self.last, sent_s = action, time.monotonic()
        answer = error = None
        try:
            if not self._dry_run:
                answer = self._hardware.send(action)
        except Exception as cause:
            error = driver_message(cause)
            raise StartupError(f"cannot command the robot: {error}") from cause
        finally:
            if self._log:
                figures = {"action": action, "measured": measured, "changed_by_driver": _changes(action, answer)}
                self._log.add(sent_s, figures | asdict(why) | {"error": error})

    def stop(
        self, measured: dict[str, float] | None, why: CommandReason, patience_s: float, at: Mapping[str, float]
    ) -> None:
        """Sends zero velocities, and the last positions but for those in `at`. It needs no controller or reading."""
        action = {name: 0.0 if name.endswith(".vel") else at.get(name, value) for name, value in self.last.items()}
        deadline_s = time.monotonic() + patience_s
        while True:
            try:
                return self.send(action, measured, why)
            except StartupError:
                if time.monotonic() > deadline_s:
                    raise
            time.sleep(_RETRY_AFTER_S)


def _changes(action: Mapping[str, float], answer: object) -> dict[str, float]:
    """LeRobot's drivers return what they sent, which `max_relative_target` may have cut short."""
    sent = answer if isinstance(answer, Mapping) else {}
    return {
        name: float(sent[name]) for name in action if isinstance(sent.get(name), Real) and sent[name] != action[name]
    }
