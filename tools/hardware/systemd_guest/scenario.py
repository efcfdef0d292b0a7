"""Runs as root inside the guest that `run` boots, and changes that machine. Never run it anywhere else."""

import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
from echo_policy import ROWS, echo_policy, observation

from taktd.robots import Client, UnavailableError

TAKTD = f"{sys.executable} -m taktd.runtime"
STATE, CONFIG = Path("/var/lib/taktd"), Path("/etc/taktd/taktd.toml")
SETTINGS = """
bind = ["tcp://127.0.0.1:5555", "ipc:///run/taktd/socket"]
key = "daemon.key_secret"
allowed_clients = ["arm.key"]
record = "/var/lib/taktd/recordings"
models.arm.bundle = "/var/lib/taktd/{}"
"""


def shell(command: str) -> str:
    done = subprocess.run(command, shell=True, capture_output=True, text=True)
    assert done.returncode == 0, f"{command}: {done.stdout}{done.stderr}"
    return done.stdout.strip()


def unit(name: str) -> str:
    return shell(f"systemctl show taktd --value --property {name}")


def passed(what: str, condition, patience_s: float = 300) -> None:
    deadline_s = time.monotonic() + patience_s
    while not condition():
        assert time.monotonic() < deadline_s, f"not so: {what}"
        time.sleep(1)
    print(f"[{time.monotonic():4.0f} s] {what}")


def offset(client: Client) -> float:
    return float(client.predict(observation(), noise=np.zeros((ROWS, 2))).actions[0, 0])


def reload_with(bundle: str) -> None:
    CONFIG.write_text(SETTINGS.format(bundle))
    shell("systemctl reload taktd")


def system_service() -> None:
    print(shell("systemctl --version").splitlines()[0], shell(f"{TAKTD} service install"), sep="\n")
    for number in (1, 2):
        echo_policy(STATE / f"echo{number}", number)
    shell(f"cd /etc/taktd && {TAKTD} keygen daemon && {TAKTD} keygen arm && chown taktd daemon.key_secret")
    CONFIG.write_text(SETTINGS.format("echo1"))
    shell("systemctl enable --now taktd")
    with Client("tcp://127.0.0.1:5555", 60, key="/etc/taktd/arm.key_secret", server_key="/etc/taktd/daemon.key") as arm:
        assert arm.describe()["ready"]
        passed("start returns when it is ready, and it answers", lambda: offset(arm) == 1)
        print(shell("systemd-analyze security taktd").splitlines()[-1])
        first_pid = unit("MainPID")
        reload_with("echo2")
        passed("a reload swaps the model", lambda: offset(arm) == 2)
        reload_with("missing")
        passed("a failed reload shows in the status", lambda: "last reload failed" in unit("StatusText"))
        reload_with("echo2")
        passed("the next one clears it", lambda: unit("StatusText") == "ok; serving arm")
        time.sleep(70)
        passed("two idle watchdog periods leave the same process", lambda: unit("MainPID") == first_pid, 0)
        with suppress(UnavailableError):
            arm.predict(observation(1e12), timeout_s=5)
        passed("a hung engine is restarted", lambda: unit("NRestarts") == "1" and unit("SubState") == "running")
        passed("and answers again", lambda: offset(arm) == 2)
    print(shell(f"{TAKTD} health --endpoint ipc:///run/taktd/socket || true"))
    shell("systemctl stop taktd")
    passed("stop is clean", lambda: (unit("Result"), unit("ExecMainStatus")) == ("success", "0"), 0)
    print(
        shell(f"{TAKTD} replay {STATE}/recordings {STATE}/echo2 --last 2"),
        shell(f"{TAKTD} service uninstall"),
        sep="\n",
    )
    passed("uninstall removes the unit", lambda: unit("LoadState") == "not-found", 0)


def user_service() -> None:
    uid = shell("useradd --create-home robot && id -u robot")
    shell(f"install -d -m 700 -o robot /run/user/{uid}")
    Path("/etc/systemd/system/user@.service.d").mkdir()  # The minimal image has no PAM module to set this.
    Path("/etc/systemd/system/user@.service.d/a.conf").write_text("[Service]\nEnvironment=XDG_RUNTIME_DIR=/run/user/%i")
    shell(f"systemctl daemon-reload && systemctl start user@{uid}")
    as_robot = f"runuser -u robot -- env HOME=/home/robot XDG_RUNTIME_DIR=/run/user/{uid}"
    shell(f"{as_robot} {TAKTD} service install --user && {as_robot} systemctl --user enable --now taktd")
    with Client(timeout_s=60) as client:
        passed("a user's service serves the built-in models", lambda: client.describe()["ready"], 0)
    print(shell(f"{as_robot} {TAKTD} service uninstall --user"))


if __name__ == "__main__":
    if "systemd.wants=scenario.service" not in Path("/proc/cmdline").read_text():
        sys.exit(__doc__)
    try:
        system_service()
        user_service()
        print("PASSED")
    finally:
        print(shell("journalctl --identifier taktd --unit taktd --output short-monotonic --no-pager"))
        print(shell("journalctl --unit taktd --priority warning --output cat --no-pager"))
