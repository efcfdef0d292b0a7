"""Tensors at fixed places in a GPU's memory."""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np

from taktd.engines.arrays import Array
from taktd.engines.backends.cuda.device import Device
from taktd.engines.backends.cuda.engine import Engine, FixedShape
from taktd.engines.bundle.manifest import Stage
from taktd.engines.errors import BundleError


@dataclass(frozen=True)
class Slot:
    address: int
    shape: FixedShape
    dtype: np.dtype[Any]

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def allocate(device: Device, shape: FixedShape, dtype: np.dtype[Any], owner: ExitStack) -> Slot:
    slot = Slot(device.allocate(math.prod(shape) * dtype.itemsize), shape, dtype)
    owner.callback(device.free, slot.address)
    return slot


def pinned_like(device: Device, slot: Slot, owner: ExitStack) -> Array:
    buffer = device.allocate_pinned(slot.size_bytes)
    owner.callback(device.free_pinned, buffer)
    return np.ndarray(slot.shape, slot.dtype, buffer)


def check_dtypes(stage: Stage, engine: Engine, inputs: Mapping[str, Slot | Array]) -> None:
    for name, tensor in inputs.items():
        if tensor.dtype != engine.dtypes[name]:  # The GPU would take the bytes for whatever it expects.
            raise BundleError(f"{stage.file} reads the tensor {name!r} as {engine.dtypes[name]}, not {tensor.dtype}")
