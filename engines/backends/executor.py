"""The interface of an executor, and the one for graphs whose tensors are on the host."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Generic, Protocol, TypeVar, cast

import numpy as np

from taktd.engines.arrays import Array, Shape, Tensors
from taktd.engines.bundle.manifest import Role, Stage
from taktd.engines.bundle.plan import ExecutionPlan, Loop, MapViews
from taktd.engines.errors import BundleError
from taktd.engines.stepping import Step, Steps


class StageTensor(Protocol):
    """An array, or a stage's result that is still on the device. That one lasts until the stage runs again."""

    @property
    def shape(self) -> tuple[int, ...]: ...


StageTensors = dict[str, StageTensor]


class Signature(Protocol):
    """The inputs and outputs of one loaded graph, by the graph's own names."""

    @property
    def inputs(self) -> Mapping[str, Shape]: ...
    @property
    def outputs(self) -> Mapping[str, Shape]: ...


class HostGraph(Signature, Protocol):
    """A loaded graph that takes and gives arrays."""

    def run(self, tensors: Mapping[str, Array]) -> Tensors:
        """Take the inputs from `tensors` by name, and return outputs that the next run will not overwrite."""


GraphT = TypeVar("GraphT", bound=Signature, covariant=True)


@dataclass(frozen=True)
class LoadedStage(Generic[GraphT]):
    """A stage with its loaded graph. Its inputs and outputs go by the plan's names, which include the namespace."""

    stage: Stage
    graph: GraphT

    @cached_property
    def inputs(self) -> dict[str, Shape]:
        return {self.stage.namespace + name: shape for name, shape in self.graph.inputs.items()}

    @cached_property
    def outputs(self) -> dict[str, Shape]:
        return {self.stage.namespace + name: shape for name, shape in self.graph.outputs.items()}


class Executor(ABC):
    """A variant's stages, loaded on a device. It runs their plan, or single stages outside it."""

    longest_open_axis: int | None = None
    """The limit on an input's axis whose length the graph leaves open."""
    shares_buffers = False
    """Whether two requests to its plan would get in each other's way."""
    cpu_kernels: str | None = None
    """The instruction set of its native kernels, or "onnxruntime" if it has none. None on a GPU."""

    def __init__(self, stages: Sequence[LoadedStage[Signature]], plan: ExecutionPlan) -> None:
        self.stages, self.plan = stages, plan
        self.tensors_read = _read_by(stages)
        self._by_role = {each.stage.role: [s for s in stages if s.stage.role == each.stage.role] for each in stages}

    @property
    def cuda_graphs(self) -> str | None:
        """One of "on", "off" and "failed: REASON". None on a CPU. Any thread may read it."""
        return None

    def stages_of(self, role: Role) -> list[LoadedStage[Signature]]:
        return self._by_role.get(role, [])

    def view_slots(self, part: MapViews, views: int) -> int:
        """The length of the joined tensors, for a request with that many views."""
        return part.most_views if part.count_tensor in self.tensors_read else views

    @abstractmethod
    def execute(self, tensors: Tensors, views: Sequence[Tensors] = (), also: Collection[str] = ()) -> Steps[Tensors]:
        """Run the plan. Returns its results, and those of the tensors in `also` that exist."""

    def call(self, stages: Sequence[LoadedStage[Signature]], tensors: Mapping[str, StageTensor]) -> Steps[StageTensors]:
        """Run stages that are outside the plan, in order and a step each. Returns the last one's outputs."""
        known, outputs = dict(tensors), {}
        for index, loaded in enumerate(stages, 1):
            yield Step(loaded.stage.name)
            outputs = self._run(loaded, known)
            still_read = _read_by(stages[index:])  # A deep encoder's activations would not all fit.
            known = {name: tensor for name, tensor in (known | outputs).items() if name in still_read}
        return outputs

    def connect(self, role: Role, known: dict[str, Shape], carried: Collection[str] = ()) -> Mapping[str, Shape]:
        """Check that the role's stages find their inputs, but for the `carried` ones, in `known` or in each other.

        Adds their outputs to `known`, and returns those of the last.
        """
        outputs: Mapping[str, Shape] = {}
        for loaded in self.stages_of(role):
            for name, shape in loaded.inputs.items():
                if name in carried:
                    continue
                if name not in known:
                    raise BundleError(
                        f"{loaded.stage.file} reads the tensor {name!r}, which nothing before it provides"
                    )
                if not shapes_agree(shape, known[name]):
                    raise BundleError(
                        f"{loaded.stage.file} was built for the tensor {name!r} of shape {shape}, but manifest.json "
                        f"implies {known[name]}. Convert again with the cameras and joints that you want."
                    )
            known |= (outputs := loaded.outputs)
        return outputs

    @abstractmethod
    def fetch(self, tensor: StageTensor) -> Array:
        """The tensor as an array that no later run changes."""

    @abstractmethod
    def run_stage(self, stage: Stage, inputs: Mapping[str, StageTensor]) -> Mapping[str, StageTensor]:
        """Run one stage on those of the tensors that it reads. Both sides go by the graph's own names."""

    def _run(self, loaded: LoadedStage[Signature], known: Mapping[str, StageTensor]) -> dict[str, Any]:
        if not (namespace := loaded.stage.namespace):
            return dict(self.run_stage(loaded.stage, known))
        outputs = self.run_stage(loaded.stage, {name: known[namespace + name] for name in loaded.graph.inputs})
        return {namespace + name: tensor for name, tensor in outputs.items()}


