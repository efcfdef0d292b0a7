"""The calibration workload: steps of CPU load and inference, with the on-board signals recorded."""

import hashlib
import os
import random
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timezone
from functools import partial
from itertools import accumulate
from pathlib import Path

from taktd.engines.progress import Progress
from taktd.robots import Client
from taktd.robots.observations import made_up_observation
from taktd.telemetry.bridge.files import FORMAT_VERSION, CalibrationRun, this_device
from taktd.telemetry.bridge.workload import BURST_S, LoadStep, SignalRecorder, plan_steps
from taktd.telemetry.errors import CalibrationError
from taktd.telemetry.monitor import Monitor

# Hashing releases the interpreter, so threads can load every core.
_HASHED = bytes(2**22)
_LAST_READINGS_S = 1.5
_RECORDED_BEHIND_S = 3.0


def record_run(client: Client, monitor: Monitor, sysfs: Path, seconds: float, progress: Progress) -> CalibrationRun:
    """Runs the workload and records the sensors. `monitor` must be watching everything."""
    steps, load = plan_steps(seconds, random.Random()), _Load()
    infer = partial(client.predict, made_up_observation(client.describe_model()["inputs"]))
    infer()
    mode, cores = monitor.conditions.power_mode, len(os.sched_getaffinity(0))
    start_s, started = time.monotonic(), datetime.now(timezone.utc)
    recorder, ends_s = SignalRecorder(monitor.traces, start_s), list(accumulate(step.seconds for step in steps))
    with ThreadPoolExecutor(cores + 1) as pool:
        try:
            inference = pool.submit(load.keep_up, "inference_share", infer)
            for _ in range(cores):
                pool.submit(load.keep_up, "cpu_share", partial(hashlib.sha256, _HASHED))
            for number, (step, end_s) in enumerate(zip(steps, ends_s, strict=True), 1):
                progress(
                    f"Step {number} of {len(steps)}: CPU {step.cpu_share:.0%}, inference {step.inference_share:.0%}"
                )
                load.begin(step)
                while (left_s := start_s + end_s - time.monotonic()) > 0:
                    time.sleep(min(left_s, 1))
                    recorder.record_until(time.monotonic() - _RECORDED_BEHIND_S)
                if inference.done():
                    inference.result()
        finally:
            load.begin(None)
    time.sleep(_LAST_READINGS_S)
    recorder.record_until(start_s + seconds + _LAST_READINGS_S / 2)
    if monitor.conditions.power_mode != mode:
        raise CalibrationError("the power mode changed during the run. Record it again.")
    return CalibrationRun(
        format_version=FORMAT_VERSION,
        device=this_device(sysfs),
        power_mode=mode,
        started_epoch_s=started.timestamp(),
        step_ends_s=ends_s,
        domains=recorder.domains,
        watts=recorder.watts,
    )


class _Load:
    def __init__(self) -> None:
        self._step: LoadStep | None = LoadStep(0, 0, 0)
        self._changed = threading.Condition()

    def begin(self, step: LoadStep | None) -> None:
        """None ends the work."""
        with self._changed:
            self._step = step
            self._changed.notify_all()

    def keep_up(self, share_name: str, work: Callable[[], object]) -> None:
        while (step := self._step) is not None:
            share, pause_s = getattr(step, share_name), None
            if share:
                began_s = time.monotonic()
                while time.monotonic() - began_s < BURST_S and self._step is step:
                    work()
                # Irregular, so that it cannot keep step with a sensor.
                pause_s = (time.monotonic() - began_s) * (1 / share - 1) * random.uniform(0.3, 1.7)
            with self._changed:
                if self._step is step:
                    self._changed.wait(pause_s)
