"""The order in which a request runs a bundle's stages, as data that any backend can follow.

A plan is not stored: each kind of model derives it from its spec, and the stages' roles tie the two together.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from taktd.engines.arrays import Tensors
from taktd.engines.bundle.manifest import Role, Stage


class LoopUpdate(ABC):
    """The arithmetic that ends each pass of a loop. It has two forms, which must agree."""

    stage: Stage
    """What its graph is called, and the file to write it to."""

    @abstractmethod
    def compute(self, tensors: Tensors) -> Tensors:
        """The form in NumPy, for a backend whose tensors are on the host."""

    @abstractmethod
    def write_graph(self, folder: Path) -> None:
        """The form in ONNX, so that a GPU runs the whole loop without the host."""


@dataclass(frozen=True)
class Call:
    """A part of a plan that runs the role's stages once, in order. Each reads the tensors before it by name."""

    role: Role


@dataclass(frozen=True)
class MapViews:
    """A part of a plan that calls the role for each view, and joins the last stage's outputs on their first axis."""

    role: Role
    required_views: int
    most_views: int
    count_tensor: str
    """If a stage reads this tensor, the result has a slot for each of `most_views`, with zeros in the unused ones."""


@dataclass(frozen=True)
class Loop:
    """A part of a plan that calls the role and then the update, a fixed number of times."""

    role: Role
    passes: int
    update: LoopUpdate
    carried: Mapping[str, str]
    """Each tensor that changes from pass to pass, and the update's output that replaces it."""


@dataclass(frozen=True)
class ExecutionPlan:
    """A request's whole work. A CPU walks it a stage at a time, and a GPU captures it as one CUDA graph."""

    parts: tuple[Call | MapViews | Loop, ...] = ()
    results: tuple[str, ...] = ()
    """The tensors that every request brings back to the host."""

    @property
    def updates(self) -> list[LoopUpdate]:
        return [part.update for part in self.parts if isinstance(part, Loop)]

    def runs(self, role: Role, *, every_view: bool = False) -> int:
        """How often one request runs a stage of the role: by default, a request with only the required views."""
        for part in (part for part in self.parts if part.role == role):
            if isinstance(part, Loop):
                return part.passes
            if isinstance(part, MapViews):
                return part.most_views if every_view else max(part.required_views, 1)
        return 1
