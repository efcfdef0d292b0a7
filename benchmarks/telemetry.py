"""What telemetry costs: a request's latency with it and without, and an idle daemon's CPU time.

    python benchmarks/telemetry.py [BUNDLE]

The sensors are files that imitate an AGX Orin's, so the time that a real I2C bus takes is left out. The daemons take
turns in a shuffled order. A second daemon without telemetry shows the noise of the comparison.
"""

import argparse
import json
import random
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from taktd.engines.builtin import SIM_POLICY
from taktd.robots import Client, RobotStatus
from taktd.robots.observations import made_up_observation
from taktd.runtime.launch import launch_daemon

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from energy_support import agx_orin, orin_nano

_BACK_TO_SLEEP_S = 8


def cpu_seconds(pid: int) -> float:
    return sum(int(path.read_text().split()[0]) for path in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundle", type=Path, nargs="?", default=SIM_POLICY["fp32"])
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--idle-seconds", type=float, default=30)
    arguments = parser.parse_args()
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (orin_nano(root) / "bus/i2c/devices/1-0040/hwmon/hwmon1/name").unlink()  # Keeps its thermal zones and clocks.
        on = [f"--sysfs-root={agx_orin(root)}", "--metrics=0"]
        settings = {"on": on, "off": ["--no-telemetry"], "off again": ["--no-telemetry"]}
        daemons = {
            name: stack.enter_context(launch_daemon([str(arguments.bundle), *flags]))
            for name, flags in settings.items()
        }
        clients = {name: stack.enter_context(Client(daemon.endpoint, 60)) for name, daemon in daemons.items()}
        observation = made_up_observation(clients["on"].describe_model()["inputs"])
        took_ms: dict[str, list[float]] = {name: [] for name in clients}
        end_s = time.monotonic() + arguments.seconds
        while time.monotonic() < end_s:
            for name in random.sample(list(clients), len(clients)):
                robot = RobotStatus("bench", 30, 1e6, len(took_ms[name]), episode=1) if name == "on" else None
                took_ms[name].append(clients[name].predict(observation, robot=robot).timing.round_trip_ms)
        time.sleep(_BACK_TO_SLEEP_S)
        before_s = cpu_seconds(daemons["on"].process.pid)
        time.sleep(arguments.idle_seconds)
        idle_share = (cpu_seconds(daemons["on"].process.pid) - before_s) / arguments.idle_seconds
        assert clients["on"].health()["models"][0]["energy"]["chunks"] == len(took_ms["on"])
    result = {
        "rounds": len(took_ms["on"]),
        "median_ms": statistics.median(took_ms["off"]),
        "idle_share_of_a_core": idle_share,
    }
    for name in ("on", "off again"):
        ratios = [ours / theirs for ours, theirs in zip(took_ms[name], took_ms["off"], strict=True)]
        result[name] = {
            "median_ratio": statistics.median(ratios),
            "ratio_of_means": sum(took_ms[name]) / sum(took_ms["off"]),
        }
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
