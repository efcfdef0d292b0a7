"""The addresses at which the daemon can listen."""

import ipaddress
import socket
from pathlib import Path
from typing import Any

import zmq

from taktd.runtime.errors import StartupError


def is_local(endpoint: str) -> bool:
    """Raises ValueError if it is no endpoint."""
    scheme, _, address = endpoint.partition("://")
    host, _, port = address.rpartition(":")
    if scheme == "ipc" and address and "\0" not in address:
        return True
    # ZeroMQ would wrap a port that is too large, and listen somewhere else.
    if scheme != "tcp" or not (host and host.isprintable()) or not (port == "*" or _is_port(port)):
        raise ValueError("expected an endpoint such as tcp://127.0.0.1:5555 or ipc:///run/taktd/socket")
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host in ("localhost", "lo")


def bind(listener: "zmq.Socket[Any]", endpoint: str) -> str:
    """Returns the endpoint with its real port, which matters if 0 or * was given."""
    if endpoint.startswith("ipc://"):
        _check_path_is_free(Path(endpoint.removeprefix("ipc://")))
    listener.ipv6 = "[" in endpoint
    try:
        listener.bind(endpoint.replace("tcp://localhost:", "tcp://127.0.0.1:"))
    except zmq.ZMQError as cause:
        hint = " Stop what is using it, or choose another with --bind." if cause.errno == zmq.EADDRINUSE else ""
        raise StartupError(f"cannot listen on {endpoint}: {cause}.{hint}") from cause
    return listener.getsockopt_string(zmq.LAST_ENDPOINT)


def metrics_address(address: str) -> tuple[str, int]:
    """From PORT or HOST:PORT. Raises ValueError."""
    host, _, port = address.rpartition(":")
    if not _is_port(port) or "/" in host or not host.isprintable():
        raise ValueError("expected a port, or an address such as 127.0.0.1:9464")
    return host.strip("[]") or "127.0.0.1", int(port)


def _is_port(text: str) -> bool:
    return text.isascii() and text.isdecimal() and len(text) <= 5 and int(text) < 2**16


def _check_path_is_free(path: Path) -> None:
    """ZeroMQ deletes whatever is at the path, be it a file or another daemon's socket."""
    try:
        if not path.exists():
            return
        if not path.is_socket():
            raise StartupError(f"cannot listen on {path}: it exists and is not a socket. Choose another with --bind.")
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            if probe.connect_ex(str(path)) == 0:
                raise StartupError(f"cannot listen on {path}: already in use. Choose another with --bind.")
    except OSError as cause:
        raise StartupError(
            f"cannot listen on {path}: {cause.strerror or cause}. Choose another with --bind."
        ) from cause
