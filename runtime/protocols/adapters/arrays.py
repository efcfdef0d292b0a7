"""The four ways in which those protocols put an array into msgpack. Nothing here unpickles."""

import io
import math
from typing import Any, Literal

import msgpack
import numpy as np
from PIL import Image

from taktd.engines.arrays import Array
from taktd.robots.errors import failure
from taktd.robots.wire import MAX_AXES, MAX_MESSAGE_BYTES, MAX_PAYLOAD_BYTES, Buffer, shown, unpack_bounded

Codec = Literal["npy", "msgpack-numpy", "openpi", "vla-eval"]


class MessageDecoder:
    """A decoder for one message. Afterwards `codec` is that of the message's arrays."""

    def __init__(self, default: Codec) -> None:
        self.codec, self._room_bytes = default, MAX_MESSAGE_BYTES
        self._reads_pictures = default == "vla-eval"  # The others have none, and some decode on the I/O thread.

    def decode(self, packed: Buffer) -> dict[Any, Any]:
        if len(packed) > MAX_MESSAGE_BYTES:
            raise failure("too_large", f"expected a message of at most {MAX_MESSAGE_BYTES // 2**20} MiB")
        try:
            message = unpack_bounded(packed, self._convert)
        except (ValueError, TypeError, LookupError, OSError, SyntaxError, msgpack.UnpackException) as cause:
            raise failure("bad_message", f"expected msgpack with whole arrays: {cause!r:.200}") from cause
        if not isinstance(message, dict):
            raise failure("bad_message", f"expected a msgpack map, got {shown(message)}")
        return message

    def _convert(self, entry: dict[Any, Any]) -> object:
        if "__ndarray_class__" in entry:
            self.codec = "npy"
            return _from_npy(entry["as_npy"])
        if b"nd" in entry:
            self.codec = "msgpack-numpy"
            if entry.get(b"kind"):
                raise failure(
                    "invalid_observation", "expected arrays of numbers; objects travel as pickles, which are refused"
                )
            return _array(entry[b"type"], entry[b"shape"] if entry[b"nd"] else [], entry[b"data"])
        if b"__ndarray__" in entry:
            return _array(entry[b"dtype"], entry[b"shape"], entry[b"data"])
        if b"__npgeneric__" in entry:
            return entry[b"data"]
        if "__ndarray__" in entry or ("__image__" in entry and entry["format"] == "raw"):
            return _array(entry["dtype"], entry["shape"], entry["data"])
        return self._picture(entry["data"]) if "__image__" in entry and self._reads_pictures else entry

    def _picture(self, data: bytes) -> Array:
        try:
            with Image.open(io.BytesIO(data), formats=("PNG", "JPEG")) as picture:
                self._room_bytes -= (size_bytes := 3 * picture.width * picture.height)
                if size_bytes <= MAX_PAYLOAD_BYTES and self._room_bytes >= 0:
                    return np.asarray(picture)
        except Image.DecompressionBombError:
            pass
        raise failure("too_large", f"expected pictures of at most {MAX_PAYLOAD_BYTES // 2**20} MiB each, once decoded")


def encode(message: object, codec: Codec) -> bytes:
    def packed(array: Array) -> dict[Any, Any]:
        if codec == "npy":
            np.save(stream := io.BytesIO(), np.ascontiguousarray(array), allow_pickle=False)
            return {"__ndarray_class__": True, "as_npy": stream.getvalue()}
        if codec == "msgpack-numpy":
            return {
                b"nd": True,
                b"type": array.dtype.str,
                b"kind": b"",
                b"shape": array.shape,
                b"data": array.tobytes(),
            }
        fields = {"__ndarray__": True, "data": array.tobytes(), "dtype": array.dtype.str, "shape": array.shape}
        return {key.encode(): value for key, value in fields.items()} if codec == "openpi" else fields

    return bytes(msgpack.packb(message, default=packed, unicode_errors="replace"))


def _from_npy(data: bytes) -> Array:
    stream = io.BytesIO(data)
    read_header = {(1, 0): np.lib.format.read_array_header_1_0, (2, 0): np.lib.format.read_array_header_2_0}
    try:
        shape, is_fortran, dtype = read_header[np.lib.format.read_magic(stream)](stream)
    except Exception as cause:  # numpy parses the header as Python, with any of that parser's errors.
        raise ValueError("not a .npy file") from cause
    array = _array(dtype.str, list(shape[::-1] if is_fortran else shape), memoryview(data)[stream.tell() :])
    return array.T if is_fortran else array


def _array(dtype: object, shape: object, data: Buffer) -> Array:
    """Numbers, or text as numpy holds it."""
    if not (isinstance(dtype, str) and len(dtype) < 9 and dtype[1:2] in tuple("biufU") and dtype[2:].isdecimal()):
        raise failure("invalid_observation", f"expected an array of numbers, got the dtype {shown(dtype)}")
    if not isinstance(shape, list) or len(shape) > MAX_AXES or any(type(n) is not int or n < 0 for n in shape):
        raise failure("bad_message", f"expected a shape of up to {MAX_AXES} sizes, got {shown(shape)}")
    if max(len(data), math.prod(filter(None, shape))) > MAX_PAYLOAD_BYTES:
        raise failure("too_large", f"expected arrays of at most {MAX_PAYLOAD_BYTES // 2**20} MiB each")
    return np.frombuffer(data, np.dtype(dtype)).reshape(shape)
