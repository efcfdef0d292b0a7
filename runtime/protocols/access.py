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
from taktd.robots.transport.keys import PUBLIC_SUFFIX, CurveKey, read_key
from taktd.runtime.config.settings import DaemonSettings, is_local, metrics_address
from taktd.runtime.protocols.peers import next_number

_log = logging.getLogger("taktd")

ZAP_ENDPOINT = "inproc://zeromq.zap.01"
WITH_KEYS, WITHOUT_KEYS = b"curve", b"open"
"""A socket's ZAP domain."""


class Access:
    """The daemon's key and the clients that it allows.

    With a key, every tcp:// address demands CURVE, loopback too. On ipc:// the file's permissions decide.
    """

    def __init__(self, settings: DaemonSettings, places: Mapping[str, str]) -> None:
        """Raises if the settings would open the daemon to the network by accident."""
        self.key: CurveKey | None = None
        self.allowed: Mapping[str, str] = {}
        """The name of each client's public key. It is replaced whole."""
        self.warnings: list[str] = []
        self.unusable: list[str] = []
        """Why some of the allowed clients' files were passed over."""
        if settings.key:
            try:
                self.key = read_key(settings.key, with_secret=True)
            except TaktdError as error:
                raise ConfigError(f"{places['key']}: {error}") from error
            self.read_allowed(settings.allowed_clients)
            if not self.allowed:
                fix = (
                    f"Make a key for each with `taktd keygen`, and name their {PUBLIC_SUFFIX} files in allowed_clients."
                )
                raise ConfigError(" ".join([f"{places['key']}: no client is allowed.", *(self.unusable or [fix])]))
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

    def read_allowed(self, paths: Sequence[Path]) -> None:
        """Reads key files and folders of them. One that is gone or damaged allows nobody, and holds up no other."""
        allowed: dict[str, str] = {}
        unusable: list[str] = []
        for path in paths:
            try:
                files = [file for file in sorted(path.iterdir()) if _is_public_key(file)] if path.is_dir() else [path]
            except OSError as error:
                files, unusable = [], [*unusable, f"cannot read {path}: {error.strerror}"]
            for file in files:
                try:
                    allowed[read_key(file).public.decode()] = file.stem
                except TaktdError as error:
                    unusable.append(str(error))
        self.allowed, self.unusable = allowed, [f"allowed_clients: {problem}" for problem in unusable]

    def key_for(self, endpoint: str) -> CurveKey | None:
        return self.key if endpoint.startswith("tcp://") else None

    def answer(self, zap: "zmq.Socket[Any]") -> None:
        """Allows or refuses a handshake, by ZeroMQ's RFC 27. Each message then bears the id given here."""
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


def _is_public_key(file: Path) -> bool:
    return file.suffix.lower() == PUBLIC_SUFFIX and not file.name.startswith(".")
