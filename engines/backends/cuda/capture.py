"""CUDA graphs, through cuda-bindings: PyCUDA has none."""

from collections.abc import Callable
from dataclasses import dataclass

from taktd.engines.backends.cuda.driver import bindings, checked


@dataclass
class GraphUse:
    """Whether one model uses CUDA graphs, for health to tell."""

    wanted: bool
    failure: str | None = None

    @property
    def is_on(self) -> bool:
        return self.wanted and self.failure is None

    def __str__(self) -> str:
        return "on" if self.is_on else f"failed: {self.failure}" if self.failure else "off"


class CudaGraph:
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
