"""A daemon of one's own, in a child process on a free loopback port."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from taktd.engines.bundle.scratch import scratch_folder
from taktd.engines.progress import Activity, Progress, quiet
from taktd.runtime.daemon import systemd
from taktd.runtime.errors import StartupError
from taktd.runtime.logs import EVENTS_VARIABLE, DaemonEvent

_STOP_TIMEOUT_S = 15.0


@dataclass(frozen=True)
class LaunchedDaemon:
    """A running child daemon: its address, its process and its log."""

    endpoint: str
    process: "subprocess.Popen[bytes]"
    log: Path


@contextmanager
def launch_daemon(
    arguments: Sequence[str],
    *,
    bind: str = "tcp://127.0.0.1:0",
    until: str = "ready",
    timeout_s: float = 600.0,
    progress: Progress = quiet,
    environment: Mapping[str, str] | None = None,
) -> Iterator[LaunchedDaemon]:
    """Run `taktd serve ARGUMENTS` until the block ends. `until` is "ready" or "listening".

    `timeout_s` is the longest silence, since building engines may take longer. `progress` is told of the build.
    """
    command = [sys.executable, "-m", "taktd.runtime", "serve", "--bind", bind, *arguments]
    # The settings of this machine's real daemon, such as its key or its recording, are not for this one.
    own = {name: value for name, value in os.environ.items() if not _is_a_setting(name)} | dict(environment or {})
    with scratch_folder() as scratch, (log := scratch / "daemon.log").open("wb") as log_file:
        (events := scratch / "events.jsonl").touch()
        own[EVENTS_VARIABLE] = str(events)
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log_file, stderr=log_file, env=own)
        try:
            yield LaunchedDaemon(_await_endpoint(process, log, events, until, timeout_s, progress), process, log)
        finally:
            process.terminate()
            try:
                process.wait(_STOP_TIMEOUT_S)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


def _is_a_setting(variable: str) -> bool:
    return variable in systemd.VARIABLES or (variable.startswith("TAKTD_") and variable != "TAKTD_CACHE_DIR")


def _await_endpoint(
    process: "subprocess.Popen[bytes]", log: Path, events: Path, until: str, timeout_s: float, progress: Progress
) -> str:
    deadline_s, log_bytes, seen = time.monotonic() + timeout_s, 0, 0
    while True:
        exited = process.poll() is not None
        # What follows the last line end is still being written.
        for line in events.read_text().split("\n")[seen:-1]:
            event, seen = DaemonEvent.read(line), seen + 1
            if event.kind == until:
                return event.text
            if event.activity is Activity.BUILDING_ENGINE:
                progress(event.text, event.activity)
        if (size_bytes := log.stat().st_size) > log_bytes:
            deadline_s, log_bytes = time.monotonic() + timeout_s, size_bytes
        if exited or time.monotonic() > deadline_s:
            raise StartupError(f"the daemon did not start:\n{log.read_text(errors='replace').strip()}")
        time.sleep(0.02)
