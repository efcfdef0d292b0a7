"""The CUDA driver through cuda-bindings: finding a GPU, checking each call, and CUDA graphs, which PyCUDA lacks."""

import importlib
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from taktd.engines.errors import BackendError

_DEVICE_NODES = ("/dev/nvidiactl", "/dev/nvmap")
_NAME_BYTES = 256
_OUT_OF_MEMORY = ("outofmemory", "failedtoallocatememory", "statusallocfailed", "insufficientgpumemory")


class CudaCallError(Exception):
    """A call into a vendor's library failed. `Device.guarded` makes it one of taktd's errors."""

    @property
    def is_out_of_memory(self) -> bool:
        text = str(self).lower().replace("_", "").replace(" ", "")
        return any(words in text for words in _OUT_OF_MEMORY)


@dataclass(frozen=True)
class Gpu:
    """A GPU, as its driver describes it."""

    name: str
    capability: tuple[int, int]
    memory_bytes: int
    unified_memory: bool
    """Whether it shares its memory with the CPU, as on a Jetson."""
    cuda_version: tuple[int, int]
    """The newest CUDA that the driver supports."""
    index: int = 0
    """Among those that CUDA_VISIBLE_DEVICES leaves."""

    @property
    def architecture(self) -> str:
        return "sm_{}{}".format(*self.capability)


def bindings() -> Any:
    return importlib.import_module("cuda.bindings.driver")


def checked(outcome: tuple[Any, ...], doing: str) -> Any:
    """cuda-bindings raises nothing: it returns a status, and then the results."""
    status, *results = outcome
    if int(status):
        raise CudaCallError(f"{doing}: {status.name}")
    return results[0] if len(results) == 1 else results


def seems_to_have_a_gpu() -> bool:
    """For when the driver cannot be asked."""
    return os.environ.get("CUDA_VISIBLE_DEVICES") != "" and any(Path(node).exists() for node in _DEVICE_NODES)


def probe_gpu(index: int = 0) -> Gpu:
    """It makes no context. TensorRT crashes the process if it is used without a driver."""
    try:
        cuda = bindings()
    except ImportError as cause:
        raise BackendError(
            f"cuda-bindings is not installed. Run: {sys.executable} -m pip install 'taktd[tensorrt]' "
            "(or 'taktd[rtx]', or 'taktd[cuda]')"
        ) from cause
    try:
        checked(cuda.cuInit(0), "cuInit")
        if index and index >= (count := checked(cuda.cuDeviceGetCount(), "cuDeviceGetCount")):
            raise BackendError(f"there is no gpu{index}: CUDA shows {count}, counted from gpu0")
        device = checked(cuda.cuDeviceGet(index), "cuDeviceGet")

        def attribute(which: Any) -> int:
            return int(checked(cuda.cuDeviceGetAttribute(which, device), "cuDeviceGetAttribute"))

        name = checked(cuda.cuDeviceGetName(_NAME_BYTES, device), "cuDeviceGetName")
        version = checked(cuda.cuDriverGetVersion(), "cuDriverGetVersion")
        return Gpu(
            name=name.split(b"\0")[0].decode(errors="replace").strip(),
            capability=(
                attribute(cuda.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR),
                attribute(cuda.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
            ),
            memory_bytes=checked(cuda.cuDeviceTotalMem(device), "cuDeviceTotalMem"),
            unified_memory=bool(attribute(cuda.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_INTEGRATED)),
            cuda_version=(version // 1000, version % 1000 // 10),
            index=index,
        )
    except CudaCallError as cause:
        raise BackendError(f"the NVIDIA driver offers no GPU ({cause}). `taktd doctor` looks for the cause") from cause
    except RuntimeError as cause:
        raise BackendError(
            "the NVIDIA driver's libcuda cannot be loaded. Install the driver, or start the container with the GPU"
        ) from cause


@dataclass
class GraphUse:
    """The state of one model's use of CUDA graphs, for health to tell."""

    wanted: bool
    failure: str | None = None

    @property
    def is_on(self) -> bool:
        return self.wanted and self.failure is None

    def __str__(self) -> str:
        return "on" if self.is_on else f"failed: {self.failure}" if self.failure else "off"


class CudaGraph:
    """Work that was recorded from a stream, to be launched again with one call."""

    def __init__(self, stream_handle: int, enqueue: Callable[[], None]) -> None:
        """Records what `enqueue` puts on the stream, without running it. It must have run once already."""
        self._cuda = cuda = bindings()
        self._stream = cuda.CUstream(stream_handle)
        mode = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        checked(cuda.cuStreamBeginCapture(self._stream, mode), "cuStreamBeginCapture")
        try:
            enqueue()
        except BaseException:
            abandon_capture(stream_handle)
            raise
        graph = checked(cuda.cuStreamEndCapture(self._stream), "cuStreamEndCapture")
        try:
            self._executable = checked(cuda.cuGraphInstantiate(graph, 0), "cuGraphInstantiate")
        finally:
            checked(cuda.cuGraphDestroy(graph), "cuGraphDestroy")

    def launch(self) -> None:
        checked(self._cuda.cuGraphLaunch(self._executable, self._stream), "cuGraphLaunch")

    def close(self) -> None:
        checked(self._cuda.cuGraphExecDestroy(self._executable), "cuGraphExecDestroy")


def is_capturing(stream_handle: int) -> bool:
    cuda = bindings()
    return bool(int(checked(cuda.cuStreamIsCapturing(cuda.CUstream(stream_handle)), "cuStreamIsCapturing")))


def abandon_capture(stream_handle: int) -> None:
    """Make the stream usable again. Ending a spoilt capture, or none, reports an error that means nothing more."""
    cuda = bindings()
    status, graph = cuda.cuStreamEndCapture(cuda.CUstream(stream_handle))
    if not int(status):
        checked(cuda.cuGraphDestroy(graph), "cuGraphDestroy")


def ignore_other_threads_captures() -> None:
    """ONNX Runtime captures in a mode that would fail this thread's calls, while a reload runs beside it."""
    cuda = bindings()
    mode = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
    checked(cuda.cuThreadExchangeStreamCaptureMode(mode), "cuThreadExchangeStreamCaptureMode")
