"""Compiles the optional CPU kernels. All other settings are in pyproject.toml.

It also refuses a checkout whose symlinks are missing, from which setuptools would build an empty wheel without a word.
"""

import platform
import sys
from pathlib import Path

from setuptools import Extension, setup

FOLDERS = ("engines", "robots", "runtime", "systemd", "telemetry")
# In a source distribution these are real folders.
PACKAGE = Path(__file__).resolve().parent / ".pkg/taktd"
KERNELS = Path(".pkg/taktd/engines/backends/native/src")
# The first two undo any CFLAGS that would tie a library to this processor, or lose a NaN.
C_FLAGS = "-march=x86-64 -fno-fast-math -std=gnu2x -O2 -g0 -mavx2 -mfma -ffp-contract=fast -fno-math-errno"
C_FLAGS += " -fno-strict-aliasing -fvisibility=hidden"
FLAGS_BY_INSTRUCTION_SET = {"avx2": "", "avx-vnni": "-mavxvnni", "avx512-vnni": "-mavx512vnni -mavx512bw -mavx512dq"}


def kernel_library(instruction_set: str) -> Extension:
    """It is no Python module: ONNX Runtime loads it, so it needs no Python.h and suits every Python."""
    return Extension(
        f"taktd.engines.backends.native.kernels-{instruction_set}",
        sorted(map(str, KERNELS.glob("*.c"))),
        depends=sorted(map(str, KERNELS.glob("*.h"))),
        extra_compile_args=f"{C_FLAGS} {FLAGS_BY_INSTRUCTION_SET[instruction_set]}".split(),
        optional=True,
        py_limited_api=True,
    )


if broken := [name for name in FOLDERS if not (PACKAGE / name).is_dir()]:
    sys.exit(
        f"taktd cannot be built: {PACKAGE} lacks its symlinks to {', '.join(broken)}.\n"
        "Git writes symlinks as plain files when core.symlinks is false, and so do some programs that unpack a zip.\n"
        "Clone again with `git clone -c core.symlinks=true`, or run this in the checkout:\n"
        f"ln -sf {' '.join(f'../../{name}' for name in broken)} .pkg/taktd/"
    )
if (sys.platform, platform.machine()) == ("linux", "x86_64"):
    setup(
        ext_modules=list(map(kernel_library, FLAGS_BY_INSTRUCTION_SET)),
        options={"bdist_wheel": {"py_limited_api": "cp310"}},
    )
else:
    setup()
