"""A TensorRT engine, and its execution contexts."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorrt as trt

from taktd.engines.arrays import Shape
from taktd.engines.backends.gpu.engine import FixedShape
from taktd.engines.backends.gpu.trt_log import LOGGER
from taktd.engines.errors import BundleError


class TensorRtEngine:
    """No local variable holds TensorRT's object: a traceback would keep it alive beyond its context."""

    def __init__(self, name: str, engine: Any, stream_handle: int) -> None:
        self.name, self.engine, self.stream_handle = name, engine, stream_handle
        self.inputs: dict[str, Shape] = {}
        self.outputs: dict[str, Shape] = {}
        self.dtypes: dict[str, np.dtype[Any]] = {}
        self.scratch_address = self.scratch_bytes = 0

    def read_tensors(self) -> None:
        self.scratch_bytes = int(self.engine.device_memory_size_v2)
        for name in map(self.engine.get_tensor_name, range(self.engine.num_io_tensors)):
            if (
                self.engine.is_shape_inference_io(name)
                or self.engine.get_tensor_location(name) != trt.TensorLocation.DEVICE
            ):
                raise self._unusable(name, "is a shape, which lives on the host. Build the engine with fixed shapes")
            if self.engine.get_tensor_format(name) != trt.TensorFormat.LINEAR:
                raise self._unusable(name, "has a vectorised layout. Build the engine with linear inputs and outputs")
            try:
                self.dtypes[name] = np.dtype(trt.nptype(self.engine.get_tensor_dtype(name)))
            except TypeError as cause:
                raise self._unusable(
                    name, f"is {self.engine.get_tensor_dtype(name)}. Make it float32 or float16"
                ) from cause
            side = self.inputs if self.engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT else self.outputs
            side[name] = tuple(size if size >= 0 else None for size in self.engine.get_tensor_shape(name))

    def launch_for(self, input_shapes: Mapping[str, FixedShape]) -> "_Launch":
        launch = _Launch(self)
        try:
            launch.set_shapes(input_shapes)
        except BaseException:
            launch.close()
            raise
        return launch

    def close(self) -> None:
        self.engine = None

    def _unusable(self, tensor: str, why: str) -> BundleError:
        return BundleError(f"{self.name}: the tensor {tensor!r} {why}.")


class _Launch:
    """A context of its own, since a CUDA graph keeps pointers into the one that it was captured from."""

    def __init__(self, owner: TensorRtEngine) -> None:
        self._owner = owner
        context = owner.engine.create_execution_context(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        self._context = LOGGER.checked(context, f"make a context for {owner.name}")
        self.output_shapes: dict[str, FixedShape] = {}

    def set_shapes(self, input_shapes: Mapping[str, FixedShape]) -> None:
        owner = self._owner
        for name, shape in input_shapes.items():
            if None in owner.inputs[name]:
                LOGGER.checked(self._context.set_input_shape(name, shape), f"give {name!r} the shape {shape}")
        for name in owner.outputs:
            self.output_shapes[name] = tuple(self._context.get_tensor_shape(name))
            if any(size < 0 for size in self.output_shapes[name]):
                raise BundleError(f"{owner.name}: the shape of {name!r} depends on the data, which taktd cannot serve")

    def bind(self, addresses: Mapping[str, int]) -> None:
        self._context.set_device_memory(self._owner.scratch_address, self._owner.scratch_bytes)
        for name, address in addresses.items():
            LOGGER.checked(self._context.set_tensor_address(name, address), f"take the address of {name!r}")

    def enqueue(self) -> None:
        LOGGER.checked(self._context.execute_async_v3(self._owner.stream_handle), f"run {self._owner.name}")

    def close(self) -> None:
        self._context = None
