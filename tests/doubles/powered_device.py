"""A simulated machine whose true power is known to the millisecond, with a flawed sensor and a meter at its plug."""

import random
from dataclasses import dataclass
from datetime import datetime, timezone
from itertools import accumulate

import numpy as np

from taktd.telemetry.accounting.accounts import EnergyAccounts
from taktd.telemetry.accounting.ledger import Span
from taktd.telemetry.bridge.files import CalibrationRun, DeviceIdentity
from taktd.telemetry.bridge.workload import BURST_S, SignalRecorder, plan_steps
from taktd.telemetry.sensors.domain import CPU_LOAD, PowerDomain
from taktd.telemetry.sensors.traces import Traces

GPU_IDLE_W, CORES, EPOCH_S = 8.0, 8, 1_800_000_000.0
ACTIVE_W = {"policy": 60.0, "segmenter": 30.0}
DEVICE = DeviceIdentity(model="simulated", gpus=[], identity="0")


@dataclass(frozen=True)
class Sensor:
    """It watches `duty` of each 100 ms, and gives a counter or a mean. A rail shows an instant."""

    kind: str
    duty: float = 1.0
    averaging_s: float = 0.1
    gain: float = 1.0
    undeclared_lag_s: float = 0.0

    @property
    def domain(self):
        if self.kind == "rail":
            return PowerDomain("VDD_IN", "ina3221", "module", "integrated")
        origin = "counter" if self.kind == "counter" else "integrated"
        blind_s = 0.1 if self.duty < 1 else None
        return PowerDomain("gpu0", "nvml", "gpu", origin, self.averaging_s / 2 + 0.05, self.averaging_s, None, blind_s)


FLAWED = Sensor("power", duty=0.25, averaging_s=1.0, gain=1.05)


def periodic(model, period_s, busy_s, start_s, end_s, jitter_s=0.0, seed=0):
    rng = random.Random(seed)
    starts = (time_s + rng.uniform(0, jitter_s) for time_s in np.arange(start_s, end_s, period_s))
    return [(model, float(time_s), busy_s) for time_s in starts]


def _smoothed(values, time_constant_s):
    kernel = np.exp(-np.arange(8000 * time_constant_s) / (1000 * time_constant_s))
    size = 1 << (len(values) + len(kernel)).bit_length()
    return np.fft.irfft(np.fft.rfft(values, size) * np.fft.rfft(kernel / kernel.sum(), size), size)[: len(values)]


