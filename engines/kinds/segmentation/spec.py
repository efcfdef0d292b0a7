"""The part of a manifest that says what a segmenter reads and gives."""

from pydantic import PositiveFloat, PositiveInt, model_validator

from taktd.engines.bundle.schema import Section, Spec
from taktd.engines.kinds.inputs import Picture


class Prompting(Section):
    """The settings of a segmenter that takes points and boxes."""

    max_points: PositiveInt
    stability_delta: PositiveFloat
    min_stability: float
    """The first mask is used unless moving its threshold by ± the delta leaves less than this share of it."""


class SegmentationSpec(Spec):
    """A segmenter's frame, and either its labels or its prompts."""

    kind = "segmentation"

    frame: Picture
    labels: list[str] | None
    prompting: Prompting | None

    @model_validator(mode="after")
    def _check(self) -> "SegmentationSpec":
        if (self.labels is None) == (self.prompting is None):
            raise ValueError("a segmenter has either labels or prompting")
        return self
