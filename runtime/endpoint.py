"""Where the daemon may listen. Anyone who reaches the port can occupy the model that a robot depends on."""

import ipaddress
import socket
from pathlib import Path
from typing import Any

import zmq

from taktd.runtime.errors import StartupError

_EXAMPLES = "such as tcp://127.0.0.1:5555 or ipc:///run/taktd/socket"


def is_local(endpoint: str) -> bool:
    scheme, _, address = endpoint.partition("://")
    host, _, port = address.rpartition(":")
    if scheme == "ipc" and address:
        return True
    # ZeroMQ would wrap a port that is too large, and listen somewhere else.
    if scheme != "tcp" or not host or not (port == "*" or (port.isdecimal() and int(port) < 2**16)):
        raise StartupError(f"--bind: expected an endpoint {_EXAMPLES}, got {endpoint!r}")
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host in ("localhost", "lo")


def bind(listener: "zmq.Socket[Any]", endpoint: str, *, insecure: bool) -> str:
    """Returns the endpoint with its real port, which matters if 0 or * was given."""
    if not is_local(endpoint) and not insecure:
        raise StartupError(
            f"{endpoint} can be reached from other machines, and taktd has no authentication. "
            "Keep to loopback and tunnel with SSH, or add --insecure on a network that you trust."
        )
    if endpoint.startswith("ipc://"):
        _check_path_is_free(Path(endpoint.removeprefix("ipc://")))
    listener.ipv6 = "[" in endpoint
    try:
        listener.bind(endpoint.replace("tcp://localhost:", "tcp://127.0.0.1:"))
    except zmq.ZMQError as cause:
        hint = " Stop what is using it, or choose another with --bind." if cause.errno == zmq.EADDRINUSE else ""
        raise StartupError(f"cannot listen on {endpoint}: {cause}.{hint}") from cause
    return listener.getsockopt_string(zmq.LAST_ENDPOINT)


def metrics_address(address: str, *, insecure: bool) -> tuple[str, int]:
    """From PORT or HOST:PORT."""
    host, _, port = address.rpartition(":")
    host = host or "127.0.0.1"
    if not (port.isdecimal() and int(port) < 2**16) or "/" in host:
        raise StartupError(f"--metrics: expected a port, or an address such as 127.0.0.1:9464; got {address!r}")
    if not is_local(f"tcp://{host}:{port}") and not insecure:
        raise StartupError(f"--metrics: {address} can be reached from other machines. Add --insecure, or use loopback.")
    return host.strip("[]"), int(port)


def _check_path_is_free(path: Path) -> None:
    """ZeroMQ deletes whatever is at the path, be it a file or another daemon's socket."""
    if not path.exists():
        return
    if not path.is_socket():
        raise StartupError(f"cannot listen on {path}: it exists and is not a socket. Choose another with --bind.")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        if probe.connect_ex(str(path)) == 0:
            raise StartupError(f"cannot listen on {path}: already in use. Choose another with --bind.")
