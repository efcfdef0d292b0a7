"""What a pipeline needs from whatever runs its graphs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

from taktd.engines.arrays import Array

Shape = tuple[int | None, ...]
"""None stands for an axis of any length."""


class Session(Protocol):
    """One loaded graph."""

    inputs: Mapping[str, Shape]
    outputs: Mapping[str, Shape]

    def run(self, tensors: Mapping[str, Array]) -> dict[str, Array]:
        """Take the inputs from `tensors` by name, and return outputs that the next run will not overwrite."""


class Backend(Protocol):
    name: str

    def lanes_for(self, frames: int) -> int:
        """How many of a request's frames to encode at the same time."""

    def load(self, path: Path, lanes: int = 1) -> Session:
        """The session may be run from `lanes` threads at once."""
