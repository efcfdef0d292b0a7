"""The daemon's configuration file, format version 1. docs/serving.md describes it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Final, Literal

from pydantic import Field

from taktd.engines.bundle.schema import Section
from taktd.engines.documents import parse, read_toml
from taktd.engines.errors import ConfigError

FORMAT_VERSION: Final = 1


class _Model(Section):
    bundle: Annotated[str, Field(min_length=1, pattern=r"^[^\x00]+$")]
    device: Annotated[str, Field(pattern=r"^(cpu|gpu(0|[1-9][0-9]?))$")] | None = None


class _Config(Section):
    format_version: Literal[1] = 1
    models: dict[Annotated[str, Field(min_length=1)], _Model] = Field(min_length=1)


@dataclass(frozen=True)
class Assignment:
    folder: Path
    device: str | None = None


def read_models(path: Path) -> dict[str, Assignment]:
    """By name. A bundle's path starts from the file's folder."""
    document = read_toml(path, ConfigError)
    if isinstance(version := document.get("format_version"), int) and version > FORMAT_VERSION:
        raise ConfigError(f"{path} has format version {version}; this taktd reads {FORMAT_VERSION}. Upgrade taktd.")
    models = parse(_Config, document, path, ConfigError).models
    return {
        name: Assignment(path.parent / Path(model.bundle).expanduser(), model.device) for name, model in models.items()
    }
