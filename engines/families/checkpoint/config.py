"""The fields of config.json that all LeRobot policies share."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, PositiveInt, field_validator

STATE = "observation.state"
ACTION = "action"
IMAGE_PREFIX = "observation.images."

NormalizationMode = Literal["IDENTITY", "MEAN_STD", "MIN_MAX", "QUANTILES", "QUANTILE10"]

NoEffect = object
"""Marks a field that cannot change the float32 actions, whatever its value."""


class Strict(BaseModel):
    """A field that we do not know might change inference, so it is refused by name."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Feature(Strict):
    type: str
    shape: list[PositiveInt]


class PolicyConfig(Strict):
    type: str
    input_features: dict[str, Feature]
    output_features: dict[str, Feature]
    normalization_mapping: dict[str, NormalizationMode]
    pretrained_path: str | None = None
    use_peft: bool = False

    device: NoEffect = None
    use_amp: NoEffect = None
    push_to_hub: NoEffect = None
    repo_id: NoEffect = None
    private: NoEffect = None
    tags: NoEffect = None
    license: NoEffect = None
    pretrained_revision: NoEffect = None

    @property
    def cameras(self) -> dict[str, Feature]:
        """In the order in which the model reads them."""
        return {name: feature for name, feature in self.input_features.items() if feature.type == "VISUAL"}

    @field_validator("input_features")
    @classmethod
    def _has_state_and_camera(cls, features: dict[str, Feature]) -> dict[str, Feature]:
        _require_vector(features, STATE)
        cameras = {name: feature.shape for name, feature in features.items() if feature.type == "VISUAL"}
        if not cameras:
            raise ValueError("needs at least one VISUAL feature")
        for name, shape in cameras.items():
            if len(shape) != 3 or 3 not in (shape[0], shape[2]):
                raise ValueError(f"{name} must be an RGB image of shape [3, height, width], not {shape}")
        return features

    @field_validator("output_features")
    @classmethod
    def _has_action(cls, features: dict[str, Feature]) -> dict[str, Feature]:
        _require_vector(features, ACTION)
        return features


class OnlyCamerasAndState(PolicyConfig):
    """For a family that would also read an environment's state, which only a simulator has."""

    @field_validator("input_features")
    @classmethod
    def _has_no_environment(cls, features: dict[str, Feature]) -> dict[str, Feature]:
        for name in (name for name, feature in features.items() if feature.type == "ENV"):
            raise ValueError(f"{name} is not supported; only cameras and {STATE} are")
        return features


def _require_vector(features: dict[str, Feature], name: str) -> None:
    if name not in features or len(features[name].shape) != 1:
        raise ValueError(f"needs a feature {name!r} with one axis")
