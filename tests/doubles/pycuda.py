"""pycuda.driver: failures are exceptions that carry only text."""

import enum
from contextlib import contextmanager

import numpy as np

from doubles.gpu import GPU, CudaFailure, Strict


class Error(Exception):
    pass


class LogicError(Error):
    pass


class MemoryError(Error):
    pass


class event_flags(enum.IntEnum):
    BLOCKING_SYNC = 1
    DISABLE_TIMING = 2


@contextmanager
def _routine(name):
    try:
        yield
    except CudaFailure as failure:
        text = failure.code.removeprefix("CUDA_ERROR_").replace("_", " ").lower()
        raise (MemoryError if text == "out of memory" else LogicError)(f"{name} failed: {text}") from None


def _stream(stream):
    if not isinstance(stream, Stream):
        GPU.misuse("PyCUDA takes only its own Stream")
    return GPU.stream(stream.handle)


def init(flags=0):
    GPU.initialised = True


class Context(Strict):
    def __init__(self, ordinal):
        self._ordinal = ordinal

    def push(self):
        GPU.push(self._ordinal)

    @staticmethod
    @_routine("cuCtxPopCurrent")
    def pop():
        GPU.pop()

    def detach(self):
        GPU.calls["release"] += 1


class Device(Strict):
    def __init__(self, ordinal):
        if not GPU.initialised:
            GPU.misuse("a Device before init()")
        self._ordinal = ordinal

    def retain_primary_context(self):
        return Context(self._ordinal)


class Stream(Strict):
    handle = None

    @_routine("cuStreamCreate")
    def __init__(self, flags=0):
        self.handle = GPU.new_stream(flags)

    @_routine("cuStreamSynchronize")
    def synchronize(self):
        GPU.stream(self.handle).wait(sleeping=False)


class Event(Strict):
    def __init__(self, flags=0):
        GPU.require_context("an Event")
        self._flags, self._stream = flags, None

    @_routine("cuEventRecord")
    def record(self, stream=None):
        GPU.enter("record")
        self._stream = _stream(stream)

    @_routine("cuEventSynchronize")
    def synchronize(self):
        if self._stream is None:
            GPU.misuse("a wait for an event that was not recorded again")
        stream, self._stream = self._stream, None
        stream.wait(sleeping=bool(self._flags & event_flags.BLOCKING_SYNC))


class DeviceAllocation(Strict):
    def __init__(self, address):
        self._address = address

    def __int__(self):
        return self._address

    @_routine("cuMemFree")
    def free(self):
        GPU.free(GPU.memory, self._address)


class PagelockedHostAllocation(Strict):
    def __init__(self, block):
        self._block = block

    @property
    def __array_interface__(self):
        return self._block.__array_interface__

    @_routine("cuMemFreeHost")
    def free(self):
        GPU.free(GPU.pinned, self._block.ctypes.data)


@_routine("cuMemAlloc")
def mem_alloc(bytes):
    return DeviceAllocation(GPU.allocate(bytes))


@_routine("cuMemGetInfo")
def mem_get_info():
    return GPU.free_bytes(), GPU["memory_bytes"]


@_routine("cuMemHostAlloc")
def pagelocked_empty(shape, dtype):
    block = GPU.allocate_pinned(int(np.prod(shape)) * np.dtype(dtype).itemsize)
    return np.asarray(PagelockedHostAllocation(block.view(dtype).reshape(shape)))


@_routine("cuMemsetD8Async")
def memset_d8_async(dest, data, size, stream=None):
    _stream(stream).fill(dest, data, size)


@_routine("cuMemcpyHtoDAsync")
def memcpy_htod_async(dest, src, stream=None):
    _stream(stream).upload(dest, src.ctypes.data, src.nbytes)


@_routine("cuMemcpyDtoHAsync")
def memcpy_dtoh_async(dest, src, stream=None):
    _stream(stream).download(dest.ctypes.data, src, dest.nbytes)


@_routine("cuMemcpyDtoDAsync")
def memcpy_dtod_async(dest, src, size, stream=None):
    _stream(stream).copy(dest, src, size)
