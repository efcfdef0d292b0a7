"""Checks of taktd's device code alone. They need no PyTorch. Each yields what it has found, a line at a time."""

import time
from contextlib import ExitStack, closing, contextmanager

import numpy as np

from taktd.engines.backends.cuda.device import allocate, pinned_like
from taktd.engines.backends.cuda.driver import CudaCallError, CudaGraph
from taktd.engines.backends.cuda.memory import BLOCK_BYTES
from taktd.engines.errors import OutOfMemoryError

_BYTE = np.dtype(np.uint8)
_ROUND_TRIP_BYTES = 2**20 + 3
# Few enough for the driver's queue, so that the time passes in the wait.
_COPIES_PER_WAIT = 200


class _RoundTrip:
    """From pinned memory to the GPU, to a second buffer there, and back."""

    def __init__(self, device, owned):
        self.device, self._rng = device, np.random.default_rng(0)
        self.first, self.second = (allocate(device, (_ROUND_TRIP_BYTES,), _BYTE, owned) for _ in range(2))
        self.sent, self.received = (pinned_like(device, self.first, owned) for _ in range(2))

    def enqueue(self):
        self.device.upload(self.first.address, self.sent)
        self.device.copy(self.second.address, self.first.address, self.first.size_bytes)
        self.device.download(self.received, self.second.address)

    def check(self, enqueue):
        self.sent[...] = expected = self._rng.integers(0, 256, _ROUND_TRIP_BYTES, np.uint8)
        enqueue()
        self.device.wait()
        np.testing.assert_array_equal(self.received, expected)


@contextmanager
def _round_trip(rig):
    with rig.device() as device, ExitStack() as owned:
        yield _RoundTrip(device, owned)


def copies(rig):
    """Buffers and pinned copies"""
    with _round_trip(rig) as trip:
        trip.received[...] = 1
        trip.device.download(trip.received, trip.second.address)
        trip.device.wait()
        assert not trip.received.any(), "a new buffer is not zeroed"
        trip.check(trip.enqueue)
        yield f"{_ROUND_TRIP_BYTES:,} bytes went up, across and down unchanged."
        try:
            with trip.device.guarded():
                trip.device.free(trip.device.allocate(2 * rig.gpu.memory_bytes))
        except OutOfMemoryError:
            trip.check(trip.enqueue)
            yield "Asking for twice the GPU's memory gave out_of_memory, and the device went on working."
        else:
            yield "The driver granted twice the GPU's memory, so out_of_memory was not tried."


def capture(rig):
    """A CUDA graph of copies"""
    with _round_trip(rig) as trip:
        trip.check(trip.enqueue)

        def fail():
            trip.enqueue()
            raise CudaCallError("on purpose")

        np.testing.assert_raises_regex(CudaCallError, "on purpose", CudaGraph, trip.device.stream_handle, fail)
        trip.check(trip.enqueue)
        yield "An abandoned capture left the stream usable."
        with closing(CudaGraph(trip.device.stream_handle, trip.enqueue)) as graph:
            for _ in range(3):
                trip.check(graph.launch)
        yield "Three replays each carried new bytes."


def wait(rig, block_bytes=BLOCK_BYTES, rounds=20):
    """The blocking wait"""
    with rig.device() as device, ExitStack() as owned:
        target, source = (allocate(device, (block_bytes,), _BYTE, owned) for _ in range(2))
        wall_s = cpu_s = 0.0
        for _ in range(rounds):
            for _ in range(_COPIES_PER_WAIT):
                device.copy(target.address, source.address, block_bytes)
            started_s, started_cpu_s = time.perf_counter(), time.thread_time()
            device.wait()
            cpu_s += time.thread_time() - started_cpu_s
            wall_s += time.perf_counter() - started_s
    yield (
        f"{rounds} waits took {1e3 * wall_s:.0f} ms, and {1e3 * cpu_s:.0f} ms of the thread's CPU time: "
        f"{cpu_s / wall_s:.0%}. A wait that spins takes nearly 100%. No limit is applied."
    )
