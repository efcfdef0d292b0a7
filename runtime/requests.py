"""From a decoded message to a typed request."""

import math
from dataclasses import dataclass

from taktd.engines.arrays import Array
from taktd.engines.policy.guidance import Prefix
from taktd.robots.errors import failure
from taktd.robots.status import RobotStatus
from taktd.robots.wire import Jpeg, Message, Value, shown

MAX_OBSERVATION_ENTRIES = 256

_FIELDS = ("id", "op", "model", "observation", "noise", "prefix", "delay_rows", "budget_ms", "robot")


@dataclass(frozen=True)
class PredictRequest:
    model: str | None
    observation: dict[str, Value]
    noise: Array | str | None
    prefix: Prefix | None
    budget_ms: float
    """How long the client will wait. Work that cannot even start in that time is dropped."""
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


def parse_predict(message: Message, peer: str) -> PredictRequest:
    header = message.header
    # A field from a newer client might change the actions, so it cannot be skipped.
    if unknown := [key for key in header if key not in _FIELDS]:
        raise failure("bad_message", f"this daemon does not know the field {shown(unknown[0])}; upgrade it")
    message.check_size()
    model, entries, budget_ms = (header.get(key) for key in ("model", "observation", "budget_ms"))
    if not isinstance(model, str | None):
        raise failure("bad_message", f"'model': expected a name or nil, got {shown(model)}")
    if not isinstance(entries, dict) or not all(isinstance(name, str) for name in entries):
        raise failure("bad_message", f"'observation': expected a map with text keys, got {shown(entries)}")
    if len(entries) > MAX_OBSERVATION_ENTRIES:
        raise failure("too_large", f"expected at most {MAX_OBSERVATION_ENTRIES} entries, got {len(entries)}")
    if budget_ms is not None and not (type(budget_ms) in (int, float) and budget_ms >= 0):
        raise failure("bad_message", f"'budget_ms': expected a number from 0 up, or nil; got {shown(budget_ms)}")
    if type(delay_rows := header.get("delay_rows", 0)) is not int or delay_rows < 0:
        raise failure("bad_message", f"'delay_rows': expected an integer from 0 up, got {shown(delay_rows)}")
    prefix = _optional_array(message, "prefix")
    return PredictRequest(
        model=model,
        observation={name: message.value(name, entry) for name, entry in entries.items()},
        noise=_optional_array(message, "noise"),
        prefix=None if prefix is None else Prefix(prefix, delay_rows),
        budget_ms=math.inf if budget_ms is None else budget_ms,
        robot=None if header.get("robot") is None else RobotStatus.read(header["robot"], "bad_message"),
        peer=peer,
    )


def _optional_array(message: Message, field: str) -> Array | str | None:
    """The model checks its shape and type."""
    entry = message.header.get(field)
    value = None if entry is None else message.value(field, entry)
    if isinstance(value, Jpeg):
        raise failure("invalid_observation", f"{field!r}: expected an array, got bytes")
    return value
