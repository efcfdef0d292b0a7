"""The stepped load of a calibration, and the recording of the on-board signals under it."""

import random
from dataclasses import dataclass, replace

from taktd.telemetry.bridge.files import TICK_S
from taktd.telemetry.sensors.traces import Traces

BURST_S = 0.4
"""Work comes in bursts of several of a sensor's periods, so that one which watches part-time still sees it well."""
_CPU_SHARES, _INFERENCE_SHARES = (0, 0.25, 0.5, 0.75, 1), (0, 0.15, 0.4, 0.7, 1)


@dataclass(frozen=True)
class LoadStep:
    """One step of a calibration's load."""

    seconds: float
    cpu_share: float
    """Of all cores."""
    inference_share: float
    """Of the time."""


def plan_steps(seconds: float, rng: random.Random) -> list[LoadStep]:
    """Every pairing of loads and more idling, shuffled and of uneven length: a meter's log fits at only one offset."""
    loads = [(cpu, inference) for cpu in _CPU_SHARES for inference in _INFERENCE_SHARES] + [(0, 0)] * 2
    rng.shuffle(loads)
    lengths = [rng.uniform(0.7, 1.3) for _ in loads]
    return [LoadStep(seconds * length / sum(lengths), *load) for length, load in zip(lengths, loads, strict=True)]


class SignalRecorder:
    """A recorder that copies the traces, which forget, into whole series. It keeps no clock."""

    def __init__(self, traces: Traces, start_s: float) -> None:
        found = traces.domains(start_s)[0]
        self.domains = [replace(domain, name=domain.stored_name, stored_as=None) for domain in found]
        self.watts: dict[str, list[float | None]] = {domain.name: [] for domain in self.domains}
        self._traces, self._start_s, self._names = traces, start_s, [domain.name for domain in found]

    def record_until(self, end_s: float) -> None:
        """Call it every few seconds, with a time that the sensors have passed."""
        for name, series in zip(self._names, self.watts.values(), strict=True):
            while (tick_s := self._start_s + len(series) * TICK_S) + TICK_S <= end_s:
                joules = self._traces.joules(name, tick_s, tick_s + TICK_S)
                series.append(None if joules is None else round(joules / TICK_S, 4))
