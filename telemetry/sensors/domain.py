"""What a sensor measures, why it may have nothing to say, and which sensors add up to a machine's total.

Most of them overlap, and their sum would mean nothing.
"""

import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

Cause = Literal["absent", "no_permission", "unsupported", "failed", "hung"]
Origin = Literal["counter", "integrated", "calibrated estimate"]

# The first whose rails are all there.
_KNOWN_SETS = (
    ("board", ("VIN",)),  # Thor's carrier
    ("board", ("sys_total",)),  # GB10
    ("board", ("dc_input",)),
    ("module", ("VDD_IN",)),  # Orin Nano and NX, Xavier NX, TX1 and TX2
    ("module", ("POM_5V_IN",)),  # Jetson Nano
    ("module", ("GPU", "CPU", "SOC", "CV", "VDDRQ", "SYS5V")),  # AGX Xavier; each hangs on a supply of the module
    ("module", ("VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0")),  # AGX Orin; its memory rail lies inside the last
    ("module", ("VDD_GPU", "VDD_CPU_SOC_MSS", "VIN_SYS_5V0")),  # Thor
    ("package", ("pkg",)),
)


class SensorError(Exception):
    """The reason why a sensor gives no reading."""

    def __init__(self, cause: Cause, detail: str) -> None:
        super().__init__(detail)
        self.cause = cause


@dataclass(frozen=True)
class PowerDomain:
    """A part of the machine whose power one sensor reports, and how that sensor measures."""

    name: str
    source: str
    """The chip or the library that reports it."""
    boundary: str
    """gpu, cpu, memory, package, module or board; or part, for a rail that feeds a mixture."""
    origin: Origin
    """A counter is read in joules. An integrated domain is read in watts."""
    lag_s: float = 0.0
    averaging_s: float = 0.0
    wraps_at_j: float | None = None
    blind_period_s: float | None = None
    """If set, it watches for only a part of each such period."""
    stored_as: Annotated[str | None, Field(exclude=True)] = None
    """Its name in runs and profiles, where `name` depends on the process's environment."""

    @property
    def stored_name(self) -> str:
        return self.stored_as or self.name

    @property
    def shows_an_instant(self) -> bool:
        return self.origin == "integrated" and not self.averaging_s


CPU_LOAD = PowerDomain("cpu_load", "proc", "load", "counter")
"""It gives the number of busy cores in place of watts. Every machine has it, so calibration builds on it."""


@dataclass(frozen=True)
class Channel:
    """A domain, with the function that reads its sensor."""

    domain: PowerDomain
    read: Callable[[], float]
    """Raises SensorError."""


@dataclass(frozen=True)
class Metered:
    """Domains whose sum is the power within one boundary."""

    boundary: str
    parts: Sequence[PowerDomain]

    @property
    def origin(self) -> Origin:
        return "counter" if all(part.origin == "counter" for part in self.parts) else "integrated"

    @property
    def source(self) -> str:
        return " + ".join(f"{part.source} {part.name}" for part in self.parts)


def known_rails(names: Collection[str]) -> tuple[str, tuple[str, ...]] | None:
    return next(((boundary, rails) for boundary, rails in _KNOWN_SETS if all(rail in names for rail in rails)), None)


def widest(working: Collection[PowerDomain], broken: Collection[PowerDomain] = ()) -> Metered | None:
    """A source of which one part is `broken` gives no sum: it would pass for the whole."""
    by_name = {domain.name: domain for domain in working}
    if known := known_rails(by_name):
        return Metered(known[0], [by_name[name] for name in known[1]])

    def summed(source: str, *boundaries: str) -> list[PowerDomain]:
        parts = [domain for domain in (*working, *broken) if domain.source == source and domain.boundary in boundaries]
        return parts if all(part in working for part in parts) else []

    # RAPL's dram lies outside its package. Its psys is wider, but wrong on some machines.
    parts = {"cpu": summed("rapl", "cpu", "memory") if summed("rapl", "cpu") else [], "gpu": summed("nvml", "gpu")}
    boundary = "+".join(name for name in parts if parts[name])
    return Metered(boundary, parts["cpu"] + parts["gpu"]) if boundary else None


def read_text(path: Path) -> str:
    try:
        descriptor = os.open(path, os.O_RDONLY)  # Path.read_text costs several times as much, and this runs often.
        try:
            return os.read(descriptor, 4096).decode(errors="replace").strip(" \n\0")
        finally:
            os.close(descriptor)
    except PermissionError as cause:
        raise SensorError("no_permission", f"this user may not read {path}") from cause
    except FileNotFoundError as cause:
        raise SensorError("absent", f"{path} does not exist") from cause
    except OSError as cause:
        raise SensorError("failed", f"cannot read {path}: {cause.strerror}") from cause


def read_number(path: Path, unit: float = 1.0) -> float:
    text = read_text(path)
    try:
        return int(text) * unit
    except ValueError as cause:
        raise SensorError("failed", f"{path} holds {text[:20]!r}, which is no whole number") from cause


def optional_text(path: Path) -> str:
    try:
        return read_text(path)
    except SensorError:
        return ""
