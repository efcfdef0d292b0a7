"""A segmenter's or a world model's stages on a GPU. Each is a CUDA graph of its own, so a policy can come between."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import cast

import numpy as np

from taktd.engines.arrays import Array
from taktd.engines.backends.cuda.buffers import Slot, allocate, check_dtypes, pinned_like
from taktd.engines.backends.cuda.capture import CudaGraph, GraphUse
from taktd.engines.backends.cuda.device import Device
from taktd.engines.backends.cuda.driver import CudaCallError
from taktd.engines.backends.cuda.engine import Engine, FixedShape
from taktd.engines.background.network import Tensor, Tensors
from taktd.engines.bundle.manifest import Stage
from taktd.engines.errors import BundleError


@dataclass(frozen=True)
class _Bound:
    stage: Stage
    engine: Engine
    inputs: dict[str, Slot]
    outputs: dict[str, Slot]
    enqueue: Callable[[], None]


class GpuNetwork:
    """A stage's inputs are copied to its own buffers, so it may be given its own last outputs."""

    def __init__(self, stages: Sequence[tuple[Stage, Engine]], device: Device, graphs: GraphUse) -> None:
        self.stages, self._device, self._graphs = stages, device, graphs
        self._owned = ExitStack()
        self._bound: dict[str, _Bound] = {}
        self._pinned: dict[Slot, Array] = {}

    @property
    def cuda_graphs(self) -> str:
        return str(self._graphs)

    def lay_out(self, *, captures: bool) -> None:
        """`captures` is False where the engines replay graphs of their own."""
        for stage, engine in self.stages:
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
            enqueue = self._captured(launch.enqueue) if captures and self._graphs.is_on else launch.enqueue
            self._bound[stage.name] = _Bound(stage, engine, inputs, outputs, enqueue)

    def run(self, name: str, tensors: Mapping[str, Tensor]) -> Tensors:
        bound = self._bound[name]
        sources = {key: cast("Slot | Array", tensors[key]) for key in bound.inputs}
        check_dtypes(bound.stage, bound.engine, sources)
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
        return dict(bound.outputs)

    def fetch(self, tensor: Tensor) -> Array:
        if not isinstance(tensor, Slot):
            return np.asarray(tensor)
        with self._device.guarded():
            self._device.download(pinned := self._pinned_for(tensor), tensor.address)
            self._device.wait()
        return np.array(pinned)

    def close(self) -> None:
        self._device.wait()
        self._bound.clear()
        self._pinned.clear()
        self._owned.close()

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
