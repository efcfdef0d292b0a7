"""Which waiting request runs next: the one whose robot runs out of actions first. It keeps no clock."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

from taktd.robots.errors import TaktdError, failure

MAX_WAITING = 16
PATIENCE_MS = 5000.0
"""The deadline of a request that has none. It comes due like any other, so moving robots cannot starve it."""

Work = TypeVar("Work")


@dataclass(frozen=True)
class Waiting(Generic[Work]):
    work: Work
    sender: Hashable
    """One connection's requests to one model."""
    received_s: float
    budget_ms: float
    """After this the client has given up."""
    margin_ms: float | None
    """After this the robot has no actions left, and still wants the answer."""

    @property
    def deadline_s(self) -> float:
        return self.received_s + min(PATIENCE_MS if self.margin_ms is None else self.margin_ms, self.budget_ms) / 1e3


class Schedule(Generic[Work]):
    """Each sender has one place, so a flood from one takes no room from the others."""

    def __init__(self) -> None:
        self._waiting: dict[Hashable, Waiting[Work]] = {}

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, new: Waiting[Work]) -> list[tuple[Work, TaktdError]]:
        """Returns what is dropped, which may be the new request itself."""
        dropped = self._drop_expired(new.received_s)
        if (older := self._waiting.pop(new.sender, None)) is not None:
            dropped.append((older.work, failure("superseded", "a newer request on this connection took its place")))
        if len(self._waiting) < MAX_WAITING:
            self._waiting[new.sender] = new
        else:
            problem = f"{MAX_WAITING} requests are already waiting; send the next when one is answered"
            dropped.append((new.work, failure("busy", problem)))
        return dropped

    def take(self, now_s: float) -> tuple[Work | None, list[tuple[Work, TaktdError]]]:
        """The next to run, if any, and what has expired."""
        dropped = self._drop_expired(now_s)
        first = min(self._waiting.values(), key=lambda waiting: waiting.deadline_s, default=None)
        return None if first is None else self._waiting.pop(first.sender).work, dropped

    def clear(self) -> list[Work]:
        waiting, self._waiting = self._waiting, {}
        return [item.work for item in waiting.values()]

    def _drop_expired(self, now_s: float) -> list[tuple[Work, TaktdError]]:
        dropped = []
        for waiting in list(self._waiting.values()):
            if (waited_ms := 1e3 * (now_s - waiting.received_s)) > waiting.budget_ms:
                del self._waiting[waiting.sender]
                problem = f"waited {waited_ms:.0f} ms behind other requests, longer than the time-out"
                dropped.append((waiting.work, failure("expired", problem)))
        return dropped
