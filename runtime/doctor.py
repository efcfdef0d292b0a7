"""Why a GPU cannot be used, or is slower than it could be, with the fix for each cause. `root` stands for /."""

import grp
import os
import re
import stat
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from importlib import import_module, metadata, util
from pathlib import Path
from typing import Literal

from taktd.engines.backends.base import select_backend
from taktd.engines.backends.cuda.backend import GpuBackend
from taktd.engines.backends.cuda.device import DriverDevice
from taktd.engines.backends.cuda.driver import Gpu, probe_gpu
from taktd.engines.backends.native.library import KernelLibrary, Unavailable, best_library
from taktd.engines.backends.registry import GPU_BACKENDS
from taktd.engines.backends.tensorrt.backend import PlanBackend
from taktd.engines.backends.tensorrt.plan_cache import cache_folder
from taktd.engines.errors import EngineError
from taktd.telemetry.sensors import jetson
from taktd.telemetry.sensors.conditions import gpu_clock_range_mhz

_OF_INTEREST = re.compile(r"onnxruntime(-gpu)?|pycuda|cuda-bindings|tensorrt(-rtx)?(-cu\d+)?(-libs|-bindings)?")


# What CUDA opens. A Jetson's profiling and debugging nodes are root's on purpose.
_DEVICE_NODES = (
    "dev/nvidiactl",
    "dev/nvidia[0-9]*",
    "dev/nvidia-uvm",
    "dev/nvmap",
    "dev/nvhost-ctrl-gpu",
    "dev/nvhost-gpu",
    "dev/nvgpu/igpu0/ctrl",
)
_RENDER_NODES = "dev/dri/renderD*"
_FIRST_L4T_WITH_TENSORRT_10 = (36, 4)


@dataclass(frozen=True)
class Finding:
    """One thing that the doctor looked at, with the fix if it is wrong."""

    subject: str
    status: Literal["ok", "absent", "warning", "problem"]
    """Absent is for what this machine can do without."""
    detail: str
    fix: str | None = None


def examine(root: Path) -> list[Finding]:
    """All that the doctor looks at: the software first, and then the machine."""
    return [*examine_software(root, installed_packages()), *permissions(root), *jetpack(root), engine_cache()]


def installed_packages() -> dict[str, str]:
    names = ((str(package.name).lower().replace("_", "-"), package.version) for package in metadata.distributions())
    return dict(sorted((name, version) for name, version in names if _OF_INTEREST.fullmatch(name)))


def examine_software(root: Path, packages: Mapping[str, str]) -> Iterator[Finding]:
    kernel_module = _kernel_module_version(root)
    gpu: Gpu | None = None
    try:
        gpu = probe_gpu()
    except EngineError as error:
        detail, fix = _split(error)
        if device_nodes(root) or kernel_module or jetson.release(root):
            yield Finding("driver", "problem", detail, _driver_fix(detail) or fix)
        else:
            fix = "If it has one, install NVIDIA's driver; in a container, pass it in with --gpus all."
            yield Finding("driver", "absent", "this machine shows no NVIDIA GPU", fix)
    else:
        yield Finding(
            "driver", "ok", "{}for CUDA {}.{}".format(f"{kernel_module}, " if kernel_module else "", *gpu.cuda_version)
        )
        shared = ", shared with the CPU" if gpu.unified_memory else ""
        yield Finding("GPU", "ok", f"{gpu.name}, {gpu.architecture}, {gpu.memory_bytes / 1e9:.1f} GB{shared}")
    yield Finding("packages", "ok", ", ".join(f"{name} {version}" for name, version in packages.items()) or "none")
    yield from _clashes(root, packages, gpu)
    if gpu is not None:
        yield from _backends()
    yield _backend("cpu")
    yield cpu_kernels(best_library())


def cpu_kernels(library: KernelLibrary | Unavailable) -> Finding:
    if isinstance(library, KernelLibrary):
        return Finding("CPU kernels", "ok", f"int8 runs with taktd's own, for {library.instruction_set}")
    detail = f"int8 runs with ONNX Runtime's, since {library.reason}"
    return Finding("CPU kernels", "warning" if library.fix else "absent", detail, library.fix)


def device_nodes(root: Path) -> list[Path]:
    patterns = [*_DEVICE_NODES, *([_RENDER_NODES] if jetson.release(root) else [])]
    return [node for pattern in patterns for node in sorted(root.glob(pattern)) if node.exists()]


