"""Which backend runs a bundle, and every way of saying no."""

import shutil
import sys

import pytest
from packaging.requirements import Requirement

from doubles.gpu import ADA, ORIN, THOR
from support import ROOT, edited_json
from support.gpu import TOY_MANIFEST, loaded_on, toy_bundle
from taktd.engines.backends import placement
from taktd.engines.backends.base import BackendOptions
from taktd.engines.backends.cuda import memory
from taktd.engines.backends.placement import Placement
from taktd.engines.backends.tensorrt.plan_cache import cache_folder, read_entry
from taktd.engines.convert.pipeline import convert
from taktd.engines.documents import tomllib
from taktd.engines.errors import BackendError, BundleError, FormatError, OutOfMemoryError
from taktd.engines.kinds.registry import open_bundle


def choose(folder, backend="auto", **options):
    return Placement([open_bundle(folder)], BackendOptions(backend, **options)).choices[0]


def test_auto_goes_down_the_list_and_says_why(gpu, gpu_bundle, monkeypatch):
    assert choose(gpu_bundle()).backend.name == "tensorrt"
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    second = choose(gpu_bundle())
    assert (second.backend.name, second.leaves_a_gpu_unused) == ("tensorrt-rtx", False)
    assert "not tensorrt, since cannot import tensorrt" in second.reason
    monkeypatch.setitem(sys.modules, "tensorrt_rtx", None)
    third = choose(gpu_bundle())
    assert (third.backend.name, third.leaves_a_gpu_unused) == ("cuda", False)
    assert "not tensorrt-rtx, since cannot import tensorrt_rtx" in third.reason
    gpu.set(providers="broken")
    last = choose(gpu_bundle())
    assert (last.backend.name, last.backend.emulates, last.leaves_a_gpu_unused) == ("cpu", False, True)
    assert "it gave CPUExecutionProvider in place of CUDAExecutionProvider" in last.reason
    with pytest.raises(BackendError, match=r"needs the GPU.*cannot import tensorrt.*--emulate"):
        choose(gpu_bundle("fp16"))


def test_each_bundle_gets_its_own_best(gpu, gpu_bundle, int8_bundle):
    both, cpu_only = Placement([open_bundle(gpu_bundle("int8")), open_bundle(int8_bundle)], BackendOptions()).choices
    assert (both.backend.name, cpu_only.backend.name, cpu_only.leaves_a_gpu_unused) == ("tensorrt", "cpu", True)


def test_without_a_gpu_only_what_has_no_cpu_variant_is_emulated(gpu_bundle):
    assert choose(gpu_bundle("int8")).summary == {
        "backend": "cpu",
        "device": "CPU",
        "device_id": "cpu",
        "precision": "int8",
        "emulated": False,
    }
    assert choose(gpu_bundle("int8"), emulate=True).summary["emulated"]
    assert str(choose(gpu_bundle("fp8"))) == "fp8, emulated on cpu (this machine shows no NVIDIA GPU)"


def test_a_gpu_whose_driver_is_broken_is_not_taken_for_no_gpu(gpu, gpu_bundle, monkeypatch):
    gpu.set(faults={"init": ("CUDA_ERROR_SYSTEM_DRIVER_MISMATCH", 0, 9)})
    monkeypatch.setattr(placement, "seems_to_have_a_gpu", lambda: True)
    assert choose(gpu_bundle()).leaves_a_gpu_unused
    with pytest.raises(BackendError, match="DRIVER_MISMATCH"):
        choose(gpu_bundle("fp16"))


@pytest.mark.parametrize(
    ("backend", "settings", "missing", "phrase"),
    [
        ("tensorrt", {}, "cuda.bindings.driver", r"cuda-bindings is not installed.*pip install"),
        ("tensorrt", {"driver": False}, None, "libcuda cannot be loaded. Install the driver"),
        ("tensorrt", {"faults": {"init": ("CUDA_ERROR_NO_DEVICE", 0, 1)}}, None, "NO_DEVICE.*taktd doctor"),
        ("tensorrt", {}, "tensorrt", "--system-site-packages"),
        ("tensorrt", {"tensorrt": "8.6.2"}, None, "8.6.2 is installed.*JetPack 6.1"),
        ("tensorrt", {"tensorrt": "12.0.0"}, None, "needs 10.3 to 11"),
        ("tensorrt", {"cuda": 12060, "faults": {"runtime": ("any", 0, 1)}}, None, "error: 35.*tensorrt-cu12"),
        ("tensorrt-rtx", {}, "tensorrt_rtx", r"pip install 'taktd\[rtx\]'"),
        ("tensorrt-rtx", {"tensorrt_rtx": "1.5.0.114"}, None, "1.5.0.114 is installed, and taktd needs 1.7"),
        ("tensorrt-rtx", {"tensorrt_rtx": "2.0.0.1"}, None, "needs 1.7 or a later 1.x"),
        ("tensorrt-rtx", ORIN, None, "does not run on a Jetson.*--backend tensorrt"),
        ("tensorrt-rtx", THOR, None, "does not run on a Jetson"),
        ("tensorrt-rtx", {"capability": [7, 5]}, None, "before Ampere"),
        ("tensorrt-rtx", {"name": "H100", "capability": [9, 0]}, None, r"does not support H100 \(sm_90\)"),
        ("tensorrt-rtx", {"faults": {"runtime": ("any", 0, 1)}}, None, "error: 35.*Update the driver"),
        ("cuda", {"providers": "cpu"}, None, "has no CUDA provider.*onnxruntime-gpu"),
        ("cuda", {"providers": "broken"}, None, r"gave CPUExecutionProvider.*taktd\[cuda\]"),
        ("cuda", {"faults": {"trial": ("any", 0, 1)}}, None, "NoKernelImage"),
    ],
)
def test_f22_a_named_backend_that_is_unusable_is_refused_with_the_fix(
    gpu, gpu_bundle, monkeypatch, backend, settings, missing, phrase
):
    gpu.set(**settings)
    if missing:
        monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(BackendError, match=f"the {backend} backend cannot be used.*{phrase}"):
        choose(gpu_bundle(), backend)


