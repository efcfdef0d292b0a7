"""TensorRT 10.3 to 11, which times its kernels on the GPU while it builds."""

import importlib
import logging
import platform
import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from taktd.engines.backends.base import BackendOptions
from taktd.engines.backends.cuda.driver import CudaCallError, Gpu
from taktd.engines.backends.tensorrt import plan_cache
from taktd.engines.backends.tensorrt.backend import PlanBackend
from taktd.engines.backends.tensorrt.building import PlanStore
from taktd.engines.backends.tensorrt.engine import TensorRtEngine, library_of
from taktd.engines.bundle.manifest import PlanTarget, Variant
from taktd.engines.bundle.store import Bundle
from taktd.engines.errors import BackendError, FormatError
from taktd.engines.graph.tensorrt_rules import FIRST_WITH_FP4, NEWEST, OLDEST
from taktd.engines.progress import Progress

_log = logging.getLogger("taktd")

_REBUILD = (
    "Build it again on this device, with `trtexec --onnx=MODEL.onnx --saveEngine=MODEL.plan`, and convert that. "
    "A bundle that is made from the ONNX file instead builds itself on any device"
)


class TensorRtBackend(PlanBackend):
    """The backend for TensorRT proper, which also runs plans that others have built."""

    name = "tensorrt"
    plan_target: PlanTarget

    def __init__(self, gpu: Gpu, options: BackendOptions) -> None:
        trt = _imported()
        self._version = tuple(map(int, re.findall(r"\d+", trt.__version__)[:2]))
        if self._version < OLDEST or self._version[0] > NEWEST[0]:
            raise BackendError(
                f"TensorRT {trt.__version__} is installed, and taktd needs 10.3 to 11. On a Jetson, install JetPack "
                "6.1 or later; elsewhere, run: pip install 'tensorrt>=10.3,<12'"
            )
        library, cuda = library_of(trt, "TensorRT"), gpu.cuda_version[0]
        driver_fix = (
            f"The driver supports CUDA {cuda}: update it, or install the TensorRT that matches it with: "
            f"pip install tensorrt-cu{cuda}"
        )
        super().__init__(gpu, options, library, _TimedPlans(library, gpu, options.must_keep_plans), driver_fix)
        if not trt.init_libnvinfer_plugins(library.logger, ""):
            _log.warning("TensorRT's own plugins did not load: %s", library.take_errors())
        self.plan_target = PlanTarget(
            gpu=gpu.name, architecture=gpu.architecture, machine=platform.machine(), tensorrt=trt.__version__
        )

    def variant_of(self, bundle: Bundle) -> Variant:
        variant = super().variant_of(bundle)
        if variant.precision == "nvfp4" and self._version < FIRST_WITH_FP4:
            raise FormatError(f"{bundle.folder} is nvfp4, which needs TensorRT 10.8 or later, not {self.library}.")
        if variant.built_for and _compatibility(variant.built_for) != _compatibility(self.plan_target):
            raise FormatError(
                f"{bundle.folder} holds a plan for {_described(variant.built_for)}, and this is "
                f"{_described(self.plan_target)}. {_REBUILD}: taktd build {shlex.quote(str(bundle.folder))}"
            )
        return variant

    def open_plan(self, path: Path) -> TensorRtEngine:
        """A plan that someone else has built."""
        try:
            return self._deserialize(path.name, memoryview(path.read_bytes()), None)
        except CudaCallError as cause:
            if cause.is_out_of_memory:
                raise
            raise FormatError(f"{path} does not load on {_described(self.plan_target)}. {cause} {_REBUILD}.") from cause

    def _open_stage(self, name: str, path: Path, entry: Path | None, progress: Progress) -> TensorRtEngine:
        return super()._open_stage(name, path, entry, progress) if entry else self.open_plan(path)


class _TimedPlans(PlanStore):
    @contextmanager
    def _configured(self, config: Any) -> Iterator[None]:
        """Builds share a timing cache, which must outlive each. One that TensorRT does not take is replaced."""
        entry, checked = self._folder / f"{plan_cache.key_of(self._target)}.timings", self._library.checked
        stored = plan_cache.read_entry(entry)
        timings = config.create_timing_cache(stored) if stored else None
        if timings is None or not config.set_timing_cache(timings, False):
            timings = checked(config.create_timing_cache(b""), "start a timing cache")
            checked(config.set_timing_cache(timings, False), "use a timing cache")
        yield
        self.keep(entry, memoryview(checked(timings.serialize(), "save its timings")))


def _imported() -> Any:
    try:
        return importlib.import_module("tensorrt")
    except (ImportError, OSError) as cause:
        fix = (
            "JetPack's TensorRT needs that library even on a board without a DLA. "
            "Run: sudo apt install nvidia-l4t-dla-compiler && sudo ldconfig"
            if "libnvdla_compiler" in str(cause)
            else f"Run: {sys.executable} -m pip install 'taktd[tensorrt]'. On a Jetson it comes with JetPack: make the "
            "virtual environment with --system-site-packages"
        )
        raise BackendError(f"cannot import tensorrt ({cause}). {fix}") from cause


def _compatibility(target: PlanTarget) -> tuple[str, ...]:
    return target.architecture, target.machine, *target.tensorrt.split(".")[:3]


def _described(target: PlanTarget) -> str:
    return f"{target.gpu} ({target.architecture}, {target.machine}) with TensorRT {target.tensorrt}"
