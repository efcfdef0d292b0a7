"""The parts of a manifest that say what a segmenter or a world model reads and gives."""

from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from taktd.engines.bundle.schema import Section
from taktd.engines.kinds.policy.spec import ActionSpace, ImageSize, Statistics

Resize = Literal["exact", "stretch", "stretch_antialiased"]


class Picture(Section):
    """The size that a graph takes, and how a frame of another size gets there."""

    size: ImageSize
    resize: Resize


class Prompting(Section):
    max_points: PositiveInt
    stability_delta: PositiveFloat
    min_stability: float
    """The first mask is used unless moving its threshold by ± the delta leaves less than this share of it."""


class SegmentationSpec(Section):
    frame: Picture
    labels: list[str] | None
    prompting: Prompting | None

    @model_validator(mode="after")
    def _check(self) -> "SegmentationSpec":
        if (self.labels is None) == (self.prompting is None):
            raise ValueError("a segmenter has either labels or prompting")
        return self


class WorldCamera(Picture):
    name: str


class Vector(Section):
    """In the robot's units. The graphs normalise it."""

    name: str
    size: PositiveInt
    joints: list[str] | None
    statistics: Statistics

    @model_validator(mode="after")
    def _check(self) -> "Vector":
        for field, values in ({"joints": self.joints} | self.statistics).items():
            if values is not None and len(values) != self.size:
                raise ValueError(f"{field} has {len(values)} entries, expected {self.size}")
        return self


class Latent(Section):
    shape: list[PositiveInt] = Field(min_length=1, max_length=4)
    space: str
    """The same for every encoder whose latents mean the same: a float one, and those that were verified against it."""
    statistics: Statistics = Field(default_factory=dict)
    """By channel, where the checkpoint has them. taktd does not apply them."""


class Dynamics(Section):
    action: Vector
    fps: PositiveFloat | None
    space: ActionSpace | None
    batch: PositiveInt
    """How many action sequences one run of the graph advances."""
    gives: list[Literal["reward", "value"]]


class Surprise(Section):
    """A prediction `steps` ahead has failed if the RMS of its latent's error is above the threshold."""

    steps: PositiveInt
    threshold: PositiveFloat


class WorldSpec(Section):
    cameras: list[WorldCamera]
    vectors: list[Vector]
    rename: dict[str, str] = Field(default_factory=dict)
    latent: Latent
    frames_per_latent: PositiveInt | None = None
    """Of a video model, after the first frame, which has a latent to itself."""
    dynamics: Dynamics | None
    decoded_size: ImageSize | None
    surprise: Surprise | None = None

    @model_validator(mode="after")
    def _check(self) -> "WorldSpec":
        if not self.input_names or len(set(self.input_names)) < len(self.input_names):
            raise ValueError("a world model needs one or more inputs, each with a name of its own")
        if self.frames_per_latent and (len(self.cameras) != 1 or self.vectors or self.dynamics):
            raise ValueError("a video model has one camera, no other input, and no dynamics")
        if self.surprise and not self.dynamics:
            raise ValueError("surprise needs dynamics")
        return self

    @property
    def input_names(self) -> list[str]:
        return [*(camera.name for camera in self.cameras), *(vector.name for vector in self.vectors)]


BackgroundSpec = SegmentationSpec | WorldSpec
