"""How busy the CPU is. It is no power reading, but every machine has it, so the calibration bridge builds on it."""

from functools import partial
from pathlib import Path

from taktd.telemetry.sensors.domain import Channel, Domain, SensorError, read_text

CPU_LOAD = Domain("cpu_load", "proc", "load", "counter")
"""In place of watts, it gives the number of busy cores."""
_TICKS_PER_S = 100


def find_load(root: Path) -> list[Channel]:
    path = root / "proc/stat"
    return [Channel(CPU_LOAD, partial(_busy_core_seconds, path if path.exists() else Path("/proc/stat")))]


def _busy_core_seconds(path: Path) -> float:
    try:
        user, nice, system, _idle, _waiting, hard, soft = map(int, read_text(path).split(maxsplit=8)[1:8])
    except ValueError as cause:
        raise SensorError("failed", f"{path} does not begin with the CPU's times") from cause
    return (user + nice + system + hard + soft) / _TICKS_PER_S
