"""A TensorRT-RTX engine, whose compiled kernels are kept beside its plan."""

import hashlib
import logging
from pathlib import Path
from typing import Any

from taktd.engines.backends.cuda.capture import is_capturing
from taktd.engines.backends.cuda.driver import CudaCallError
from taktd.engines.backends.tensorrt import plan_cache
from taktd.engines.backends.tensorrt.building import PlanStore
from taktd.engines.backends.tensorrt.engine import TensorRtEngine, TensorRtLaunch
from taktd.engines.backends.tensorrt.library import Library

_log = logging.getLogger("taktd")


class RtxEngine(TensorRtEngine):
    def __init__(
        self, library: Library, name: str, engine: Any, stream_handle: int, plans: PlanStore, entry: Path
    ) -> None:
        """`entry` is its plan's."""
        super().__init__(library, name, engine, stream_handle)
        self._plans, self._entry = plans, entry.with_suffix(".kernels")
        self._runtime_config: Any = None
        self._kernels: Any = None
        self._kept_digest = b""

    def prepare(self) -> None:
        super().prepare()
        trt, checked = self._trt, self.library.checked
        self._runtime_config = checked(self.engine.create_runtime_config(), f"configure {self.name}")
        self._runtime_config.set_execution_context_allocation_strategy(
            trt.ExecutionContextAllocationStrategy.USER_MANAGED
        )
        # By default a slow kernel stands in while the right one is compiled, and a CUDA graph would keep the slow one.
        self._runtime_config.dynamic_shapes_kernel_specialization_strategy = (
            trt.DynamicShapesKernelSpecializationStrategy.EAGER
        )
        self._kernels = checked(self._runtime_config.create_runtime_cache(), "start a runtime cache")
        if stored := plan_cache.read_entry(self._entry):
            if self._kernels.deserialize(stored):
                self._kept_digest = hashlib.sha256(stored).digest()
            else:  # As after a change of the driver. The cache stays empty.
                _log.warning("the kernels of %s will be compiled again: %s", self.name, self.library.take_errors())
        checked(self._runtime_config.set_runtime_cache(self._kernels), "use a runtime cache")

    def new_context(self) -> Any:
        return self.engine.create_execution_context(self._runtime_config)

    def keep_kernels(self) -> None:
        """Not at the end, which a daemon that loses power never reaches."""
        content = memoryview(self.library.checked(self._kernels.serialize(), f"save the kernels of {self.name}"))
        if (digest := hashlib.sha256(content).digest()) != self._kept_digest:
            self._plans.keep(self._entry, content)
            self._kept_digest = digest

    def close(self) -> None:
        self._runtime_config = None
        self._kernels = None
        super().close()

    def _new_launch(self) -> "_RtxLaunch":
        return _RtxLaunch(self)


class _RtxLaunch(TensorRtLaunch):
    _owner: RtxEngine
    _can_be_captured: bool | None = None
    """Known after the first run, which is never a captured one."""

    def enqueue(self) -> None:
        owner = self._owner
        if self._can_be_captured is False and is_capturing(owner.stream_handle):
            raise CudaCallError(f"TensorRT-RTX says that {owner.name} cannot be part of a CUDA graph")
        super().enqueue()
        if self._can_be_captured is None:
            self._can_be_captured = self._context.is_stream_capturable(owner.stream_handle)
            owner.keep_kernels()  # That run has compiled those for these shapes.
