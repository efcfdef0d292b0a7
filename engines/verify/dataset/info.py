"""Where a dataset is, and what its meta/info.json says: joint names, control rate, camera sizes and file names."""

import os
from collections.abc import Collection
from dataclasses import dataclass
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
    episodes: list[int] | None = None

    @property
    def location(self) -> str:
        return self.root if self.root and Path(self.root, INFO).is_file() else self.repo_id


@dataclass(frozen=True)
class TrainingData:
    """The dataset that a checkpoint was trained on, where it is on this machine."""

    folder: Path
    episodes: list[int] | None = None
    """Those that training was limited to."""
    renamed: Collection[str] = ()
    """The names to which the user has given another meaning than they had in training."""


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
    """A dataset's files: in a folder, else where LeRobot records or downloads them, else on Hugging Face."""
    folder = local_folder(name, revision)
    if folder and folder.parent.name == "snapshots" and folder != Path(name):
        # It may be partial, and the rest must be of the same commit.
        return Repository(name, repo_type="dataset", revision=folder.name, cache=folder.parents[2])
    return Repository(str(folder or name), repo_type="dataset", revision=revision)


def local_folder(name: str, revision: str | None = None) -> Path | None:
    from huggingface_hub import constants, try_to_load_from_cache

    home = Path(os.environ.get("HF_LEROBOT_HOME", Path(constants.HF_HOME, "lerobot"))).expanduser()
    for folder in (Path(name).expanduser(), home / name):
        if (folder / INFO).is_file():
            return folder
    # Without a revision, LeRobot takes the tag of its own format.
    for tag in ([revision] if revision else ["v3.0", "v2.1"]) if REPOSITORY_ID.fullmatch(name) else ():
        if isinstance(info := try_to_load_from_cache(name, INFO, home / "hub", tag, "dataset"), str):
            return Path(info).parents[1]
    return None


def training_data(checkpoint: Repository, named: str | None, renamed: Collection[str]) -> TrainingData | None:
    """The dataset of that name, or else the one in train_config.json, if its rows are on this machine."""
    trained_on = _TrainedOn(repo_id=named) if named else _trained_on(checkpoint)
    folder = local_folder(trained_on.location, trained_on.revision)
    return TrainingData(folder, trained_on.episodes, renamed) if folder and (folder / "data").is_dir() else None


def _trained_on(checkpoint: Repository) -> _TrainedOn:
    path = checkpoint.require("train_config.json")
    return parse(_TrainedOn, read_json(path, CheckpointError).get("dataset"), f"{path}: dataset", CheckpointError)


def read_info(files: Repository) -> DatasetInfo:
    return parse(DatasetInfo, files.json(INFO), f"{files.name}/{INFO}", CheckpointError)


def read_dataset(name: str) -> DatasetInfo:
    return read_info(dataset_files(name))


def read_training_dataset(checkpoint: Repository) -> DatasetInfo:
    trained_on = _trained_on(checkpoint)
    return read_info(dataset_files(trained_on.location, trained_on.revision))


def is_dataset(source: Path) -> bool:
    """Whether it is a dataset's folder, or else nothing here and of the form of a Hugging Face id."""
    return (source / INFO).is_file() or (not source.exists() and bool(REPOSITORY_ID.fullmatch(str(source))))
