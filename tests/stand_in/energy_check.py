"""NVML's joules per chunk, through the daemon's own monitor and ledger."""

import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

from stand_in.rig import NotRun
from support import read_policy_case
from taktd.engines.builtin import SIM_POLICY
from taktd.runtime.measuring.energy import await_idle_power, settled_energy
from taktd.telemetry.monitor import Monitor
from taktd.telemetry.sensors.domain import SensorError
from taktd.telemetry.sensors.nvml import Nvml

_MODEL = {"name": "stand-in", "backend": "stand-in", "emulated": False}


def energy(rig, settling_s=3.0, busy_s=10.0):
    """Joules per chunk from NVML"""
    try:
        Nvml().find_gpus()[0].read()
    except SensorError as cause:
        raise NotRun(str(cause)) from cause
    with rig.loaded(SIM_POLICY["fp32"]) as loaded, tempfile.TemporaryDirectory() as root:
        loaded.self_test()
        observation, chunks = read_policy_case(loaded.bundle.case_files[0]).inputs, 0
        time.sleep(settling_s)  # The warm-up's draw is not the idle power.
        # With no /sys, NVML is the only sensor.
        with Monitor(Path(root, "sys")) as monitor:
            monitor.watch_everything()
            daemon = SimpleNamespace(energy=monitor.report)
            time.sleep(settling_s)
            await_idle_power(daemon, _MODEL)
            started_s, started_cpu_s = time.perf_counter(), time.thread_time()
            while (wall_s := time.perf_counter() - started_s) < busy_s:
                with monitor.busy((_MODEL["name"],)) as span:
                    loaded.model.predict(observation, with_latents=False)
                    span.chunks = 1
                chunks += 1
            cpu_s = time.thread_time() - started_cpu_s
            (account,), report = settled_energy(daemon, [(_MODEL, None)]), monitor.report()
    yield (
        f"The built-in policy gave {chunks} chunks, each in {1e3 * wall_s / chunks:.2f} ms with "
        f"{1e3 * cpu_s / chunks:.2f} ms of CPU time. These figures are PyTorch's kernels', not TensorRT's."
    )
    assert account["reason"] is None, account["reason"]
    ledger = report["ledgers"][0]
    yield (
        f"{account['j_per_chunk']:.3g} J a chunk above an idle {ledger['idle_w']:.1f} W "
        f"({ledger['source']}, {ledger['boundary']}, {ledger['origin']})."
    )
    yield from (f"Note: {note}." for note in (*ledger["notes"], *report["warnings"]))
    assert account["chunks"] == chunks, f"the ledger has {account['chunks']} chunks of {chunks}"
    assert account["j_per_chunk"] > 0, "the sensor showed nothing above idle"
