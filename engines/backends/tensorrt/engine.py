"""TensorRT's Python module with its log, and one of its engines as a program needs it."""

import functools
import json
import logging
import re
from collections import deque
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from taktd.engines.arrays import Shape
from taktd.engines.backends.cuda.device import FixedShape
from taktd.engines.backends.cuda.driver import CudaCallError
from taktd.engines.errors import BundleError

Result = TypeVar("Result")

_log = logging.getLogger("taktd")
_ERRORS_KEPT = 4
# The parser says this of every int64 input and output. Each tensor is bound in the type that its engine reports.
_NEEDLESS_WARNING = "has Int64 binding"
FUSED_ATTENTION = re.compile(r"_gemm_mha_v\d")
"""In the name of a kernel that does both products and the softmax."""


class Library:
    """TensorRT or TensorRT-RTX, with its logger. Their APIs are alike, but neither takes the other's objects."""

    def __init__(self, trt: Any, title: str) -> None:
        self.trt, self.title = trt, title
        self._errors = errors = deque[str](maxlen=_ERRORS_KEPT)

        class Logger(trt.ILogger):  # type: ignore[misc]
            def log(self, severity: Any, msg: str) -> None:
                if severity in (trt.ILogger.Severity.INTERNAL_ERROR, trt.ILogger.Severity.ERROR):
                    errors.append(msg.strip())
                elif severity == trt.ILogger.Severity.WARNING and _NEEDLESS_WARNING not in msg:
                    _log.warning("%s: %s", title, msg.strip())

        self.logger = Logger()

    def __str__(self) -> str:
        return f"{self.title} {self.trt.__version__}"

    def take_errors(self) -> str:
        errors = " ".join(self._errors)
        self._errors.clear()
        return errors

    def checked(self, result: Result, doing: str) -> Result:
        errors = self.take_errors()
        if result is None or result is False:
            raise CudaCallError(f"{self.title} could not {doing}: {errors or 'it gave no reason'}")
        return result


@functools.cache
def library_of(trt: Any, title: str) -> Library:
    """One for each module, since it keeps the first logger that it is given for the life of the process."""
    return Library(trt, title)


class TensorRtEngine:
    """No local variable holds TensorRT's object: a traceback would keep it alive beyond its context."""

    def __init__(self, library: Library, name: str, engine: Any, stream_handle: int) -> None:
        self.library, self._trt = library, library.trt
        self.name, self.engine, self.stream_handle = name, engine, stream_handle
        self.inputs: dict[str, Shape] = {}
        self.outputs: dict[str, Shape] = {}
        self.dtypes: dict[str, np.dtype[Any]] = {}
        self.scratch_address = self.scratch_bytes = 0

    def prepare(self) -> None:
        """Apart from the constructor, so that `close` can be arranged first."""
        trt = self._trt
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

    def launch_for(self, input_shapes: Mapping[str, FixedShape]) -> "TensorRtLaunch":
        launch = self._new_launch()
        try:
            launch.set_shapes(input_shapes)
        except BaseException:
            launch.close()
            raise
        return launch

    @property
    def is_detailed(self) -> bool:
        """Whether the plan names its kernels, as all do that taktd builds."""
        return bool(self.engine.profiling_verbosity == self._trt.ProfilingVerbosity.DETAILED)

    def count_fused_attention(self) -> int | None:
        if not self.is_detailed:
            return None
        text = self.library.checked(
            self.engine.create_engine_inspector(), f"inspect {self.name}"
        ).get_engine_information(self._trt.LayerInformationFormat.JSON)
        # A layer's metadata has raw control characters between the names of its nodes.
        return sum(bool(FUSED_ATTENTION.search(layer["Name"])) for layer in json.loads(text, strict=False)["Layers"])

    def new_context(self) -> Any:
        return self.engine.create_execution_context(self._trt.ExecutionContextAllocationStrategy.USER_MANAGED)

    def close(self) -> None:
        self.engine = None

    def _new_launch(self) -> "TensorRtLaunch":
        return TensorRtLaunch(self)

    def _unusable(self, tensor: str, why: str) -> BundleError:
        return BundleError(f"{self.name}: the tensor {tensor!r} {why}.")


class TensorRtLaunch:
    """A context of its own, since a CUDA graph keeps pointers into the one that it was captured from."""

    def __init__(self, owner: TensorRtEngine) -> None:
        self._owner, self._checked, trt = owner, owner.library.checked, owner.library.trt
        self._context = self._checked(owner.new_context(), f"make a context for {owner.name}")
        if owner.is_detailed:  # Or each run would describe every kernel to a profiler.
            self._context.nvtx_verbosity = trt.ProfilingVerbosity.LAYER_NAMES_ONLY
        self.output_shapes: dict[str, FixedShape] = {}

    def set_shapes(self, input_shapes: Mapping[str, FixedShape]) -> None:
        owner = self._owner
        for name, shape in input_shapes.items():
            if None in owner.inputs[name]:
                self._checked(self._context.set_input_shape(name, shape), f"give {name!r} the shape {shape}")
        for name in owner.outputs:
            self.output_shapes[name] = tuple(self._context.get_tensor_shape(name))
            if any(size < 0 for size in self.output_shapes[name]):
                raise BundleError(f"{owner.name}: the shape of {name!r} depends on the data, which taktd cannot serve")

    def bind(self, addresses: Mapping[str, int]) -> None:
        self._context.set_device_memory(self._owner.scratch_address, self._owner.scratch_bytes)
        for name, address in addresses.items():
            self._checked(self._context.set_tensor_address(name, address), f"take the address of {name!r}")

    def enqueue(self) -> None:
        self._checked(self._context.execute_async_v3(self._owner.stream_handle), f"run {self._owner.name}")

    def close(self) -> None:
        self._context = None
