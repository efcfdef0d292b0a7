"""One cell of a sweep: its conditions, and its result."""

import math
from dataclasses import dataclass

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


def wilson_interval(successes: int, trials: int) -> tuple[float, float]:
    pull = _Z_95**2
    centre = (successes + pull / 2) / (trials + pull)
    half = _Z_95 * math.sqrt(successes * (trials - successes) / trials + pull / 4) / (trials + pull)
    return max(centre - half, 0.0), min(centre + half, 1.0)
