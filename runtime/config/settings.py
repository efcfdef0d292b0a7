"""What can be set. Each name is also a flag, and with TAKTD_ before it a variable. The file's format is version 1."""

import ipaddress
import os
import re
from pathlib import Path
from typing import Annotated, Any, Final, Literal

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, ValidationInfo, model_validator

from taktd.engines.backends.base import BackendOptions
from taktd.engines.backends.registry import BACKEND_CHOICES
from taktd.engines.builtin import SERVED_BY_DEFAULT
from taktd.engines.bundle.schema import Section
from taktd.robots.wire import DEFAULT_ENDPOINT

FORMAT_VERSION: Final = 1

_MAX_PORT = 65535
# Linux's sun_path, less its final zero.
_MAX_SOCKET_PATH_BYTES = 107


def is_local(endpoint: str) -> bool:
    """Whether only this machine can reach the endpoint. Raises ValueError if it is no endpoint."""
    scheme, _, address = endpoint.partition("://")
    host, _, port = address.rpartition(":")
    if scheme == "ipc" and address and "\0" not in address:
        return True
    # ZeroMQ would wrap a port that is too large, and listen somewhere else.
    if scheme != "tcp" or not (host and host.isprintable()) or not (port == "*" or _is_port(port)):
        raise ValueError("expected an endpoint such as tcp://127.0.0.1:5555 or ipc:///run/taktd/socket")
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host in ("localhost", "lo")


def metrics_address(address: str) -> tuple[str, int]:
    """The host and the port in PORT or HOST:PORT. Raises ValueError."""
    host, _, port = address.rpartition(":")
    if not _is_port(port) or "/" in host or not host.isprintable():
        raise ValueError("expected a port, or an address such as 127.0.0.1:9464")
    return host.strip("[]") or "127.0.0.1", int(port)


def check_address_limits(address: str) -> None:
    """Raises ValueError for a port out of range, or a socket's path that is too long."""
    if address.startswith("ipc://"):
        if len(os.fsencode(address.removeprefix("ipc://"))) > _MAX_SOCKET_PATH_BYTES:
            raise ValueError(f"a socket's path has at most {_MAX_SOCKET_PATH_BYTES} bytes; choose a shorter one")
    elif re.fullmatch(r"-?[0-9]+", port := address.rpartition(":")[2]) and not 0 <= float(port) <= _MAX_PORT:
        raise ValueError(f"a port is a number from 0 to {_MAX_PORT}")


def _is_port(text: str) -> bool:
    return text.isascii() and text.isdecimal() and len(text) <= 5 and int(text) < 2**16


def _path(text: object, info: ValidationInfo) -> Path:
    """The context is the folder that relative paths start from."""
    if not isinstance(text, str | Path) or not str(text):
        raise ValueError("expected a path in quotes")
    if re.search(r"[\x00-\x1f]", str(text)):
        raise ValueError("a path cannot hold a control character; write / where Windows has \\")
    path = Path(info.context or "", os.path.expanduser(text))  # noqa: PTH111  (it does not raise for an unknown user)
    return path if os.path.lexists(path) else Path(str(path).replace("\\", "/"))


GivenPath = Annotated[Path, BeforeValidator(_path)]


def _joint(value: object) -> object:
    if type(value) not in (int, str):
        raise ValueError("expected a joint's name in quotes, or its column from 0")
    return value


Groups = dict[str, Annotated[list[Annotated[int | str, BeforeValidator(_joint)]], Field(min_length=1)]]
"""For each of the client's vectors: the policy's joints in it, by name or by column."""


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


class ListenerSettings(Section):
    """The settings of a listener that speaks another server's protocol."""

    protocol: Literal["gr00t", "gr00t-n1.5", "vla.cpp", "openpi", "vla-eval"]
    bind: str
    model: str | None = None
    token_file: GivenPath | None = None
    insecure: bool = False
    carry_on: bool = False
    cameras: dict[str, str] = Field(default={})
    state: Groups = Field(default={})
    actions: Groups = Field(default={})
    task: str | None = None
    rows: int | None = Field(default=None, ge=1)
    metadata: dict[str, JsonValue] = Field(default={})

    @model_validator(mode="after")
    def _check(self) -> "ListenerSettings":
        check_address_limits(self.bind)
        try:
            is_valid = self.bind.startswith("ws://") == self.is_websocket and self.is_local is not None
        except ValueError:
            is_valid = False
        if not is_valid:
            raise ValueError(f"bind must be an address such as {'ws' if self.is_websocket else 'tcp'}://127.0.0.1:8000")
        if (self.rows or self.metadata) and not self.is_websocket:
            raise ValueError("rows and metadata are only for openpi and vla-eval")
        return self

    @property
    def is_websocket(self) -> bool:
        return self.protocol in ("openpi", "vla-eval")

    @property
    def is_local(self) -> bool:
        return is_local(self.bind.replace("ws://", "tcp://", 1))

    @property
    def host_and_port(self) -> tuple[str, int]:
        host, _, port = self.bind.removeprefix("ws://").rpartition(":")
        return {"*": "", "lo": "127.0.0.1"}.get(host, host.strip("[]")), 0 if port == "*" else int(port)


class Assignment(Section):
    """A model's bundle, and the device that is to run it."""

    bundle: GivenPath
    device: Annotated[str, AfterValidator(_device)] | None = None


class DaemonSettings(Section):
    """All the daemon's settings, checked and with their defaults."""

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
    native_kernels: bool = True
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
        return BackendOptions(self.backend, self.threads, self.emulate, self.cuda_graphs, self.native_kernels)


SETTABLE = tuple(name for name in DaemonSettings.model_fields if name not in ("format_version", "models", "listeners"))
"""The settings that a flag or a variable can set."""
LISTS = ("bind", "allowed_clients", "energy_profile")
RELOADABLE = ("models", "allowed_clients")
