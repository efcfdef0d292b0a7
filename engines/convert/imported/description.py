"""The manifest that a user writes for a policy, format version 1. docs/importing.md describes each field."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Final, Literal, TypeVar

from pydantic import BeforeValidator, Field, NonNegativeInt

from taktd.engines.bundle.manifest import Precision
from taktd.engines.bundle.schema import Section
from taktd.engines.documents import parse, read_toml
from taktd.engines.errors import CheckpointError, listing
from taktd.engines.kinds.policy.spec import ActionSpace, Fit

FORMAT_VERSION: Final = 1
UNKNOWN = "?"

# Strict, so that true or "2" is not taken for a number.
_Number = Annotated[float, Field(strict=True)]
Positive = Annotated[float, Field(strict=True, gt=0)]
PositiveInt = Annotated[int, Field(strict=True, gt=0)]
_AS_LIST = BeforeValidator(lambda value: value if isinstance(value, list) else [value])
Numbers = Annotated[list[_Number], _AS_LIST]
Positives = Annotated[list[Positive], _AS_LIST]


class Tensor(Section):
    shape: list[PositiveInt] = Field(min_length=1)


class Normalized(Tensor):
    """model value = (robot value − mean) / std"""

    mean: Numbers
    std: Positives


class Image(Normalized):
    kind: Literal["image"]
    cameras: list[str] = Field(min_length=1)
    layout: Literal["channels_first", "channels_last"]
    resize: Fit


class Latent(Tensor):
    kind: Literal["latent"]
    encoder: str
    """The bundle of the world model that gave the latents in training."""


class State(Normalized):
    kind: Literal["state"]
    name: str
    size: PositiveInt
    joints: list[str] | None = None


class TokenIds(Tensor):
    kind: Literal["token_ids"]
    name: str
    tokenizer: str
    pad_id: NonNegativeInt
    ending: str


class TokenMask(Tensor):
    kind: Literal["token_mask"]


class Noise(Tensor):
    kind: Literal["noise"]
    law: Literal["normal", "uniform"]


class Constant(Tensor):
    kind: Literal["constant"]
    shape: list[PositiveInt]
    value: _Number


class Context(Tensor):
    """What the first file gives to the step. As the step's input, `of` names that output if its name differs."""

    kind: Literal["context"]
    of: str | None = None


class Time(Tensor):
    kind: Literal["time"]
    shape: list[PositiveInt]


class Actions(Normalized):
    kind: Literal["actions"]
    size: PositiveInt
    joints: list[str] | None = None
    fps: Positive | None = None
    space: ActionSpace | None = None
    execute_rows: PositiveInt | None = None


class Unused(Tensor):
    kind: Literal["unused"]
    shape: list[PositiveInt]


Input = Image | Latent | State | TokenIds | TokenMask | Noise | Constant | Context | Time
Kind = TypeVar("Kind", bound=Tensor)


class Part(Section):
    """One file."""

    file: str
    inputs: dict[str, Annotated[Input, Field(discriminator="kind")]]
    outputs: dict[str, Annotated[Actions | Context | Unused, Field(discriminator="kind")]]

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {**self.inputs, **self.outputs}


class Step(Part):
    """Its `noise` is the chunk so far, and its `actions` are that chunk's velocity."""

    steps: Annotated[PositiveInt, Field(le=1000)]
    noise_time: _Number
    actions_time: _Number

    @property
    def step_size(self) -> float:
        return (self.actions_time - self.noise_time) / self.steps


class Description(Part):
    format_version: Literal[1]
    kind: Literal["policy"] = "policy"
    precision: Precision
    step: Step | None = None

    @property
    def parts(self) -> list[Part]:
        return [self, self.step] if self.step else [self]

    def of_kind(self, kind: type[Kind]) -> dict[str, Kind]:
        """Of both files."""
        of_step = {f"step.{name}": tensor for name, tensor in (self.step.tensors if self.step else {}).items()}
        return {name: tensor for name, tensor in (self.tensors | of_step).items() if isinstance(tensor, kind)}


def read_description(path: Path) -> Description:
    return parse(Description, read_filled_in(path), path, CheckpointError)


def beside(manifest: Path, name: str) -> Path:
    return manifest.parent / Path(name).expanduser()


def read_filled_in(path: Path) -> dict[str, Any]:
    document = read_toml(path, CheckpointError)
    if isinstance(version := document.get("format_version"), int) and version > FORMAT_VERSION:
        raise CheckpointError(f"{path} has format version {version}; this taktd reads {FORMAT_VERSION}. Upgrade taktd.")
    if unknown := list(_unknowns(document)):
        raise CheckpointError(f'{path}: fill in each "{UNKNOWN}", as it was in training: {listing(unknown)}')
    return document


def _unknowns(table: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _unknowns(value, f"{prefix}{key}.")
        elif value == UNKNOWN or (isinstance(value, list) and UNKNOWN in value):
            yield prefix + key
