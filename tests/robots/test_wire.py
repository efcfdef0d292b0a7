"""The wire format, against the bytes that docs/protocol.md specifies."""

import io
import struct
import subprocess
import sys
from contextlib import suppress

import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image

from taktd.robots import TaktdError
from taktd.robots.transport.jpeg import decode_jpegs, encode_jpeg
from taktd.robots.wire import DTYPES, Jpeg, Message

numeric_dtypes = st.one_of(arrays.integer_dtypes(), arrays.unsigned_integer_dtypes(), arrays.floating_dtypes())
anything = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 2**63) | st.floats() | st.sampled_from([*DTYPES, "O", "jpeg"]),
    lambda inner: st.lists(inner, max_size=4),
)


def test_an_array_is_little_endian_row_major_bytes():
    message = Message()
    message.header["x"] = message.attach("x", np.array([[1, 3], [2, 4]], ">f4").T)
    tag, header, payload = message.encode()
    assert tag == b"taktd/1"
    assert msgpack.unpackb(header) == {"x": {"dtype": "float32", "shape": [2, 2], "payload": 0}}
    assert bytes(payload) == struct.pack("<4f", 1, 2, 3, 4)


def test_a_frame_is_copied_at_neither_end():
    frame, message = np.zeros((480, 640, 3), np.uint8), Message()
    message.header["x"] = message.attach("x", frame)
    received = Message.decode(message.encode())
    assert np.shares_memory(received.value("x", received.header["x"]), frame)


@given(array=arrays.arrays(numeric_dtypes, arrays.array_shapes(min_dims=0, min_side=0)), flipped=st.booleans())
def test_any_numeric_array_survives(array, flipped):
    array, message = array.T if flipped else array, Message()
    message.header["x"] = message.attach("x", array)
    received = Message.decode([bytes(frame) for frame in message.encode()])
    result = received.value("x", received.header["x"])
    assert (result.shape, result.dtype.name) == (array.shape, array.dtype.name)
    np.testing.assert_array_equal(result, array)


@given(
    entry=st.dictionaries(st.sampled_from(["dtype", "shape", "encoding"]), anything),
    index=st.just(0) | anything,
    payload=st.binary(max_size=8),
)
def test_any_entry_gives_its_own_bytes_or_a_typed_error(entry, index, payload):
    with suppress(TaktdError):
        value = Message({}, [payload]).value("x", entry | {"payload": index})
        assert (value.data if isinstance(value, Jpeg) else value.tobytes()) == payload


@given(header=st.binary(max_size=40), is_request=st.booleans())
def test_any_bytes_give_a_header_or_a_typed_error(header, is_request):
    with suppress(TaktdError):
        assert isinstance(Message.decode([b"taktd/1", header], is_request=is_request).header, dict)


@given(value=st.recursive(st.none(), lambda inner: st.lists(inner, max_size=2), max_leaves=9), wraps=st.integers(0, 20))
def test_a_request_is_refused_exactly_when_it_is_nested_too_deep(value, wraps):
    def depth(node):
        return 0 if node is None else 1 + max(map(depth, node), default=0)

    for _ in range(wraps):
        value = [None, value, []]
    frames = [b"taktd/1", msgpack.packb({"x": value})]
    if 1 + depth(value) <= 16:
        assert Message.decode(frames, is_request=True).header == {"x": value}
    else:
        with pytest.raises(TaktdError, match="nested"):
            Message.decode(frames, is_request=True)


def test_a_jpeg_keeps_its_channel_order_and_size():
    frame = np.full((24, 40, 3), (250, 120, 10), np.uint8)
    np.testing.assert_allclose(decode_jpegs({"x": encode_jpeg(frame, 95)})["x"], frame, atol=2)


def test_a_small_jpeg_of_a_huge_image_is_refused_before_it_is_decoded():
    data = bytearray(encode_jpeg(np.zeros((8, 8, 3), np.uint8), 90).data)
    struct.pack_into(">HH", data, data.index(b"\xff\xc0") + 5, 60_000, 60_000)
    with pytest.raises(TaktdError, match="60000x60000") as caught:
        decode_jpegs({"x": Jpeg(bytes(data))})
    assert caught.value.code == "too_large"


def test_only_jpeg_is_decoded():
    stream = io.BytesIO()
    Image.new("RGB", (8, 8)).save(stream, "PNG")
    with pytest.raises(TaktdError, match="expected a whole JPEG"):
        decode_jpegs({"x": Jpeg(stream.getvalue())})


def test_reading_keys_and_limits_needs_no_other_package(tmp_path):
    (tmp_path / "arm.urdf").write_text('<robot><joint name="wrist" type="continuous"/></robot>', "utf-16")
    script = """
import pathlib, sys, numpy.typing, zmq, msgpack
before = set(sys.modules)
from taktd.robots.profiles import load_limits
from taktd.robots.transport.keys import read_key, write_new_keys
load_limits("so101"), load_limits("arm.urdf"), read_key(write_new_keys(pathlib.Path("arm"))[0])
print(*{name.split(".")[0] for name in set(sys.modules) - before} - set(sys.stdlib_module_names))
"""
    imported = subprocess.check_output([sys.executable, "-c", script], text=True, cwd=tmp_path).split()
    assert [name for name in imported if "tomli" not in name and "mypyc" not in name] == ["taktd"]  # For Python 3.10.


def test_the_client_imports_only_numpy_pyzmq_and_msgpack():
    script = """
import sys, numpy.typing, zmq, msgpack
before = set(sys.modules)
from taktd.robots import Client
print(*{name.split(".")[0] for name in set(sys.modules) - before} - set(sys.stdlib_module_names))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["taktd"]
