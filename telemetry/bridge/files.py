"""A calibration's two files, runs and profiles: versioned JSON that is written whole or not at all."""

import hashlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, ClassVar, Final, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, ValidationError, model_validator

from taktd.telemetry.errors import CalibrationError
from taktd.telemetry.sensors.domain import CPU_LOAD, PowerDomain, optional_text

FORMAT_VERSION: Final = 1
_MAX_BYTES = 32 * 2**20
# Each takes 50 bytes once it is read. The longest run has 28,800 for each sensor.
_MAX_VALUES = 4_000_000

TICK_S = 0.25
"""The time from one value of a run to the next."""

# How far outside its calibrated range a signal may be without a warning, as a share.
_RANGE_MARGIN = 0.1


class StoredPart(BaseModel):
    """A part of a calibration file, which takes no unknown key and no infinite number."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class StoredFile(StoredPart):
    """A whole calibration file, with its format version."""

    noun: ClassVar[str]
    """What a message calls the file."""
    format_version: Literal[1]

    def save(self, path: Path) -> None:
        # Always the same name, so that the next save removes what a killed one has left.
        partial = path.parent / f".{path.name}.partial"
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.unlink(missing_ok=True)
            with partial.open("x", encoding="utf-8") as file:
                file.write(self.model_dump_json(indent=1) + "\n")
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        except OSError as cause:
            raise CalibrationError(f"cannot write {path}: {cause.strerror}") from cause
        finally:
            with suppress(OSError):
                partial.unlink()


_File = TypeVar("_File", bound=StoredFile)


def load(kind: type[_File], path: Path) -> _File:
    refusal = f"{path} is no calibration {kind.noun}"
    try:
        if not path.is_file() or path.stat().st_size > _MAX_BYTES:
            raise CalibrationError(f"{refusal}: expected a file of at most {_MAX_BYTES // 2**20} MiB. Check the path.")
        if (data := path.read_bytes()).count(b",") > _MAX_VALUES:
            raise CalibrationError(f"{refusal}: it holds over {_MAX_VALUES:,} values. Check the path.")
        document = json.loads(data)
        if isinstance(document, dict) and isinstance(found := document.get("format_version"), int) and found > 1:
            raise CalibrationError(f"{path} has format version {found}; this taktd reads 1. Upgrade taktd.")
        return kind.model_validate(document)
    except OSError as cause:
        raise CalibrationError(f"cannot read {path}: {cause.strerror}") from cause
    except ValidationError as cause:
        first = cause.errors()[0]
        raise CalibrationError(f"{refusal}: {'.'.join(map(str, first['loc']))}: {first['msg']}") from cause
    except (ValueError, RecursionError) as cause:
        raise CalibrationError(f"{refusal}: {cause}") from cause


class DeviceIdentity(StoredPart):
    """The machine that a calibration is for. Sensors and supplies differ by some per cent between two of a kind."""

    model: str
    gpus: list[str]
    identity: str
    """A hash of the machine's id and its GPUs', which themselves are not for sharing."""

    def __str__(self) -> str:
        return f"{', '.join([self.model, *self.gpus])} ({self.identity})"


def this_device(sysfs: Path) -> DeviceIdentity:
    root = sysfs.parent
    models = (optional_text(sysfs / name) for name in ("firmware/devicetree/base/model", "class/dmi/id/product_name"))
    gpus = "\n".join(map(optional_text, sorted(root.glob("proc/driver/nvidia/gpus/*/information"))))
    ids = ["taktd", optional_text(root / "etc/machine-id"), *re.findall(r"GPU UUID:\s*(.+)", gpus)]
    return DeviceIdentity(
        model=next(filter(None, models), "an unnamed machine"),
        gpus=re.findall(r"Model:\s*(.+)", gpus),
        identity=hashlib.sha256(" ".join(ids).encode()).hexdigest()[:12],
    )


class CalibrationRun(StoredFile):
    """The on-board signals that were recorded under a calibration's load."""

    noun = "run"
    device: DeviceIdentity
    power_mode: str | None
    started_epoch_s: float = Field(ge=0, le=1e11)
    step_ends_s: list[Annotated[float, Field(gt=0, le=1e5)]] = Field(min_length=2)
    domains: list[PowerDomain] = Field(min_length=1)
    watts: dict[str, list[float | None]]
    """The mean of each quarter second."""

    @model_validator(mode="after")
    def _check(self) -> "CalibrationRun":
        if self.watts.keys() != {domain.name for domain in self.domains} or len(set(map(len, self.watts.values()))) > 1:
            raise ValueError("each domain needs a series, and all of one length")
        if self.step_ends_s != sorted(self.step_ends_s) or self.seconds < self.step_ends_s[-1] - 1:
            raise ValueError("the steps must be in order and within the series")
        return self

    @property
    def seconds(self) -> float:
        return TICK_S * len(next(iter(self.watts.values())))


