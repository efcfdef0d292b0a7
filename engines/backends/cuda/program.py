"""What a GPU's engine offers, and a whole request as one fixed series of work on a stream: upload, plan, download."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Protocol

import numpy as np

from taktd.engines.arrays import Array, Tensors
from taktd.engines.backends.cuda.device import Device, FixedShape, Slot, allocate, pinned_like
from taktd.engines.backends.cuda.driver import CudaGraph
from taktd.engines.backends.executor import LoadedStage, Signature
from taktd.engines.bundle.manifest import Role, Stage
from taktd.engines.bundle.plan import ExecutionPlan, Loop, MapViews
from taktd.engines.errors import BundleError

# TensorRT wants every tensor on such a boundary.
_ALIGNMENT_BYTES = 256


class Launch(Protocol):
    """An engine at fixed shapes and addresses, which is all that a CUDA graph can replay."""

    @property
    def output_shapes(self) -> Mapping[str, FixedShape]: ...

    def bind(self, addresses: Mapping[str, int]) -> None:
        """Called once, with every input and output."""

    def enqueue(self) -> None: ...

    def close(self) -> None: ...


class Engine(Signature, Protocol):
    """One stage's graph, compiled and loaded on the GPU."""

    @property
    def dtypes(self) -> Mapping[str, np.dtype[Any]]:
        """Of the inputs and the outputs."""

    def launch_for(self, input_shapes: Mapping[str, FixedShape]) -> Launch: ...


class Program:
    """A plan laid out in a GPU's memory, for requests of one set of shapes. No address changes after that."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._owned = ExitStack()
        self._work: list[Callable[[], None]] = []
        self._launches: dict[tuple[object, ...], tuple[Launch, dict[str, Slot]]] = {}
        self._results: dict[tuple[object, ...], Slot] = {}
        self._graph: CudaGraph | None = None

    def lay_out(
        self,
        plan: ExecutionPlan,
        stages: Sequence[LoadedStage[Engine]],
        groups: Sequence[Tensors],
        view_slots: Callable[[MapViews, int], int],
    ) -> None:
        """`groups` are the shared tensors, then each view's. A loop's update is the last of its role's stages."""
        known, *views = self._lay_out_upload(groups)
        for part in plan.parts:
            if isinstance(part, MapViews):
                known |= self._map_views(stages, part.role, views, view_slots(part, len(views)))
            elif isinstance(part, Loop):
                for _ in range(part.passes):
                    results = self._add_stages(stages, part.role, dict(known))
                    for name, following in part.carried.items():
                        self._add_copy(known[name].address, results[following])
            else:
                self._add_stages(stages, part.role, known)
        self._known = known
        self._downloads = {name: pinned_like(self._device, known[name], self._owned) for name in plan.results}
        for name, pinned in self._downloads.items():
            self._work.append(partial(self._device.download, pinned, known[name].address))

    def capture(self) -> None:
        """Call it after a run, which has TensorRT do the set-up that a graph must not record."""
        self._graph = CudaGraph(self._device.stream_handle, self._enqueue)
        self._owned.callback(self._graph.close)

    def run(self, groups: Sequence[Tensors]) -> Tensors:
        for views, tensors in zip(self._staged, groups, strict=True):
            for name, view in views.items():
                view[...] = tensors[name]
        if self._graph is None:
            self._enqueue()
        else:
            self._graph.launch()
        self._device.wait()
        return {name: np.array(pinned) for name, pinned in self._downloads.items()}

    def fetch(self, names: Collection[str]) -> Tensors:
        """Those of the last run's tensors that exist."""
        tensors = {}
        for name in self._known.keys() & names:
            with ExitStack() as owned:
                pinned = pinned_like(self._device, self._known[name], owned)
                self._device.download(pinned, self._known[name].address)
                self._device.wait()
                tensors[name] = np.array(pinned)
        return tensors

    def close(self) -> None:
        self._device.wait()
        self._owned.close()

    def _enqueue(self) -> None:
        for work in self._work:
            work()

    def _lay_out_upload(self, groups: Sequence[Tensors]) -> list[dict[str, Slot]]:
        size_bytes = sum(_aligned(tensor.nbytes) for tensors in groups for tensor in tensors.values())
        block = allocate(self._device, (size_bytes,), np.dtype(np.uint8), self._owned)
        pinned, offset = pinned_like(self._device, block, self._owned), 0
        self._work.append(partial(self._device.upload, block.address, pinned))
        self._staged: list[Tensors] = [{} for _ in groups]
        slots: list[dict[str, Slot]] = [{} for _ in groups]
        for index, tensors in enumerate(groups):
            for name, tensor in tensors.items():
                slots[index][name] = Slot(block.address + offset, tensor.shape, tensor.dtype)
                self._staged[index][name] = np.ndarray(tensor.shape, tensor.dtype, pinned, offset)
                offset += _aligned(tensor.nbytes)
        return slots

    def _map_views(
        self, stages: Sequence[LoadedStage[Engine]], role: Role, views: Sequence[dict[str, Slot]], slots: int
    ) -> dict[str, Slot]:
        """The views take turns in the same buffers, and each one's result is copied to its place."""
        joined: dict[str, Slot] = {}
        for index, known in enumerate(views):
            for name, result in self._add_stages(stages, role, known).items():
                if name not in joined:
                    joined[name] = allocate(
                        self._device, (slots * result.shape[0], *result.shape[1:]), result.dtype, self._owned
                    )
                self._add_copy(joined[name].address + index * result.size_bytes, result)
        return joined

    def _add_stages(self, stages: Sequence[LoadedStage[Engine]], role: Role, known: dict[str, Slot]) -> dict[str, Slot]:
        """Adds their outputs to `known`, and returns those of the last."""
        outputs: dict[str, Slot] = {}
        for index, loaded in enumerate(stages):
            stage, engine = loaded.stage, loaded.graph
            if stage.role == role:
                inputs = {name: known[stage.namespace + name] for name in engine.inputs}
                key = (index, *inputs.values())
                if key not in self._launches:
                    self._launches[key] = self._bind(index, stage, engine, inputs)
                launch, outputs = self._launches[key]
                self._work.append(launch.enqueue)
                known |= outputs
        return outputs

    def _bind(
        self, index: int, stage: Stage, engine: Engine, inputs: Mapping[str, Slot]
    ) -> tuple[Launch, dict[str, Slot]]:
        check_dtypes(stage, engine, inputs)
        launch = engine.launch_for({name: slot.shape for name, slot in inputs.items()})
        self._owned.callback(launch.close)
        outputs = {}
        for name, shape in launch.output_shapes.items():
            if (index, name, shape) not in self._results:
                self._results[index, name, shape] = allocate(self._device, shape, engine.dtypes[name], self._owned)
            outputs[name] = self._results[index, name, shape]
        launch.bind({name: slot.address for name, slot in (*inputs.items(), *outputs.items())})
        return launch, {stage.namespace + name: slot for name, slot in outputs.items()}

    def _add_copy(self, address: int, source: Slot) -> None:
        self._work.append(partial(self._device.copy, address, source.address, source.size_bytes))


def _aligned(size_bytes: int) -> int:
    return -(-size_bytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES


def check_dtypes(stage: Stage, engine: Engine, inputs: Mapping[str, Slot | Array]) -> None:
    for name, tensor in inputs.items():
        if tensor.dtype != engine.dtypes[name]:  # The GPU would take the bytes for whatever it expects.
            raise BundleError(f"{stage.file} reads the tensor {name!r} as {engine.dtypes[name]}, not {tensor.dtype}")
