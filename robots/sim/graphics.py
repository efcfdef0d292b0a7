"""Finds an OpenGL library that MuJoCo can draw with, before MuJoCo is imported."""

import functools
import importlib.util
import os
import subprocess
import sys

_PROBE = "import mujoco; mujoco.Renderer(mujoco.MjModel.from_xml_string('<mujoco/>'), 8, 8).render()"
_PROBE_TIMEOUT_S = 60


class SimulatorUnavailable(Exception):
    """The error for a simulator that is not installed or cannot draw. Its message says what to install."""


@functools.cache
def require_simulator() -> str:
    """Sets MUJOCO_GL to a library that works, and returns its name."""
    if not all(importlib.util.find_spec(name) for name in ("mujoco", "metaworld")):
        raise SimulatorUnavailable(f"the simulator is not installed. Run: {sys.executable} -m pip install 'taktd[sim]'")
    chosen = os.environ.get("MUJOCO_GL")
    for library in [chosen] if chosen else ["egl", "osmesa", "glfw"] if sys.platform == "linux" else ["glfw"]:
        if _draws(library):
            os.environ["MUJOCO_GL"] = library
            return library
    tried = f"with MUJOCO_GL={chosen}; unset it, or install that library" if chosen else "without an OpenGL library"
    raise SimulatorUnavailable(f"the simulator cannot draw {tried}. On Debian or Ubuntu: sudo apt install libosmesa6")


def _draws(library: str) -> bool:
    """In a child process, because MuJoCo's choice is final and a missing library breaks its import."""
    environment = os.environ | {"MUJOCO_GL": library}
    try:
        probe = subprocess.run(
            [sys.executable, "-c", _PROBE], env=environment, capture_output=True, timeout=_PROBE_TIMEOUT_S
        )
    except subprocess.TimeoutExpired:
        return False
    return probe.returncode == 0