def permissions(root: Path) -> Iterator[Finding]:
    if _lacks_uvm_node(root):
        fix = (
            "Run `sudo nvidia-modprobe -u -c 0`, which may need the package nvidia-modprobe. "
            "For a container, run it on the host and start the container again."
        )
        yield Finding("device nodes", "problem", "/dev/nvidia-uvm is missing, and CUDA cannot start without it", fix)
    nodes = device_nodes(root)
    closed = [node for node in nodes if not _may_use(node)]
    for node in closed:
        status = node.stat()
        group, path = _group_name(status.st_gid), f"/{node.relative_to(root)}"
        fix = (
            f"Run `sudo usermod -aG {group} $USER` and log in again. For a service, set SupplementaryGroups={group}."
            if status.st_gid and status.st_mode & stat.S_IWGRP
            else f"Give {path} to the video group, with mode 0660, in a udev rule; then join that group."
        )
        yield Finding("permissions", "problem", f"this user may not open {path}, whose group is {group}", fix)
    if nodes and not closed:
        yield Finding("permissions", "ok", f"this user may open the GPU's {len(nodes)} device nodes")


def jetpack(root: Path) -> Iterator[Finding]:
    if (release := jetson.release(root)) is None:
        return
    detail = "{} (L4T {}.{})".format(release.jetpack or "an unknown release", *release.l4t)
    if release.l4t < _FIRST_L4T_WITH_TENSORRT_10:
        yield Finding("JetPack", "problem", f"{detail} has no TensorRT 10.3", "Install JetPack 6.1 or later.")
    else:
        yield Finding("JetPack", "ok", detail)

    mode = jetson.power_mode(root)
    if mode is None:
        yield Finding(
            "power mode", "warning", "unknown: nvpmodel's files are not here", "Run `nvpmodel -q` on the host."
        )
    elif mode.fastest and mode.fastest[0] != mode.number:
        fix = "For the lowest latency, if the supply and the cooling allow {1}: sudo nvpmodel -m {0}".format(
            *mode.fastest
        )
        yield Finding("power mode", "warning", f"{mode.name or mode.number} caps the clocks", fix)
    else:
        yield Finding("power mode", "ok", str(mode.name or mode.number))
    yield from _clocks(root)


def engine_cache() -> Finding:
    folder = cache_folder().absolute()
    existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if os.access(existing, os.W_OK) and existing.is_dir():
        return Finding("engine cache", "ok", str(folder))
    detail = f"{folder} cannot be written, so TensorRT builds at every start"
    return Finding("engine cache", "warning", detail, "Set TAKTD_CACHE_DIR to a folder that this user owns.")


def _clashes(root: Path, packages: Mapping[str, str], gpu: Gpu | None) -> Iterator[Finding]:
    if {"onnxruntime", "onnxruntime-gpu"} <= packages.keys():
        fix = "pip uninstall onnxruntime onnxruntime-gpu && pip install onnxruntime-gpu"
        yield Finding("ONNX Runtime", "problem", "onnxruntime and onnxruntime-gpu overwrite each other's files", fix)
    tensorrt_cudas, rtx_cudas = _cudas_of("tensorrt", packages), _cudas_of("tensorrt-rtx", packages)
    for subject, cudas in (("TensorRT", tensorrt_cudas), ("TensorRT-RTX", rtx_cudas)):
        if len(cudas) > 1:
            fix = f"Uninstall every {subject.lower()} package, and install the one for your driver's CUDA."
            yield Finding(subject, "problem", "its packages for different CUDA versions overwrite each other", fix)
    if jetson.release(root):
        if tensorrt_cudas:
            fix = "Uninstall the tensorrt-cu packages, and let the virtual environment see the system's."
            yield Finding("TensorRT", "warning", "a package from pip hides JetPack's own", fix)
        elif util.find_spec("tensorrt") is None and any(root.glob("usr/lib/python3*/dist-packages/tensorrt")):
            fix = "Make the virtual environment with: /usr/bin/python3 -m venv --system-site-packages"
            yield Finding("TensorRT", "problem", "JetPack's is installed, but this Python does not see it", fix)
    if gpu is None:
        return
    driver = gpu.cuda_version[0]
    built_for = {
        "TensorRT": (max(tensorrt_cudas, default=0), f"pip install tensorrt-cu{driver}"),
        "TensorRT-RTX": (max(rtx_cudas, default=0), f"replace its packages with tensorrt-rtx-cu{driver}"),
        "cuda-bindings": (_major(packages.get("cuda-bindings")), f"pip install 'cuda-bindings<{driver + 1}'"),
        "ONNX Runtime": (_major(_onnxruntime_cuda()), f"install a build for CUDA {driver}, such as 1.23 for 12"),
    }
    for subject, (major, alternative) in built_for.items():
        if major > driver:
            detail = f"it is built for CUDA {major}, and the driver stops at CUDA {driver}"
            yield Finding(subject, "warning", detail, f"Update the driver, or {alternative}")


