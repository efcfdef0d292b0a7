"""The manifest that a user writes for a segmenter or a world model, format version 1."""

from typing import Annotated, Literal

from pydantic import Field

from taktd.engines.bundle.background_spec import Resize
from taktd.engines.bundle.schema import Section
from taktd.engines.convert.imported.description import Numbers, Positive, PositiveInt, Positives
from taktd.engines.kinds.policy.spec import ActionSpace

MAX_LABELS = 1024


class Scaled(Section):
    """model value = (robot value − mean) / std. For colours, the robot's value is a level from 0 to 1."""

    mean: Numbers
    std: Positives


class Colours(Scaled):
    channels: Literal["rgb", "bgr"] = "rgb"


class Pixels(Colours):
    resize: Resize
    size: tuple[PositiveInt, PositiveInt] | None = None
    """Height and width, where the file leaves them open."""


class Segmentation(Pixels):
    format_version: Literal[1]
    kind: Literal["segmentation"]
    file: str
    labels: list[Annotated[str, Field(min_length=1, max_length=128)]] = Field(min_length=2, max_length=MAX_LABELS)
    output: str | None = None
    probabilities: Annotated[bool, Field(strict=True)] | None = None


class ImageInput(Pixels):
    kind: Literal["image"]
    name: str


class VectorInput(Scaled):
    kind: Literal["vector"]
    name: str
    joints: list[str] | None = None


class Encoder(Section):
    file: str
    inputs: dict[str, Annotated[ImageInput | VectorInput, Field(discriminator="kind")]]
    output: str | None = None


class Dynamics(Scaled):
    """The mean and the std are the action's."""

    file: str
    latent: str
    action: str
    next_latent: str | None = None
    reward: str | None = None
    value: str | None = None
    joints: list[str] | None = None
    fps: Positive | None = None
    space: ActionSpace | None = None


class Decoder(Colours):
    file: str
    output: str | None = None


class Surprise(Section):
    steps: Annotated[int, Field(strict=True, ge=1, le=256)]
    threshold: Positive


class World(Section):
    format_version: Literal[1]
    kind: Literal["world"]
    encoder: Encoder
    dynamics: Dynamics | None = None
    decoder: Decoder | None = None
    surprise: Surprise | None = None
