"""The compiled kernels: which of their libraries this processor can run, and the packing of weights for one."""

import ctypes
import functools
import platform
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

import numpy as np

from taktd.engines.arrays import Array, Floats

# The fastest first. setup.py builds a library for each.
INSTRUCTION_SETS = ("avx512-vnni", "avx-vnni", "avx2")
ALIGNMENT_BYTES = 64
MOST_OUTPUTS, WIDEST_INTEGER_HEAD = 4, 1024
_INTERFACE_VERSION = 1

# src/kernels.h has the same numbers.
Norm = IntEnum("Norm", "NONE LAYER RMS", start=0)
Activation = IntEnum("Activation", "NONE RELU SILU TANH_GELU ERF_GELU", start=0)


class _CWeightShape(ctypes.Structure):
    _fields_ = (
        ("inputs", ctypes.c_int64),
        ("is_gated", ctypes.c_int64),
        ("outputs", ctypes.c_int64),
        ("widths", ctypes.c_int64 * MOST_OUTPUTS),
    )


@dataclass(frozen=True)
class WeightShape:
    """A weight's inputs, and the width of each output. A gated one has twice the columns of its one output."""

    inputs: int
    widths: Sequence[int]
    is_gated: bool = False

    @property
    def columns(self) -> int:
        return sum(self.widths) * (1 + self.is_gated)

    def for_c(self) -> _CWeightShape:
        return _CWeightShape(self.inputs, self.is_gated, len(self.widths), tuple(self.widths))


class KernelLibrary:
    """The kernels as compiled for one instruction set."""

    def __init__(self, instruction_set: str, path: Path) -> None:
        self.instruction_set, self.path = instruction_set, path
        self._c = c = ctypes.CDLL(str(path))
        if ctypes.c_int.in_dll(c, "taktd_interface_version").value != _INTERFACE_VERSION:
            raise OSError(f"{path} is left from another version of taktd")
        shape = ctypes.POINTER(_CWeightShape)
        levels, floats, packed = (np.ctypeslib.ndpointer(each, flags="C") for each in (np.int8, np.float32, np.uint8))
        c.taktd_runs_here.restype = c.taktd_pack.restype = ctypes.c_bool
        c.taktd_packed_bytes.restype, c.taktd_packed_bytes.argtypes = ctypes.c_size_t, [shape]
        c.taktd_pack.argtypes = [shape, levels, floats, floats, packed]
        self.runs_here: bool = c.taktd_runs_here()

    def packed_bytes(self, shape: WeightShape) -> int:
        """0 if the kernel takes no such weight."""
        return int(self._c.taktd_packed_bytes(shape.for_c()))

    def pack(self, shape: WeightShape, levels: Array, scale: Floats, bias: Floats, packed: Array) -> bool:
        """Write a weight into `packed`. False if its levels could saturate a sum."""
        assert levels.shape == (shape.inputs, shape.columns) and scale.shape == bias.shape == (shape.columns,)
        assert len(packed) >= self.packed_bytes(shape) > 0 and packed.ctypes.data % ALIGNMENT_BYTES == 0
        return bool(self._c.taktd_pack(shape.for_c(), levels, scale, bias, packed))


@dataclass(frozen=True)
class Unavailable:
    """Why no native kernels can be used, and the fix if there is one."""

    reason: str
    fix: str | None = None


def aligned_bytes(count: int) -> Array:
    memory = np.empty(count + ALIGNMENT_BYTES, np.uint8)
    return memory[-memory.ctypes.data % ALIGNMENT_BYTES :][:count]


def libraries_in(folder: Path = Path(__file__).parent) -> list[KernelLibrary]:
    """Those that were built, whether or not this processor can run them."""
    paths = {name: folder / f"kernels-{name}.abi3.so" for name in INSTRUCTION_SETS}
    return [KernelLibrary(name, path) for name, path in paths.items() if path.exists()]


@functools.cache
def best_library(folder: Path = Path(__file__).parent) -> KernelLibrary | Unavailable:
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return Unavailable("taktd has native kernels only for Linux on x86-64")
    fix = "Install GCC 11 or later, and then install taktd again."
    try:
        libraries = libraries_in(folder)
    except OSError as cause:
        return Unavailable(f"the native kernels cannot be loaded: {cause}", fix)
    if not libraries:
        return Unavailable("the native kernels were not compiled when taktd was installed", fix)
    return next((each for each in libraries if each.runs_here), Unavailable("this processor has no AVX2"))
