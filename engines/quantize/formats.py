"""Rounds weights to the number formats that TensorRT has. All are symmetric. Weights are (in, out)."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from taktd.engines.arrays import Array, Floats

INT8_MAX, FP8_MAX, INT4_MAX, FP4_MAX = 127, 448, 7, 6
INT4_BLOCK, NVFP4_BLOCK = 64, 16
# Clipping a block's largest weights can round the others so much better that the block gains.
_CLIPPINGS = (1.0, 0.94, 0.88, 0.82, 0.76, 0.7)
_SMALLEST_FP8 = 2.0**-9


@dataclass(frozen=True)
class RoundedWeight:
    """A weight in one of a GPU's formats: its levels, and the scales that restore it."""

    levels: Array
    scale: Array
    restored: Floats
    """What the GPU will multiply by."""
    global_scale: Array | None = None


def half_scale(peak: Array, largest_level: int) -> Array:
    """A scale in float16, as the graph needs it. It is rounded up so that the peak still fits, and is never zero."""
    exact = np.asarray(peak, np.float32) / np.float32(largest_level)
    rounded = exact.astype(np.float16)
    return np.where((rounded < exact) | (rounded == 0), np.nextafter(rounded, np.float16(np.inf)), rounded)


def to_int8(weight: Floats) -> RoundedWeight:
    """Round to INT8, with a scale for each output channel."""
    scale = half_scale(np.abs(weight).max(axis=0), INT8_MAX)
    levels = np.rint(weight / scale)
    return RoundedWeight(levels.astype(np.int8), scale, levels * scale)


def to_fp8(weight: Floats) -> RoundedWeight:
    """Round to FP8, with one scale for all: the exponent does the rest."""
    scale = half_scale(np.abs(weight).max(), FP8_MAX)
    levels = (weight / scale.astype(np.float32)).astype(ml_dtypes.float8_e4m3fn)
    return RoundedWeight(levels, scale, levels.astype(np.float32) * scale.astype(np.float32))


def to_int4(weight: Floats, importance: Floats) -> RoundedWeight:
    """Round to INT4, with a scale for each block of inputs. `importance` weighs an error in each input's row."""
    blocks = weight.reshape(-1, INT4_BLOCK, weight.shape[1])
    peak = np.abs(blocks).max(axis=1, keepdims=True)

    def levels_at(scale: Array) -> Array:
        return np.asarray(np.rint(blocks / scale).clip(-INT4_MAX - 1, INT4_MAX))

    candidates = [half_scale(peak * np.float32(share), INT4_MAX).astype(np.float32) for share in _CLIPPINGS]
    scale = _best(candidates, [levels_at(scale) * scale - blocks for scale in candidates], importance)
    levels = levels_at(scale)
    return RoundedWeight(
        levels.reshape(weight.shape).astype(np.int8).astype(ml_dtypes.int4),
        scale[:, 0].astype(np.float16),
        (levels * scale).reshape(weight.shape),
    )


def to_nvfp4(weight: Floats, importance: Floats, peak_levels: tuple[int, ...] = (FP4_MAX, 4)) -> RoundedWeight:
    """E2M1 values with an FP8 scale for each block of inputs, under one float32 scale."""
    blocks = weight.reshape(-1, NVFP4_BLOCK, weight.shape[1])
    peak = np.abs(blocks).max(axis=1, keepdims=True)
    global_scale = nvfp4_global_scale(peak.max())

    def block_scale(largest_level: float) -> Array:
        exact = (peak / largest_level / global_scale).clip(_SMALLEST_FP8, FP8_MAX)
        return np.asarray(exact.astype(ml_dtypes.float8_e4m3fn).astype(np.float32))

    def levels_at(scale: Array) -> Array:
        return np.asarray((blocks / (scale * global_scale)).clip(-FP4_MAX, FP4_MAX).astype(ml_dtypes.float4_e2m1fn))

    def restored(scale: Array) -> Floats:
        return np.asarray(levels_at(scale).astype(np.float32) * (scale * global_scale))

    # There is no level between 4 and 6, so some blocks are better off with their peak at 4.
    candidates = [block_scale(level) for level in peak_levels]
    scale = _best(candidates, [restored(scale) - blocks for scale in candidates], importance)
    return RoundedWeight(
        levels_at(scale).reshape(weight.shape),
        scale[:, 0].astype(ml_dtypes.float8_e4m3fn),
        restored(scale).reshape(weight.shape),
        global_scale,
    )


def nvfp4_global_scale(peak: float) -> Array:
    return np.array(max(peak / (FP4_MAX * FP8_MAX), np.finfo(np.float32).tiny / _SMALLEST_FP8), np.float32)


def _best(scales: list[Array], errors: list[Array], importance: Floats) -> Array:
    """For each block, the scale with the least error."""
    weights = importance.reshape(len(errors[0]), -1, 1)
    costs = [np.square(error * weights).sum(axis=1, keepdims=True) for error in errors]
    return np.take_along_axis(np.stack(scales), np.argmin(costs, axis=0)[None], axis=0)[0]  # type: ignore[no-any-return]
