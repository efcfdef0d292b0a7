"""A plan is built once, and never used for anything but what it was built from and for."""

import os
import signal
from contextlib import closing

import pytest

from doubles.gpu import ADA, ORIN
from support.gpu import PLAN_BACKENDS, TOY_OBSERVATION, loaded_on, toy_bundle
from taktd.engines.backends.base import select_backend
from taktd.engines.backends.cuda import memory
from taktd.engines.backends.tensorrt.plan_cache import cache_folder
from taktd.engines.errors import BackendError, BundleError, DeviceError, OutOfMemoryError
from taktd.engines.kinds.registry import open_bundle
from taktd.engines.progress import Activity, Progress, ProgressEvent
from taktd.engines.verify.loaded import load_bundle

# Resize, the two adapters, the model and the integrator.
STAGES = 5


@pytest.fixture
def builds(gpu, tmp_path):
    folder = toy_bundle(tmp_path / "toy")

    def start(name="tensorrt", **options):
        gpu.calls.clear()
        with loaded_on(name, folder, **options) as loaded:
            assert loaded.model.predict(TOY_OBSERVATION).actions.tolist() == [[1, 1]]
        return gpu.calls["build"]

    return start


def test_the_second_start_builds_nothing_and_builds_share_their_timings(gpu, builds):
    assert builds() == STAGES
    assert gpu.calls["builds with earlier timings"] == STAGES - 1
    assert builds() == 0


@pytest.mark.parametrize("change", [{"tensorrt": "10.3.0"}, {"name": ADA["name"]}, {"capability": [8, 9]}])
def test_f6_another_gpu_or_tensorrt_gets_plans_of_its_own(gpu, builds, change):
    original = {key: gpu[key] for key in change}
    builds()
    gpu.set(**change)
    assert (builds(), gpu.calls["deserialize"]) == (STAGES, STAGES)
    gpu.set(**original)
    assert builds() == 0


def test_tensorrt_rtx_keeps_plans_of_its_own_and_the_kernels_that_it_compiled(gpu, builds):
    builds("tensorrt")
    assert (builds("tensorrt-rtx"), gpu.calls["compile"]) == (STAGES, STAGES)
    assert (builds("tensorrt-rtx"), gpu.calls["compile"]) == (0, 0)
    assert builds("tensorrt") == 0


def test_the_kernels_are_on_disk_before_the_model_is_closed(gpu, tmp_path):
    with loaded_on("tensorrt-rtx", toy_bundle(tmp_path / "toy")) as model:
        model.self_test()
        assert len(list(cache_folder().glob("*.kernels"))) == STAGES


def test_kernels_from_a_newer_driver_are_compiled_again_once(gpu, builds):
    gpu.set(cuda=13020)
    builds("tensorrt-rtx")
    gpu.set(cuda=13000)
    assert (builds("tensorrt-rtx"), gpu.calls["compile"]) == (0, STAGES)
    assert (builds("tensorrt-rtx"), gpu.calls["compile"]) == (0, 0)


@pytest.mark.parametrize(
    ("cause", "kind", "phrase", "rebuilt"),
    [
        ("OLD_CUDA_DRIVER", DeviceError, "OLD_CUDA_DRIVER. Update the driver", 1),
        ("INSUFFICIENT_GPU_MEMORY", OutOfMemoryError, "Stop its other programs", 0),
    ],
)
def test_tensorrt_rtx_says_why_a_plan_does_not_load(gpu, builds, cause, kind, phrase, rebuilt):
    gpu.set(faults={"validity": (cause, 0, 2)})
    with pytest.raises(kind, match=phrase):
        builds("tensorrt-rtx")
    assert gpu.calls["build"] == STAGES + rebuilt


@pytest.mark.parametrize("name", PLAN_BACKENDS)
def test_every_stage_is_built_before_any_is_loaded(gpu, builds, name):
    assert (builds(name), gpu.calls["builds beside a loaded engine"]) == (STAGES, 0)


