"""The executor on a GPU.

The plan runs as one CUDA graph for each set of shapes that requests have. A stage outside the plan is a CUDA graph of
its own, so that more urgent work can preempt its model between two stages.
"""

from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import cast

import numpy as np

from taktd.engines.arrays import Array, Tensors
from taktd.engines.backends.cuda.device import Device, FixedShape, Slot, allocate, pinned_like
from taktd.engines.backends.cuda.driver import CudaCallError, CudaGraph, GraphUse
from taktd.engines.backends.cuda.program import Engine, Program, check_dtypes
from taktd.engines.backends.executor import Executor, LoadedStage, StageTensor
from taktd.engines.bundle.manifest import Stage
from taktd.engines.bundle.plan import ExecutionPlan
from taktd.engines.errors import BundleError
from taktd.engines.stepping import Step, Steps

MAX_PROGRAMS = 8
MAX_FRAME_PIXELS = 2**25 // 3
"""The longest open axis of an engine: as many pixels as one payload of the protocol holds."""


@dataclass(frozen=True)
class _Bound:
    """A single stage with buffers of its own, into which its inputs are copied. So it may read its last outputs."""

    engine: Engine
    inputs: dict[str, Slot]
    outputs: dict[str, Slot]
    enqueue: Callable[[], None]


class GpuExecutor(Executor):
    """A variant's engines on one stream. Only the thread that loaded them may run them."""

    longest_open_axis = MAX_FRAME_PIXELS
    shares_buffers = True

    def __init__(
        self,
        stages: Sequence[LoadedStage[Engine]],
        plan: ExecutionPlan,
        device: Device,
        graphs: GraphUse,
        *,
        captures: bool,
    ) -> None:
        """`stages` end with the plan's updates. `captures` is False where the engines replay graphs of their own."""
        super().__init__(stages[: len(stages) - len(plan.updates)], plan)
        self._engines, self._device, self._graphs, self._captures = stages, device, graphs, captures
        self._programs: OrderedDict[tuple[object, ...], Program] = OrderedDict()
        self._owned = ExitStack()
        self._bound: dict[str, _Bound] = {}
        self._pinned: dict[Slot, Array] = {}

    @property
    def cuda_graphs(self) -> str:
        return str(self._graphs)

    def execute(self, tensors: Tensors, views: Sequence[Tensors] = (), also: Collection[str] = ()) -> Steps[Tensors]:
        groups = [tensors, *views]
        with self._device.guarded():
            program = self._program_for(groups)
        yield Step("gpu")
        with self._device.guarded():
            return program.run(groups) | program.fetch(also)

    def bind_single_stages(self) -> None:
        """Give each stage outside the plan its buffers and its CUDA graph."""
        planned = {part.role for part in self.plan.parts}
        for stage, engine in ((each.stage, each.graph) for each in self._engines if each.stage.role not in planned):
            if any(None in shape for shape in engine.inputs.values()):
                raise BundleError(f"{stage.file} has an input without a fixed shape, which a GPU's graph needs")
            shapes = cast("Mapping[str, FixedShape]", engine.inputs)
            launch = engine.launch_for(shapes)
            self._owned.callback(launch.close)
            inputs, outputs = (
                {name: allocate(self._device, shape, engine.dtypes[name], self._owned) for name, shape in side.items()}
                for side in (shapes, launch.output_shapes)
            )
            launch.bind({name: slot.address for name, slot in (inputs | outputs).items()})
            enqueue = self._captured(launch.enqueue) if self._captures and self._graphs.is_on else launch.enqueue
            self._bound[stage.name] = _Bound(engine, inputs, outputs, enqueue)

    def run_stage(self, stage: Stage, inputs: Mapping[str, StageTensor]) -> Mapping[str, StageTensor]:
        bound = self._bound[stage.name]
        sources = {key: cast("Slot | Array", inputs[key]) for key in bound.inputs}
        check_dtypes(stage, bound.engine, sources)
        with self._device.guarded():
            staged = {
                key: self._pinned_for(slot) for key, slot in bound.inputs.items() if not isinstance(sources[key], Slot)
            }
            for key, slot in bound.inputs.items():
                if isinstance(source := sources[key], Slot):
                    self._device.copy(slot.address, source.address, slot.size_bytes)
                else:
                    staged[key][...] = source
                    self._device.upload(slot.address, staged[key])
            bound.enqueue()
            self._device.wait()  # Work that is queued ahead could not be put aside.
        return bound.outputs

    def fetch(self, tensor: StageTensor) -> Array:
        if not isinstance(tensor, Slot):
            return np.asarray(tensor)
        with self._device.guarded():
            self._device.download(pinned := self._pinned_for(tensor), tensor.address)
            self._device.wait()
        return np.array(pinned)

    def close(self) -> None:
        self._device.wait()
        while self._programs:
            self._programs.popitem()[1].close()
        self._bound.clear()
        self._pinned.clear()
        self._owned.close()

    def _program_for(self, groups: Sequence[Tensors]) -> Program:
        shapes = tuple(tensor.shape for tensors in groups for tensor in tensors.values())
        if shapes not in self._programs:
            if len(self._programs) == MAX_PROGRAMS:
                self._programs.popitem(last=False)[1].close()
            self._programs[shapes] = self._new_program(groups)
        self._programs.move_to_end(shapes)
        return self._programs[shapes]

    def _new_program(self, groups: Sequence[Tensors]) -> Program:
        program = Program(self._device)
        try:
            program.lay_out(self.plan, self._engines, groups, self.view_slots)
            if self._captures and self._graphs.is_on:
                program.run(groups)
                try:
                    program.capture()
                except CudaCallError as cause:
                    self._graphs.failure = str(cause)
        except BaseException:
            program.close()
            raise
        return program

    def _captured(self, enqueue: Callable[[], None]) -> Callable[[], None]:
        enqueue()  # TensorRT does set-up in its first run, which a graph must not record.
        self._device.wait()
        try:
            graph = CudaGraph(self._device.stream_handle, enqueue)
        except CudaCallError as cause:
            self._graphs.failure = str(cause)
            return enqueue
        self._owned.callback(graph.close)
        return graph.launch

    def _pinned_for(self, slot: Slot) -> Array:
        """Most tensors never visit the host. Those that do are found out by the warm-up."""
        if slot not in self._pinned:
            self._pinned[slot] = pinned_like(self._device, slot, self._owned)
        return self._pinned[slot]
