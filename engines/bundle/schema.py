"""What all parts of a manifest share."""

from pathlib import PurePosixPath
from typing import Annotated, ClassVar

from pydantic import AfterValidator, BaseModel, ConfigDict


class Section(BaseModel):
    """A part of a stored document. Unknown fields are refused: a skipped one could have changed the actions."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Spec(Section):
    """The part of a manifest that says what a model reads and gives. Each kind of model has its own."""

    kind: ClassVar[str]
    """The manifest's `kind`, and the key of this section."""

    @property
    def format_version(self) -> int:
        """The version to write. One above 5 is used only where it is needed, so that an older taktd opens the rest."""
        return 5

    @property
    def files(self) -> list[str]:
        """The bundle's files that it names, such as a tokenizer."""
        return []


def _inside_the_folder(name: str) -> str:
    path = PurePosixPath(name)
    if not path.parts or path.is_absolute() or ".." in path.parts or "\\" in name or "\0" in name:
        raise ValueError("must be a relative path that stays inside the folder")
    return name


RelativePath = Annotated[str, AfterValidator(_inside_the_folder)]
