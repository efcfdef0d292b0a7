"""How close the energy figures come to the truth, on simulated devices whose true power is known.

    python tests/simulate_energy.py

The sensor updates every 100 ms, watches a quarter of that, averages over a second and reads 5% high. The meter's clock
is 7 s ahead. The figures are errors in per cent: the mean and the worst over the seeds.
"""

import argparse
import json
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from doubles.powered_device import ACTIVE_W, FLAWED, calibrated_run, robot_at_work
from taktd.telemetry.bridge.fit import fit_to_meter
from taktd.telemetry.meter.log import read_meter_log


def errors(seed: int, seconds: int, scratch: Path) -> dict[str, float]:
    device, run = calibrated_run(FLAWED, seed=seed)
    profile = fit_to_meter(run, read_meter_log(device.meter_log(scratch / "meter.csv")))
    working = robot_at_work(FLAWED, seconds, seed + 1000)
    bridged, on_board = working.accounts(profile).ledgers(seconds)
    true_gain = robot_at_work(replace(FLAWED, gain=1), seconds, seed + 1000).accounts().ledgers(seconds)[0]
    wall_w = working.wall_w.mean()
    ratios = {
        "total, bridged": bridged["measured_j"] / bridged["seconds"] / wall_w,
        "total, GPU reading alone": on_board["measured_j"] / on_board["seconds"] / wall_w,
    }
    for label, ledger in (("bridged", bridged), ("sensor alone", on_board), ("sensor without gain error", true_gain)):
        for account in ledger["accounts"]:
            ratios[f"{account['model']}, {label}"] = account["active_j"] / working.true_joules(
                account["model"], ledger["boundary"]
            )
    assert len(ratios) == 2 + 3 * len(ACTIVE_W)
    found = {name: 100 * (ratio - 1) for name, ratio in ratios.items()}
    return found | {
        "held-out error that the profile states": 100 * profile.held_out_error,
        "clock offset, in seconds": profile.clock_offset_s - 7,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--seconds", type=int, default=1200, help="of the workload that the fit has not seen")
    arguments = parser.parse_args()
    found = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        for seed in range(arguments.seeds):
            for name, error in errors(seed, arguments.seconds, Path(scratch)).items():
                found[name].append(error)
    summary = {
        name: {"mean": round(np.mean(values), 2), "worst": round(max(values, key=abs), 2)}
        for name, values in found.items()
    }
    print(json.dumps({"simulated": True, **summary}, indent=2))


if __name__ == "__main__":
    main()
