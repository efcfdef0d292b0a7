"""Reading a text file that a person saved, and refusing it in words that name the file."""

import codecs
from pathlib import Path

from taktd.robots.errors import TaktdError, failure

# UTF-32's little-endian mark starts with UTF-16's, so it goes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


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


def decode(data: bytes, path: Path, unmarked: str = "utf-8") -> str:
    """A byte-order mark decides the encoding. Without one, it is `unmarked`."""
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), unmarked)
    try:
        text = data.decode("utf-8" if data.startswith(codecs.BOM_UTF8) else encoding)
    except UnicodeDecodeError as cause:
        line = data.count(b"\n", 0, cause.start) + 1
        raise refusal(path, f"line {line} is not {encoding.upper()} text. Save the file as UTF-8.") from cause
    except (LookupError, UnicodeError) as cause:
        raise refusal(path, f"cannot be read as {encoding}. Save the file as UTF-8.") from cause
    if "\0" in text:
        raise refusal(path, "holds zero bytes, so it is not UTF-8 text. Save the file as UTF-8.")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
