"""The solver's starting point. A model gives wrong actions from any other law than its training's."""

import hashlib

import numpy as np

from taktd.engines.arrays import Array, Floats
from taktd.engines.kinds.policy.observation import check_numbers
from taktd.engines.kinds.policy.spec import PolicySpec


def draw_noise(spec: PolicySpec, rng: np.random.Generator) -> Floats:
    """Standard normal, or uniform in [-1, 1). Zeros for a model that takes no noise."""
    if spec.solver.noise_law == "none":
        return np.zeros(spec.noise_shape, np.float32)
    if spec.solver.noise_law == "uniform":
        return rng.random(spec.noise_shape, np.float32) * np.float32(2) - np.float32(1)
    return rng.standard_normal(spec.noise_shape, np.float32)


def checked_noise(noise: Array | str, spec: PolicySpec) -> tuple[Floats, Floats | None]:
    """The start, and what DDPM adds at each step. That may come with it; if not, it follows from the start."""
    if spec.solver.method != "ddpm":
        return check_numbers("noise", noise, spec.noise_shape), None
    if np.ndim(noise) == 3:
        whole = check_numbers("noise", noise, (1 + spec.solver.steps, *spec.noise_shape))
        return whole[0], whole[1:]
    start = check_numbers("noise", noise, spec.noise_shape)
    # Only the old generator promises the same numbers in every release of numpy, as stored cases need.
    rng = np.random.RandomState(np.frombuffer(hashlib.sha256(start.tobytes()).digest(), "<u4"))
    return start, rng.standard_normal((spec.solver.steps, *spec.noise_shape)).astype(np.float32)
