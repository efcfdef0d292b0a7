"""The wire format, for both ends. docs/protocol.md is its specification.

A message is a version tag, a msgpack header, and one more frame for each array or JPEG that the header names.
"""

import math
import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgpack
import numpy as np
from numpy.typing import NDArray

from taktd.robots.errors import failure

DEFAULT_ENDPOINT = "tcp://127.0.0.1:5555"
TAG = b"taktd/1"
TAG_PREFIX = b"taktd/"
HINTS = ("made_up",)
"""Request fields that change no action. An older daemon would refuse them, so `describe` lists those that it takes."""

MAX_HEADER_BYTES = 2**20
MAX_PAYLOAD_BYTES = 32 * 2**20
MAX_MESSAGE_BYTES = 128 * 2**20
MAX_PAYLOADS = 64
MAX_AXES = 8
MAX_NESTING = 16
MAX_HEADER_VALUES = 2**14

_INTEGERS = ("uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64")
DTYPES = {name: np.dtype(name).newbyteorder("<") for name in ("bool", *_INTEGERS, "float16", "float32", "float64")}

Buffer = bytes | memoryview

_quoting = reprlib.Repr()
_quoting.maxstring, _quoting.maxlevel, _quoting.maxlist = 120, 2, MAX_AXES + 1
shown = _quoting.repr
"""Quotes what the other end sent for a message: short, escaped, and safe on nesting of any depth."""


@dataclass(frozen=True)
class Jpeg:
    """An image that travels compressed."""

    data: Buffer


WireValue = NDArray[Any] | Jpeg | str


@dataclass
class Message:
    """One request or reply: a header, and the bytes of the arrays and JPEG files that it names."""

    header: dict[str, Any] = field(default_factory=dict)
    payloads: list[Buffer] = field(default_factory=list)

    def attach(self, name: str, value: WireValue) -> object:
        """Add a value's bytes to the message, without copying where possible. Returns its entry for the header."""
        if isinstance(value, str):
            return value
        if isinstance(value, Jpeg):
            entry: dict[str, object] = {"encoding": "jpeg"}
            payload = value.data
        elif (dtype := value.dtype.name) in DTYPES:
            entry = {"dtype": dtype, "shape": value.shape}
            payload = np.ascontiguousarray(value, DTYPES[dtype]).reshape(-1).view(np.uint8).data
        else:
            raise _unsupported_dtype(name, str(value.dtype))
        _check_size(shown(name), len(payload), MAX_PAYLOAD_BYTES)
        self.payloads.append(payload)
        return entry | {"payload": len(self.payloads) - 1}

    def value(self, name: str, entry: object) -> WireValue:
        """The value that a header entry stands for. Arrays are views of the message's own bytes."""
        if isinstance(entry, str):
            return entry
        index = entry.get("payload") if isinstance(entry, dict) else None
        if not isinstance(entry, dict) or type(index) is not int:
            raise failure("bad_message", f"{shown(name)}: expected text or a map with 'payload', got {shown(entry)}")
        if not 0 <= index < len(self.payloads):
            raise failure("bad_message", f"{shown(name)}: expected payload {index}, got {len(self.payloads)} payloads")
        payload = self.payloads[index]
        _check_size(shown(name), len(payload), MAX_PAYLOAD_BYTES)
        encoding = entry.get("encoding", "raw")
        if encoding == "jpeg":
            return Jpeg(payload)
        if encoding != "raw":
            raise failure("bad_message", f"{shown(name)}: expected encoding 'raw' or 'jpeg', got {shown(encoding)}")
        return _array(name, entry.get("dtype"), entry.get("shape"), payload)

    def own_value(self, name: str) -> WireValue:
        """A value of a message that was made here, and not decoded."""
        return self.value(name, self.header[name] | {"shape": list(self.header[name]["shape"])})

    def check_size(self) -> None:
        if len(self.payloads) > MAX_PAYLOADS:
            raise failure("too_large", f"expected at most {MAX_PAYLOADS} arrays in a message, got {len(self.payloads)}")
        _check_size("the message", sum(map(len, self.payloads)), MAX_MESSAGE_BYTES)

    def encode(self) -> list[Buffer]:
        try:
            header = msgpack.packb(self.header)
        except UnicodeError as cause:
            raise failure("invalid_observation", f"expected text that UTF-8 can hold: {cause}") from cause
        _check_size("the header with its text", len(header), MAX_HEADER_BYTES)
        self.check_size()
        return [TAG, header, *self.payloads]

    @classmethod
    def decode(cls, frames: Sequence[Buffer], *, is_request: bool = False) -> "Message":
        """A request's header is bounded, since other clients wait while it is read."""
        tag = bytes(frames[0][:32]) if frames else b""
        if not tag.startswith(TAG_PREFIX):
            raise failure("wrong_protocol", f"expected taktd's protocol, whose first frame is {TAG!r}; got {tag!r}")
        if tag != TAG:
            raise failure("unsupported_version", f"expected protocol {TAG!r}, got {tag!r}. Upgrade the older end.")
        if len(frames) < 2:
            raise failure("bad_message", "expected a msgpack header after the tag, got no further frame")
        _check_size("the header", len(frames[1]), MAX_HEADER_BYTES)
        try:
            header = unpack_bounded(frames[1]) if is_request else msgpack.unpackb(frames[1])
        except (ValueError, TypeError, msgpack.UnpackException) as cause:
            reason = str(cause) or type(cause).__name__
            raise failure("bad_message", f"expected a msgpack map with text keys as the header: {reason}") from cause
        if not isinstance(header, dict):
            raise failure("bad_message", f"expected a map as the header, got {shown(header)}")
        return cls(header, list(frames[2:]))


