"""The device through PyCUDA, which is TensorRT's first choice."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pycuda.driver as pycuda

from taktd.engines.arrays import Array
from taktd.engines.backends.cuda.device import Device
from taktd.engines.backends.cuda.driver import CudaCallError

# The default stream would make this one wait, and cannot be captured.
_STREAM_NON_BLOCKING = 1


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except pycuda.Error as cause:
        raise CudaCallError(str(cause)) from cause


class PyCudaDevice(Device):
    """A device that is driven through PyCUDA."""

    @_translated()
    def __init__(self, index: int = 0) -> None:
        pycuda.init()
        # TensorRT uses the primary context. make_context would make another.
        self._context = pycuda.Device(index).retain_primary_context()
        self._context.push()
        try:
            self._stream = pycuda.Stream(_STREAM_NON_BLOCKING)
            self._done = pycuda.Event(pycuda.event_flags.BLOCKING_SYNC | pycuda.event_flags.DISABLE_TIMING)
        except BaseException:
            self.close()
            raise
        self.stream_handle = int(self._stream.handle)
        self._allocations: dict[int, Any] = {}

    @_translated()
    def allocate(self, size_bytes: int) -> int:
        allocation = pycuda.mem_alloc(max(size_bytes, 1))
        self._allocations[int(allocation)] = allocation
        pycuda.memset_d8_async(int(allocation), 0, max(size_bytes, 1), self._stream)
        return int(allocation)

    @_translated()
    def free(self, address: int) -> None:
        self._allocations.pop(address).free()

    @_translated()
    def allocate_pinned(self, size_bytes: int) -> Array:
        buffer: Array = pycuda.pagelocked_empty((size_bytes,), np.uint8)
        return buffer

    @_translated()
    def free_pinned(self, buffer: Array) -> None:
        allocation: Any = buffer.base
        allocation.free()

    @_translated()
    def upload(self, address: int, pinned: Array) -> None:
        pycuda.memcpy_htod_async(address, pinned, self._stream)

    @_translated()
    def download(self, pinned: Array, address: int) -> None:
        pycuda.memcpy_dtoh_async(pinned, address, self._stream)

    @_translated()
    def copy(self, target: int, source: int, size_bytes: int) -> None:
        pycuda.memcpy_dtod_async(target, source, size_bytes, self._stream)

    @_translated()
    def wait(self) -> None:
        self._done.record(self._stream)
        self._done.synchronize()

    @_translated()
    def free_bytes(self) -> int:
        return int(pycuda.mem_get_info()[0])

    @_translated()
    def close(self) -> None:
        """PyCUDA aborts the process if a thread ends with a context pushed."""
        self._stream = self._done = None
        pycuda.Context.pop()
        self._context.detach()
