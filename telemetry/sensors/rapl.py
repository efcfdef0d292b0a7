"""An x86 CPU's energy counters. AMD's go by Intel's names."""

from functools import partial
from pathlib import Path

from taktd.telemetry.sensors.domain import Channel, Domain, SensorError, optional_text, read_number


def find_zones(sysfs: Path) -> list[Channel]:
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
        domain = Domain(f"{parent}/{name}" if parent else name, "rapl", boundary, "counter", wraps_at_j=wraps_at_j)
        channels.append(Channel(domain, partial(read_number, folder / "energy_uj", 1e-6)))
    if not channels:
        raise SensorError("absent", f"{sysfs} has no RAPL zones")
    return channels
