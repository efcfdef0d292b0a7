"""A model's stages on a backend, run one at a time by name."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from taktd.engines.arrays import Array, Shape
from taktd.engines.bundle.manifest import Role, Stage
from taktd.engines.errors import BundleError
from taktd.engines.kinds.policy.host import Session
from taktd.engines.kinds.policy.runner import Signature
from taktd.engines.kinds.policy.wiring import connect
from taktd.engines.stepping import Step, Steps


class Tensor(Protocol):
    """An array, or a stage's result that is still on the device. That one lasts until the stage runs again."""

    @property
    def shape(self) -> tuple[int, ...]: ...


Tensors = dict[str, Tensor]


class Network(Protocol):
    @property
    def stages(self) -> Sequence[tuple[Stage, Signature]]: ...

    @property
    def cuda_graphs(self) -> str | None: ...

    def run(self, name: str, tensors: Mapping[str, Tensor]) -> Tensors: ...

    def fetch(self, tensor: Tensor) -> Array:
        """An array that no later run changes."""


class HostNetwork:
    cuda_graphs = None

    def __init__(self, stages: Sequence[tuple[Stage, Session]]) -> None:
        self.stages = stages
        self._sessions = {stage.name: session for stage, session in stages}

    def run(self, name: str, tensors: Mapping[str, Tensor]) -> Tensors:
        return dict(self._sessions[name].run(tensors))  # type: ignore[arg-type]

    def fetch(self, tensor: Tensor) -> Array:
        return tensor  # type: ignore[return-value]


def run_role(network: Network, role: Role, given: Tensors) -> Steps[Tensors]:
    """Run the role's stages in order, and return the last one's outputs."""
    stages = [(stage, graph) for stage, graph in network.stages if stage.role == role]
    known, outputs = dict(given), {}
    for index, (stage, _) in enumerate(stages, 1):
        yield Step(stage.name)
        outputs = network.run(stage.name, known)
        still_read = {name for _, graph in stages[index:] for name in graph.inputs}
        known = {name: tensor for name, tensor in (known | outputs).items() if name in still_read}
    return outputs


def check_role(
    network: Network, role: Role, given: Mapping[str, Shape], wanted: Mapping[str, Shape]
) -> Mapping[str, Shape]:
    """Raises unless the role's stages lead from the one to the other. Returns all that the last stage gives."""
    outputs = connect(network.stages, role, dict(given))
    for name, shape in wanted.items():
        found = outputs.get(name)
        if (
            found is None
            or len(found) != len(shape)
            or any(a not in (None, b) for a, b in zip(shape, found, strict=True))
        ):
            raise BundleError(f"the last {role} stage must return the tensor {name!r} of shape {shape}, not {found}")
    return outputs
