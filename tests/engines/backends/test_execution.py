"""What a request asks of the GPU, and what happens when the GPU says no."""

import sys

import numpy as np
import pytest

from doubles.gpu import ADA, ORIN
from support import TOP, assert_lerobots_actions
from support.gpu import GPU_BACKENDS, PLAN_BACKENDS, loaded_on
from taktd.engines.errors import BackendError, BundleError, DeviceError, DeviceLostError, InputError, OutOfMemoryError

OUT_OF_RESOURCES = "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES"
# Resizing for each camera, the image encoder, the prefix, and ten steps with their integration.
STAGE_RUNS = 2 + 1 + 1 + 10 * 2


def calls_of_a_request(gpu, policy, observation, noise):
    policy.predict(observation, noise)
    gpu.calls.clear()
    assert_lerobots_actions(policy.predict(observation, noise, with_latents=False).actions)
    return dict(gpu.calls)


@pytest.mark.parametrize("has_pycuda", [True, False])
@pytest.mark.parametrize(("name", "device"), [("tensorrt", ORIN), ("tensorrt-rtx", ADA)])
def test_on_tensorrt_a_request_is_one_graph_and_one_sleeping_wait_with_or_without_pycuda(
    gpu, gpu_bundle, observation, noise, monkeypatch, name, device, has_pycuda
):
    gpu.set(**device)
    if not has_pycuda:
        monkeypatch.delitem(sys.modules, "taktd.engines.backends.cuda.pycuda_device", raising=False)
        for module in ("pycuda", "pycuda.driver"):
            monkeypatch.setitem(sys.modules, module, None)
    with loaded_on(name, gpu_bundle()) as loaded:
        assert calls_of_a_request(gpu, loaded.model, observation, noise) == {
            "graph_launch": 1,
            "replayed upload": 1,
            "replayed execute": STAGE_RUNS,
            "replayed copy": 2 + 10 * 2,
            "replayed download": 1,
            "wait": 1,
            **({"record": 1} if has_pycuda else {}),  # Only PyCUDA's device waits on an event.
        }
        assert loaded.model.executor.cuda_graphs == "on"


def test_on_onnx_runtime_each_stage_is_a_graph(gpu, gpu_bundle, observation, noise):
    with loaded_on("cuda", gpu_bundle()) as loaded:
        calls = calls_of_a_request(gpu, loaded.model, observation, noise)
    assert calls == {
        "upload": 1,
        "graph_launch": STAGE_RUNS,
        "execute": STAGE_RUNS,
        "copy": 22,
        "download": 1,
        "wait": 1,
    }


def test_frames_go_up_as_bytes_and_the_stages_share_their_scratch(gpu, gpu_bundle, observation):
    with loaded_on("tensorrt", gpu_bundle()) as loaded:
        (scratch,) = gpu.memory.values()
        assert scratch.size == max(each.graph.scratch_bytes for each in loaded.model.executor.stages)
        loaded.model.predict(observation | {TOP: np.zeros((480, 640, 3), np.uint8)})
        assert 480 * 640 * 3 < max(block.size for block in gpu.pinned.values()) < 1.05 * 480 * 640 * 3


@pytest.mark.parametrize(
    ("name", "call"),
    [
        *(("tensorrt", call) for call in ("begin_capture", "capture", "end_capture", "graph_instantiate")),
        *(("tensorrt-rtx", call) for call in ("capture", "capturable")),
        *(("cuda", call) for call in ("graph_session", "capture")),
    ],
)
def test_a_failed_capture_falls_back_to_plain_work_and_says_so(gpu, gpu_bundle, observation, noise, name, call):
    gpu.set(faults={call: ("CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED", 2 * (call == "capture"), 1)})
    with loaded_on(name, gpu_bundle()) as loaded:
        calls = calls_of_a_request(gpu, loaded.model, observation, noise)
        assert (calls["upload"], calls["execute"], calls["download"], calls["wait"]) == (1, STAGE_RUNS, 1, 1)
        assert loaded.model.executor.cuda_graphs.startswith("failed: ")


@pytest.mark.parametrize(
    ("name", "call"),
    [
        *(
            (name, call)
            for name in PLAN_BACKENDS
            for call in ("context", "set_input_shape", "set_tensor_address", "enqueue")
        ),
        *((name, call) for name in GPU_BACKENDS for call in ("allocate", "allocate_pinned", "copy")),
    ],
)
@pytest.mark.parametrize(
    ("code", "kind"), [(OUT_OF_RESOURCES, DeviceError), ("CUDA_ERROR_OUT_OF_MEMORY", OutOfMemoryError)]
)
def test_a_failure_is_typed_leaks_nothing_and_the_next_request_works(
    gpu, gpu_bundle, observation, noise, name, call, code, kind
):
    with loaded_on(name, gpu_bundle()) as loaded:
        gpu.set(faults={call: (code, 1, 1)})
        with pytest.raises(DeviceError) as raised:
            loaded.model.predict(observation, noise)
        assert raised.type is kind
        assert_lerobots_actions(loaded.model.predict(observation, noise).actions)


@pytest.mark.parametrize("name", GPU_BACKENDS)
def test_an_error_that_stays_is_told_from_one_that_passes(gpu, gpu_bundle, observation, name):
    with pytest.raises(DeviceLostError, match="only a new process"), loaded_on(name, gpu_bundle()) as loaded:
        loaded.model.predict(observation)
        gpu.set(faults={"wait": ("CUDA_ERROR_ILLEGAL_ADDRESS", 0, 1)})
        loaded.model.predict(observation)


def test_a_frame_beyond_the_engines_range_is_refused(gpu, gpu_bundle, observation):
    with loaded_on("tensorrt", gpu_bundle()) as loaded, pytest.raises(InputError, match="at most 11,184,810 pixels"):
        loaded.model.predict(observation | {TOP: np.zeros((3400, 3400, 3), np.uint8)})


@pytest.mark.parametrize("name", GPU_BACKENDS)
def test_a_device_that_cannot_be_opened_is_given_back(gpu, gpu_bundle, name):
    gpu.set(faults={"stream": ("CUDA_ERROR_OUT_OF_MEMORY", 0, 1)})
    with pytest.raises(BackendError, match="cannot open"), loaded_on(name, gpu_bundle()):
        pass


def test_an_input_that_onnx_runtime_would_freeze_on_the_cpu_is_refused(gpu, gpu_bundle):
    gpu.set(faults={"placement": ("any", 0, 1)})
    with (
        pytest.raises(BundleError, match="no CUDA kernel for what reads 'frame_pixels'"),
        loaded_on("cuda", gpu_bundle()),
    ):
        pass
