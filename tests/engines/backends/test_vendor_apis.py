"""The backends use nothing that the doubles lack, and the doubles have nothing that the real libraries lack."""

import ast
import enum
import functools
import inspect
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import onnxruntime
import pytest

from doubles import cuda_bindings, onnxruntime_cuda, pycuda, tensorrt, tensorrt_rtx
from support import ROOT

VENDORS = Path(os.environ.get("TAKTD_VENDOR_APIS", Path(sys.prefix, "vendor-apis")))
# What the backends call each kind of object.
_OBJECTS = {
    "builder": [tensorrt.Builder],
    "network": [tensorrt.INetworkDefinition],
    "parser": [tensorrt.OnnxParser],
    "config": [tensorrt.IBuilderConfig],
    "timings": [tensorrt.ITimingCache],
    "profile": [tensorrt.IOptimizationProfile],
    "runtime": [tensorrt.Runtime],
    "context": [tensorrt.IExecutionContext, pycuda.Context],
    "stream": [pycuda.Stream],
    "done": [pycuda.Event],
}
_RTX_OBJECTS = {
    "builder": [tensorrt_rtx.Builder],
    "network": [tensorrt_rtx.INetworkDefinition],
    "parser": [tensorrt_rtx.OnnxParser],
    "config": [tensorrt_rtx.IBuilderConfig],
    "profile": [tensorrt_rtx.IOptimizationProfile],
    "runtime": [tensorrt_rtx.Runtime],
    "runtime_config": [tensorrt_rtx.IRuntimeConfig],
    "kernels": [tensorrt_rtx.IRuntimeCache],
    "context": [tensorrt_rtx.IExecutionContext],
}
_CONSTRUCTORS = {
    "Builder.__init__": ["logger"],
    "Runtime.__init__": ["logger"],
    "OnnxParser.__init__": ["network", "logger"],
}


def vendor(name):
    if not (VENDORS / name).exists():
        missing = f"{VENDORS / name} is missing; `make test` fetches it on x86-64 Linux"
        (pytest.fail if os.environ.get("TAKTD_TESTS_NEED_VENDOR_APIS") else pytest.skip)(missing)
    return VENDORS / name


def surface(owner, module=None, prefix=""):
    """Every public name of a double, with its parameters if it is a function and its number if it has a fixed one."""
    module = module or owner.__name__
    if isinstance(owner, enum.EnumMeta):
        return {prefix + member.name: int(member) if isinstance(member, int) else None for member in owner}
    names = {}
    for name, member in vars(owner).items():
        member = getattr(member, "__func__", member)
        if name.startswith("_") or inspect.ismodule(member) or name == "GPU":
            continue
        if inspect.isclass(member):
            if member.__module__ == module:
                names |= {prefix + name: None} | surface(member, module, f"{prefix}{name}.")
        elif not inspect.isfunction(member):
            names[prefix + name] = None
        elif member.__module__ == module:
            names[prefix + name] = [key for key in inspect.signature(member).parameters if key != "self"]
    return names


def real_surface(folder, module, names):
    script = ROOT / "tools/hardware/vendor_apis.py"
    environment = os.environ | {"PYTHONPATH": str(folder), "LD_LIBRARY_PATH": str(VENDORS / "lib")}
    command = [sys.executable, script, "describe", module, *names]
    return json.loads(subprocess.run(command, env=environment, capture_output=True, check=True).stdout)


@pytest.mark.parametrize(
    ("trt", "objects", "skipped"),
    [(tensorrt, _OBJECTS, ("rtx",)), (tensorrt_rtx, _RTX_OBJECTS, ("trt", "pycuda"))],
    ids=["tensorrt", "tensorrt-rtx"],
)
def test_the_backends_name_nothing_that_the_doubles_lack(trt, objects, skipped):
    modules, checked = {"trt": trt, "pycuda": pycuda, "cuda": cuda_bindings}, 0
    for path in (path for name in ("cuda", "tensorrt") for path in (ROOT / "engines/backends" / name).glob("*.py")):
        for node in () if path.stem.startswith(skipped) else ast.walk(ast.parse(path.read_text())):
            chain = (
                re.fullmatch(r"(?:self\._)?(\w+)\.([\w.]+)", ast.unparse(node))
                if isinstance(node, ast.Attribute)
                else None
            )
            if chain and chain[1] in modules and chain[2] != "driver":
                functools.reduce(getattr, chain[2].split("."), modules[chain[1]])
                checked += 1
            elif chain and chain[1] in objects and path.stem.startswith(("trt", "rtx", "pycuda")):
                assert any(hasattr(kind, chain[2]) for kind in objects[chain[1]]), f"{path.name}: {chain[0]}"
                checked += 1
    assert checked > 100


