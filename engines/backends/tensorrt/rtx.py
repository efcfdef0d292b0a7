"""TensorRT-RTX, for desktop GPUs. Its builder times nothing, and the kernels are compiled when a plan first runs."""

import hashlib
import importlib
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any

from taktd.engines.backends.base import BackendOptions
from taktd.engines.backends.cuda.driver import CudaCallError, Gpu, is_capturing
from taktd.engines.backends.tensorrt import plan_cache
from taktd.engines.backends.tensorrt.backend import PlanBackend, PlanRefusedError
from taktd.engines.backends.tensorrt.building import PlanStore
from taktd.engines.backends.tensorrt.engine import Library, TensorRtEngine, TensorRtLaunch, library_of
from taktd.engines.errors import BackendError

_log = logging.getLogger("taktd")
_INSTALL = f"Run: {sys.executable} -m pip install 'taktd[rtx]'"
_OLDEST = (1, 7)
_DRIVER_FIX = "Update the driver, or replace every tensorrt-rtx-cu13 package with tensorrt-rtx-cu12"


class RtxEngine(TensorRtEngine):
    """An engine whose kernels are compiled when it first runs, and then cached."""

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


class RtxBackend(PlanBackend):
    """The backend for TensorRT-RTX."""

    name = "tensorrt-rtx"

    def __init__(self, gpu: Gpu, options: BackendOptions) -> None:
        library = rtx_for(gpu)
        super().__init__(gpu, options, library, RtxPlans(library, gpu, options.must_keep_plans), _DRIVER_FIX)

    def _new_engine(self, name: str, plan: memoryview, entry: Path | None, stream_handle: int) -> RtxEngine:
        assert entry is not None
        trt = self._trt
        validity, diagnostics = self._runtime.get_engine_validity(plan)
        if validity == trt.EngineValidity.INVALID:
            known = trt.EngineInvalidityDiagnostics.__members__.items()
            causes = [cause for cause, bit in known if diagnostics & int(bit)]
            reasons = ", ".join(causes) or self.library.take_errors() or "no reason given"
            fix = f" {_DRIVER_FIX}." if "OLD_CUDA_DRIVER" in causes else ""
            raise PlanRefusedError(f"TensorRT-RTX refuses the plan of {name}: {reasons}.{fix}")
        if validity == trt.EngineValidity.SUBOPTIMAL:
            _log.warning("TensorRT-RTX says that the plan of %s may be slow on this GPU", name)
        return RtxEngine(
            self.library, name, self._runtime.deserialize_cuda_engine(plan), stream_handle, self._plans, entry
        )


class RtxPlans(PlanStore):
    """The builder and cache of TensorRT-RTX's plans."""

    @contextmanager
    def _configured(self, config: Any) -> Iterator[None]:
        # Otherwise a context may allocate while it runs, which a CUDA graph cannot record.
        config.set_flag(self._trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
        # By default a plan serves three generations of GPU, and may use only the formats that all of them have.
        config.num_compute_capabilities = 1
        target = _capability_of(self._trt, self._gpu)
        self._library.checked(config.set_compute_capability(target, 0), f"build for {self._gpu.architecture}")
        yield


def rtx_for(gpu: Gpu) -> Library:
    """Raises a BackendError that names the fix, unless it is installed and can use that GPU."""
    described = f"{gpu.name} ({gpu.architecture})"
    if gpu.unified_memory and gpu.capability < (12, 0):  # A GB10 has unified memory too.
        raise BackendError(f"TensorRT-RTX does not run on a Jetson, such as {described}. Use --backend tensorrt")
    if gpu.capability < (8, 0):
        raise BackendError(
            f"TensorRT-RTX has no float32 products before Ampere, and this is {described}. "
            "Use --backend tensorrt or cuda"
        )
    try:
        trt = importlib.import_module("tensorrt_rtx")
    except (ImportError, OSError) as cause:
        raise BackendError(f"cannot import tensorrt_rtx ({cause}). {_INSTALL}") from cause
    library = library_of(trt, "TensorRT-RTX")
    version = tuple(map(int, trt.__version__.split(".")[:2]))
    if version < _OLDEST or version[0] > _OLDEST[0]:
        raise BackendError(f"{library} is installed, and taktd needs 1.7 or a later 1.x. {_INSTALL}")
    if _capability_of(trt, gpu) is None:
        raise BackendError(f"{library} does not support {described}. Use --backend tensorrt or cuda")
    # Its runtime starts, and its builder builds, whatever the driver. Only the first plan to load would show it.
    if gpu.cuda_version < (13, 0) and any(metadata.distributions(name="tensorrt_rtx_cu13_libs")):
        raise BackendError(
            f"{library} is built for CUDA 13, and the driver stops at CUDA {gpu.cuda_version[0]}. {_DRIVER_FIX}"
        )
    return library


def _capability_of(trt: Any, gpu: Gpu) -> Any:
    return trt.ComputeCapability.__members__.get("SM{}{}".format(*gpu.capability))
