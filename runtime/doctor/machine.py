"""The machine itself: its device nodes, JetPack, power mode, clocks and cache. `root` stands for /."""

import grp
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from taktd.engines.backends.tensorrt.plan_cache import cache_folder
from taktd.runtime.doctor.finding import Finding
from taktd.telemetry.sensors import jetson
from taktd.telemetry.sensors.conditions import gpu_clock_range_mhz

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


def cache() -> Finding:
    folder = cache_folder().absolute()
    existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if os.access(existing, os.W_OK) and existing.is_dir():
        return Finding("engine cache", "ok", str(folder))
    detail = f"{folder} cannot be written, so TensorRT builds at every start"
    return Finding("engine cache", "warning", detail, "Set TAKTD_CACHE_DIR to a folder that this user owns.")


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
