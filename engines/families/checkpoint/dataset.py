"""What only the training dataset knows: joint names, control rate and camera sizes."""

import os
from pathlib import Path

from pydantic import BaseModel, Field, PositiveFloat

from taktd.engines.documents import parse, read_json
from taktd.engines.errors import CheckpointError
from taktd.engines.kinds.inputs import ActionSpace, ImageSize
from taktd.engines.repository import Repository

_INFO = "meta/info.json"
_SPACE_BY_SUFFIX: dict[str, ActionSpace] = {".pos": "absolute", ".vel": "velocity"}


class _DatasetFeature(BaseModel):
    dtype: str
    shape: list[int]
    names: object = None


class DatasetInfo(BaseModel):
    """The meta/info.json of a LeRobot dataset, versions 2 and 3."""

    fps: PositiveFloat = Field(allow_inf_nan=False)
    features: dict[str, _DatasetFeature]

    def width(self, feature: str) -> int | None:
        shape = self.features[feature].shape if feature in self.features else []
        return shape[0] if len(shape) == 1 else None

    def joint_names(self, feature: str) -> list[str] | None:
        """The joints' names, or None unless each has its own: some datasets name only the whole vector."""
        names = self.features[feature].names if feature in self.features else None
        if isinstance(names, dict) and all(isinstance(group, list) for group in names.values()):
            names = [name for group in names.values() for name in group]  # {"motors": [...]}
        elif isinstance(names, dict) and all(isinstance(index, int) for index in names.values()):
            names = sorted(names, key=names.__getitem__)  # {"delta_x": 0, ...}
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            return None
        return names if len(set(names)) == len(names) == self.width(feature) else None

    @property
    def cameras(self) -> dict[str, ImageSize | None]:
        return {
            name: image_size(feature.shape)
            for name, feature in self.features.items()
            if feature.dtype in ("image", "video")
        }


class _TrainedOn(BaseModel):
    repo_id: str
    root: str | None = None
    revision: str | None = None


def image_size(shape: list[int]) -> ImageSize | None:
    """The size of an RGB image from its shape, whether the channels come first or last."""
    if len(shape) != 3 or min(shape) < 1 or 3 not in (shape[0], shape[2]):
        return None
    height, width = shape[1:] if shape[0] == 3 else shape[:2]
    return ImageSize(height=height, width=width)


def action_space_of(joint_names: list[str]) -> ActionSpace | None:
    """The action space that names imply: LeRobot's end in `.pos` for position targets and `.vel` for velocities."""
    for suffix, space in _SPACE_BY_SUFFIX.items():
        if all(name.endswith(suffix) for name in joint_names):
            return space
    return None


def read_dataset(name: str, revision: str | None = None) -> DatasetInfo:
    """A dataset's metadata, from a folder, else LeRobot's local copy of the repository, else Hugging Face."""
    from huggingface_hub.constants import HF_HOME

    local_copy = Path(os.environ.get("HF_LEROBOT_HOME", Path(HF_HOME, "lerobot"))).expanduser() / name
    if not Path(name).is_dir() and (local_copy / _INFO).is_file():
        name = str(local_copy)
    source = Repository(name, repo_type="dataset", revision=revision)
    return parse(DatasetInfo, source.json(_INFO), f"{name}/{_INFO}", CheckpointError)


def read_training_dataset(checkpoint: Repository) -> DatasetInfo:
    """The dataset that the checkpoint's train_config.json names."""
    path = checkpoint.require("train_config.json")
    trained_on = parse(_TrainedOn, read_json(path, CheckpointError).get("dataset"), f"{path}: dataset", CheckpointError)
    if trained_on.root and Path(trained_on.root, _INFO).is_file():
        return read_dataset(trained_on.root)
    return read_dataset(trained_on.repo_id, trained_on.revision)
