"""What a robot's requests cost while something else goes on in its daemon.

    python -m benchmarks.neighbours [BUNDLE] [--rounds N] [--seconds S]

The robot asks 50 times a second. The conditions take turns, each with a new daemon that has one thread for its model.
"""

import argparse
import itertools
import multiprocessing
import os
import shutil
import signal
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

import msgpack
import numpy as np
import zmq

from taktd.engines.builtin import SIM_POLICY
from taktd.robots import Client, RobotStatus
from taktd.robots.observations import made_up_observation
from taktd.robots.transport.keys import write_new_keys
from taktd.robots.wire import TAG, Message
from taktd.runtime.launch import launch_daemon

_PERIOD_S = 0.02
_HEALTH = [TAG, msgpack.packb({"id": 1, "op": "health"})]
_CONDITIONS = (
    *("alone", "recording", "keys", "reloads"),
    *("a busy process", "a stalled client", "a flood of health", "a flood of predictions", "a flood of 100,000 frames"),
)


def disturb(condition: str, endpoint: str, values: dict, pid: int, link: Path) -> None:
    os.nice(19)  # In life it would be on another machine.
    while condition == "a busy process":  # What the others cost by sharing the cores, and not the daemon.
        pass
    if condition == "reloads":
        bundle = link.resolve()
        for turn in itertools.count():
            copy = link.with_name(f"copy{turn % 2}")
            if not copy.exists():
                shutil.copytree(bundle, copy)
            (new := link.with_suffix(".new")).symlink_to(copy)
            new.replace(link)
            os.kill(pid, signal.SIGHUP)
            time.sleep(1)
    message = Message({"id": 1, "op": "predict"})
    message.header["observation"] = {name: message.attach(name, value) for name, value in values.items()}
    frames = message.encode() if "predictions" in condition else _HEALTH + [b""] * 100_000 * ("frames" in condition)
    peer = zmq.Context().socket(zmq.DEALER)
    peer.rcvhwm, peer.sndhwm = (1 if "stalled" in condition else 0), (1 if "frames" in condition else 1000)
    peer.connect(endpoint)
    while True:
        peer.send_multipart(frames)
        if "stalled" in condition:
            time.sleep(0.002)


def measure(bundle: Path, condition: str, seconds: float, folder: Path) -> list[float]:
    (link := folder / "arm").symlink_to(bundle.resolve())
    arguments, keys = [str(link), "--threads=1", *[f"--record={folder}/ring"] * (condition == "recording")], {}
    if condition == "keys":
        public, secret = write_new_keys(folder / "both")
        arguments, keys = (
            [*arguments, f"--key={secret}", f"--allowed-clients={public}"],
            {"key": secret, "server_key": public},
        )
    with launch_daemon(arguments) as daemon, Client(daemon.endpoint, 60, **keys) as robot, ExitStack() as stack:
        values, trips_ms = made_up_observation(robot.describe_model()["inputs"]), []
        if condition not in _CONDITIONS[:3]:
            work = condition, daemon.endpoint, values, daemon.process.pid, link
            (neighbour := multiprocessing.get_context("spawn").Process(target=disturb, args=work)).start()
            stack.callback(neighbour.kill)
        time.sleep(2)
        began_s = time.monotonic()
        while time.monotonic() - began_s < seconds:
            trips_ms.append(robot.predict(values, robot=RobotStatus("arm", 50, 100)).timing.round_trip_ms)
            time.sleep(max(_PERIOD_S - trips_ms[-1] / 1e3, 0))
    return trips_ms[1:]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundle", nargs="?", type=Path, default=SIM_POLICY["fp32"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=5)
    options, trips = parser.parse_args(), defaultdict(list)
    for _, name in itertools.product(range(options.rounds), _CONDITIONS):
        with tempfile.TemporaryDirectory() as scratch:
            trips[name] += measure(options.bundle, name, options.seconds, Path(scratch))
    print("| With | Round trip p50, ms | Against alone | p99, ms | Longest, ms |\n|---|--:|--:|--:|--:|")
    for name, values_ms in trips.items():
        p50, p99, longest = np.percentile(values_ms, [50, 99, 100])
        print(f"| {name} | {p50:.1f} | {p50 / np.median(trips['alone']):.2f}x | {p99:.1f} | {longest:.0f} |")