class HostExecutor(Executor):
    """An executor for graphs that take and give arrays. It walks the plan with a step for each stage."""

    def __init__(self, stages: Sequence[LoadedStage[HostGraph]], plan: ExecutionPlan, view_threads: int = 1) -> None:
        super().__init__(stages, plan)
        self._graphs = {loaded.stage.name: loaded.graph for loaded in stages}
        self._map = map if view_threads == 1 else ThreadPoolExecutor(view_threads, "taktd-camera").map

    def execute(self, tensors: Tensors, views: Sequence[Tensors] = (), also: Collection[str] = ()) -> Steps[Tensors]:
        known = dict(tensors)
        for part in self.plan.parts:
            if isinstance(part, MapViews):
                known |= yield from self._map_views(part, views)
            elif isinstance(part, Loop):
                yield from self._loop(part, known)
            else:
                yield from self._run_role(part.role, known)
        return {name: known[name] for name in (*self.plan.results, *also) if name in known}

    def fetch(self, tensor: StageTensor) -> Array:
        return cast("Array", tensor)

    def run_stage(self, stage: Stage, inputs: Mapping[str, Any]) -> Tensors:
        return self._graphs[stage.name].run(inputs)

    def remember(self, stage_name: str) -> None:
        """Keep all results of that stage, if there is one, and never compute them again for the same inputs."""
        if graph := self._graphs.get(stage_name):
            self._graphs[stage_name] = _Remembering(graph)

    def _run_role(self, role: Role, known: Tensors) -> Steps[None]:
        for loaded in self.stages_of(role):
            yield Step(loaded.stage.name)
            known |= self._run(loaded, known)

    def _loop(self, loop: Loop, known: Tensors) -> Steps[None]:
        for _ in range(loop.passes):
            yield from self._run_role(loop.role, known)
            updated = loop.update.compute(known)
            known |= {name: updated[following] for name, following in loop.carried.items()}

    def _map_views(self, part: MapViews, views: Sequence[Tensors]) -> Steps[Tensors]:
        encoded: list[Tensors] = [{}]
        for loaded in self.stages_of(part.role):
            yield Step(loaded.stage.name)
            encoded = list(self._map(partial(self._run, loaded), views))
            views = [view | outputs for view, outputs in zip(views, encoded, strict=True)]
        for _ in range(self.view_slots(part, len(encoded)) - len(encoded)):
            encoded.append({name: np.zeros_like(tensor) for name, tensor in encoded[0].items()})
        return {name: np.concatenate([outputs[name] for outputs in encoded]) for name in encoded[0]}


class _Remembering:
    def __init__(self, graph: HostGraph) -> None:
        self._graph, self.inputs, self.outputs = graph, graph.inputs, graph.outputs
        self._results: dict[tuple[object, ...], Tensors] = {}

    def run(self, tensors: Mapping[str, Array]) -> Tensors:
        key = tuple((tensors[name].shape, hashlib.sha256(tensors[name].tobytes()).digest()) for name in self.inputs)
        if key not in self._results:
            self._results[key] = self._graph.run(tensors)
        return {name: result.copy() for name, result in self._results[key].items()}


def shapes_agree(first: Shape, second: Shape) -> bool:
    return len(first) == len(second) and all(a == b or None in (a, b) for a, b in zip(first, second, strict=True))


def _read_by(stages: Iterable[LoadedStage[Signature]]) -> set[str]:
    return {name for loaded in stages for name in loaded.inputs}
