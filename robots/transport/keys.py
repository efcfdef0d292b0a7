"""CURVE keys, in ZeroMQ's own certificate files, which czmq and pyzmq read too."""

import json
import os
import re
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

import zmq

from taktd.robots.errors import failure
from taktd.robots.wire import shown

FORMAT_VERSION = 1
PUBLIC_SUFFIX, SECRET_SUFFIX = ".key", ".key_secret"
_MAX_FILE_BYTES = 2**16
_Z85_KEY = re.compile(r"[0-9a-zA-Z.\-:+=^!/*?&<>()\[\]{}@%$#]{40}")

KeyFile = str | os.PathLike[str]


@dataclass(frozen=True)
class CurveKey:
    """A CURVE public key, with its secret if the file holds one. Both are Z85 text."""

    public: bytes
    secret: bytes | None = field(default=None, repr=False)


def read_key(file: KeyFile, *, with_secret: bool = False) -> CurveKey:
    if not isinstance(file, str | os.PathLike):
        raise failure("invalid_argument", f"expected the path of a key from `taktd keygen`, got {type(file).__name__}")
    path = Path(os.path.expanduser(file))  # noqa: PTH111  (it does not raise for an unknown user)
    text = _read_text(path)
    version, public, secret = (_entry(text, name) for name in ("taktd-format", "public-key", "secret-key"))
    if version not in (None, str(FORMAT_VERSION)):
        problem = f"{path} has format version {shown(version)}; this taktd reads {FORMAT_VERSION}. Upgrade taktd."
        raise failure("invalid_argument", problem)
    if text.count("public-key") > 1:
        raise failure("invalid_argument", f"{path} holds several keys. Keep each in a file of its own.")
    if public is None or not _is_z85(public):
        raise failure("invalid_argument", f"{path} holds no whole public key. Copy it again, or run `taktd keygen`.")
    if not with_secret:
        return CurveKey(public.encode(), secret.encode() if secret else None)
    if secret is None:
        raise failure("invalid_argument", f"{path} is a public key. Give {path.with_suffix(SECRET_SUFFIX)} here.")
    if not _is_z85(secret) or zmq.curve_public(secret.encode()) != public.encode():
        raise failure("invalid_argument", f"{path} is damaged: its two keys are not a pair. Copy it again.")
    return CurveKey(public.encode(), secret.encode())


def write_new_keys(stem: Path) -> tuple[Path, Path]:
    """The public file and the secret one, both or neither. Raises OSError, also if either exists."""
    public, secret = (half.decode() for half in zmq.curve_keypair())
    body = f'metadata\n    taktd-format = "{FORMAT_VERSION}"\ncurve\n    public-key = "{public}"\n'
    files = {
        Path(f"{stem}{PUBLIC_SUFFIX}"): (0o644, f"# A public key for taktd. Give it to the other end.\n{body}"),
        Path(f"{stem}{SECRET_SUFFIX}"): (0o600, f'# A secret key for taktd.\n{body}    secret-key = "{secret}"\n'),
    }
    with ExitStack() as undo:
        for path, (mode, text) in files.items():
            with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "w") as file:
                undo.callback(path.unlink)
                file.write(text)
        undo.pop_all()
    return cast("tuple[Path, Path]", tuple(files))


def _read_text(path: Path) -> str:
    try:
        if not path.is_file() or path.stat().st_size > _MAX_FILE_BYTES:
            raise failure("invalid_argument", f"{path} is not a key file. `taktd keygen NAME` makes a pair.")
        data = path.read_bytes()
    except (OSError, ValueError) as cause:
        problem = f"cannot read {path}: {getattr(cause, 'strerror', cause)}. Check its owner, group and mode."
        raise failure("invalid_argument", problem) from cause
    # A key is ASCII, so whatever else a comment holds does not matter.
    return data.decode(json.detect_encoding(data), errors="replace")


def _entry(text: str, name: str) -> str | None:
    matches = (re.fullmatch(rf"""{name}\s*=\s*["']?([^"'\s]*)["']?""", line.strip()) for line in text.splitlines())
    return next((match[1] for match in matches if match), None)


def _is_z85(text: str) -> bool:
    if not _Z85_KEY.fullmatch(text):
        return False
    try:
        zmq.curve_public(text.encode())  # Refuses a group of five that is too large for its four bytes.
    except zmq.ZMQError:
        return False
    return True
