"""Why the robot is holding, and for how long it may do so before a person has to say go."""

from dataclasses import dataclass
from enum import IntEnum

from taktd.robots.control.command import Hold, HoldReason
from taktd.robots.errors import ModelError, TaktdError, UnavailableError

WAITING = Hold("waiting", "waiting for a chunk")
STARVED = Hold("starved", "the queue ran out before the next chunk came")
_ROBOTS_OWN = ("bad_observation", "stale_observation", "frozen_camera", "stalled", "stopped")


class Break(IntEnum):
    """What came before an action."""

    NONE = 0
    """Motion, or a wait that was expected."""
    SHORT = 1
    LONG = 2
    """Long enough for someone to have moved the arm."""


@dataclass
class Holds:
    max_hold_s: float
    auto_resume: bool
    latch: Hold | None = None
    _cause: Hold = WAITING
    _since_s: float | None = None
    _break: Break = Break.NONE

    @property
    def is_for_a_person(self) -> bool:
        return self.latch is not None and self.latch.reason in ("surprise", "unwatched")

    def await_chunk(self, after: Break) -> None:
        self._cause, self._since_s, self._break = WAITING, None, after

    def interrupt(self, cause: Hold, since_s: float | None = None) -> None:
        self._cause = cause
        if since_s is not None:
            self._since_s = since_s

    def observation_is_good(self) -> None:
        """If the robot's own side caused the hold, all that remains of it is the wait for a chunk."""
        if self._cause.reason in _ROBOTS_OWN and self._break is not Break.NONE:
            self._cause = WAITING

    def hold(self, now_s: float, expected_wait_s: float) -> Hold:
        """A tick without an action."""
        if self._since_s is None:
            self._since_s = now_s
        held_s, expected = now_s - self._since_s, self._cause is WAITING
        if not expected:
            self._break = max(self._break, Break.SHORT)
        if self.latch is None and held_s > self.max_hold_s + expected * expected_wait_s:
            self._break = Break.LONG
            if expected:
                self._cause = Hold("timeout", f"no chunk came for {held_s:.1f} s")
            if not self.auto_resume:
                self.latch = self._cause
        return self.latch or self._cause

    def move(self, if_queue_ends: Hold) -> Break:
        """A tick with an action."""
        before = self._break
        self._cause, self._since_s, self._break = if_queue_ends, None, Break.NONE
        return before


def hold_for(error: TaktdError) -> Hold:
    reason: HoldReason = "model_fault" if isinstance(error, ModelError) else "refused"
    if error.code in ("timeout", "expired", "busy"):
        reason = "timeout"
    elif error.code == "incompatible_model":
        reason = "model_changed"
    elif isinstance(error, UnavailableError) or error.code in ("wrong_protocol", "closed"):
        reason = "daemon_lost"
    return Hold(reason, str(error))
