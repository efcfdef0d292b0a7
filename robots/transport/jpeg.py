"""JPEG frames, for links that cannot carry raw ones. Importing this module imports Pillow."""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, JpegImagePlugin

from taktd.robots.errors import failure
from taktd.robots.wire import MAX_MESSAGE_BYTES, MAX_PAYLOAD_BYTES, Jpeg, WireValue, shown


def encode_jpeg(frame: NDArray[np.uint8], quality: int) -> Jpeg:
    stream = io.BytesIO()
    try:
        # Full-resolution colour: thin coloured objects are what a policy looks for.
        Image.fromarray(frame).save(stream, "JPEG", quality=quality, subsampling=0)
    except (OSError, ValueError) as cause:
        raise failure("invalid_observation", f"cannot make a JPEG of shape {frame.shape}: {cause}") from cause
    return Jpeg(stream.getvalue())


def decode_jpegs(values: Mapping[str, WireValue]) -> dict[str, NDArray[Any] | str]:
    """Replace each JPEG with its RGB frame. Decoded frames are held to the same limits as raw ones."""
    decoded: dict[str, NDArray[Any] | str] = {}
    room_bytes = MAX_MESSAGE_BYTES
    for name, value in values.items():
        if isinstance(value, Jpeg):
            value = _decode(name, value, min(room_bytes, MAX_PAYLOAD_BYTES))
            room_bytes -= value.nbytes
        decoded[name] = value
    return decoded


def _decode(name: str, jpeg: Jpeg, limit_bytes: int) -> NDArray[np.uint8]:
    try:
        # Reads the header only, and never tries another format.
        with JpegImagePlugin.JpegImageFile(io.BytesIO(jpeg.data)) as image:
            if 3 * image.width * image.height > limit_bytes:
                size = f"{image.height}x{image.width} pixels"
                raise failure("too_large", f"{shown(name)}: expected at most {limit_bytes} bytes decoded, got {size}")
            if image.mode == "L":
                raise failure("invalid_observation", f"{shown(name)}: expected a colour JPEG, got a greyscale one")
            return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    except (OSError, SyntaxError, ValueError) as cause:
        came = f"{len(jpeg.data)} bytes that do not decode ({cause})"
        raise failure("invalid_observation", f"{shown(name)}: expected a whole JPEG file, got {came}") from cause
