"""Frames as other servers' clients letterbox them, written from what their sources do."""

import numpy as np
from PIL import Image

from taktd.engines.kinds.images import bilinear, tabletop
from taktd.engines.kinds.inputs import ImageSize


def scene(height=48, width=64, seed=0):
    return np.maximum(tabletop(np.random.default_rng(seed), ImageSize(height=height, width=width)), 20)


def padded(picture, side, share):
    """`share` of the bars come before the picture."""
    spare = [side - length for length in picture.shape[:2]]
    return np.pad(picture, [*((int(share * each), each - int(share * each)) for each in spare), (0, 0)])


def within(frame, side):
    return [int(length / (max(frame.shape[:2]) / side)) for length in frame.shape[:2]]


def as_openpi(frame, side=224):
    resized = Image.fromarray(frame).resize(within(frame, side)[::-1], Image.Resampling.BILINEAR)
    return padded(np.asarray(resized), side, 0.5)


def as_vla_cpp(frame, side):
    planes = [bilinear(frame[..., colour], *within(frame, side)) for colour in range(3)]
    return padded(np.rint(np.stack(planes, -1)).astype(np.uint8), side, 1)
