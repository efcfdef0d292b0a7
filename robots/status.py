"""What a robot tells the daemon about itself, for the queue's order, health and energy. It changes no action."""

from dataclasses import dataclass
from typing import Any

from taktd.robots.errors import ErrorCode, failure
from taktd.robots.wire import shown

MAX_NAME_CHARS = 64
_LARGEST = 2**53
_NUMBERS: dict[str, Any] = {
    "hz": int | float,
    "margin_ms": int | float,
    "executed": int,
    "starved": int,
    "episode": int,
}


@dataclass(frozen=True)
class RobotStatus:
    """A robot's report on itself, which goes to the daemon with each request."""

    name: str
    hz: float | None = None
    margin_ms: float | None = None
    """How long its queued actions last from now. None while it waits on purpose."""
    executed: int = 0
    starved: int = 0
    """Both count ticks since it started: those with an action, and those on which its queue had run dry."""
    episode: int | None = None

    @classmethod
    def read(cls, entry: Any, code: ErrorCode) -> "RobotStatus":
        """Fields of a newer client are skipped."""
        if not isinstance(entry, dict):
            raise failure(code, f"'robot': expected a map, got {shown(entry)}")
        if not isinstance(name := entry.get("name"), str) or not 0 < len(name) <= MAX_NAME_CHARS:
            raise failure(code, f"the robot's name: expected 1 to {MAX_NAME_CHARS} characters, got {shown(name)}")
        known = {key: entry[key] for key in _NUMBERS if entry.get(key) is not None}
        for key, value in known.items():
            if not isinstance(value, _NUMBERS[key]) or isinstance(value, bool) or not 0 <= value < _LARGEST:
                raise failure(code, f"the robot's {key}: expected a number from 0 up, got {shown(value)}")
        return cls(name, **known)
