"""JSON and TOML files that people save and edit, read into checked types."""

import json
import re
import sys
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from taktd.engines.errors import EngineError

if sys.version_info >= (3, 11):
    import tomllib as tomllib
else:
    import tomli as tomllib

Model = TypeVar("Model", bound=BaseModel)

_MAX_JSON_BYTES = 64 * 2**20
_MAX_TOML_BYTES = 2**20
_MAX_PROBLEMS_SHOWN = 8
_TOML_HINTS = {
    r"\\": ". In a path, write / where Windows has \\.",
    "[\u2018\u2019\u201c\u201d]": '. Use straight quotes (").',
    r"=\s*(True|False|TRUE|FALSE|yes|no|on|off)\b": ". Write true or false.",
    r"=\s*[A-Za-z/~.]": ". Text needs quotes.",
}


def read_json(path: Path, error: type[EngineError]) -> dict[str, Any]:
    """Read a JSON object saved as UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    try:
        if path.stat().st_size > _MAX_JSON_BYTES:
            raise error(f"{path} is larger than the limit of {_MAX_JSON_BYTES // 2**20} MiB for a JSON file")
        document = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
        json.dumps(document, ensure_ascii=False).encode()  # Half a surrogate pair could be neither saved nor sent.
    except OSError as cause:
        raise error(f"cannot read {path}: {cause.strerror}") from cause
    except (ValueError, RecursionError) as cause:
        raise error(f"{path} is not valid JSON: {cause}") from cause
    if not isinstance(document, dict):
        raise error(f"{path} must hold a JSON object, not a {type(document).__name__}")
    return document


def read_toml(path: Path, error: type[EngineError]) -> dict[str, Any]:
    return parse_toml(read_toml_text(path, error), path, error)


def read_toml_text(path: Path, error: type[EngineError], fallback: str = "utf-8", kind: str = "TOML") -> str:
    """In the same encodings as JSON, or else in `fallback`, and with any line ends."""
    try:
        if not path.is_file() or path.stat().st_size > _MAX_TOML_BYTES:
            raise error(f"{path}: expected a {kind} file of at most {_MAX_TOML_BYTES // 2**20} MiB. Check the path.")
        data = path.read_bytes()
        try:
            text = data.decode(json.detect_encoding(data))
        except UnicodeError:
            text = data.decode(fallback)
    except OSError as cause:
        raise error(f"cannot read {path}: {cause.strerror}") from cause
    except UnicodeError as cause:
        raise error(f"{path} is not UTF-8 text. Save it as UTF-8.") from cause
    return text.replace("\r\n", "\n").replace("\r", "\n")


def parse_toml(text: str, path: Path, error: type[EngineError]) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as cause:
        place = re.search(r"at line (\d+)", str(cause))
        line = text.split("\n")[int(place[1]) - 1] if place else ""
        hints = (hint for pattern, hint in _TOML_HINTS.items() if re.search(pattern, line))
        raise error(f"{path} is not valid TOML: {cause}{next(hints, '')}") from cause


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
