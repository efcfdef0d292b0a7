"""What all parts of a manifest share."""

from pathlib import PurePosixPath
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict


class Section(BaseModel):
    """Unknown fields are refused: one that was skipped could have changed the actions."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


def _inside_the_folder(name: str) -> str:
    path = PurePosixPath(name)
    if not path.parts or path.is_absolute() or ".." in path.parts or "\\" in name or "\0" in name:
        raise ValueError("must be a relative path that stays inside the folder")
    return name


RelativePath = Annotated[str, AfterValidator(_inside_the_folder)]
