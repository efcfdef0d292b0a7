"""Resizing on the host: frames to a graph's size, and logits back to the frame's."""

from collections.abc import Iterator

import numpy as np
from PIL import Image

from taktd.engines.arrays import Array, Floats, Frame
from taktd.engines.bundle.background_spec import Picture
from taktd.engines.errors import InputError
from taktd.engines.kinds.policy.tensors import bilinear_sources

_BAND_PIXELS = 2**17


def fitted(name: str, frame: Frame, picture: Picture) -> Frame:
    height, width = picture.size.height, picture.size.width
    if frame.shape[:2] == (height, width):
        return frame
    if picture.resize == "exact":
        raise InputError(
            f"{name!r}: expected a frame of {height}x{width}, got {frame.shape[0]}x{frame.shape[1]}. "
            "Resize it as training did."
        )
    if picture.resize == "stretch_antialiased":
        return np.asarray(Image.fromarray(frame).resize((width, height), Image.Resampling.BILINEAR))
    return np.stack([np.rint(bilinear(frame[..., colour], height, width)) for colour in range(3)], -1).astype(np.uint8)


def bands(height: int, width: int) -> Iterator[slice]:
    """Rows of a frame, few enough at a time that a step takes no longer for a large frame than for a small one."""
    rows = max(_BAND_PIXELS // width, 1)
    return (slice(first, first + rows) for first in range(0, height, rows))


def bilinear(plane: Array, height: int, width: int, rows: slice = slice(None)) -> Floats:
    """As PyTorch's interpolate: half-pixel centres, and no antialiasing."""
    for axis, length, part in ((0, height, rows), (1, width, slice(None))):
        if plane.shape[axis] == length:
            plane = plane[part]
            continue
        places, weights = (table[:, part] for table in bilinear_sources(plane.shape[axis], length, length, 1))
        first, second = np.expand_dims(weights, 2 - axis)
        plane = plane.take(places[0], axis) * first + plane.take(places[1], axis) * second
    return np.asarray(plane, np.float32)


def bilinear_at(planes: Floats, height: int, width: int, rows: Array, columns: Array) -> Floats:
    """Those pixels of each resized plane."""
    if planes.shape[1:] == (height, width):
        return planes[:, rows, columns]
    down, by_row = bilinear_sources(planes.shape[1], height, height, 1)
    across, by_column = bilinear_sources(planes.shape[2], width, width, 1)
    corners = planes[:, down[:, None, rows], across[None, :, columns]]
    return np.asarray((corners * by_row[:, None, rows] * by_column[None, :, columns]).sum((1, 2)))
