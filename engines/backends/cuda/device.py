"""A CUDA context with one stream and its memory, which all belong to the thread that opened them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

from taktd.engines.arrays import Array
from taktd.engines.backends.cuda.driver import CudaCallError
from taktd.engines.errors import DeviceError, DeviceLostError, OutOfMemoryError


class Device(ABC):
    """Copies are queued on the stream. Every method may raise CudaCallError."""

    stream_handle: int
    lost = False

    @abstractmethod
    def allocate(self, size_bytes: int) -> int:
        """The address of zeroed memory."""

    @abstractmethod
    def free(self, address: int) -> None: ...

    @abstractmethod
    def allocate_pinned(self, size_bytes: int) -> Array: ...

    @abstractmethod
    def free_pinned(self, buffer: Array) -> None: ...

    @abstractmethod
    def upload(self, address: int, pinned: Array) -> None: ...

    @abstractmethod
    def download(self, pinned: Array, address: int) -> None: ...

    @abstractmethod
    def copy(self, target: int, source: int, size_bytes: int) -> None: ...

    @abstractmethod
    def wait(self) -> None:
        """Sleep until the stream is empty. Synchronising the stream itself would spin a core."""

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def close(self) -> None: ...

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Gives a failure its type. It waits for the stream, so it must not end inside a capture."""
        try:
            yield
        except CudaCallError as cause:
            try:
                self.wait()
            except CudaCallError:  # An error that comes again with no new work is one that stays.
                self.lost = True
                raise DeviceLostError(f"the GPU's context is lost, and only a new process helps: {cause}") from cause
            if cause.is_out_of_memory:
                raise OutOfMemoryError(
                    f"the GPU is out of memory: {cause}. Stop its other programs, or serve fewer or smaller models."
                ) from cause
            raise DeviceError(f"the GPU failed: {cause}") from cause
