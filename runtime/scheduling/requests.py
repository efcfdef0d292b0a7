"""From a decoded message to a typed request."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from taktd.engines.arrays import Array
from taktd.engines.kinds.policy.guidance import Prefix
from taktd.engines.kinds.segmentation.prompts import MAX_PROMPTS, Prompt
from taktd.robots.errors import failure
from taktd.robots.status import RobotStatus
from taktd.robots.wire import Jpeg, Message, Value, shown

MAX_OBSERVATION_ENTRIES = 256
MAX_LABEL_CHARS = 128
_MAX_POINTS_READ = 256


@dataclass(frozen=True)
class Predict:
    noise: Array | str | None
    prefix: Prefix | None
    prefix_from: str | None = None
    """The fingerprint of the model that gave the prefix."""
    made_up: bool = False
    """A timing probe or a benchmark, whose observation is no robot's."""


@dataclass(frozen=True)
class Segment:
    prompts: list[Prompt]
    candidates: bool


@dataclass(frozen=True)
class Encode:
    """It needs only the observation."""


@dataclass(frozen=True)
class Imagine:
    latent: Array | str | None
    """None to start from the observation."""
    latent_space: str | None
    actions: Array | str
    frames: bool


@dataclass(frozen=True)
class Decode:
    latents: Array | str
    latent_space: str | None


Task = Predict | Segment | Encode | Imagine | Decode


@dataclass(frozen=True)
class Request:
    task: Task
    kind: str
    """Of the model that can do it."""
    model: str | None
    observation: dict[str, Value]
    size_bytes: int
    budget_ms: float
    """How long the client will wait. Work that is not done in that time is dropped."""
    robot: RobotStatus | None
    peer: str
    """Stands for the connection."""

    @property
    def margin_ms(self) -> float | None:
        return self.robot.margin_ms if self.robot else None


def request_id(message: Message) -> int:
    identifier = message.header.get("id")
    if type(identifier) is not int:
        raise failure("bad_message", f"'id': expected an integer, got {shown(identifier)}")
    return identifier


def parse_request(message: Message, peer: str) -> Request:
    """Its `op` is one of OPERATIONS."""
    header = message.header
    operation = OPERATIONS[header["op"]]
    # A field from a newer client might change the answer, so it cannot be skipped.
    if unknown := [key for key in header if key not in ("id", "op", "model", "budget_ms", *operation.fields)]:
        raise failure("bad_message", f"this daemon does not know the field {shown(unknown[0])}; upgrade it")
    message.check_size()
    model, budget_ms = header.get("model"), header.get("budget_ms")
    if not isinstance(model, str | None):
        raise failure("bad_message", f"'model': expected a name or nil, got {shown(model)}")
    if budget_ms is not None and not (type(budget_ms) in (int, float) and budget_ms >= 0):
        raise failure("bad_message", f"'budget_ms': expected a number from 0 up, or nil; got {shown(budget_ms)}")
    task, observation = operation.parse(message)
    return Request(
        task=task,
        kind=operation.kind,
        model=model,
        observation=observation,
        size_bytes=sum(map(len, message.payloads)),
        budget_ms=math.inf if budget_ms is None else budget_ms,
        robot=None if header.get("robot") is None else RobotStatus.read(header["robot"], "bad_message"),
        peer=peer,
    )


_Parsed = tuple[Task, dict[str, Value]]


def _predict(message: Message) -> _Parsed:
    observation = _observation(message)
    if type(delay_rows := message.header.get("delay_rows", 0)) is not int or delay_rows < 0:
        raise failure("bad_message", f"'delay_rows': expected an integer from 0 up, got {shown(delay_rows)}")
    rows = _optional_array(message, "prefix")
    prefix = None if rows is None else Prefix(rows, delay_rows)
    noise = _optional_array(message, "noise")
    return Predict(noise, prefix, _text(message, "prefix_from"), _flag(message, "made_up")), observation


