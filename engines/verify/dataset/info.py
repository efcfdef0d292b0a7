"""Where a dataset is, and what its meta/info.json says: joint names, control rate, camera sizes and file names."""

import os
from pathlib import Path

from pydantic import BaseModel, Field, PositiveFloat

from taktd.engines.documents import parse, read_json
from taktd.engines.errors import CheckpointError
from taktd.engines.kinds.inputs import ActionSpace, ImageSize
from taktd.engines.repository import REPOSITORY_ID, Repository

INFO = "meta/info.json"
_SPACE_BY_SUFFIX: dict[str, ActionSpace] = {".pos": "absolute", ".vel": "velocity"}


class _DatasetFeature(BaseModel):
    dtype: str
    shape: list[int]
    names: object = None


class DatasetInfo(BaseModel):
    """The meta/info.json of a LeRobot dataset, versions 2 and 3."""

    fps: PositiveFloat = Field(allow_inf_nan=False)
    features: dict[str, _DatasetFeature]
    codebase_version: object = None
    total_episodes: int | None = None
    chunks_size: int | None = None
    data_path: str | None = None
    video_path: str | None = None

    def width(self, feature: str) -> int | None:
        shape = self.features[feature].shape if feature in self.features else []
        return shape[0] if len(shape) == 1 else None

    def joint_names(self, feature: str) -> list[str] | None:
        """The joints' names, or None unless each has its own: some datasets name only the whole vector."""
        names = self.features[feature].names if feature in self.features else None
        if isinstance(names, dict) and all(isinstance(index, int) for index in names.values()):
            names = sorted(names, key=names.__getitem__)  # {"delta_x": 0, ...}
        groups = list(names.values()) if isinstance(names, dict) else names
        if isinstance(groups, list) and all(isinstance(group, list) for group in groups):
            names = [name for group in groups for name in group]  # {"motors": [...]} or [[...]]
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


def dataset_files(name: str, revision: str | None = None) -> Repository:
    """A dataset's files: in a folder, else in LeRobot's local copy of the repository, else on Hugging Face."""
    from huggingface_hub.constants import HF_HOME

    local_copy = Path(os.environ.get("HF_LEROBOT_HOME", Path(HF_HOME, "lerobot"))).expanduser() / name
    if not Path(name).is_dir() and (local_copy / INFO).is_file():
        name = str(local_copy)
    return Repository(name, repo_type="dataset", revision=revision)


def training_files(checkpoint: Repository) -> Repository:
    """The files of the dataset that the checkpoint's train_config.json names."""
    path = checkpoint.require("train_config.json")
    trained_on = parse(_TrainedOn, read_json(path, CheckpointError).get("dataset"), f"{path}: dataset", CheckpointError)
    if trained_on.root and Path(trained_on.root, INFO).is_file():
        return dataset_files(trained_on.root)
    return dataset_files(trained_on.repo_id, trained_on.revision)


def read_info(files: Repository) -> DatasetInfo:
    return parse(DatasetInfo, files.json(INFO), f"{files.name}/{INFO}", CheckpointError)


def read_dataset(name: str) -> DatasetInfo:
    return read_info(dataset_files(name))


def read_training_dataset(checkpoint: Repository) -> DatasetInfo:
    return read_info(training_files(checkpoint))


def is_dataset(source: Path) -> bool:
    """Whether it is a dataset's folder, or else nothing here and of the form of a Hugging Face id."""
    return (source / INFO).is_file() or (not source.exists() and bool(REPOSITORY_ID.fullmatch(str(source))))