class PoweredDevice:
    def __init__(self, sensor, seconds, requests, cpu_steps=(), seed=0):
        """Requests are (model, arrival, duration), and take turns. CPU steps are (from when, share of all cores)."""
        self.sensor, self.seconds, self._rng = sensor, seconds, np.random.default_rng(seed)
        count, free_s, self.spans = round(1000 * seconds), 0.0, []
        self.active_w = {model: np.zeros(count) for model in ACTIVE_W}
        for model, arrival_s, busy_s in sorted(requests, key=lambda request: request[1]):
            first = round(1000 * max(arrival_s, free_s))
            last = first + round(1000 * busy_s)
            self.active_w[model][first:last] = ACTIVE_W[model] * self._rng.normal(1, 0.05)
            self.spans.append(Span((model,), first / 1000, free_s := last / 1000, chunks=1))
        self.gpu_w = GPU_IDLE_W + sum(self.active_w.values())
        self.cpu_share = np.zeros(count)
        for start_s, share in cpu_steps:
            self.cpu_share[round(1000 * start_s) :] = share
        self.wall_w = self._wall(self.gpu_w)

    def _wall(self, gpu_w):
        """No polynomial: a power law for the CPU, a fan that follows the heat, and a supply whose losses saturate."""
        cpu_w = 3 + 32 * self.cpu_share**1.4
        fan_w = 2.5 * np.tanh(_smoothed(gpu_w + cpu_w - GPU_IDLE_W - 3, 15) / 50)
        load_w = 12 + gpu_w + cpu_w + fan_w
        return load_w / (0.92 - 0.14 * np.exp(-load_w / 45))

    def true_joules(self, model, boundary, until_s=None):
        """At the wall, what the machine would have drawn less without that model."""
        watts = (
            self.wall_w - self._wall(self.gpu_w - self.active_w[model]) if boundary == "wall" else self.active_w[model]
        )
        return watts[: until_s and round(1000 * until_s)].sum() / 1000

    def play(self, traces, each_second):
        """Samples at the monitor's own rates, and calls `each_second` with the time."""
        read, busy_core_s = self._reader(), np.cumsum(self.cpu_share) * CORES / 1000
        period_s, time_s, next_call_s = 0.04 if self.sensor.kind == "rail" else 0.08, 0.0, 1.0
        while (time_s := time_s + period_s * self._rng.uniform(0.5, 1.5)) < self.seconds:
            traces.add(self.sensor.domain, time_s, read(max(time_s - self.sensor.undeclared_lag_s, 0)))
            traces.add(CPU_LOAD, time_s, round(float(busy_core_s[int(1000 * time_s)]), 2))
            if time_s >= next_call_s:
                next_call_s += 1
                each_second(time_s)

    def accounts(self, profile=None):
        accounts = EnergyAccounts(traces := Traces())
        accounts.profile = profile
        starts_s, ends_s = np.array([(span.start_s, span.end_s) for span in self.spans]).T.copy()

        def advance(now_s):
            first, last = np.searchsorted(ends_s, now_s - 8), np.searchsorted(starts_s, now_s)
            accounts.advance(now_s, self.spans[first:last])

        self.play(traces, advance)
        return accounts

    def meter_log(self, path, clock_ahead_s=7.0, period_s=0.5, noise=0.005):
        means = self.wall_w[: len(self.wall_w) // round(1000 * period_s) * round(1000 * period_s)]
        means = means.reshape(-1, round(1000 * period_s)).mean(axis=1)
        times_s = EPOCH_S + clock_ahead_s + period_s * (np.arange(len(means)) + 0.5)
        rows = zip(times_s, means * self._rng.normal(1, noise, len(means)), strict=True)
        lines = (f"{datetime.fromtimestamp(time_s, timezone.utc).isoformat()},{watts:.2f}\n" for time_s, watts in rows)
        path.write_text("time,power (W)\n" + "".join(lines))
        return path

    def _reader(self):
        sensor = self.sensor
        if sensor.kind == "rail":
            return lambda time_s: sensor.gain * float(self.gpu_w[int(1000 * time_s)])
        periods = self.gpu_w[: len(self.gpu_w) // 100 * 100].reshape(-1, 100)
        updates = sensor.gain * periods[:, 100 - round(100 * sensor.duty) :].mean(axis=1)
        taps = round(sensor.averaging_s * 10)
        padded = np.concatenate([np.full(taps, updates[0]), updates])
        shown = (
            1 + 0.1 * np.cumsum([0, *updates])
            if sensor.kind == "counter"
            else np.convolve(padded, np.ones(taps) / taps, "valid")
        )
        return lambda time_s: float(shown[int(time_s * 10)])


def calibrated_run(sensor, seconds=600, seed=0):
    """The device under `taktd energy calibrate`'s workload, which starts 20 s into the simulation, and its run."""
    rng, start_s = random.Random(seed), 20.0
    steps = plan_steps(seconds, rng)
    ends_s = list(accumulate(step.seconds for step in steps))
    requests, cpu_steps = [], []
    for step, end_s in zip(steps, ends_s, strict=True):
        time_s = start_s + end_s - step.seconds
        cpu_steps.append((time_s, step.cpu_share))
        while step.inference_share and time_s < start_s + end_s - 0.04:
            requests.append(("policy", time_s, min(BURST_S, start_s + end_s - time_s)))
            time_s += BURST_S + BURST_S * (1 / step.inference_share - 1) * rng.uniform(0.3, 1.7)
    device = PoweredDevice(sensor, seconds + 40, requests, [*cpu_steps, (start_s + seconds, 0)], seed)
    traces, recorders = Traces(), []

    def record(now_s):
        if not recorders and now_s > start_s:
            recorders.append(SignalRecorder(traces, start_s))
        for recorder in recorders:
            recorder.record_until(min(now_s - 3, start_s + seconds + 1))

    device.play(traces, record)
    facts = {"format_version": 1, "device": DEVICE, "power_mode": None, "started_epoch_s": EPOCH_S + start_s}
    return device, CalibrationRun(**facts, step_ends_s=ends_s, domains=recorders[0].domains, watts=recorders[0].watts)


def robot_at_work(sensor, seconds=600, seed=0):
    """Unlike the calibration: a 30 Hz robot that asks every 8 ticks, a segmenter at 7 Hz, pauses, other programs."""
    rng, requests = random.Random(seed), []
    for start_s in range(10, seconds - 10, 60):
        end_s = min(start_s + 52, seconds - 10)
        requests += periodic("policy", 8 / 30, 0.06, start_s + rng.random(), end_s, 0.004, seed)
        requests += periodic(
            "segmenter", 1 / 7.03, 0.03, start_s + rng.uniform(0, 15), end_s - rng.uniform(0, 10), 0.01, seed
        )
    return PoweredDevice(sensor, seconds, requests, [(0, 0.3)], seed)
