"""The daemon's log, and the escaping of text for it and for the terminal.

Names come from users' files and from the network, so they are never escapes or lines of their own. Under systemd each
line has journald's priority, and no fault can flood the log.
"""

import json
import logging
import os
import re
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Literal

from taktd.engines.progress import Activity

EVENTS_VARIABLE = "TAKTD_LAUNCH_EVENTS"
"""The file to which a daemon appends its events, for the command that has started it."""

_PRIORITIES = {logging.CRITICAL: 2, logging.ERROR: 3, logging.WARNING: 4, logging.INFO: 6}
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 10.0, 3600.0
# From one place in the code. Beyond these, texts count as the same: a client can make each one different.
_KINDS_OF_EACH = 16
_MAX_LINE_CHARS = 4000


@dataclass(frozen=True)
class DaemonEvent:
    """A step of a daemon's start, as data. A log record carries it as `event`."""

    kind: Literal["progress", "listening", "ready"]
    text: str
    """The step's words, or else the endpoint."""
    activity: Activity = Activity.WORKING

    def __str__(self) -> str:
        return json.dumps(asdict(self) | {"activity": self.activity.value})

    @classmethod
    def read(cls, line: str) -> "DaemonEvent":
        fields = json.loads(line)
        return cls(fields["kind"], fields["text"], Activity(fields["activity"]))


def printable(text: str) -> str:
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)


def single_line(text: str) -> str:
    """Escapes line ends, since a client's text must not pass for a line of taktd's own."""
    return text.replace("\n", "\\n")


def start_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(LineFormatter(goes_to_journal()))
    handler.addFilter(RepeatFilter())
    handlers: list[logging.Handler] = [handler]
    if path := os.environ.get(EVENTS_VARIABLE):
        # Second, so that whoever reads an event finds its line in the log.
        handlers.append(events := logging.FileHandler(path))
        events.setFormatter(logging.Formatter("%(event)s"))
        events.addFilter(lambda record: hasattr(record, "event"))
    logging.basicConfig(handlers=handlers)
    logging.getLogger("taktd").setLevel(logging.INFO)


def goes_to_journal() -> bool:
    """Whether stderr is the journal. The variable is inherited, so it counts only if it names this very stream."""
    try:
        stream = os.fstat(sys.stderr.fileno())
    except (OSError, ValueError):
        return False
    return os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}"


class LineFormatter(logging.Formatter):
    """The format of the log.

    A message is one line, and a traceback's lines are marked, so that no client's text passes for the daemon's.
    """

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


class RepeatFilter(logging.Filter):
    """A limit on repeated warnings.

    A warning that comes again, with other numbers or not, is counted. Its pause doubles for as long as it lasts.
    """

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


@dataclass
class _Fault:
    logged_s: float
    pause_s: float = _FIRST_PAUSE_S
    repeats: int = 0
