"""systemd's notification protocol, sd_notify(3). Without systemd it does nothing."""

import logging
import math
import os
import socket
from collections.abc import Mapping

from taktd.engines.progress import Activity, ProgressEvent

_log = logging.getLogger("taktd")

VARIABLES = ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID")
# How long a step of loading may stay silent. TensorRT reports from inside a build, but one step may time many kernels.
_LOADING_PATIENCE_S, _BUILDING_PATIENCE_S = 600, 3600
_MAX_STATUS_CHARS = 1000
_SEND_TIMEOUT_S = 0.1


class Notifier:
    """Any thread may use it."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        address = environment.get("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        microseconds = environment.get("WATCHDOG_USEC", "")
        is_ours = environment.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
        is_watched = address and is_ours and microseconds.isdecimal() and int(microseconds) > 0
        self.watchdog_s = int(microseconds) / 1e6 if is_watched else math.inf

    @property
    def is_heard(self) -> bool:
        return bool(self._address)

    def progress(self, event: ProgressEvent) -> None:
        """Each step of loading buys more time. One that hangs runs out of it."""
        patience_s = _BUILDING_PATIENCE_S if event.activity is Activity.BUILDING_ENGINE else _LOADING_PATIENCE_S
        self.send(event.text, EXTEND_TIMEOUT_USEC=patience_s * 10**6)

    def send(self, status: str | None = None, **fields: int) -> None:
        if not self._address:
            return
        lines = [f"{name}={value}" for name, value in fields.items()]
        if status is not None:  # A new line in a robot's name would be a command.
            lines.append("STATUS=" + "".join(c if c.isprintable() else " " for c in status[:_MAX_STATUS_CHARS]))
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
                channel.settimeout(_SEND_TIMEOUT_S)
                channel.connect(self._address)  # Only a connected socket can wait for room in the other's queue.
                channel.send("\n".join(lines).encode())
        except OSError as error:
            _log.warning("cannot notify systemd: %s", error)
