"""What the kinds of model share in describing an input, and in checking one."""

from collections.abc import Mapping
from typing import Literal

import numpy as np
from pydantic import PositiveInt

from taktd.engines.arrays import Array, Floats, Frame
from taktd.engines.bundle.schema import Section
from taktd.engines.errors import InputError

RawObservation = Mapping[str, Array | str]
ActionSpace = Literal["absolute", "relative", "velocity"]
Resize = Literal["exact", "stretch", "stretch_antialiased"]
Statistics = dict[str, list[float]]
"""Per-joint figures of the training data, by LeRobot's names: mean, std, min, max, q01 and so on."""

_MAX_INDICES_SHOWN = 8
_EXPECTED = "expected an RGB frame, uint8 of shape (height, width, 3)"
# A level divided by 255 and rounded to float16 is this close to where it started.
_LEVEL_TOLERANCE = {2: 0.07, 4: 1e-3, 8: 1e-3}


class ImageSize(Section):
    """The size of an image, in pixels."""

    height: PositiveInt
    width: PositiveInt


class Picture(Section):
    """The size that a graph takes, and how a frame of another size gets there."""

    size: ImageSize
    resize: Resize

    def describe(self) -> dict[str, object]:
        shape = [self.size.height, self.size.width, 3]
        return {"type": "image", "required": True, "shape": shape, "resize": self.resize}


def names_sent(rename: Mapping[str, str], model_name: str) -> dict[str, object]:
    """The name and the aliases under which a robot may send an input, as `describe` gives them."""
    accepted = [sent for sent in dict.fromkeys([*rename, model_name]) if rename.get(sent, sent) == model_name]
    return {"name": next(iter(accepted), model_name), "aliases": accepted[1:]}


def as_array(name: str, value: Array | str) -> Array:
    if isinstance(value, str):
        raise InputError(f"{name!r}: expected an array, got text")
    return value


def check_numbers(name: str, value: Array | str, shape: tuple[int, ...]) -> Floats:
    array = as_array(name, value)
    if array.shape != shape or array.dtype.kind not in "fiu":
        raise InputError(f"{name!r}: expected numbers of shape {shape}, got {array.dtype} of shape {array.shape}")
    with np.errstate(over="ignore"):
        numbers = array.astype(np.float32)
    if not np.isfinite(numbers).all():
        places = np.flatnonzero(~np.isfinite(numbers))[:_MAX_INDICES_SHOWN]
        found = ", ".join(f"{array.flat[place]} at index {place}".replace("nan", "NaN") for place in places)
        raise InputError(f"{name!r}: expected finite float32 numbers, got {found}")
    return numbers


def as_frame(name: str, image: Array) -> Frame:
    """Accept channel-first and float images only where they can mean one thing."""
    came = f"got {image.dtype} of shape {image.shape}"
    if image.ndim != 3 or 3 not in (image.shape[0], image.shape[2]) or image.size == 0:
        raise InputError(f"{name!r}: {_EXPECTED} with no batch axis; {came}")
    if image.shape[0] == 3 and image.shape[2] <= 4:
        raise InputError(f"{name!r}: {_EXPECTED}; {came}, whose channels could come first or last")
    if image.shape[0] == 3:
        image = image.transpose(1, 2, 0)
    if image.dtype.kind == "f":
        return _exact_levels(name, image)
    if image.dtype != np.uint8:
        raise InputError(f"{name!r}: {_EXPECTED}; {came}")
    return np.ascontiguousarray(image)


def _exact_levels(name: str, image: Array) -> Frame:
    """Undo `frame / 255` or `frame.astype(float)`. Anything else was processed in a way that we cannot know."""
    low, high = float(image.min()), float(image.max())
    if low >= 0 and high <= 255:
        levels = image.astype(np.float32, order="C") * np.float32(255 if high <= 1 else 1)
        rounded = np.rint(levels)
        could_be_near_black = high == 1 and np.array_equal(image, np.rint(image))
        if np.abs(levels - rounded).max() <= _LEVEL_TOLERANCE.get(image.itemsize, 0) and not could_be_near_black:
            frame: Frame = rounded.astype(np.uint8)
            return frame
    raise InputError(
        f"{name!r}: {_EXPECTED}; got {image.dtype} from {low:g} to {high:g}, whose scale is ambiguous. "
        "Send the camera's own frame, before any scaling or resizing."
    )