def _cudas_of(family: str, packages: Mapping[str, str]) -> set[int]:
    return {int(match[1]) for name in packages if (match := re.match(rf"{family}-cu(\d+)", name))}


def _backends() -> Iterator[Finding]:
    findings = [_backend(name) for name in GPU_BACKENDS]
    # One GPU backend is enough.
    has_one = any(finding.status == "ok" for finding in findings)
    for finding in findings:
        spare = has_one and finding.status == "problem"
        yield Finding(finding.subject, "absent", finding.detail, finding.fix) if spare else finding


def _backend(name: str) -> Finding:
    try:
        with closing(select_backend(name)) as backend:
            if isinstance(backend, PlanBackend):
                binding = "cuda-bindings" if isinstance(backend.device, DriverDevice) else "PyCUDA"
                detail = f"works, with {backend.library} through {binding}"
            else:
                detail = f"works, with ONNX Runtime {import_module('onnxruntime').__version__}"
            if isinstance(backend, GpuBackend):
                with backend.device.guarded():
                    detail += f"; {backend.device.free_bytes() / 1e9:.1f} GB free"
    except EngineError as error:
        return Finding(f"backend {name}", "problem", *_split(error))
    except (ImportError, AttributeError) as error:  # What is left of a package that another has overwritten.
        return Finding(f"backend {name}", "problem", str(error), "Uninstall ONNX Runtime, and install taktd again.")
    return Finding(f"backend {name}", "ok", detail)


def _split(error: EngineError) -> tuple[str, str | None]:
    """A message's first sentence is the cause, and the rest is the fix."""
    detail, _, fix = str(error).partition(". ")
    return detail, fix or None


def _driver_fix(detail: str) -> str | None:
    if "MISMATCH" in detail:
        return "The driver was updated while it was running. Reboot."
    if "CUDA_ERROR" in detail:
        return "Check the permissions below and CUDA_VISIBLE_DEVICES; `nvidia-smi` and `dmesg` show the driver's view."
    return None


def _kernel_module_version(root: Path) -> str | None:
    try:
        match = re.search(r"\s(\d{3}\.[\d.]+)\s", (root / "proc/driver/nvidia/version").read_text(errors="replace"))
    except OSError:
        return None
    return match[1] if match else None


def _onnxruntime_cuda() -> str | None:
    try:
        return str(import_module("onnxruntime.capi.build_and_package_info").cuda_version)
    except (ImportError, AttributeError):
        return None


def _major(version: str | None) -> int:
    return int(match[0]) if version and (match := re.match(r"\d+", version)) else 0


def _lacks_uvm_node(root: Path) -> bool:
    """An Orin has nvidiactl for its display alone, and its CUDA needs no such node."""
    is_jetson = jetson.release(root) is not None or (root / "dev/nvmap").exists()
    return not is_jetson and (root / "dev/nvidiactl").exists() and not (root / "dev/nvidia-uvm").exists()


def _clocks(root: Path) -> Iterator[Finding]:
    """A power mode sets only the ceiling."""
    if (clock_range := gpu_clock_range_mhz(root / "sys")) is None:
        return
    lowest_mhz, highest_mhz = clock_range
    if lowest_mhz < highest_mhz:
        detail = f"the GPU's clock may fall from {highest_mhz:.0f} to {lowest_mhz:.0f} MHz between requests"
        fix = "For steady latency, at the cost of more idle power, run after each boot: sudo jetson_clocks"
        yield Finding("clocks", "warning", detail, fix)
    else:
        yield Finding("clocks", "ok", f"the GPU's clock is held at {highest_mhz:.0f} MHz")


def _may_use(node: Path) -> bool:
    return os.access(node, os.R_OK | os.W_OK)


def _group_name(number: int) -> str:
    try:
        return grp.getgrgid(number).gr_name
    except KeyError:
        return str(number)
