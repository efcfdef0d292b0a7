"""A recording's JSON messages. Foxglove's schemas allow no null and no list of lists, so these have neither."""

import base64
from typing import Any, ClassVar, Final

import numpy as np
from pydantic import BaseModel, ConfigDict

from taktd.engines.arrays import Array, Floats

FORMAT_VERSION: Final = 1
METADATA_NAME = "taktd"
SUFFIX = ".mcap"


class Part(BaseModel):
    """A message, or a part of one."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)
    schema_name: ClassVar[str]
    """Of a whole message: what a recording calls it."""


class Packed(Part):
    """An array's own bytes, little-endian."""

    dtype: str
    shape: list[int]
    base64: str

    @classmethod
    def of(cls, array: Array) -> "Packed":
        data = np.ascontiguousarray(array, array.dtype.newbyteorder("<")).tobytes()
        return cls(dtype=array.dtype.name, shape=list(array.shape), base64=base64.b64encode(data).decode())

    def array(self) -> Array:
        dtype = np.dtype(self.dtype).newbyteorder("<")
        return np.frombuffer(base64.b64decode(self.base64), dtype).reshape(self.shape)


class Input(Part):
    """One entry of the observation, under the name that the robot sent. It has one of the three, or was too large."""

    name: str
    text: str | None = None
    array: Packed | None = None
    topic: str | None = None
    """Where the image with this message's sequence number is."""
    ticks: int | None = None
    """If that image is a history: how many frames it has, the oldest at the top."""


class Row(Part):
    """One tick of a chunk."""

    joints: list[float]


class StageTime(Part):
    """The time that one stage took."""

    name: str
    ms: float


class RecordedTiming(Part):
    """The daemon's times for one request."""

    daemon_ms: float
    queue_ms: float
    decode_ms: float
    engine_ms: float
    stages: list[StageTime]


class Failure(Part):
    """The error with which a request ended."""

    code: str
    message: str


class Robot(Part):
    """The status that the robot sent."""

    name: str
    hz: float | None = None
    margin_ms: float | None = None
    executed: int = 0
    starved: int = 0
    episode: int | None = None


class RecordedRequest(Part):
    """One request to a policy, with its outcome."""

    schema_name = "taktd.Request"
    model: str
    fingerprint: str
    backend: str
    precision: str
    emulated: bool
    client: str
    robot: Robot | None = None
    made_up: bool = False
    """A timing probe or a benchmark, whose observation is no robot's."""
    observation: list[Input] = []
    state_name: str | None = None
    state: list[float] | None = None
    """For plots: it is in the observation too."""
    state_joints: list[str] | None = None
    action_joints: list[str] | None = None
    noise_law: str | None = None
    noise: Packed | None = None
    prefix: list[Row] | None = None
    delay_rows: int | None = None
    actions: list[Row] | None = None
    timing: RecordedTiming | None = None
    error: Failure | None = None


class Domain(Part):
    """One power sensor's reading."""

    name: str
    watts: float


class Power(Part):
    """The machine's power at one moment."""

    schema_name = "taktd.Power"
    total_w: float | None = None
    boundary: str | None = None
    origin: str | None = None
    reason: str | None = None
    """Why there is no total."""
    domains: list[Domain] = []
    throttling: list[str] | None = None


def rows_of(matrix: Array) -> list[Any]:
    """As plain data, which pydantic turns into rows several times faster than Python would."""
    return [{"joints": row} for row in matrix.tolist()]


def matrix_of(rows: list[Row]) -> Floats:
    """Exact: a float32 survives the way through JSON's doubles."""
    return np.array([row.joints for row in rows], np.float32)


def json_schema(message: type[Part]) -> dict[str, Any]:
    whole = message.model_json_schema()

    def plain(schema: dict[str, Any]) -> dict[str, Any]:
        schema = schema.get("anyOf", [schema])[0]
        schema = whole["$defs"][schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema
        if schema["type"] == "object":
            return {"type": "object", "properties": {name: plain(part) for name, part in schema["properties"].items()}}
        return {"type": schema["type"]} | ({"items": plain(schema["items"])} if "items" in schema else {})

    return plain(whole)