class Signal(StoredPart):
    """One on-board signal's term in a profile, with the range over which it was calibrated."""

    name: str
    boundary: str
    lowest: float
    highest: float
    linear: float
    quadratic: float

    def watts(self, value: float) -> float:
        """Beyond the calibrated range it goes on straight, since a parabola soon turns absurd."""
        edge = min(max(value, self.lowest), self.highest)
        return self.linear * value + self.quadratic * edge * (2 * value - edge)

    def is_outside(self, value: float) -> bool:
        margin = _RANGE_MARGIN * max(self.highest - self.lowest, self.highest)
        return not self.lowest - margin <= value <= self.highest + margin


class EnergyProfile(StoredFile):
    """A fitted model of one device's whole power, in one power mode."""

    noun = "profile"
    device: DeviceIdentity
    power_mode: str | None
    boundary: str
    """That of the reference: wall for a meter."""
    reference: str
    constant_w: float
    signals: list[Signal] = Field(min_length=1)
    lag_s: float = Field(ge=-1, le=3)
    """How much later the power sensors are than taktd assumes of their kind."""
    clock_offset_s: float | None
    """How far the meter's clock was ahead, if it had one."""
    held_out_error: NonNegativeFloat
    """RMS, as a share of the mean power."""
    interval_w: NonNegativeFloat
    """95% of the held-out steps were this close."""

    @property
    def names(self) -> list[str]:
        return [signal.name for signal in self.signals]

    @property
    def source(self) -> str:
        return f"{' + '.join(self.names)}, fitted to {self.reference}"

    def renamed(self, names: Mapping[str, str]) -> "EnergyProfile":
        signals = [signal.model_copy(update={"name": names[signal.name]}) for signal in self.signals]
        return self.model_copy(update={"signals": signals})

    def watts(self, values: Sequence[float]) -> float:
        return self.constant_w + sum(signal.watts(value) for signal, value in zip(self.signals, values, strict=True))

    def estimate(self, values: Sequence[float]) -> dict[str, Any]:
        """The GPU and the CPU are null where a sensor mixes them with more. They are then in the rest."""
        total, pairs = self.watts(values), list(zip(self.signals, values, strict=True))

        def measured(boundary: str) -> float | None:
            parts = [value for signal, value in pairs if signal.boundary == boundary]
            return sum(parts) if parts else None

        gpu_w, cpu_w, cpu_origin = measured("gpu"), measured("cpu"), "measured"
        if all(signal.boundary in ("gpu", CPU_LOAD.boundary) for signal in self.signals):
            cpu_w = max(sum(signal.watts(value) for signal, value in pairs if signal.name == CPU_LOAD.name), 0)
            cpu_origin = "calibrated estimate, above idle"
        return {
            "watts": total,
            "interval_w": [max(total - self.interval_w, 0), total + self.interval_w],
            "gpu_w": gpu_w,
            "cpu_w": cpu_w,
            "cpu_origin": None if cpu_w is None else cpu_origin,
            "rest_w": total - (gpu_w or 0) - (cpu_w or 0),
            "boundary": self.boundary,
            "origin": "calibrated estimate",
            "source": self.source,
            "outside": [signal.name for signal, value in pairs if signal.is_outside(value)],
        }


def profile_folder() -> Path:
    # systemd sets STATE_DIRECTORY.
    state = os.environ.get("STATE_DIRECTORY", "").split(":")[0]
    home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")  # noqa: PTH111
    return Path(state, "energy") if state else Path(home, "taktd/energy")


def default_path(power_mode: str | None) -> Path:
    return profile_folder() / f"{re.sub(r'[^A-Za-z0-9_-]', '_', power_mode or 'default')}.json"


def load_profiles(paths: Sequence[Path], sysfs: Path) -> tuple[list[EnergyProfile], list[str]]:
    """Named ones must all be usable. Without any, the usable stored ones are taken, and the others warned of."""
    profiles, warnings = [], []
    for path in paths or sorted(profile_folder().glob("*.json")):
        try:
            profile, device = load(EnergyProfile, path), this_device(sysfs)
            if profile.device != device:
                raise CalibrationError(
                    f"{path} was made on {profile.device}, and this is {device}. Run `taktd energy calibrate` here."
                )
            profiles.append(profile)
        except CalibrationError as error:
            if paths:
                raise
            warnings.append(f"an energy profile is not used: {error}")
    return profiles, warnings
