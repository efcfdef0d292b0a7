"""The ways of asking for chunks and of joining them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from taktd.robots.errors import failure
from taktd.robots.wire import shown

# ACT's value: each later prediction of a tick weighs exp(-0.01) times the one before.
_ENSEMBLE_DECAY = 0.01


@dataclass(frozen=True)
class Mode:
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
