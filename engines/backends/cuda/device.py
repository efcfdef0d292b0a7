"""A CUDA context with one stream and tensors at fixed places, which all belong to the thread that opened them."""

import ctypes
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from taktd.engines.arrays import Array
from taktd.engines.backends.cuda.driver import CudaCallError, bindings, checked
from taktd.engines.errors import DeviceError, DeviceLostError, OutOfMemoryError

FixedShape = tuple[int, ...]


class Device(ABC):
    """A CUDA context and its stream, on which copies are queued. Every method may raise CudaCallError."""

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


class DriverDevice(Device):
    """A device that is driven through cuda-bindings."""

    def __init__(self, index: int = 0) -> None:
        self._cuda = cuda = bindings()
        checked(cuda.cuInit(0), "cuInit")
        self._device = checked(cuda.cuDeviceGet(index), "cuDeviceGet")
        # ONNX Runtime synchronises the stream itself, which spins unless the context says otherwise.
        sleeping = int(cuda.CUctx_flags.CU_CTX_SCHED_BLOCKING_SYNC)
        checked(cuda.cuDevicePrimaryCtxSetFlags(self._device, sleeping), "cuDevicePrimaryCtxSetFlags")
        context = checked(cuda.cuDevicePrimaryCtxRetain(self._device), "cuDevicePrimaryCtxRetain")
        checked(cuda.cuCtxPushCurrent(context), "cuCtxPushCurrent")
        try:
            flags = int(cuda.CUstream_flags.CU_STREAM_NON_BLOCKING)
            self._stream = checked(cuda.cuStreamCreate(flags), "cuStreamCreate")
        except BaseException:
            self._release()
            raise
        self.stream_handle = int(self._stream)

    def allocate(self, size_bytes: int) -> int:
        address = int(checked(self._cuda.cuMemAlloc(max(size_bytes, 1)), "cuMemAlloc"))
        checked(self._cuda.cuMemsetD8Async(address, 0, max(size_bytes, 1), self._stream), "cuMemsetD8Async")
        return address

    def free(self, address: int) -> None:
        checked(self._cuda.cuMemFree(address), "cuMemFree")

    def allocate_pinned(self, size_bytes: int) -> Array:
        address = int(checked(self._cuda.cuMemAllocHost(size_bytes), "cuMemAllocHost"))
        return np.ctypeslib.as_array((ctypes.c_uint8 * size_bytes).from_address(address))

    def free_pinned(self, buffer: Array) -> None:
        checked(self._cuda.cuMemFreeHost(buffer.ctypes.data), "cuMemFreeHost")

    def upload(self, address: int, pinned: Array) -> None:
        checked(self._cuda.cuMemcpyHtoDAsync(address, pinned.ctypes.data, pinned.nbytes, self._stream), "the upload")

    def download(self, pinned: Array, address: int) -> None:
        checked(self._cuda.cuMemcpyDtoHAsync(pinned.ctypes.data, address, pinned.nbytes, self._stream), "the download")

    def copy(self, target: int, source: int, size_bytes: int) -> None:
        checked(self._cuda.cuMemcpyDtoDAsync(target, source, size_bytes, self._stream), "cuMemcpyDtoDAsync")

    def wait(self) -> None:
        checked(self._cuda.cuStreamSynchronize(self._stream), "cuStreamSynchronize")

    def free_bytes(self) -> int:
        return int(checked(self._cuda.cuMemGetInfo(), "cuMemGetInfo")[0])

    def close(self) -> None:
        checked(self._cuda.cuStreamDestroy(self._stream), "cuStreamDestroy")
        self._release()

    def _release(self) -> None:
        checked(self._cuda.cuCtxPopCurrent(), "cuCtxPopCurrent")
        checked(self._cuda.cuDevicePrimaryCtxRelease(self._device), "cuDevicePrimaryCtxRelease")


@dataclass(frozen=True)
class Slot:
    """A tensor's fixed place in a GPU's memory."""

    address: int
    shape: FixedShape
    dtype: np.dtype[Any]

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def allocate(device: Device, shape: FixedShape, dtype: np.dtype[Any], owner: ExitStack) -> Slot:
    slot = Slot(device.allocate(math.prod(shape) * dtype.itemsize), shape, dtype)
    owner.callback(device.free, slot.address)
    return slot


def pinned_like(device: Device, slot: Slot, owner: ExitStack) -> Array:
    buffer = device.allocate_pinned(slot.size_bytes)
    owner.callback(device.free_pinned, buffer)
    return np.ndarray(slot.shape, slot.dtype, buffer)