@pytest.mark.parametrize(("version", "strongly_typed"), [("10.3", 1), ("11", 0)])
def test_tensorrts_double_matches_the_real_bindings(gpu, version, strongly_typed):
    ours = surface(tensorrt)
    real = real_surface(vendor(f"tensorrt-{version}"), "tensorrt_bindings", [*ours, *_CONSTRUCTORS, "__version__"])
    assert len(ours) > 80
    assert real["__version__"]["text"].startswith(version)
    for name, parameters in (ours | _CONSTRUCTORS).items():
        assert real[name] is not None, name
        if isinstance(parameters, list):
            assert parameters in real[name]["calls"], name
    gpu.set(tensorrt=real["__version__"]["text"])
    flag = "NetworkDefinitionCreationFlag.STRONGLY_TYPED"
    assert real[flag]["number"] == int(tensorrt.NetworkDefinitionCreationFlag.STRONGLY_TYPED) == strongly_typed


def test_tensorrt_rtxs_double_matches_the_real_bindings():
    real_rtx = pytest.importorskip("tensorrt_rtx")
    # All that it has from TensorRT's double too, but for the timing cache, which it refuses.
    inherited = {
        name: detail
        for name, detail in surface(tensorrt).items()
        if hasattr(tensorrt_rtx, name.partition(".")[0]) and "timing_cache" not in name
    }
    ours = inherited | surface(tensorrt_rtx) | _CONSTRUCTORS
    real = real_surface(Path(real_rtx.__file__).parents[1], "tensorrt_rtx", ours)
    assert len(ours) > 110
    for name, detail in ours.items():
        assert real[name] is not None, name
        if isinstance(detail, list):
            assert detail in real[name]["calls"], name
        elif detail is not None:
            assert detail == real[name]["number"], name


@pytest.mark.parametrize("version", [12, 13])
def test_the_drivers_double_matches_cuda_bindings(version):
    ours = surface(cuda_bindings)
    real = real_surface(vendor(f"cuda-bindings-{version}"), "cuda.bindings.driver", ours)
    assert len(ours) > 45
    for name, detail in ours.items():
        assert real[name] is not None, name
        if isinstance(detail, list):
            assert detail in real[name]["calls"], name
        elif detail is not None:
            assert detail == real[name]["number"], name


def test_pycudas_double_matches_its_source():
    source = (vendor("pycuda") / "wrap_cudadrv.cpp").read_text()
    module = source[source.index("BOOST_PYTHON_MODULE") :]
    ours = surface(pycuda)
    assert len(ours) > 25
    for name, parameters in ours.items():
        owner, _, member = name.rpartition(".")
        # A class's or an enum's definitions end with the block that they are in.
        scope = re.search(rf'"{owner}"[,)].*?\n  (?:  ;|\}})', module, re.DOTALL)[0] if owner else module
        found = re.search(
            rf'(?:"{member}"|DEF_SIMPLE_\w+\({member}\b|DECLARE_EXC\({member},)(.*?)(?:;|\n *\.)', scope, re.DOTALL
        )
        assert found, name
        named = [key for key in re.findall(r'"(\w+)"', found[1]) if key != "self"]
        if parameters and named:
            assert named[: len(parameters)] == parameters, name


def test_the_cuda_providers_double_matches_onnx_runtime():
    for kind in (onnxruntime_cuda.InferenceSession, onnxruntime_cuda.IOBinding):
        for name, parameters in surface(kind, onnxruntime_cuda.__name__).items():
            real = list(inspect.signature(getattr(getattr(onnxruntime, kind.__name__), name)).parameters)[1:]
            assert real[: len(parameters)] == parameters
    assert '"enable_fallback"' in inspect.getsource(onnxruntime.InferenceSession.__init__)
    assert callable(onnxruntime.preload_dlls)
