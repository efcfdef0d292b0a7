"""From a finished request to a recording's messages. All of it happens in the recorder's thread."""

import contextlib
from dataclasses import dataclass
from typing import Any

import numpy as np
from foxglove_schemas_protobuf.CompressedImage_pb2 import CompressedImage
from foxglove_schemas_protobuf.RawImage_pb2 import RawImage

from taktd.engines.arrays import Floats
from taktd.engines.errors import InputError
from taktd.engines.kinds.inputs import as_frame, check_numbers
from taktd.engines.kinds.policy.kind import Predict
from taktd.engines.verify.recording import messages
from taktd.robots.errors import TaktdError
from taktd.robots.wire import Jpeg, Message, Value
from taktd.runtime.scheduling.requests import Request

# For all that is not a camera of the model: a client could send any amount of it.
_INLINE_BYTES = 2**16
_MAX_NAME_CHARS, _MAX_TICKS = 256, 32
_MAX_NUMBERS = 2**18
_OVERHEAD_BYTES = 2**14

Image = RawImage | CompressedImage


@dataclass(frozen=True)
class Entry:
    description: dict[str, Any]
    request: Request
    received_s: float
    """On the perf_counter clock."""
    outcome: Message | TaktdError

    @property
    def size_bytes(self) -> int:
        """About what it holds in memory."""
        texts = (len(text) for pair in self.request.task.inputs.items() for text in pair if isinstance(text, str))
        return _OVERHEAD_BYTES + self.request.size_bytes + sum(texts)

    def as_messages(self) -> dict[str, Image | messages.Request]:
        """By topic, with the images first."""
        description, task, robot = self.description, self.request.task, self.request.robot
        assert isinstance(task, Predict)
        images, inputs = self._observation()
        state = next(entry for entry in description["inputs"] if entry["type"] == "vector")
        sent_as = next((name for name in _names(state) if name in self.request.task.inputs), None)
        pose = _numbers(self.request.task.inputs[sent_as], 1, 2) if sent_as else None
        prefix, noise = _numbers(task.prefix, 2), _numbers(task.noise, 2, 3)
        request = messages.Request(
            model=description["name"],
            **{key: description[key] for key in ("fingerprint", "backend", "precision", "emulated")},
            client=self.request.peer,
            robot=messages.Robot(**vars(robot)) if robot else None,
            made_up=bool(task.made_up),
            observation=inputs,
            state_name=sent_as,
            state=None if pose is None else np.atleast_2d(pose)[-1].tolist(),
            state_joints=state["joints"],
            action_joints=description["outputs"][0]["joints"],
            noise_law=description["noise"]["law"],
            noise=None if noise is None else messages.Packed.of(noise),
            prefix=None if prefix is None else messages.rows_of(prefix),
            delay_rows=None if task.prefix is None else task.delay_rows,
            **self._ending(),
        )
        return {**images, f"/{description['name']}/request": request}

    def _observation(self) -> tuple[dict[str, Image], list[messages.Input]]:
        known = {name: entry for entry in self.description["inputs"] for name in _names(entry)}
        images, inputs, room_bytes = {}, [], _INLINE_BYTES
        # What the model reads has the first claim on the room.
        for name, value in sorted(self.request.task.inputs.items(), key=lambda item: item[0] not in known):
            fields: dict[str, Any] = {}
            if name in known and known[name]["type"] == "image" and (image := _image(name, value)) is not None:
                topic = f"/{self.description['name']}/{'jpeg' if isinstance(value, Jpeg) else 'image'}/{name}"
                images[topic], fields = (
                    image,
                    {
                        "topic": topic,
                        "ticks": len(value) if isinstance(value, np.ndarray) and value.ndim == 4 else None,
                    },
                )
            elif isinstance(value, str) and len(value) <= room_bytes:
                room_bytes, fields = room_bytes - len(value), {"text": value}
            elif isinstance(value, np.ndarray) and value.nbytes <= room_bytes:
                room_bytes, fields = room_bytes - value.nbytes, {"array": messages.Packed.of(value)}
            inputs.append(messages.Input(name=name[:_MAX_NAME_CHARS], **fields))
        return images, inputs

    def _ending(self) -> dict[str, Any]:
        if isinstance(outcome := self.outcome, TaktdError):
            return {"error": messages.Failure(code=outcome.code, message=str(outcome))}
        actions, timing = outcome.own_value("actions"), outcome.header["timing"]
        stages = [messages.Stage(name=name, ms=ms) for name, ms in timing["stages_ms"].items()]
        return {"actions": messages.rows_of(np.asarray(actions)), "timing": messages.Timing(**timing, stages=stages)}


def power_message(report: dict[str, Any]) -> messages.Power:
    widest = report["bridged"] or report["measured"] or {}
    return messages.Power(
        total_w=report["total_w"],
        boundary=widest.get("boundary"),
        origin=widest.get("origin"),
        reason=report["reason"],
        domains=[messages.Domain(**domain) for domain in report["domains"] if domain["watts"] is not None],
        throttling=report["conditions"]["throttling"],
    )


def _names(entry: dict[str, Any]) -> list[str]:
    return [entry["name"], *entry["aliases"]]


def _numbers(value: object, *axes: int) -> Floats | None:
    """As the model took them. None for what it would have refused."""
    if isinstance(value, np.ndarray) and value.ndim in axes and 0 < value.size <= _MAX_NUMBERS:
        with contextlib.suppress(InputError):
            return check_numbers("", value, value.shape)
    return None


def _image(name: str, value: Value) -> Image | None:
    if isinstance(value, Jpeg):
        return CompressedImage(frame_id=name, format="jpeg", data=bytes(value.data))
    if isinstance(value, np.ndarray):
        with contextlib.suppress(InputError):
            ticks = value if value.ndim == 4 and 0 < len(value) <= _MAX_TICKS else [value]
            height, width, _ = (frame := np.concatenate([as_frame(name, tick) for tick in ticks])).shape
            layout = {"height": height, "width": width, "step": 3 * width}
            return RawImage(frame_id=name, encoding="rgb8", data=frame.tobytes(), **layout)
    return None