@pytest.mark.parametrize(
    ("device", "available_kib", "limit_gib"),
    # Of 8 GiB, TensorRT would take three quarters on a Jetson, and all on a desktop.
    [(ORIN, 3_000_000, 2), (ORIN, 4 * 2**20, 4), (ORIN, 7_000_000, 6), (ADA, 3_000_000, 8)],
)
def test_on_a_jetson_a_build_keeps_to_the_available_memory(
    gpu, builds, tmp_path, monkeypatch, device, available_kib, limit_gib
):
    gpu.set(**device)
    monkeypatch.setattr(memory, "MEMINFO", tmp_path / "meminfo")
    memory.MEMINFO.write_text(f"MemTotal: 8388608 kB\nMemFree: 900000 kB\nMemAvailable: {available_kib} kB\n")
    assert builds() == gpu.calls[f"builds within {limit_gib * 2**30} bytes"] == STAGES


def test_a_build_that_fails_within_such_a_limit_names_it(gpu, builds, tmp_path, monkeypatch):
    gpu.set(**ORIN, faults={"build": ("CUDA_ERROR_INVALID_VALUE", 0, 1)})
    monkeypatch.setattr(memory, "MEMINFO", tmp_path / "meminfo")
    memory.MEMINFO.write_text("MemAvailable: 3000000 kB\n")
    with pytest.raises(DeviceError, match=r"held to 2.15 GB, since 3.07 GB is available"):
        builds()


@pytest.mark.parametrize("name", PLAN_BACKENDS)
@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: b"", lambda data: b"x" + data[1:]])
def test_a_damaged_entry_never_reaches_tensorrt(gpu, builds, damage, name):
    builds(name)
    for path in cache_folder().iterdir():
        path.write_bytes(damage(path.read_bytes()))
    assert (builds(name), gpu.calls["deserialize"]) == (STAGES, STAGES)


def test_a_whole_plan_that_tensorrt_refuses_is_built_again(gpu, builds):
    builds()
    gpu.set(faults={"deserialize": ("CUDA_ERROR_INVALID_VALUE", 0, 1)})
    assert builds() == 1


@pytest.mark.parametrize("name", PLAN_BACKENDS)
def test_a_write_that_fails_leaves_no_entry(builds, monkeypatch, caplog, name):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    assert builds(name) == STAGES
    assert list(cache_folder().iterdir()) == []
    assert "No space left on device. Set TAKTD_CACHE_DIR" in caplog.text
    with pytest.raises(BackendError, match="No space left"):
        builds(name, must_keep_plans=True)


@pytest.mark.parametrize(
    ("call", "kind", "phrase"), [("parse", BundleError, "an injected fault"), ("build", DeviceError, "could not build")]
)
def test_a_failed_build_gives_tensorrts_reason(gpu, builds, call, kind, phrase):
    gpu.set(faults={call: ("CUDA_ERROR_INVALID_VALUE", 1, 1)})
    with pytest.raises(kind, match=phrase):
        builds()
    assert builds() == STAGES - 1


def test_progress_is_shown_and_an_interrupt_ends_the_build(gpu, tmp_path):
    steps = []

    def progress(event):
        steps.append(event)
        if len(steps) == 2:
            raise KeyboardInterrupt

    with closing(select_backend("tensorrt")) as backend, pytest.raises(KeyboardInterrupt):
        load_bundle(open_bundle(toy_bundle(tmp_path / "toy")), backend, Progress(progress))
    assert steps[1] == ProgressEvent("Building resize: Computing profile costs, 1 of 2", Activity.BUILDING_ENGINE)
    assert not cache_folder().exists()


def test_ctrl_c_inside_tensorrts_callback_ends_the_build(gpu, builds):
    gpu.set(faults={"signal": (signal.SIGINT, 0, 1)})
    with pytest.raises(KeyboardInterrupt):
        builds()
    assert (gpu.calls["build"], signal.getsignal(signal.SIGINT)) == (1, signal.default_int_handler)


def test_the_cache_is_where_systemd_or_the_user_says(monkeypatch):
    for name, expected in (("XDG_CACHE_HOME", "/x/taktd"), ("CACHE_DIRECTORY", "/x"), ("TAKTD_CACHE_DIR", "/x")):
        for other in ("XDG_CACHE_HOME", "CACHE_DIRECTORY", "TAKTD_CACHE_DIR"):
            monkeypatch.setenv(other, "/x" if other == name else "")
        assert str(cache_folder()) == expected
