"""The device through cuda-bindings, which unlike PyCUDA installs without a compiler."""

import ctypes

import numpy as np

from taktd.engines.arrays import Array
from taktd.engines.backends.cuda.device import Device
from taktd.engines.backends.cuda.driver import bindings, checked


class DriverDevice(Device):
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
