"""JSON and TOML files that people save and edit, read into checked types."""

import json
import math
import sys
from pathlib import Path
from typing import Any, TypeVar

from charset_normalizer import from_bytes
from pydantic import BaseModel, ValidationError

from taktd.engines.errors import EngineError

if sys.version_info >= (3, 11):
    import tomllib as tomllib
else:
    import tomli as tomllib

SchemaT = TypeVar("SchemaT", bound=BaseModel)

_MAX_JSON_BYTES = 64 * 2**20
_MAX_TEXT_BYTES = 2**20
_MAX_PROBLEMS_SHOWN = 8
_TEXT_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be", "cp1252"]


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
    text = read_text(path, error, kind="TOML")
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as cause:
        raise error(f"{path} is not valid TOML: {cause}") from cause


def read_text(path: Path, error: type[EngineError], kind: str) -> str:
    """Read a small file saved as UTF-8, UTF-16, UTF-32 or Windows-1252, with any line ends."""
    try:
        if not path.is_file() or path.stat().st_size > _MAX_TEXT_BYTES:
            raise error(f"{path}: expected a {kind} file of at most {_MAX_TEXT_BYTES // 2**20} MiB. Check the path.")
        data = path.read_bytes()
    except OSError as cause:
        raise error(f"cannot read {path}: {cause.strerror}") from cause
    matches = from_bytes(data, cp_isolation=_TEXT_ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
    if not matches:
        raise error(f"{path} is not UTF-8 text. Save it as UTF-8.")
    # The library's own ranking is for prose, and takes some short files for Chinese. TOML and tokens have no NUL and
    # begin in ASCII, and UTF-8 is shorter than its misreading as Windows-1252.
    readings = (str(reading) for match in matches for reading in (match, *match.submatch))
    text = min(readings, key=lambda text: ("\0" in text, not text.lstrip()[:1].isascii(), len(text)))
    return text.replace("\r\n", "\n").replace("\r", "\n")


def parse(model: type[SchemaT], document: object, where: object, error: type[EngineError]) -> SchemaT:
    """Check a document against its schema, naming each field that does not fit."""
    try:
        return model.model_validate(document)
    except ValidationError as cause:
        problems = []
        for problem in cause.errors()[:_MAX_PROBLEMS_SHOWN]:
            field = ".".join(f"{part!s:.120}" for part in problem["loc"])
            reason = problem["msg"].removeprefix("Value error, ").partition(" or instance of ")[0]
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
