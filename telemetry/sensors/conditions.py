"""What decides how fast the machine runs: its power mode, clocks, temperatures, alarms and other users."""

import contextlib
import time
from dataclasses import dataclass, field, fields
from pathlib import Path

from taktd.telemetry.sensors import jetson
from taktd.telemetry.sensors.domain import SensorError, optional_text, read_number

# A sensor that is switched off shows −256 °C.
_COLDEST_C = -100
_GPU_CLOCKS = ("class/devfreq/*.gpu", "class/devfreq/*.ga10b", "class/devfreq/gpu-gpc-0")

# An alarm is over at once. It is shown for longer than Prometheus usually waits between scrapes.
_ALARM_SHOWS_FOR_S = 30.0
_FIRST_WATCH_S = 0.25


@dataclass(frozen=True)
class Conditions:
    """A machine's operating conditions. None is unknown, and an empty list is none."""

    power_mode: str | None = None
    temperatures_c: dict[str, float] = field(default_factory=dict)
    clocks_mhz: dict[str, float] = field(default_factory=dict)
    throttling: list[str] | None = None
    gpu_memory_bytes: dict[str, int] | None = None
    other_gpu_processes: list[int] | None = None

    def __or__(self, other: "Conditions") -> "Conditions":
        merged = {}
        for name in (item.name for item in fields(self)):
            ours, theirs = getattr(self, name), getattr(other, name)
            if ours is None or theirs is None:
                merged[name] = theirs if ours is None else ours
            else:
                merged[name] = ours | theirs if isinstance(ours, dict) else ours + theirs
        return Conditions(**merged)


def read_conditions(sysfs: Path) -> Conditions:
    temperatures: dict[str, float] = {}
    clocks = {}
    for zone in _either(sysfs, "class/thermal/thermal_zone*", "devices/virtual/thermal/thermal_zone*"):
        with contextlib.suppress(SensorError):
            if (celsius := read_number(zone / "temp", 1e-3)) > _COLDEST_C:
                name = (
                    (optional_text(zone / "type") or zone.name).lower().removesuffix("-thermal").removesuffix("-therm")
                )
                temperatures[name] = max(celsius, temperatures.get(name, celsius))
    for folder in _either(sysfs, *_GPU_CLOCKS)[:1]:
        with contextlib.suppress(SensorError):
            clocks["gpu"] = read_number(folder / "cur_freq", 1e-6)
            clocks["gpu limit"] = read_number(folder / "max_freq", 1e-6)
    with contextlib.suppress(SensorError):
        clocks["cpu"] = read_number(sysfs / "devices/system/cpu/cpu0/cpufreq/scaling_cur_freq", 1e-3)
        clocks["cpu limit"] = read_number(sysfs / "devices/system/cpu/cpu0/cpufreq/scaling_max_freq", 1e-3)
    return Conditions(power_mode_name(sysfs), temperatures, clocks, _cooling(sysfs))


def gpu_clock_range_mhz(sysfs: Path) -> tuple[float, float] | None:
    """The floor and the ceiling between which the kernel moves a Jetson's GPU clock."""
    for folder in _either(sysfs, *_GPU_CLOCKS)[:1]:
        with contextlib.suppress(SensorError):
            return read_number(folder / "min_freq", 1e-6), read_number(folder / "max_freq", 1e-6)
    return None


def power_mode_name(sysfs: Path) -> str | None:
    mode = jetson.power_mode(sysfs.parent)
    return mode.name or str(mode.number) if mode else optional_text(sysfs / "firmware/acpi/platform_profile") or None


def _cooling(sysfs: Path) -> list[str] | None:
    """The kernel lowers clocks through cooling devices. A fan is one too, and slows nothing."""
    states = {}
    for device in sysfs.glob("class/thermal/cooling_device*"):
        if (kind := optional_text(device / "type")).startswith(
            ("cpufreq", "devfreq", "thermal-cpufreq", "thermal-devfreq")
        ):
            states[kind] = optional_text(device / "cur_state")
    return [f"thermal ({kind})" for kind, state in sorted(states.items()) if state not in ("", "0")] if states else None


def _either(sysfs: Path, *patterns: str) -> list[Path]:
    return next(filter(None, (sorted(sysfs.glob(pattern)) for pattern in patterns)), [])


class OverCurrent:
    """A Jetson's over-current alarms. The hardware lowers the clocks by itself, and only counts that it did.

    The counts run from boot, so only a rise is throttling.
    """

    def __init__(self, sysfs: Path) -> None:
        self._sysfs = sysfs
        self._counts: dict[str, float] = {}
        self._rose_s: dict[str, float] = {}

    def read_conditions(self, now_s: float) -> Conditions:
        counts = self._read_counts()
        if counts and not self._counts:  # `taktd energy now` reads only once.
            time.sleep(_FIRST_WATCH_S)
            self._counts, counts = counts, self._read_counts()
        self._rose_s |= {alarm: now_s for alarm, count in counts.items() if count > self._counts.get(alarm, count)}
        self._counts |= counts
        recent = [
            f"over-current ({alarm})" for alarm, rose_s in self._rose_s.items() if now_s - rose_s < _ALARM_SHOWS_FOR_S
        ]
        return Conditions(throttling=sorted(recent) if recent or counts else None)

    def _read_counts(self) -> dict[str, float]:
        counts = {}
        for chip in self._sysfs.glob("class/hwmon/hwmon*"):
            for path in chip.glob("oc*_event_cnt") if optional_text(chip / "name") == "soctherm_oc" else ():
                alarm = path.name.removesuffix("_event_cnt")
                if optional_text(chip / f"{alarm}_throt_en") != "0":
                    with contextlib.suppress(SensorError):
                        counts[alarm] = read_number(path)
        return counts
