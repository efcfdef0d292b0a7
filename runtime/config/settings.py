"""What can be set. Each name is also a flag, and with TAKTD_ before it a variable. The file's format is version 1."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Final, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from taktd.engines.backends.base import BackendOptions
from taktd.engines.backends.registry import BACKEND_CHOICES
from taktd.engines.builtin import SERVED_BY_DEFAULT
from taktd.engines.bundle.schema import Section
from taktd.robots.wire import DEFAULT_ENDPOINT
from taktd.runtime.config.addresses import check_address_limits
from taktd.runtime.config.listeners import ListenerSettings
from taktd.runtime.config.paths import GivenPath
from taktd.runtime.network.endpoint import is_local, metrics_address

FORMAT_VERSION: Final = 1


def _sysfs_folder(path: Path) -> Path:
    """A sandbox may have no /sys, which only means that there are no sensors."""
    if path != Path("/sys") and not os.path.isdir(path):  # noqa: PTH112  (it never raises)
        raise ValueError("it is not a folder")
    return path.resolve()


def _folder(text: object) -> object:
    if str(text).lower() in ("true", "on", "yes", "0", "1"):
        raise ValueError('expected a folder, or "off"')
    return text


def _device(name: str) -> str:
    if not re.fullmatch(r"cpu|gpu(0|[1-9][0-9]?)", name):
        number = re.search(r"[0-9]{1,2}", name)
        nearest = "cpu" if "cp" in name.lower() else f"gpu{int(number[0]) if number else 0}"
        raise ValueError(f"expected cpu, or gpu0 to gpu99; the nearest is {nearest!r}")
    return name


def _endpoint(text: str) -> str:
    check_address_limits(text)
    is_local(text)
    return text


def _metrics(address: str) -> str:
    check_address_limits(address)
    metrics_address(address)
    return address


def _number(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def _list(value: object) -> Any:
    return [] if value == "" else value if isinstance(value, list) else [value]


_Paths = Annotated[list[GivenPath], BeforeValidator(_list)]
_Count = Annotated[int, BeforeValidator(_number)]
_Address = Annotated[str, BeforeValidator(lambda value: str(value)), AfterValidator(_metrics)]
_OFF = ("", "off", "false", "no", "none")
_OFF_IS_NONE = BeforeValidator(lambda value: None if str(value).lower() in _OFF else value)


class Assignment(Section):
    bundle: GivenPath
    device: Annotated[str, AfterValidator(_device)] | None = None


class Settings(Section):
    format_version: Literal[1] = 1
    bind: Annotated[
        list[Annotated[str, AfterValidator(_endpoint)]], Field(min_length=1, max_length=3), BeforeValidator(_list)
    ] = Field(default=[DEFAULT_ENDPOINT])
    key: Annotated[GivenPath | None, _OFF_IS_NONE] = None
    allowed_clients: _Paths = Field(default=[])
    insecure: bool = False
    max_clients: _Count = Field(default=64, ge=1, le=1024)
    backend: Literal[BACKEND_CHOICES] = "auto"  # type: ignore[valid-type]
    threads: _Count | None = Field(default=None, ge=1, le=1024)
    emulate: bool = False
    cuda_graphs: bool = True
    metrics: Annotated[_Address | None, _OFF_IS_NONE] = None
    telemetry: bool = True
    sysfs_root: Annotated[GivenPath, AfterValidator(_sysfs_folder)] = Path("/sys")
    energy_profile: _Paths = Field(default=[])
    record: Annotated[Annotated[GivenPath, BeforeValidator(_folder)] | None, _OFF_IS_NONE] = None
    record_limit_mb: _Count = Field(default=1000, ge=1, le=10_000_000)
    models: dict[Annotated[str, Field(min_length=1)], Assignment] = Field(default={})
    listeners: dict[Annotated[str, Field(min_length=1)], ListenerSettings] = Field(default={}, max_length=8)

    @property
    def models_or_built_in(self) -> dict[str, Assignment]:
        return self.models or {folder.name: Assignment(bundle=folder) for folder in SERVED_BY_DEFAULT}

    @property
    def backend_options(self) -> BackendOptions:
        return BackendOptions(self.backend, self.threads, self.emulate, self.cuda_graphs)


SETTABLE = tuple(name for name in Settings.model_fields if name not in ("format_version", "models", "listeners"))
"""By a flag or a variable."""
LISTS = ("bind", "allowed_clients", "energy_profile")
RELOADABLE = ("models", "allowed_clients")