def test_a_jetson_without_the_dla_compiler_is_told_its_package(gpu, gpu_bundle, tmp_path, monkeypatch):
    gpu.set(**ORIN)
    cause = "libnvdla_compiler.so: cannot open shared object file: No such file or directory"
    (tmp_path / "tensorrt.py").write_text(f"raise ImportError({cause!r})")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "tensorrt")
    with pytest.raises(BackendError, match=f"{cause}.*sudo apt install nvidia-l4t-dla-compiler"):
        choose(gpu_bundle(), "tensorrt")


@pytest.mark.parametrize("backend", ["auto", "tensorrt"])
@pytest.mark.parametrize(
    ("device", "accepted"),
    [
        ({**ADA, "capability": [7, 5]}, ["fp16", "int8"]),
        (ORIN, ["fp16", "int8", "int4"]),
        (ADA, ["fp16", "int8", "int4", "fp8"]),
        ({**THOR, "tensorrt": "10.7.0"}, ["fp16", "int8", "int4", "fp8"]),
        (THOR, ["fp16", "int8", "int4", "fp8", "nvfp4"]),
    ],
)
def test_a_format_that_the_gpu_lacks_is_refused_and_never_emulated(gpu, gpu_bundle, backend, device, accepted):
    gpu.set(**device)
    for precision in ("fp16", "int8", "int4", "fp8", "nvfp4"):
        if precision in accepted:
            assert choose(gpu_bundle(precision), backend).backend.name == "tensorrt"
        else:
            with pytest.raises(FormatError, match=f"is {precision}, which needs"):
                choose(gpu_bundle(precision), backend)


def test_onnx_runtime_is_not_given_formats_that_it_would_only_imitate(gpu, gpu_bundle):
    with pytest.raises(BundleError, match=r"no variant for the cuda backend.*--precision fp16"):
        choose(gpu_bundle("int8"), "cuda")
    with pytest.raises(BackendError, match="--emulate runs on the CPU"):
        choose(gpu_bundle("int8"), "tensorrt", emulate=True)


@pytest.fixture
def weighing(tmp_path):
    def bundle(folder, stage_gb):
        copy = shutil.copytree(folder, tmp_path / f"copy-{len(list(tmp_path.iterdir()))}")
        with edited_json(copy / "manifest.json") as manifest:
            for variant in manifest["variants"]:
                for stage in variant["stages"]:
                    stage["weight_bytes"] = int(stage_gb * 1e9)
        return open_bundle(copy)

    return bundle


def test_models_that_fit_alone_may_not_fit_together(gpu, gpu_bundle, int8_bundle, weighing):
    gpu.set(memory_bytes=int(6e9))
    large, on_cpu = weighing(gpu_bundle(), 1), weighing(int8_bundle, 1)
    with Placement([large, on_cpu], BackendOptions()):
        pass
    with (
        pytest.raises(OutOfMemoryError, match=r"at least 8.13 GB.*6.00 GB"),
        Placement([large, large], BackendOptions()),
    ):
        pass
    assert gpu.calls["build"] == 0


def test_with_unified_memory_the_cpus_models_count_and_the_page_cache_does_not(
    gpu, gpu_bundle, int8_bundle, weighing, tmp_path, monkeypatch
):
    gpu.set(**ORIN, memory_bytes=int(1e9))
    monkeypatch.setattr(memory, "MEMINFO", tmp_path / "meminfo")
    memory.MEMINFO.write_text("MemTotal: 7800000 kB\nMemFree: 900000 kB\nMemAvailable: 6000000 kB\n")
    large, on_cpu = weighing(gpu_bundle(), 1), weighing(int8_bundle, 1)
    with Placement([large], BackendOptions()):
        pass
    with (
        pytest.raises(OutOfMemoryError, match=r"9.13 GB.*6.14 GB.*shares with"),
        Placement([large, on_cpu], BackendOptions()),
    ):
        pass


def test_tensorrt_rtx_refuses_an_imported_plan_and_auto_does_not_offer_it_one(gpu, tmp_path, monkeypatch):
    with loaded_on("tensorrt", toy_bundle(tmp_path / "source")):
        plans = (bytes(read_entry(path)) for path in cache_folder().glob("*.plan"))
        (tmp_path / "toy.plan").write_bytes(next(plan for plan in plans if b"MatMul" in plan))
    (tmp_path / "toy.toml").write_text(TOY_MANIFEST.replace("toy.onnx", "toy.plan"))
    folder = convert(tmp_path / "toy.toml", tmp_path / "bundle")[0].folder
    with pytest.raises(
        BundleError, match=r"tensorrt-rtx backend cannot load. Use --backend tensorrt, or convert.*ONNX"
    ):
        choose(folder, "tensorrt-rtx")
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    with pytest.raises(BackendError, match="not tensorrt-rtx, since the bundle has no variant for it"):
        choose(folder)


@pytest.mark.parametrize("extra", ["tensorrt", "rtx"])
def test_only_the_pycuda_extra_brings_what_needs_a_compiler(extra):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    names = {key: {Requirement(line).name for line in extras[key]} for key in (extra, "pycuda")}
    assert names[extra] & {"cuda-bindings", "pycuda"} == {"cuda-bindings"}
    assert names["pycuda"] == {"pycuda"}
