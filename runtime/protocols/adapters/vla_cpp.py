"""vla.cpp's ZeroMQ client. It tokenizes, and fits the frames to the model's size, by itself."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessages

from taktd.robots.errors import TaktdError, failure
from taktd.robots.wire import MAX_PAYLOAD_BYTES, Buffer, Jpeg, WireValue
from taktd.runtime.errors import as_failure
from taktd.runtime.protocols.adapters.names import ClientObservation, NameMapping
from taktd.runtime.protocols.adapters.session import AdapterAnswer, AdapterSession

FAMILIES = ("smolvla", "pi0")
_MAX_MESSAGE_BYTES = 64 * 2**20
# A descriptor loads on every release of protobuf, which a generated module does not. vla_cpp.proto is its source.
_DESCRIPTORS = FileDescriptorSet.FromString(Path(__file__).with_suffix(".binpb").read_bytes())
_MESSAGES: dict[str, Any] = GetMessages(_DESCRIPTORS.file)
_Request, _Response = _MESSAGES["PredictRequest"], _MESSAGES["PredictResponse"]


def handle(
    session: AdapterSession, frames: Sequence[Buffer], admit: Callable[[], None], send: Callable[[bytes], None]
) -> None:
    """Answers one message, and calls `send` exactly once."""
    request = _Request()

    def done(outcome: AdapterAnswer | TaktdError) -> None:
        fields = {"error": str(outcome)} if isinstance(outcome, TaktdError) else _answer_fields(outcome)
        send(_Response(request_id=request.request_id, **fields).SerializeToString())

    try:
        if len(frames) != 1 or len(frames[0]) > _MAX_MESSAGE_BYTES:
            raise failure("bad_message", "expected vla.cpp's protocol at this address: one frame of at most 64 MiB")
        try:
            request = _Request.FromString(bytes(frames[0]))
        except DecodeError as cause:
            raise failure("bad_message", "expected a PredictRequest, and this does not parse as one") from cause
        admit()
        names, noise = session.names, np.array(request.noise, np.float32)
        rows, width = names.description["noise"]["shape"]
        if noise.size not in (0, rows * width):
            raise failure("invalid_observation", f"noise: expected none, or {rows} x {width} values; got {noise.size}")
        session.ask(names, _observation_in(request, names), done, noise.reshape(rows, width) if noise.size else None)
    except Exception as error:
        done(as_failure(error))


def _observation_in(request: Any, names: NameMapping) -> ClientObservation:
    if request.precomputed_img_emb or request.attention_mask:
        raise failure(
            "invalid_observation", "precomputed_img_emb and attention_mask are not supported; send the images"
        )
    # The images have no names. Without a mapping of "0", "1" and so on, they are in the policy's order.
    keys = [key for key in sorted(names.cameras) if key.isdecimal()]
    keys = [str(index) for index in range(int(keys[-1]) + 1)] if keys else list(names.cameras)
    if len(request.images) > len(keys):
        raise failure("invalid_observation", f"expected at most {len(keys)} images, got {len(request.images)}")
    state = np.array(request.state, np.float32)
    if names.state_size and (len(state) < names.state_size or state[names.state_size :].any()):
        problem = f"state: expected the policy's {names.state_size} values, and only zeros after them"
        raise failure("invalid_observation", problem)
    frames = {key: _frame(image) for key, image in zip(keys, request.images, strict=False)}
    return ClientObservation(frames, {"state": state[: names.state_size]}, np.array(request.lang_tokens, np.int32))


def _frame(image: Any) -> WireValue:
    if image.encoding == image.JPEG:
        return Jpeg(image.data)
    dtype, shape = np.dtype("<f4" if image.encoding == image.FLOATS else np.uint8), (image.height, image.width, 3)
    if (
        image.encoding not in (image.BYTES, image.FLOATS)
        or not 3 * image.height * image.width * dtype.itemsize == len(image.data) <= MAX_PAYLOAD_BYTES
    ):
        raise failure(
            "invalid_observation", f"an image's {len(image.data)} bytes do not fit its encoding and its size {shape}"
        )
    frame = np.frombuffer(image.data, dtype).reshape(shape)
    if image.encoding == image.BYTES or not frame.size:
        return frame
    if not (frame.min() > -1e-3 and frame.max() < 1.001):
        raise failure("invalid_observation", "expected an image's floats to be from 0 to 1")
    return np.asarray(np.rint(255 * frame), np.uint8)


def _answer_fields(answer: AdapterAnswer) -> dict[str, object]:
    actions, width = answer.names.joined(answer.actions), answer.names.description["noise"]["shape"][1]
    stages_ms = answer.timing["stages_ms"]
    return {
        "action_chunk": np.pad(actions, ((0, 0), (0, width - actions.shape[1]))).ravel().tolist(),
        "chunk_size": len(actions),
        "action_dim": width,
        "latency_ms_total": answer.timing["daemon_ms"],
        "latency_ms_inference": answer.timing["engine_ms"],
        # A GPU's request is one graph, and these stay unset.
        "latency_ms_prefill": sum(ms for stage, ms in stages_ms.items() if stage.startswith(("embed", "prefix"))),
        "latency_ms_denoise": stages_ms.get("step", 0.0),
        "latency_ms_vision": stages_ms.get("vision", 0.0),
    }
