"""Camera frames: which spellings are accepted, and the size that they are fitted to."""

import numpy as np

from taktd.engines.arrays import Array, Frame
from taktd.engines.errors import InputError
from taktd.engines.kinds.policy.spec import Images

_EXPECTED = "expected an RGB frame, uint8 of shape (height, width, 3)"
# A level divided by 255 and rounded to float16 is this close to where it started.
_LEVEL_TOLERANCE = {2: 0.07, 4: 1e-3, 8: 1e-3}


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


def fitted_size(name: str, frame: Frame, images: Images) -> tuple[int, int]:
    """The height and width at which the frame just fits into the encoder's input."""
    height, width = frame.shape[:2]
    target = images.size
    if images.fit == "exact" and (height, width) != (target.height, target.width):
        raise InputError(f"{name!r}: expected a frame of {target.height}x{target.width}, got {height}x{width}")
    if images.fit == "as_trained":
        return height, width
    if images.fit in ("stretch", "exact"):
        return target.height, target.width
    # LeRobot's arithmetic, rounding included: it sometimes comes out one pixel short.
    ratio = max(width / target.width, height / target.height)
    fitted = int(height / ratio), int(width / ratio)
    if 0 in fitted:
        raise InputError(f"{name!r}: a frame of shape {frame.shape} is too narrow for {target.height}x{target.width}")
    return fitted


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
