"""NVIDIA's real Python bindings and PyCUDA's source, for the tests to hold their doubles to. It needs no GPU.

    python tools/hardware/vendor_apis.py fetch FOLDER
    python tools/hardware/vendor_apis.py describe MODULE NAME...

TensorRT's bindings import against libraries whose factories return null, and their signatures can then be read.
"""

import functools
import importlib
import inspect
import json
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_PACKAGES = {
    "tensorrt-10.3": ["tensorrt-cu12-bindings==10.3.0"],
    "tensorrt-11": ["tensorrt-cu13-bindings==11.4.0.106"],
    "cuda-bindings-12": ["cuda-bindings==12.9.10", "cuda-pathfinder"],
    "cuda-bindings-13": ["cuda-bindings==13.4.4", "cuda-pathfinder"],
}
_PYCUDA = "pycuda==2026.1"
_FACTORIES = (
    "createInferBuilder_INTERNAL",
    "createInferRefitter_INTERNAL",
    "createInferRuntime_INTERNAL",
    "createNvOnnxParser_INTERNAL",
    "createNvOnnxParserRefitter_INTERNAL",
    "getBuilderPluginRegistry",
    "getPluginRegistry",
    "getNvOnnxParserVersion",
    "initLibNvInferPlugins",
)


def fetch(folder: Path) -> None:
    """What cannot be had here is left out, and its tests are skipped."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return
    folder.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(2) as pool:
        pool.submit(_fetch_pycuda, folder / "pycuda")
        for name, packages in _PACKAGES.items():
            if not name.startswith("tensorrt") or shutil.which("cc"):
                pool.submit(_pip, "install", "--no-compile", "--upgrade", "--target", folder / name, *packages)
    if shutil.which("cc"):
        _make_empty_libraries(folder / "lib")


def _pip(command: str, *arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "pip", command, "--quiet", "--no-deps", *map(str, arguments)], check=True)


def _fetch_pycuda(folder: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        _pip("download", "--no-binary", "pycuda", "--dest", scratch, _PYCUDA)
        with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as archive:
            source = archive.extractfile(
                next(name for name in archive.getnames() if name.endswith("/wrap_cudadrv.cpp"))
            )
            assert source is not None
            folder.mkdir(exist_ok=True)
            (folder / "wrap_cudadrv.cpp").write_bytes(source.read())


def _make_empty_libraries(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    source = "".join(f"void *{name}(void) {{ return 0; }}\n" for name in _FACTORIES)
    for library in ("nvinfer", "nvinfer_plugin", "nvonnxparser"):
        for major in (10, 11):
            command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", str(folder / f"lib{library}.so.{major}")]
            subprocess.run(command, input=source, text=True, check=True)


def describe(module: str, name: str) -> dict[str, object] | None:
    """`calls` has each list of parameters with which it may be called."""
    try:
        member = functools.reduce(getattr, name.split("."), importlib.import_module(module))
    except AttributeError:
        return None
    calls = []
    for parameters in _signatures(member):
        names = [name for name, _ in parameters]
        calls += [names[:count] for count in range(sum(not optional for _, optional in parameters), len(names) + 1)]
    number = int(member) if hasattr(type(member), "__int__") else None
    return {"calls": calls, "number": number, "text": str(member)}


def _signatures(member: object) -> list[list[tuple[str, bool]]]:
    """Names, and whether each has a default. pybind11 has them only in docstrings, one line for each overload."""
    try:
        parameters = inspect.signature(member).parameters.values()  # type: ignore[arg-type]
        return [[(item.name, item.default is not item.empty) for item in parameters]]
    except (TypeError, ValueError):
        lines = re.findall(r"^(?:\d+\. )?\w+\((.*)\) ->", str(member.__doc__), re.MULTILINE)
    split = (
        [part for part in re.split(r", (?=\w+: )", line) if part and not part.startswith("self:")] for line in lines
    )
    return [[(part.partition(":")[0], " = " in part) for part in parts] for parts in split]


if __name__ == "__main__":
    if sys.argv[1] == "fetch":
        fetch(Path(sys.argv[2]))
    else:
        print(json.dumps({name: describe(sys.argv[2], name) for name in sys.argv[3:]}))