def _segment(message: Message) -> _Parsed:
    entries = message.header.get("prompts")
    if not isinstance(entries, list | None) or len(entries or ()) > MAX_PROMPTS:
        came = len(entries) if isinstance(entries, list) else shown(entries)
        raise failure("invalid_prompt", f"'prompts': expected a list of at most {MAX_PROMPTS}, got {came}")
    task = Segment([_prompt(index, entry) for index, entry in enumerate(entries or ())], _flag(message, "candidates"))
    return task, {"frame": message.value("frame", message.header.get("frame"))}


def _imagine(message: Message) -> _Parsed:
    latent = _optional_array(message, "latent")
    if (latent is None) == (message.header.get("observation") is None):
        raise failure("bad_message", "expected either 'observation' or 'latent' to start from")
    task = Imagine(latent, _text(message, "latent_space"), _array(message, "actions"), _flag(message, "frames"))
    return task, _observation(message) if latent is None else {}


class _Operation(NamedTuple):
    kind: str
    fields: tuple[str, ...]
    parse: Callable[[Message], _Parsed]


OPERATIONS = {
    "predict": _Operation(
        "policy", ("observation", "noise", "prefix", "delay_rows", "prefix_from", "robot", "made_up"), _predict
    ),
    "segment": _Operation("segmentation", ("frame", "prompts", "candidates"), _segment),
    "encode": _Operation("world", ("observation",), lambda message: (Encode(), _observation(message))),
    "imagine": _Operation("world", ("observation", "latent", "latent_space", "actions", "frames"), _imagine),
    "decode": _Operation(
        "world",
        ("latents", "latent_space"),
        lambda message: (Decode(_array(message, "latents"), _text(message, "latent_space")), {}),
    ),
}


def _observation(message: Message) -> dict[str, Value]:
    entries = message.header.get("observation")
    if not isinstance(entries, dict) or not all(isinstance(name, str) for name in entries):
        raise failure("bad_message", f"'observation': expected a map with text keys, got {shown(entries)}")
    if len(entries) > MAX_OBSERVATION_ENTRIES:
        raise failure("too_large", f"expected at most {MAX_OBSERVATION_ENTRIES} entries, got {len(entries)}")
    return {name: message.value(name, entry) for name, entry in entries.items()}


def _prompt(index: int, entry: Any) -> Prompt:
    """The model checks it against the frame."""

    def refuse(field: str, expected: str, came: object) -> Exception:
        return failure("invalid_prompt", f"prompt {index}: expected {field} as {expected}, got {shown(came)}")

    if not isinstance(entry, dict) or entry.keys() - {"points", "background", "box", "label"}:
        raise refuse("it", "a map of points, background, box and label", entry)
    points: dict[str, Any] = {
        field: [] if entry.get(field) is None else entry[field] for field in ("points", "background")
    }
    for field, rows in points.items():
        if not isinstance(rows, list) or len(rows) > _MAX_POINTS_READ or not all(_are_numbers(row, 2) for row in rows):
            raise refuse(field, "a short list of (x, y)", rows)
    box, label = entry.get("box"), entry.get("label")
    if box is not None and not _are_numbers(box, 4):
        raise refuse("box", "(left, top, right, bottom)", box)
    if label is not None and not (isinstance(label, str) and len(label) <= MAX_LABEL_CHARS):
        raise refuse("label", f"text of at most {MAX_LABEL_CHARS} characters", label)
    return Prompt(points["points"], points["background"], box and tuple(box), label)


def _are_numbers(values: object, count: int) -> bool:
    return isinstance(values, list) and len(values) == count and all(type(value) in (int, float) for value in values)


def _flag(message: Message, field: str) -> bool:
    if not isinstance(value := message.header.get(field), bool | None):
        raise failure("bad_message", f"{field!r}: expected true or false, got {shown(value)}")
    return bool(value)


def _text(message: Message, field: str) -> str | None:
    if not isinstance(text := message.header.get(field), str | None):
        raise failure("bad_message", f"{field!r}: expected text or nil, got {shown(text)}")
    return text


def _optional_array(message: Message, field: str) -> Array | str | None:
    return None if message.header.get(field) is None else _array(message, field)


def _array(message: Message, field: str) -> Array | str:
    """The model checks its shape and type."""
    if isinstance(value := message.value(field, message.header.get(field)), Jpeg):
        raise failure("invalid_observation", f"{field!r}: expected an array, got bytes")
    return value
