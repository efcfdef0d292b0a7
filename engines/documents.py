"""JSON and TOML files that people save and edit, read into checked types."""

import json
import sys
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from taktd.engines.errors import EngineError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

Model = TypeVar("Model", bound=BaseModel)

_MAX_JSON_BYTES = 64 * 2**20
_MAX_TOML_BYTES = 2**20
_MAX_PROBLEMS_SHOWN = 8


def read_json(path: Path, error: type[EngineError]) -> dict[str, Any]:
    """Read a JSON object saved as UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    try:
        if path.stat().st_size > _MAX_JSON_BYTES:
            raise error(f"{path} is larger than the limit of {_MAX_JSON_BYTES // 2**20} MiB for a JSON file")
        document = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
    except OSError as cause:
        raise error(f"cannot read {path}: {cause.strerror}") from cause
    except (ValueError, RecursionError) as cause:
        raise error(f"{path} is not valid JSON: {cause}") from cause
    if not isinstance(document, dict):
        raise error(f"{path} must hold a JSON object, not a {type(document).__name__}")
    return document


def read_toml(path: Path, error: type[EngineError]) -> dict[str, Any]:
    """In the same encodings as JSON, and with any line ends."""
    try:
        if not path.is_file() or path.stat().st_size > _MAX_TOML_BYTES:
            raise error(f"{path}: expected a TOML file of at most {_MAX_TOML_BYTES // 2**20} MiB. Check the path.")
        data = path.read_bytes()
        return tomllib.loads(data.decode(json.detect_encoding(data)).replace("\r\n", "\n").replace("\r", "\n"))
    except OSError as cause:
        raise error(f"cannot read {path}: {cause.strerror}") from cause
    except UnicodeError as cause:
        raise error(f"{path} is not UTF-8 text. Save it as UTF-8.") from cause
    except (ValueError, RecursionError) as cause:
        raise error(f"{path} is not valid TOML: {cause}") from cause


def parse(model: type[Model], document: object, where: object, error: type[EngineError]) -> Model:
    """Check a document against its schema, naming each field that does not fit."""
    try:
        return model.model_validate(document)
    except ValidationError as cause:
        problems = []
        for problem in cause.errors()[:_MAX_PROBLEMS_SHOWN]:
            field = ".".join(map(str, problem["loc"]))
            reason = problem["msg"].removeprefix("Value error, ")
            if problem["type"] == "extra_forbidden":
                reason = "this taktd does not know the field, so it cannot honour it; upgrade taktd or remove it"
            elif isinstance(problem["input"], str | int | float):
                reason += f" (got {problem['input']!r:.80})"
            problems.append(f"{field}: {reason}" if field else reason)
        raise error(f"{where}: {'; '.join(problems)}") from cause


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for key, value in pairs:
        if key in merged and merged[key] != value:
            raise ValueError(f"the key {key!r} appears twice with different values; keep one")
        merged[key] = value
    return merged
