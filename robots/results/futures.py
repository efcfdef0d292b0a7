"""What a world model returns."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from taktd.robots.results.chunk import Timing


@dataclass(frozen=True)
class Encoded:
    latent: NDArray[np.float32]
    """A clip gives several, along a first axis."""
    latent_space: str
    """Models with the same one can read each other's latents."""
    timing: Timing
    model: str
    fingerprint: str
    instance: str


@dataclass(frozen=True)
class Imagined:
    """Row t is the result of action t. With several sequences of actions, everything has one more axis in front."""

    latents: NDArray[np.float32]
    rewards: NDArray[np.float32] | None
    values: NDArray[np.float32] | None
    """Of the latent in the same row. Both are None if the model has no such output."""
    frames: NDArray[np.uint8] | None
    latent_space: str
    timing: Timing
    model: str
    fingerprint: str
    instance: str


@dataclass(frozen=True)
class Decoded:
    frames: NDArray[np.uint8]
    """RGB, with the latents' leading axes before (height, width, 3)."""
    timing: Timing
    model: str
    fingerprint: str
    instance: str
