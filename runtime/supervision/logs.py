"""The daemon's log. Under systemd each line has journald's priority, and no fault can flood it."""

import logging
import os
import re
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

from taktd.runtime.text import printable, single_line

_PRIORITIES = {logging.CRITICAL: 2, logging.ERROR: 3, logging.WARNING: 4, logging.INFO: 6}
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 10.0, 3600.0
# From one place in the code. Beyond these, texts count as the same: a client can make each one different.
_KINDS_OF_EACH = 16
_MAX_LINE_CHARS = 4000


def start_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(LineFormatter(goes_to_journal()))
    handler.addFilter(RepeatFilter())
    logging.basicConfig(handlers=[handler])
    logging.getLogger("taktd").setLevel(logging.INFO)


def goes_to_journal() -> bool:
    """The variable is inherited, so it counts only if it names this very stream."""
    try:
        stream = os.fstat(sys.stderr.fileno())
    except (OSError, ValueError):
        return False
    return os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}"


class LineFormatter(logging.Formatter):
    """A message is one line, and a traceback's lines are marked, so that no client's text passes for the daemon's."""

    def __init__(self, with_priority: bool) -> None:
        super().__init__()
        self._with_priority = with_priority

    def format(self, record: logging.LogRecord) -> str:
        lines = [single_line(record.getMessage())[:_MAX_LINE_CHARS]]
        if repeats := getattr(record, "repeats", 0):
            lines[0] += f" (and {repeats} more like it since it was last logged)"
        if record.exc_info:
            lines += [f"| {line[:_MAX_LINE_CHARS]}" for line in self.formatException(record.exc_info).split("\n")]
        priority = f"<{_PRIORITIES.get(record.levelno, 7)}>" if self._with_priority else ""
        return "\n".join(priority + printable(line) for line in lines)


@dataclass
class _Fault:
    logged_s: float
    pause_s: float = _FIRST_PAUSE_S
    repeats: int = 0


class RepeatFilter(logging.Filter):
    """A warning that comes again, with other numbers or not, is counted. Its pause doubles for as long as it lasts."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        super().__init__()
        self._clock = clock
        self._faults: dict[tuple[str, int], dict[str, _Fault]] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING or getattr(record, "was_asked_for", False):
            return True
        now_s, faults = self._clock(), self._faults.setdefault((record.pathname, record.lineno), {})
        for kind, old in list(faults.items()):
            if now_s - old.logged_s > 2 * _LONGEST_PAUSE_S:
                faults.pop(kind, None)
        kind = re.sub(r"(?<![\w.])[\d.]+", "", record.getMessage()[:_MAX_LINE_CHARS])
        kind = kind if kind in faults or len(faults) < _KINDS_OF_EACH else ""
        if (fault := faults.get(kind)) is None:
            faults[kind] = _Fault(now_s)
            return True
        if now_s - fault.logged_s < fault.pause_s:
            fault.repeats += 1
            return False
        record.repeats = fault.repeats
        faults[kind] = _Fault(now_s, min(2 * fault.pause_s, _LONGEST_PAUSE_S))
        return True
