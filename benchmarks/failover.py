"""A 50 Hz robot with a 50-row chunk, while one of its two daemons dies in the middle of a request.

    python -m benchmarks.failover [--rounds N] [--latency-ms MS]

The policy is the echo policy, made to take about that long. "Frozen" stands for a pulled cable: nothing is closed.
The baseline is the same robot with one endpoint.
"""

import argparse
import logging
import signal
import socket
import subprocess
import tempfile
import threading
import time
from contextlib import ExitStack
from pathlib import Path

from taktd.robots import Client, Controller, Joint, Limits
from taktd.runtime.launch import launch_daemon
from tools.references.echo_policy import LOOPS_FROM, echo_policy, observation

_SECONDS, _DIES_AFTER_S = 4.0, 1.2
_LIMITS = Limits([Joint(name, low=-1e7, high=1e7, max_speed=1e9, max_acceleration=1e12) for name in ("pan", "lift")])
_EXAMPLE = Path(__file__).parents[1] / "examples/haproxy.cfg"


def behind_haproxy(stack: ExitStack, daemons: list, folder: Path) -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        front = f"127.0.0.1:{probe.getsockname()[1]}"
    config = _EXAMPLE.read_text().replace("*:5555", front)
    for number, daemon in enumerate(daemons, 1):
        metrics = daemon.log.read_text().partition("/metrics")[0].rpartition(":")[2]
        own = f"{daemon.endpoint.removeprefix('tcp://')} check port {metrics}"
        config = config.replace(f"192.0.2.{number}:5555 check port 9464", own)
    (folder / "haproxy.cfg").write_text(config)
    command = ["haproxy", "-db", "-f", folder / "haproxy.cfg"]
    stack.callback(stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL)).kill)
    return f"tcp://{front}"


def strike(daemons: list, number: int) -> None:
    time.sleep(_DIES_AFTER_S)
    with Client(daemons[0].endpoint) as first, Client(daemons[1].endpoint) as second:
        while not (
            busy := [each for each, asked in zip(daemons, (first, second), strict=True) if asked.health()["busy"]]
        ):
            time.sleep(0.005)
    busy[0].process.send_signal(number)


def run(bundle: Path, way: str, number: int, latency_ms: float) -> tuple[int, float]:
    """The ticks without an action after the first, and the longest request."""
    with ExitStack() as stack:
        daemons = [stack.enter_context(launch_daemon([str(bundle), "--threads=1", "--metrics=0"])) for _ in range(2)]
        for daemon in daemons:
            stack.callback(daemon.process.kill)
        with Client(daemons[0].endpoint) as probe:
            unit_ms = min(probe.predict(observation(LOOPS_FROM + 50)).timing.engine_ms for _ in range(3)) / 50
        seen, endpoints = observation(LOOPS_FROM + latency_ms / unit_ms), [daemon.endpoint for daemon in daemons]
        if way != "two endpoints":
            endpoints = [behind_haproxy(stack, daemons, bundle.parent)] * 2 if way == "HAProxy" else endpoints[:1]
        client = stack.enter_context(Client(endpoints))
        controller = stack.enter_context(Controller(client, hz=50, limits=_LIMITS, frozen_after_s=None))
        (striker := threading.Thread(target=strike, args=(daemons, number), daemon=True)).start()
        holding = [controller.step(seen).holding for _ in controller.ticks(_SECONDS)]
        assert not striker.is_alive(), "no daemon was struck"
        return sum(holding[holding.index(False) :]), max(each.ended_s - each.sent_s for each in controller.exchanges())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--latency-ms", type=float, default=100)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    print("| Client | The daemon is | Starved ticks | Longest request, ms |\n|---|---|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        policy = echo_policy(Path(scratch, "echo"))
        for way in ("two endpoints", "HAProxy", "one endpoint"):
            for fate, number in (("killed", signal.SIGKILL), ("frozen", signal.SIGSTOP)):
                rounds = 1 if way == "one endpoint" else options.rounds
                starved, longest_s = zip(
                    *(run(policy, way, number, options.latency_ms) for _ in range(rounds)), strict=True
                )
                ticks = round(rounds * _SECONDS * 50)
                print(f"| {way} | {fate} | {sum(starved)} of {ticks} | {1e3 * max(longest_s):.0f} |", flush=True)
