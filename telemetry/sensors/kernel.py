"""The sensors that the kernel shows as files: power monitors under hwmon, RAPL's counters, and the CPU's load."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from taktd.telemetry.sensors.domain import (
    CPU_LOAD,
    Channel,
    PowerDomain,
    SensorError,
    optional_text,
    read_number,
    read_text,
)

# The numbers in these paths change with the release and from boot to boot.
_HWMON_PLACES = ("class/hwmon/hwmon*", "bus/i2c/devices/*/hwmon/hwmon*", "bus/i2c/drivers/ina*/*/hwmon/hwmon*")
_BOUNDARIES = {
    **dict.fromkeys(("VIN", "sys_total", "dc_input"), "board"),
    **dict.fromkeys(("VDD_GPU", "gpu"), "gpu"),
    **dict.fromkeys(("VDD_CPU_CV", "cpu_p", "cpu_e"), "cpu"),
    **dict.fromkeys(("pkg", "soc_pkg"), "package"),
    **dict.fromkeys(("VDD_IN", "POM_5V_IN"), "module"),
    "VDDQ_VDD2_1V8AO": "memory",
}
_NOT_POWER = re.compile(r"NC|sum of shunt voltages|(sys)?pl\d|", re.IGNORECASE)
# A rail that is switched off wavers around zero.
_NOISE_BELOW_ZERO_W = -0.5
# SPBM counts millijoules in 32 bits.
_SPBM_WRAPS_AT_J = 2**32 / 1000

_CPU_TICKS_PER_S = 100


def find_rails(sysfs: Path) -> list[Channel]:
    """The power monitors under hwmon: a Jetson's INA3221 and INA238, and a GB10's SPBM."""
    channels: dict[str, Channel] = {}
    denied = None
    for folder in sorted({path.resolve() for place in _HWMON_PLACES for path in sysfs.glob(place)}):
        chip = optional_text(folder / "name")
        try:
            for channel in _CHIPS[chip](folder) if chip in _CHIPS else ():
                if not _NOT_POWER.fullmatch(channel.domain.name):
                    channels.setdefault(channel.domain.name, Channel(channel.domain, partial(_plausible, channel)))
        except SensorError as error:
            denied = error
    if not channels:
        raise denied or SensorError("absent", f"{sysfs} has no INA3221, INA238 or SPBM")
    return list(channels.values())


def _plausible(channel: Channel) -> float:
    value, domain = channel.read(), channel.domain
    if value < _NOISE_BELOW_ZERO_W or (value <= 0 and domain.boundary in ("module", "board")):
        raise SensorError("failed", f"it reads {value:g}, which cannot be")
    return max(value, 0)


def _ina3221(folder: Path) -> Iterator[Channel]:
    def watts(millivolts: Path, milliamps: Path) -> float:
        return read_number(millivolts, 1e-3) * read_number(milliamps, 1e-3)

    # Its higher channels are shunt voltages and sums.
    for number in (1, 2, 3):
        if (label := folder / f"in{number}_label").exists():
            files = folder / f"in{number}_input", folder / f"curr{number}_input"
            yield Channel(_power(read_text(label), "ina3221"), partial(watts, *files))


def _ina238(folder: Path) -> Iterator[Channel]:
    label = next(filter(None, (optional_text(folder / name) for name in ("label", "power1_label", "in1_label"))), "")
    yield Channel(_power(label or "ina238", "ina238"), partial(read_number, folder / "power1_input", 1e-6))


def _spbm(folder: Path) -> Iterator[Channel]:
    """The counters come first, so that they win over power readings of the same name."""
    for kind in ("energy", "power"):
        for label in sorted(folder.glob(f"{kind}*_label")):
            name, value = read_text(label), label.with_name(label.name.replace("_label", "_input"))
            counter = PowerDomain(name, "spbm", _BOUNDARIES.get(name, "part"), "counter", wraps_at_j=_SPBM_WRAPS_AT_J)
            yield Channel(counter if kind == "energy" else _power(name, "spbm"), partial(read_number, value, 1e-6))


def _power(name: str, chip: str) -> PowerDomain:
    return PowerDomain(name, chip, _BOUNDARIES.get(name, "part"), "integrated")


_CHIPS = {"ina3221": _ina3221, "ina238": _ina238, "spbm": _spbm}


def find_zones(sysfs: Path) -> list[Channel]:
    """An x86 CPU's energy counters. AMD's go by Intel's names."""
    # intel-rapl-mmio repeats these zones, and the pattern leaves it out.
    folders = (*sysfs.glob("class/powercap/intel-rapl:*"), *sysfs.glob("class/powercap/intel-rapl:*/intel-rapl:*"))
    zones = {folder.name: folder for folder in sorted(folders)}
    names = {zone: optional_text(folder / "name") or zone for zone, folder in zones.items()}
    channels = []
    for zone, folder in zones.items():
        name, parent = names[zone], names.get(zone.rpartition(":")[0])
        boundary = "cpu" if name.startswith("package") else "memory" if name == "dram" else "part"
        limit = optional_text(folder / "max_energy_range_uj")
        wraps_at_j = int(limit) / 1e6 if limit.isdecimal() else None
        domain = PowerDomain(f"{parent}/{name}" if parent else name, "rapl", boundary, "counter", wraps_at_j=wraps_at_j)
        channels.append(Channel(domain, partial(read_number, folder / "energy_uj", 1e-6)))
    if not channels:
        raise SensorError("absent", f"{sysfs} has no RAPL zones")
    return channels


def find_load(root: Path) -> list[Channel]:
    path = root / "proc/stat"
    return [Channel(CPU_LOAD, partial(_busy_core_seconds, path if path.exists() else Path("/proc/stat")))]


def _busy_core_seconds(path: Path) -> float:
    try:
        user, nice, system, _idle, _waiting, hard, soft = map(int, read_text(path).split(maxsplit=8)[1:8])
    except ValueError as cause:
        raise SensorError("failed", f"{path} does not begin with the CPU's times") from cause
    return (user + nice + system + hard + soft) / _CPU_TICKS_PER_S
