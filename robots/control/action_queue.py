"""The actions that are still to be played: how each mode splices a chunk in, and how velocities keep to the clock."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from taktd.robots.control.binding import Binding
from taktd.robots.errors import failure
from taktd.robots.wire import shown

# ACT's value: each later prediction of a tick weighs exp(-0.01) times the one before.
_ENSEMBLE_DECAY = 0.01

# Within these, a step is on time and gets its row unchanged.
_EARLY_TICKS, _LATE_TICKS = 0.5, 0.75
# Travel that is left uncorrected, in ticks at the motion's top speed.
_DEAD_BAND_TICKS = 0.25


@dataclass(frozen=True)
class Mode:
    """A way of asking for chunks and of joining them, such as `async`."""

    name: str
    asks: Literal["when_empty", "ahead", "always"]
    share_of_new: Callable[[np.ndarray], np.ndarray] | None = None
    """From how many predictions each queued tick has had, the new chunk's share of it. None replaces the queue."""
    guided: bool = False
    # Only the baselines that `taktd eval` compares against change these two.
    skips_played: bool = True
    blends_grippers: bool = False


def _ensemble_share(predictions: np.ndarray) -> np.ndarray:
    """The new weight over the sum of all weights so far, which is a geometric series."""
    ratio = np.exp(-_ENSEMBLE_DECAY)
    return np.asarray(ratio**predictions * (1 - ratio) / (1 - ratio ** (predictions + 1)))


MODES = {
    mode.name: mode
    for mode in (
        Mode("sync", "when_empty"),
        Mode("async", "ahead"),
        Mode("ensemble", "always", _ensemble_share),
        Mode("rtc", "ahead", guided=True),
    )
}
DEFAULT_MODE = "async"
"""It succeeds most often in the comparison in docs/simulation.md."""


def mode_named(name: str, modes: dict[str, Mode] = MODES) -> Mode:
    if not isinstance(name, str) or name not in modes:
        raise failure("invalid_argument", f"mode: expected one of {', '.join(modes)}; got {shown(name)}")
    return modes[name]


class ActionQueue:
    """The actions that are still to be played, one per tick, into which new chunks are spliced."""

    def __init__(self, mode: Mode, is_gripper: np.ndarray) -> None:
        self._mode = mode
        self._unblended = is_gripper & (not mode.blends_grippers)
        self.played = 0
        """Ticks handed out so far. It stands still while the robot holds, and so is the only clock for splicing."""
        self.clear()

    def __len__(self) -> int:
        return len(self.queued)

    def clear(self) -> None:
        self.queued = np.empty((0, len(self._unblended)))
        self._predictions = np.empty(0)

    def pop(self) -> np.ndarray:
        target: np.ndarray = self.queued[0]
        self.skip(1)
        return target

    def skip(self, ticks: int) -> None:
        self.played += min(ticks, len(self))
        self.queued, self._predictions = self.queued[ticks:], self._predictions[ticks:]

    def splice(self, ticks: np.ndarray, played_at_observation: int, *, may_blend: bool = True) -> int | None:
        """Returns how many of the chunk's ticks were already past, or None if all were and it is not used."""
        past = self.played - played_at_observation if self._mode.skips_played else 0
        if past >= len(ticks):
            return None
        fresh, predictions = ticks[past:].copy(), np.ones(len(ticks) - past)
        if may_blend and self._mode.share_of_new is not None and (overlap := min(len(fresh), len(self))):
            old, new = self.queued[:overlap], fresh[:overlap]
            blended = old + self._mode.share_of_new(self._predictions[:overlap])[:, None] * (new - old)
            fresh[:overlap] = np.where(self._unblended, new, blended)
            predictions[:overlap] += self._predictions[:overlap]
        self.queued, self._predictions = fresh, predictions
        return past


class VelocityPacer:
    """The account of one motion under velocity control: time and travel so far, against the rows handed out.

    A velocity stands until the next step, so a slow loop would otherwise multiply the travel. A fault ends the account.
    """

    def __init__(self, binding: Binding) -> None:
        self._is_velocity, self._max_speed = binding.joints.is_velocity, binding.bounds.max_speed
        self._longest_ticks = binding.longest_command_ticks
        self._lag_ticks, self._is_paused = 0.0, False
        self._surplus = self._asked = self._top_speed = np.zeros(len(self._is_velocity))

    @property
    def is_early(self) -> bool:
        return self._lag_ticks < -_EARLY_TICKS

    def pause(self) -> None:
        """The robot stands between two chunks. Travel that it is ahead or behind by is made up for in the next."""
        self._lag_ticks, self._is_paused = 0.0, True

    def catch_up(self, queue: ActionQueue, elapsed_ticks: float) -> None:
        """Drops the rows whose time the last command has taken."""
        if self._is_paused:
            return
        self._lag_ticks += elapsed_ticks
        self._surplus = self._surplus + self._asked * elapsed_ticks
        if (overstayed := math.floor(self._lag_ticks + 1 - _LATE_TICKS)) > 0:
            self._lag_ticks -= overstayed
            self._surplus = self._surplus - self._velocities(queue.queued[:overstayed]).sum(axis=0)
            queue.skip(overstayed)

    def next_target(self, queue: ActionQueue, expected_ticks: int) -> np.ndarray:
        """Takes a row. Its velocities become the mean of those that the command is expected to stand for."""
        rows = self._velocities(queue.queued[:expected_ticks])
        self._top_speed = np.maximum(self._top_speed, np.abs(rows).max(axis=0))
        error, dead_band = self._surplus - self._lag_ticks * rows[0], _DEAD_BAND_TICKS * self._top_speed
        excess = error - np.minimum(np.maximum(error, -dead_band), dead_band)
        # Spread over the longest step that is accepted, a correction cannot overshoot.
        corrected = rows.sum(axis=0) / expected_ticks - excess / self._longest_ticks
        self._asked = np.minimum(np.maximum(corrected, -self._top_speed), self._top_speed)
        self._lag_ticks, self._is_paused = self._lag_ticks - 1, False
        self._surplus = self._surplus - rows[0]
        # A velocity that needs no change keeps its row's, so that the governor reports one above the speed limit.
        return np.where(self._asked == rows[0], queue.pop(), self._asked)

    def _velocities(self, rows: np.ndarray) -> np.ndarray:
        return np.where(self._is_velocity, np.minimum(np.maximum(rows, -self._max_speed), self._max_speed), 0.0)
