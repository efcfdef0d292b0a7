"""Images on the host: resizing frames and logits as PyTorch does, and making up a scene."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np
from PIL import Image

from taktd.engines.arrays import Array, Floats, Frame
from taktd.engines.errors import InputError
from taktd.engines.kinds.inputs import ImageSize, Picture

COMMON_CAMERA = ImageSize(height=480, width=640)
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


@lru_cache(maxsize=64)
def bilinear_sources(length: int, fitted: int, padded: int, stride: int, centred: bool = False) -> tuple[Array, Floats]:
    """Along one axis: the two source pixels of each resized one, and their weights. In float32, as PyTorch has it."""
    half = np.float32(0.5)
    centres = np.maximum(
        np.float32(length) / np.float32(fitted) * (np.arange(fitted, dtype=np.float32) + half) - half, 0
    )
    first = np.minimum(centres.astype(np.int32), length - 1)
    beyond = np.clip(centres - first, 0, 1).astype(np.float32)
    places, weights = np.zeros((2, padded), np.int32), np.zeros((2, padded), np.float32)
    inside = slice(start := (padded - fitted) // (1 + centred), start + fitted)
    places[:, inside] = stride * np.stack([first, np.minimum(first + 1, length - 1)])
    weights[:, inside] = 1 - beyond, beyond
    return places, weights


def tabletop(rng: np.random.Generator, size: ImageSize) -> Frame:
    """Shaded boxes and discs on a textured surface, under uneven light and with sensor noise."""
    y, x = np.mgrid[: size.height, : size.width].astype(np.float32) / max(size.height, size.width)
    image = np.full((*x.shape, 3), rng.uniform(50, 200) + rng.uniform(-35, 35, 3), np.float32)
    grain = sum(np.sin(rng.normal(0, 8 * 2**octave) * x + rng.normal(0, 8 * 2**octave) * y) for octave in range(6))
    image += rng.uniform(0, 6) * np.asarray(grain)[..., None]
    for _ in range(rng.integers(5, 16)):
        angle, (length, width) = rng.uniform(0, np.pi), rng.uniform(0.015, 0.18, 2)
        dx, dy = x - rng.uniform(0, x.max()), y - rng.uniform(0, y.max())
        along = (dx * np.cos(angle) + dy * np.sin(angle)) / length
        across = (dy * np.cos(angle) - dx * np.sin(angle)) / width
        inside = np.hypot(along, across) < 1 if rng.random() < 0.5 else np.maximum(abs(along), abs(across)) < 1
        image[inside] = rng.uniform(0, 255, 3) * (1 - rng.uniform(0, 0.3) * along[inside, None])
    image *= (1 + rng.normal(0, 0.25) * (x - 0.5) + rng.normal(0, 0.25) * (y - 0.5))[..., None]
    image += rng.normal(0, rng.uniform(1, 4), image.shape)
    return image.clip(0, 255).astype(np.uint8)
