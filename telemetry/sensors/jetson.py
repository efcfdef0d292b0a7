"""What a Jetson says about itself. `root` stands for /."""

import re
from dataclasses import dataclass
from pathlib import Path

from taktd.telemetry.memory import text_or_empty

# By L4T's major and minor release.
_JETPACKS = {
    (36, 2): "6.0",
    (36, 3): "6.0",
    (36, 4): "6.1 or 6.2",
    (36, 5): "6.2",
    (38, 2): "7.0",
    (38, 4): "7.1",
    (39, 2): "7.2",
}


@dataclass(frozen=True)
class Release:
    """A Jetson's release of L4T, and the JetPack that has it."""

    l4t: tuple[int, int]
    jetpack: str | None


@dataclass(frozen=True)
class PowerMode:
    """The nvpmodel mode that a Jetson is in."""

    number: int
    name: str | None
    fastest: tuple[int, str] | None
    """The number and name of the mode without a power cap, if the module has one."""


def release(root: Path = Path("/")) -> Release | None:
    """This Jetson's release, or None on any other machine."""
    match = re.search(r"R(\d+) \(release\), REVISION: (\d+)", text_or_empty(root / "etc/nv_tegra_release"))
    if match is None:
        return None
    l4t = int(match[1]), int(match[2])
    return Release(l4t, _JETPACKS.get(l4t))


def power_mode(root: Path = Path("/")) -> PowerMode | None:
    """The power mode, from nvpmodel's own files, which need no root."""
    configuration = re.sub(r"#.*", "", text_or_empty(root / "etc/nvpmodel.conf"))
    chosen = re.search(r"pmode:(\d+)", text_or_empty(root / "var/lib/nvpmodel/status"))
    chosen = chosen or re.search(r"PM_CONFIG\s+DEFAULT=(\d+)", configuration)
    if chosen is None:
        return None
    modes = re.findall(r"POWER_MODEL\s+ID=(\d+)\s+NAME=([^\s>]+)", configuration)
    names = {int(number): name for number, name in modes}
    uncapped = [(number, name) for number, name in names.items() if "MAXN" in name]
    return PowerMode(
        int(chosen[1]), names.get(int(chosen[1])), max(uncapped, key=lambda mode: len(mode[1]), default=None)
    )
