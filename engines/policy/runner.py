"""What a policy needs from whatever runs its stages."""

import time
from collections.abc import Mapping, Sequence
from typing import Protocol

from taktd.engines.arrays import Floats, Shape
from taktd.engines.bundle.manifest import Stage
from taktd.engines.policy.tensors import Inputs


class Signature(Protocol):
    """The tensors of one loaded graph, by the graph's own names."""

    @property
    def inputs(self) -> Mapping[str, Shape]: ...

    @property
    def outputs(self) -> Mapping[str, Shape]: ...


class Laps:
    """Books each stretch of time to one name, so that the stages add up to the whole."""

    def __init__(self) -> None:
        self.totals_ms: dict[str, float] = {}
        self._last_s = time.perf_counter()

    def book(self, name: str) -> None:
        now_s = time.perf_counter()
        self.totals_ms[name] = self.totals_ms.get(name, 0.0) + 1e3 * (now_s - self._last_s)
        self._last_s = now_s


class Runner(Protocol):
    @property
    def stages(self) -> Sequence[tuple[Stage, Signature]]: ...

    @property
    def cuda_graphs(self) -> str | None:
        """One of "on", "off" and "failed: REASON". None on a CPU. Any thread may read it."""

    def solve(self, inputs: Inputs, laps: Laps, with_latents: bool) -> tuple[Floats, Floats | None]:
        """The solver's result in the model's units, and the latents."""
