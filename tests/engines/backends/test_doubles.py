"""The doubles catch each misuse that they are there for."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from doubles import cuda_bindings as cuda
from doubles import pycuda
from doubles import tensorrt as trt
from doubles.gpu import Misuse
from support.gpu import toy_onnx


class Silent(trt.ILogger):
    def log(self, severity, msg):
        pass


@pytest.fixture
def toy(gpu, tmp_path):
    """y = 2x by hand, up to the point of running it."""
    pycuda.init()
    pycuda.Device(0).retain_primary_context().push()
    builder, runtime = trt.Builder(Silent()), trt.Runtime(Silent())
    network, config = builder.create_network(1), builder.create_builder_config()
    assert trt.OnnxParser(network, Silent()).parse_from_file(str(toy_onnx(tmp_path, gain=2)))
    config.clear_flag(trt.BuilderFlag.TF32)
    assert config.set_timing_cache(timings := config.create_timing_cache(b""), False) and timings
    engine = runtime.deserialize_cuda_engine(builder.build_serialized_network(network, config))
    context, stream = engine.create_execution_context(trt.ExecutionContextAllocationStrategy.STATIC), pycuda.Stream(1)
    buffers = {name: pycuda.mem_alloc(256) for name in ("image", "state", "actions")}
    host = pycuda.pagelocked_empty((32,), np.float32)
    host[:] = 1

    def enqueue(names=buffers):
        assert all(context.set_tensor_address(name, int(buffers[name])) for name in names)
        pycuda.memcpy_htod_async(int(buffers["state"]), host, stream)
        context.execute_async_v3(stream.handle)

    yield SimpleNamespace(**locals())
    gpu.reset()


def test_it_computes_and_a_read_before_the_wait_gets_nothing(toy):
    result = pycuda.pagelocked_empty((32,), np.float32)
    toy.enqueue()
    pycuda.memcpy_dtoh_async(result, int(toy.buffers["actions"]), toy.stream)
    assert np.isnan(result).all()
    toy.stream.synchronize()
    assert (result == 2).all()


def capture(toy):
    cuda.cuStreamBeginCapture(toy.stream.handle, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)


def elsewhere(toy):
    with ThreadPoolExecutor(1) as other:
        other.submit(toy.enqueue).result()


MISUSES = {
    "in the wrong thread": elsewhere,
    "without a current context": lambda toy: (pycuda.Context.pop(), toy.enqueue()),
    "no address": lambda toy: toy.enqueue(["image", "state"]),
    "are freed": lambda toy: (toy.buffers["actions"].free(), toy.enqueue(), toy.stream.synchronize()),
    "freed while work is queued": lambda toy: (toy.enqueue(), toy.buffers["state"].free()),
    "written before its upload": lambda toy: (toy.enqueue(), toy.host.fill(3), toy.stream.synchronize()),
    "not pinned": lambda toy: pycuda.memcpy_htod_async(int(toy.buffers["state"]), np.ones(2), toy.stream),
    "synchronisation during a capture": lambda toy: (capture(toy), toy.stream.synchronize()),
    "captured before it has run": lambda toy: (capture(toy), toy.enqueue()),
    "default stream": lambda toy: toy.context.execute_async_v3(0),
    "execute_async_v3 returned False": lambda toy: (
        toy.gpu.set(faults={"enqueue": ("CUDA_ERROR_INVALID_VALUE", 0, 1)}),
        toy.enqueue(),
        pycuda.memcpy_dtoh_async(toy.host, int(toy.buffers["actions"]), toy.stream),
    ),
    "set_tensor_address returned False": lambda toy: (
        toy.gpu.set(faults={"set_tensor_address": ("CUDA_ERROR_INVALID_VALUE", 0, 1)}),
        toy.context.set_tensor_address("state", int(toy.buffers["state"])),
        toy.enqueue(),
    ),
    "has no attribute": lambda toy: setattr(toy.config, "max_workspace_size", 1),
}


@pytest.mark.parametrize("phrase", MISUSES)
def test_each_misuse_is_caught(toy, phrase):
    with pytest.raises(Misuse, match=phrase):
        MISUSES[phrase](toy)
    assert phrase in toy.gpu.problems()[0]
