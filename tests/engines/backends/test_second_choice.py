"""What `auto` does after a backend has failed to build a bundle or to verify it."""

import pytest

from support.gpu import toy_bundle
from taktd.engines.backends.base import BackendOptions
from taktd.engines.backends.placement import Placement
from taktd.engines.backends.tensorrt.plan_cache import cache_folder
from taktd.engines.builtin import SIM_SEGMENTER
from taktd.engines.errors import BackendError, BundleError, DeviceError, DeviceLostError, OutOfMemoryError
from taktd.engines.kinds.registry import open_bundle
from taktd.engines.verify.loaded import load_bundle

ALWAYS = ("CUDA_ERROR_INVALID_VALUE", 0, 999)
# A miscompiled plan multiplies its results by the fault's code.
TOO_LARGE = (1.2, 0, 999)


@pytest.fixture
def toy(tmp_path):
    return toy_bundle(tmp_path / "toy")


def proved(folder, backend="auto", device=None, **options):
    def prove(choice):
        load_bundle(choice.bundle, choice.backend).self_test()
        return choice

    return Placement([open_bundle(folder)], BackendOptions(backend, **options), [device]).run(prove)


@pytest.mark.parametrize(
    ("faults", "chosen", "phrase"),
    [
        ({"tensorrt build": ALWAYS}, "tensorrt-rtx", "TensorRT could not build"),
        ({"tensorrt miscompile": TOO_LARGE}, "tensorrt-rtx", "fails verification"),
        ({"enqueue": ("CUDA_ERROR_INVALID_VALUE", 0, 1)}, "tensorrt-rtx", "TensorRT could not run"),
        ({"parse": ALWAYS}, "cuda", "cannot read"),
        ({"tensorrt build": ALWAYS, "tensorrt_rtx miscompile": TOO_LARGE}, "cuda", "fails verification"),
        ({"build": ALWAYS, "placement": ALWAYS}, "cpu", "no CUDA kernel"),
    ],
)
def test_auto_goes_on_and_says_why(gpu, gpu_bundle, caplog, faults, chosen, phrase):
    gpu.set(faults=faults)
    choice = proved(gpu_bundle())
    assert (choice.backend.name, choice.leaves_a_gpu_unused) == (chosen, chosen == "cpu")
    assert choice.reason.startswith("not tensorrt, since it failed: ") and phrase in choice.reason
    assert f"failed, so {chosen} is tried" in caplog.text


def test_a_segmenter_goes_on_too(gpu):
    gpu.set(faults={"tensorrt miscompile": (-1, 0, 999)})  # Larger logits would give the same masks.
    assert "fails verification" in proved(SIM_SEGMENTER).failures["tensorrt"]


@pytest.mark.parametrize("name", ["tensorrt", "tensorrt-rtx"])
def test_a_named_backend_never_goes_on_but_drops_its_wrong_plans(gpu, toy, name):
    gpu.set(faults={f"{name.replace('-', '_')} miscompile": TOO_LARGE})
    with pytest.raises(BundleError, match="fails verification"):
        proved(toy, name)
    assert list(cache_folder().iterdir()) == []
    gpu.set(faults={"build": ALWAYS})
    with pytest.raises(DeviceError, match="could not build"):
        proved(toy, name)
    gpu.set(faults={})
    assert proved(toy, name).backend.name == name


def test_only_the_plans_that_failed_are_dropped_and_the_next_start_tries_again(gpu, toy, gpu_bundle):
    proved(gpu_bundle())
    gpu.set(faults={"tensorrt miscompile": TOO_LARGE})
    assert proved(toy).backend.name == "tensorrt-rtx"
    gpu.set(faults={})
    gpu.calls.clear()
    assert (proved(toy, "tensorrt-rtx").failures, proved(gpu_bundle()).failures, gpu.calls["build"]) == ({}, {}, 0)
    assert proved(toy).backend.name == "tensorrt"


@pytest.mark.parametrize(
    ("code", "kind"), [("CUDA_ERROR_OUT_OF_MEMORY", OutOfMemoryError), ("CUDA_ERROR_ILLEGAL_ADDRESS", DeviceLostError)]
)
def test_a_fault_of_the_machine_is_no_reason_to_go_on(gpu, toy, code, kind):
    gpu.set(faults={"enqueue": (code, 0, 1)})
    with pytest.raises(kind):
        proved(toy)
    assert gpu.calls["tensorrt_rtx build"] == 0


@pytest.mark.parametrize(
    ("precision", "options", "phrase"),
    [
        ("fp8", {}, "needs the GPU"),
        ("int8", {"device": "gpu0"}, "is assigned to gpu0"),
        ("fp32", {"must_keep_plans": True}, "no engines can be built"),
    ],
)
def test_where_the_cpu_will_not_do_every_failure_is_named(gpu, gpu_bundle, precision, options, phrase):
    gpu.set(faults={"build": ALWAYS})
    with pytest.raises(BackendError, match=f"{phrase}.*TensorRT could not build.*TensorRT-RTX could not build"):
        proved(gpu_bundle(precision), **options)
