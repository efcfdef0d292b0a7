"""The manifest that a user writes for a segmenter or a world model, format version 1."""

from typing import Annotated, Literal

from pydantic import Field

from taktd.engines.bundle.schema import Section
from taktd.engines.convert.imported.manifest import Numbers, Positive, PositiveInt, Positives
from taktd.engines.kinds.inputs import ActionSpace, Resize

MAX_LABELS = 1024


class ScaledTable(Section):
    """A tensor for which model value = (robot value − mean) / std. A colour's robot value is from 0 to 1."""

    mean: Numbers
    std: Positives


class ColoursTable(ScaledTable):
    """An image's normalisation and order of colours."""

    channels: Literal["rgb", "bgr"] = "rgb"


class PixelsTable(ColoursTable):
    """An input image, and how a frame gets to its size."""

    resize: Resize
    size: tuple[PositiveInt, PositiveInt] | None = None
    """Height and width, where the file leaves them open."""


class SegmenterManifest(PixelsTable):
    """A segmenter's whole manifest."""

    format_version: Literal[1]
    kind: Literal["segmentation"]
    file: str
    labels: list[Annotated[str, Field(min_length=1, max_length=128)]] = Field(min_length=2, max_length=MAX_LABELS)
    output: str | None = None
    probabilities: Annotated[bool, Field(strict=True)] | None = None


class CameraTable(PixelsTable):
    """An encoder's input that holds a camera's frame."""

    kind: Literal["image"]
    name: str


class VectorTable(ScaledTable):
    """An encoder's input that holds numbers, such as joints."""

    kind: Literal["vector"]
    name: str
    joints: list[str] | None = None


class EncoderTable(Section):
    """The file that turns an observation into a latent."""

    file: str
    inputs: dict[str, Annotated[CameraTable | VectorTable, Field(discriminator="kind")]]
    output: str | None = None


class DynamicsTable(ScaledTable):
    """The file that predicts the next latent. The mean and the std are the action's."""

    file: str
    latent: str
    action: str
    next_latent: str | None = None
    reward: str | None = None
    value: str | None = None
    joints: list[str] | None = None
    fps: Positive | None = None
    space: ActionSpace | None = None


class DecoderTable(ColoursTable):
    """The file that turns a latent into a frame."""

    file: str
    output: str | None = None


class SurpriseTable(Section):
    """The test of whether a prediction has failed."""

    steps: Annotated[int, Field(strict=True, ge=1, le=256)]
    threshold: Positive


class WorldManifest(Section):
    """A world model's whole manifest."""

    format_version: Literal[1]
    kind: Literal["world"]
    encoder: EncoderTable
    dynamics: DynamicsTable | None = None
    decoder: DecoderTable | None = None
    surprise: SurpriseTable | None = None
