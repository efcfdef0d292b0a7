"""The bridge's two files, runs and profiles: versioned JSON that is written whole or not at all."""

import json
import os
import tempfile
from pathlib import Path
from typing import Final, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from taktd.telemetry.errors import CalibrationError

FORMAT_VERSION: Final = 1
_MAX_BYTES = 32 * 2**20


class Part(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Stored(Part):
    format_version: Literal[1]

    def save(self, path: Path) -> None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as scratch:
                with Path(scratch, path.name).open("w", encoding="utf-8") as file:
                    file.write(self.model_dump_json(indent=1) + "\n")
                    file.flush()
                    os.fsync(file.fileno())
                Path(scratch, path.name).replace(path)
        except OSError as cause:
            raise CalibrationError(f"cannot write {path}: {cause.strerror}") from cause


Kind = TypeVar("Kind", bound=Stored)


def load(kind: type[Kind], path: Path) -> Kind:
    refusal = f"{path} is no calibration {kind.__name__.lower()}"
    try:
        if not path.is_file() or path.stat().st_size > _MAX_BYTES:
            raise CalibrationError(f"{refusal}: expected a file of at most {_MAX_BYTES // 2**20} MiB. Check the path.")
        document = json.loads(path.read_bytes())
        if isinstance(document, dict) and isinstance(found := document.get("format_version"), int) and found > 1:
            raise CalibrationError(f"{path} has format version {found}; this taktd reads 1. Upgrade taktd.")
        return kind.model_validate(document)
    except OSError as cause:
        raise CalibrationError(f"cannot read {path}: {cause.strerror}") from cause
    except ValidationError as cause:
        first = cause.errors()[0]
        raise CalibrationError(f"{refusal}: {'.'.join(map(str, first['loc']))}: {first['msg']}") from cause
    except (ValueError, RecursionError) as cause:
        raise CalibrationError(f"{refusal}: {cause}") from cause
