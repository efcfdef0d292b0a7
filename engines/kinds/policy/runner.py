"""What a policy needs from whatever runs its stages."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from taktd.engines.arrays import Floats, Shape
from taktd.engines.bundle.manifest import Stage
from taktd.engines.kinds.policy.tensors import Inputs
from taktd.engines.stepping import Steps


class Signature(Protocol):
    """The tensors of one loaded graph, by the graph's own names."""

    @property
    def inputs(self) -> Mapping[str, Shape]: ...

    @property
    def outputs(self) -> Mapping[str, Shape]: ...


class Runner(Protocol):
    @property
    def stages(self) -> Sequence[tuple[Stage, Signature]]: ...

    @property
    def cuda_graphs(self) -> str | None:
        """One of "on", "off" and "failed: REASON". None on a CPU. Any thread may read it."""

    def solve(self, inputs: Inputs, with_latents: bool) -> Steps[tuple[Floats, Floats | None]]:
        """The solver's result in the model's units, and the latents."""
