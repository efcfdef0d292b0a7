"""What telemetry costs: a request's latency with it and without, and an idle daemon's CPU time.

    python benchmarks/telemetry.py [BUNDLE] [--sysfs-root DIR]

It reads this machine's power sensors, or those under DIR. Two daemons take turns in a shuffled order. Identical
processes differ by a per cent or two, so both are started anew for each trial.
"""

import argparse
import json
import random
import statistics
import time
from contextlib import ExitStack
from pathlib import Path

from taktd.engines.builtin import SIM_POLICY
from taktd.robots import Client, RobotStatus
from taktd.robots.observations import made_up_observation
from taktd.runtime.launch import launch_daemon

_BACK_TO_SLEEP_S = 8


def cpu_seconds(pid: int) -> float:
    return sum(int(path.read_text().split()[0]) for path in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9


def trial(bundle: Path, sysfs: Path, seconds: float, idle_s: float) -> dict[str, float]:
    settings = {"on": [f"--sysfs-root={sysfs}", "--metrics=0"], "off": ["--no-telemetry"]}
    took_ms: dict[str, list[float]] = {name: [] for name in settings}
    with ExitStack() as stack:
        order = random.sample(list(settings), 2)
        daemons = {name: stack.enter_context(launch_daemon([str(bundle), *settings[name]])) for name in order}
        clients = {name: stack.enter_context(Client(daemon.endpoint, 60)) for name, daemon in daemons.items()}
        observation = made_up_observation(clients["on"].describe_model()["inputs"])
        end_s = time.monotonic() + seconds
        while time.monotonic() < end_s:
            for name in random.sample(order, 2):
                robot = RobotStatus("bench", 30, 1e6, len(took_ms[name]), episode=1) if name == "on" else None
                took_ms[name].append(clients[name].predict(observation, robot=robot).timing.round_trip_ms)
        ratios = [on / off for on, off in zip(took_ms["on"], took_ms["off"], strict=True)]
        result = {"median_ms": statistics.median(took_ms["off"]), "ratio": statistics.median(ratios)}
        if idle_s:
            time.sleep(_BACK_TO_SLEEP_S)
            before_s = cpu_seconds(daemons["on"].process.pid)
            time.sleep(idle_s)
            result["idle_share_of_a_core"] = (cpu_seconds(daemons["on"].process.pid) - before_s) / idle_s
            if (metered := clients["on"].health()["models"][0]["energy"]["chunks"]) != len(ratios):
                raise SystemExit(f"{metered or 0} of {len(ratios)} requests were metered. Has {sysfs} a power sensor?")
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundle", type=Path, nargs="?", default=SIM_POLICY["fp32"])
    parser.add_argument("--sysfs-root", type=Path, default=Path("/sys"), help="as for `taktd serve`")
    parser.add_argument("--trials", type=int, default=16)
    parser.add_argument("--seconds", type=float, default=5, help="of each trial")
    parser.add_argument("--idle-seconds", type=float, default=20)
    arguments = parser.parse_args()
    idles_s = [arguments.idle_seconds] + [0] * (arguments.trials - 1)
    trials = [trial(arguments.bundle, arguments.sysfs_root, arguments.seconds, idle_s) for idle_s in idles_s]
    ratios = [found["ratio"] for found in trials]
    summary = {
        "median_ms": statistics.median(found["median_ms"] for found in trials),
        "ratio": statistics.fmean(ratios),
        "standard_error": statistics.stdev(ratios) / len(ratios) ** 0.5,
    }
    print(json.dumps(trials[0] | summary, indent=2))


if __name__ == "__main__":
    main()
