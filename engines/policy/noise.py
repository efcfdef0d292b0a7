"""The solver's starting point. A model gives wrong actions from any other law than its training's."""

import numpy as np

from taktd.engines.arrays import Floats
from taktd.engines.bundle.policy_spec import PolicySpec


def draw_noise(spec: PolicySpec, rng: np.random.Generator) -> Floats:
    """Standard normal, or uniform in [-1, 1). Zeros for a model that takes no noise."""
    if spec.solver.noise_law == "none":
        return np.zeros(spec.noise_shape, np.float32)
    if spec.solver.noise_law == "uniform":
        return rng.random(spec.noise_shape, np.float32) * np.float32(2) - np.float32(1)
    return rng.standard_normal(spec.noise_shape, np.float32)
