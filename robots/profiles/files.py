"""Reading a text file that a person saved, and refusing it in words that name the file."""

import json
from pathlib import Path

from taktd.robots.errors import TaktdError, failure


def refusal(where: object, problem: str) -> TaktdError:
    return failure("invalid_argument", f"{where}: {problem}")


def read_bytes(path: Path, max_bytes: int) -> bytes:
    try:
        # Opening a pipe would wait for a writer.
        if path.exists() and not path.is_file():
            raise refusal(path, "this is not a file. Name the .toml or .urdf file itself.")
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except (OSError, ValueError) as cause:
        raise refusal(path, f"cannot be read: {getattr(cause, 'strerror', cause)}. Check the path.") from cause
    if len(data) > max_bytes:
        raise refusal(path, f"larger than the limit of {max_bytes // 1024} KiB. Check that it is the right file.")
    return data


def decode(data: bytes, path: Path, encoding: str | None = None) -> str:
    """The file's text. Unless an encoding is named, it is UTF-8, -16 or -32, told apart as `json.loads` does.

    A Controller reads these files, and so they may need no other package.
    """
    try:
        text = data.decode(encoding or json.detect_encoding(data))
    except UnicodeDecodeError as cause:
        line = data.count(b"\n", 0, cause.start) + 1
        raise refusal(path, f"line {line} is not {cause.encoding.upper()} text. Save the file as UTF-8.") from cause
    except (LookupError, UnicodeError) as cause:
        raise refusal(path, f"cannot be read as {encoding}. Save the file as UTF-8.") from cause
    return text.replace("\r\n", "\n").replace("\r", "\n")
