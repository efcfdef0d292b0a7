"""Who may connect. Whoever does can occupy the model that a robot depends on."""

import logging
import stat
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import zmq
from zmq.utils import z85

from taktd.engines.errors import ConfigError
from taktd.robots.errors import TaktdError
from taktd.robots.keys import PUBLIC_SUFFIX, Key, read_key
from taktd.runtime.config.settings import Settings
from taktd.runtime.network.endpoint import is_local, metrics_address
from taktd.runtime.network.peers import next_number

_log = logging.getLogger("taktd")

ZAP_ENDPOINT = "inproc://zeromq.zap.01"
WITH_KEYS, WITHOUT_KEYS = b"curve", b"open"
"""A socket's ZAP domain."""


class Access:
    """With a key, every tcp:// address demands CURVE, loopback too. On ipc:// the file's permissions decide."""

    def __init__(self, settings: Settings, places: Mapping[str, str]) -> None:
        """Raises if the settings would open the daemon to the network by accident."""
        self.key: Key | None = None
        self.allowed: Mapping[str, str] = {}
        """The name of each client's public key. It is replaced whole."""
        self.warnings: list[str] = []
        if settings.key:
            self.key = _key(settings.key, places["key"], with_secret=True)
            self.allowed = read_allowed(settings.allowed_clients, places)
            if not self.allowed:
                raise ConfigError(
                    f"{places['key']}: no client is allowed. Make a key for each with `taktd keygen`, and name their "
                    f"{PUBLIC_SUFFIX} files, or a folder of them, in allowed_clients."
                )
            if settings.key.stat().st_mode & stat.S_IROTH:
                self.warnings.append(f"every user can read the daemon's secret key. Run: chmod o-r {settings.key}")
        elif settings.allowed_clients:
            raise ConfigError(f"{places['allowed_clients']}: it needs `key` too, from `taktd keygen`.")
        for endpoint in settings.bind:
            if endpoint.startswith("ipc://@") and self.key and not settings.insecure:
                raise ConfigError(f"{places['bind']}: {endpoint} has no permissions, so it would bypass the keys.")
            if not (is_local(endpoint) or self.key or settings.insecure):
                raise ConfigError(
                    f"{places['bind']}: {endpoint} can be reached from other machines. Set `key` and `allowed_clients` "
                    "(see `taktd keygen --help`), or add --insecure on a network that you trust."
                )
        if settings.metrics and not is_local(f"tcp://{metrics_address(settings.metrics)[0]}:0"):
            if not settings.insecure:
                raise ConfigError(
                    f"{places['metrics']}: {settings.metrics} can be reached from other machines, and metrics have no "
                    "authentication. Add --insecure, or use loopback."
                )
            self.warnings.append(f"the metrics on {settings.metrics} are open to the network, without authentication")

    def key_for(self, endpoint: str) -> Key | None:
        return self.key if endpoint.startswith("tcp://") else None

    def answer(self, zap: "zmq.Socket[Any]") -> None:
        """ZeroMQ asks this during each handshake, by its RFC 27. Each message then bears the id given here."""
        version, request_id, domain, address, _, mechanism, *credentials = zap.recv_multipart()
        public = z85.encode(credentials[0]).decode() if mechanism == b"CURVE" else ""
        is_allowed = domain == WITHOUT_KEYS or public in self.allowed
        if not is_allowed:
            _log.warning("refused a client at %s: its key %s is not allowed", address.decode(), public)
        status, user_id = b"200" if is_allowed else b"400", f"{next_number()} {public}"
        zap.send_multipart([version, request_id, status, b"", user_id.encode(), b""])


def origin_of(frame: zmq.Frame) -> tuple[int, str]:
    """The number of its connection's handshake, and the public key that was shown there."""
    number, _, public = str(frame.get("User-Id")).partition(" ")
    return int(number), public


def read_allowed(paths: Sequence[Path], places: Mapping[str, str]) -> dict[str, str]:
    """From key files and folders of them. A client is named after its file."""
    allowed, place = {}, places.get("allowed_clients", "allowed_clients")
    for path in paths:
        try:
            files = sorted(path.iterdir()) if path.is_dir() else None
        except OSError as cause:
            raise ConfigError(f"{place}: cannot read {path}: {cause.strerror}") from cause
        for file in [path] if files is None else files:
            if files is None or (file.suffix.lower() == PUBLIC_SUFFIX and not file.name.startswith(".")):
                allowed[_key(file, place).public.decode()] = file.stem
    return allowed


def _key(path: Path, place: str, *, with_secret: bool = False) -> Key:
    try:
        return read_key(path, with_secret=with_secret)
    except TaktdError as error:
        raise ConfigError(f"{place}: {error}") from error
