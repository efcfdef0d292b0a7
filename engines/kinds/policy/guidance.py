"""Real-time chunking: the rows that a robot still has queued steer the solver, so that the new chunk continues them.

This is the forward-only form that LeRobot runs, with its exponential mask. It takes the velocity as constant, so it
needs no backward graph and works around any step stage. Diffusion has no such velocity, so there the rows are blended
into the finished chunk.
"""

from dataclasses import dataclass

import numpy as np

from taktd.engines.arrays import Array, Floats
from taktd.engines.errors import InputError
from taktd.engines.kinds.policy import joints
from taktd.engines.kinds.policy.observation import check_numbers
from taktd.engines.kinds.policy.spec import PolicySpec

_MAX_STRENGTH = 10


@dataclass(frozen=True)
class Prefix:
    actions: Array | str
    """(rows, joints) as the policy returns them, with row 0 for the new observation's tick."""
    delay_rows: int
    """How many of them will have been played when the answer arrives."""


class Guidance:
    def __init__(self, prefix: Prefix, spec: PolicySpec, origin: Floats | float = 0.0) -> None:
        action, shape = spec.action, np.shape(prefix.actions)
        if len(shape) != 2 or not 1 <= shape[0] <= action.rows:
            raise InputError(f"'prefix': expected 1 to {action.rows} rows of {action.size} joints, got shape {shape}")
        rows = check_numbers("prefix", prefix.actions, (shape[0], action.size))
        self._steps = spec.solver.steps
        # Beyond the prefix the weight is zero, so that this padding pulls nothing towards the mean.
        self.target = np.zeros(spec.noise_shape, np.float32)
        self.weights = np.zeros(spec.noise_shape, np.float32)
        self.weights[: len(rows)] = row_weights(prefix.delay_rows, len(rows))[:, None]
        normalized = joints.normalize_actions(np.asarray(rows - origin, np.float32), spec)
        self.target[: len(rows), : action.size] = np.nan_to_num(normalized)
        self.weights[:, : action.size] *= ~np.isnan(normalized[0])

    def correction(self, actions: Floats, increment: Floats, step: int) -> Floats:
        """What to add to the solver's own `increment` of `actions` at this step."""
        finished = actions + np.float32(self._steps - step) * increment
        return np.float32(strength(step, self._steps) / self._steps) * self.weights * (self.target - finished)

    def blended_into(self, chunk: Floats) -> Floats:
        return chunk + self.weights[: len(chunk)] * (self.target[: len(chunk)] - chunk)


def row_weights(delay_rows: int, rows: int) -> Array:
    """1 for the rows that will be past, then fading to 0 at the prefix's end."""
    fade = np.minimum((rows - np.arange(rows)) / (rows - min(delay_rows, rows) + 1), 1)
    return np.asarray(fade * np.expm1(fade) / (np.e - 1))


def strength(step: int, steps: int) -> float:
    """Above the number of steps, a correction would overshoot."""
    done, limit = step / steps, min(_MAX_STRENGTH, steps)
    return min((done**2 + (1 - done) ** 2) / (done * (1 - done)), limit) if step else limit
