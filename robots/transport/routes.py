"""Where a client's daemons are, and with which keys it speaks to them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from taktd.robots.errors import failure
from taktd.robots.transport.keys import Key, KeyFile, read_key
from taktd.robots.wire import DEFAULT_ENDPOINT, shown

MAX_ENDPOINTS = 32


@dataclass(frozen=True)
class Route:
    endpoint: str
    keys: tuple[Key, Key] | None
    """The client's and the daemon's."""


def routes_to(
    endpoint: str | Sequence[str], key: KeyFile | None, server_key: KeyFile | Sequence[KeyFile] | None
) -> list[Route]:
    endpoints = list(endpoint) if isinstance(endpoint, list | tuple) else [endpoint]
    texts = [each for each in endpoints if isinstance(each, str)]
    if texts != endpoints or not 1 <= len(texts) <= MAX_ENDPOINTS:
        expected = f"text such as {DEFAULT_ENDPOINT}, or a list of up to {MAX_ENDPOINTS}"
        raise failure("invalid_argument", f"endpoint: expected {expected}, got {shown(endpoint)}")
    # A mistake in a spare address would otherwise show only on the day that it is needed.
    for text in texts:
        scheme, _, address = text.partition("://")
        host, _, port = address.rpartition(":")
        if not (address if scheme == "ipc" else scheme == "tcp" and host and port.isdecimal() and int(port) < 2**16):
            example = f"expected an endpoint such as {DEFAULT_ENDPOINT} or ipc:///run/taktd/socket"
            raise failure("invalid_argument", f"{example}, got {shown(text)}")
    if key is None and server_key is None:
        return [Route(text, None) for text in texts]
    if key is None or server_key is None:
        raise failure("invalid_argument", "give both key, the client's .key_secret, and server_key, the daemon's .key")
    files: Sequence[Any] = server_key if isinstance(server_key, list | tuple) else [server_key] * len(texts)
    if len(files) != len(texts):
        raise failure("invalid_argument", f"server_key: expected one, or one for each of the {len(texts)} endpoints")
    own = read_key(key, with_secret=True)
    # On ipc the socket file's permissions decide.
    return [
        Route(text, None if text.startswith("ipc://") else (own, read_key(file)))
        for text, file in zip(texts, files, strict=True)
    ]