def unpack_bounded(packed: Buffer, convert: Callable[[dict[Any, Any]], object] | None = None) -> object:
    """msgpack within the limits on values and nesting. `convert` may turn each map into something else."""
    depths: dict[int, int] = {}
    values = 0

    def measure(container: list[object] | dict[str, object]) -> object:
        nonlocal values
        if (values := values + len(container) + 1) > MAX_HEADER_VALUES:
            raise _too_many_values()
        children = container.values() if isinstance(container, dict) else container
        nested = [depths.get(id(child), 1) for child in children if isinstance(child, list | dict)]
        depths[id(container)] = depth = 1 + max(nested, default=0)
        if depth > MAX_NESTING:
            raise _too_deep()
        return convert(container) if convert and isinstance(container, dict) else container

    limits = {"max_array_len": MAX_HEADER_VALUES, "max_map_len": MAX_HEADER_VALUES, "max_ext_len": 0}
    try:
        return msgpack.unpackb(packed, list_hook=measure, object_hook=measure, **limits)
    except msgpack.StackError as cause:
        raise _too_deep() from cause
    except ValueError as cause:
        if "max_array_len" in str(cause) or "max_map_len" in str(cause):
            raise _too_many_values() from cause
        raise


def _too_many_values() -> Exception:
    return failure("too_large", f"expected at most {MAX_HEADER_VALUES} values in the header")


def _too_deep() -> Exception:
    return failure("too_large", f"expected maps and lists nested at most {MAX_NESTING} deep in the header")


def _array(name: str, dtype: object, shape: object, payload: Buffer) -> NDArray[Any]:
    if not isinstance(dtype, str) or dtype not in DTYPES:
        raise _unsupported_dtype(name, dtype)
    if not isinstance(shape, list) or len(shape) > MAX_AXES or any(type(n) is not int or n < 0 for n in shape):
        raise failure("bad_message", f"{shown(name)}: expected a shape of up to {MAX_AXES} sizes, got {shown(shape)}")
    # Zeros are left out so that an empty array cannot claim an axis that numpy would overflow on.
    _check_size(shown(name), math.prod(filter(None, shape)), MAX_PAYLOAD_BYTES)
    expected_bytes = math.prod(shape) * DTYPES[dtype].itemsize
    if len(payload) != expected_bytes:
        raise failure(
            "bad_message",
            f"{shown(name)}: expected {expected_bytes} bytes for {dtype} of shape {tuple(shape)}, got {len(payload)}",
        )
    return np.frombuffer(payload, DTYPES[dtype]).reshape(shape)


def _unsupported_dtype(name: str, dtype: object) -> Exception:
    problem = f"{shown(name)}: expected text or an array of {', '.join(DTYPES)}; got dtype {shown(dtype)}"
    return failure("invalid_observation", problem)


def _check_size(what: str, size_bytes: int, limit_bytes: int) -> None:
    if size_bytes > limit_bytes:
        limit = f"{limit_bytes} bytes ({limit_bytes // 2**20} MiB)"
        raise failure("too_large", f"{what} is too large: expected at most {limit}, got {size_bytes}")
