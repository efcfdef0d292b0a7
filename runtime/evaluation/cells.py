"""One cell of a sweep: its conditions, and its result."""

import hashlib
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from taktd.robots.control.modes import MODES, Mode

SCENES = ("static", "disturbed")
CONTROLS = ("none", "black-image", "swapped-instruction")
FIRST_TRAINING_SEED = 10**9

# The baselines ask when `async` does, so that only the joining differs.
EVALUATED_MODES = MODES | {
    "lerobot": Mode("lerobot", "ahead", lambda predictions: np.full(len(predictions), 0.7), blends_grippers=True),
    "row0": Mode("row0", "ahead", skips_played=False),
}

SMOOTHNESS = ("seam_jump_sigma", "seam_step_sigma", "step_sigma")

_Z_95 = 1.959963984540054


@dataclass(frozen=True)
class Cell:
    model: str
    precision: str
    scene: str
    control: str
    mode: str
    horizon: int
    delay_ticks: int
    emulated: bool = False
    solver_steps: int | None = None

    @property
    def account(self) -> str:
        """The robot's name under which the daemon books this cell's energy."""
        return f"eval {hashlib.sha256(repr(self).encode()).hexdigest()[:12]}"


@dataclass(frozen=True)
class Result:
    cell: Cell
    episodes: int
    successes: int
    wilson_95: tuple[float, float]
    successes_by_task: dict[str, int]
    mean_ticks: float | None
    """Of the successful episodes."""
    seam_jump_sigma: float | None
    seam_step_sigma: float | None
    step_sigma: float | None
    starved_ticks: int
    energy: dict[str, Any]
    """As health gives it for a model, with `j_per_success`: all episodes' joules over the successful ones."""


def wilson_interval(successes: int, trials: int) -> tuple[float, float]:
    pull = _Z_95**2
    centre = (successes + pull / 2) / (trials + pull)
    half = _Z_95 * math.sqrt(successes * (trials - successes) / trials + pull / 4) / (trials + pull)
    return max(centre - half, 0.0), min(centre + half, 1.0)
