"""The manifest that a user writes, format version 1: its reading, and a policy's tables. See docs/importing.md."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Final, Literal, TypeVar

from pydantic import BeforeValidator, Field, NonNegativeInt

from taktd.engines.bundle.manifest import Precision
from taktd.engines.bundle.schema import Section
from taktd.engines.documents import read_toml
from taktd.engines.errors import CheckpointError, listing
from taktd.engines.kinds.inputs import ActionSpace
from taktd.engines.kinds.policy.spec import Fit

FORMAT_VERSION: Final = 1
UNKNOWN = "?"

# Strict, so that true or "2" is not taken for a number.
_Number = Annotated[float, Field(strict=True)]
Positive = Annotated[float, Field(strict=True, gt=0)]
PositiveInt = Annotated[int, Field(strict=True, gt=0)]
_AS_LIST = BeforeValidator(lambda value: value if isinstance(value, list) else [value])
Numbers = Annotated[list[_Number], _AS_LIST]
Positives = Annotated[list[Positive], _AS_LIST]


class ContradictionError(Exception):
    """A manifest that contradicts itself or its files. It gets the manifest's path on its way out."""


class ScaledTable(Section):
    """A tensor for which model value = (robot value − mean) / std. A colour's robot value is from 0 to 1."""

    mean: Numbers
    std: Positives

    def per_value(self, size: int) -> tuple[list[float], list[float]]:
        """The mean and the standard deviation of each of `size` values."""
        mean, std = (values * size if len(values) == 1 else values for values in (self.mean, self.std))
        if len(mean) != size or len(std) != size:
            counts = f"{len(self.mean)} and {len(self.std)}"
            raise ContradictionError(f"a tensor needs one mean and std, or {size} of each; got {counts}")
        return mean, std

    def per_colour(self) -> tuple[list[float], list[float]]:
        if max(map(max, scaling := self.per_value(3))) > 1:
            raise ContradictionError("an image's mean and std are for levels from 0 to 1; divide yours by 255")
        return scaling


class TensorTable(Section):
    """A tensor of the user's file, with its shape for a batch of one."""

    shape: list[PositiveInt] = Field(min_length=1)


class ImageTable(ScaledTable, TensorTable):
    """An input that holds one or more cameras' frames."""

    kind: Literal["image"]
    cameras: list[str] = Field(min_length=1)
    layout: Literal["channels_first", "channels_last"]
    resize: Fit


class LatentTable(TensorTable):
    """An input that holds a world model's latent."""

    kind: Literal["latent"]
    encoder: str
    """The bundle of the world model that gave the latents in training."""


class StateTable(ScaledTable, TensorTable):
    """An input that holds the robot's joints."""

    kind: Literal["state"]
    name: str
    size: PositiveInt
    joints: list[str] | None = None


class TokenIdsTable(TensorTable):
    """An input that holds the instruction's tokens."""

    kind: Literal["token_ids"]
    name: str
    tokenizer: str
    pad_id: NonNegativeInt
    ending: str


class TokenMaskTable(TensorTable):
    """An input that is 1 for each real token."""

    kind: Literal["token_mask"]


class NoiseTable(TensorTable):
    """An input that holds the request's noise."""

    kind: Literal["noise"]
    law: Literal["normal", "uniform"]


class ConstantTable(TensorTable):
    """An input that always holds the same number."""

    kind: Literal["constant"]
    shape: list[PositiveInt]
    value: _Number


class ContextTable(TensorTable):
    """A tensor that the first file gives to the step. As the step's input, `of` names that output."""

    kind: Literal["context"]
    of: str | None = None


class TimeTable(TensorTable):
    """An input that holds the flow's time at this step."""

    kind: Literal["time"]
    shape: list[PositiveInt]


class ActionsTable(ScaledTable, TensorTable):
    """The output that holds the chunk."""

    kind: Literal["actions"]
    size: PositiveInt
    joints: list[str] | None = None
    fps: Positive | None = None
    space: ActionSpace | None = None
    execute_rows: PositiveInt | None = None


class UnusedTable(TensorTable):
    """An output that taktd ignores."""

    kind: Literal["unused"]
    shape: list[PositiveInt]


InputTable = (
    ImageTable
    | LatentTable
    | StateTable
    | TokenIdsTable
    | TokenMaskTable
    | NoiseTable
    | ConstantTable
    | ContextTable
    | TimeTable
)
TableT = TypeVar("TableT", bound=TensorTable)


class FileTable(Section):
    """One file, with a table for each of its tensors."""

    file: str
    inputs: dict[str, Annotated[InputTable, Field(discriminator="kind")]]
    outputs: dict[str, Annotated[ActionsTable | ContextTable | UnusedTable, Field(discriminator="kind")]]

    @property
    def tensors(self) -> dict[str, TensorTable]:
        return {**self.inputs, **self.outputs}


class StepTable(FileTable):
    """The file that runs at each step. Its `noise` is the chunk so far, and its `actions` are that chunk's velocity."""

    steps: Annotated[PositiveInt, Field(le=1000)]
    noise_time: _Number
    actions_time: _Number

    @property
    def step_size(self) -> float:
        return (self.actions_time - self.noise_time) / self.steps


class PolicyManifest(FileTable):
    """A policy's whole manifest."""

    format_version: Literal[1]
    kind: Literal["policy"] = "policy"
    precision: Precision
    step: StepTable | None = None

    @property
    def parts(self) -> list[FileTable]:
        return [self, self.step] if self.step else [self]

    def of_kind(self, kind: type[TableT]) -> dict[str, TableT]:
        """The tensors of that kind, in both files."""
        of_step = {f"step.{name}": tensor for name, tensor in (self.step.tensors if self.step else {}).items()}
        return {name: tensor for name, tensor in (self.tensors | of_step).items() if isinstance(tensor, kind)}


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
