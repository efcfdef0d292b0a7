"""Reads the settings. A flag overrides the environment, which overrides the file."""

import difflib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from taktd.engines.documents import parse_toml, read_toml_text
from taktd.engines.errors import BundleError, ConfigError
from taktd.engines.kinds.registry import open_bundle
from taktd.runtime.config.mistakes import explain, line_of
from taktd.runtime.config.settings import FORMAT_VERSION, LISTS, SETTABLE, Assignment, Settings

VARIABLES = {f"TAKTD_{name.upper()}": name for name in SETTABLE}
CONFIG_VARIABLE = "TAKTD_CONFIG"
_OTHER_VARIABLES = (CONFIG_VARIABLE, "TAKTD_CACHE_DIR", "TAKTD_ENDPOINT", "TAKTD_CLIENT_KEY", "TAKTD_SERVER_KEY")
_MAX_PROBLEMS_SHOWN = 8

_Keys = Sequence[str | int]


@dataclass(frozen=True)
class Sources:
    file: Path | None = None
    environment: Mapping[str, str] = field(default_factory=dict)
    flags: Mapping[str, object] = field(default_factory=dict)
    bundles: Sequence[str] = ()
    """Each is [NAME=]BUNDLE."""
    listen: Sequence[str] = ()
    """Each is PROTOCOL=URL."""

    def read(self) -> tuple[Settings, dict[str, str]]:
        """Also where each was set, for messages. It reads the file anew."""
        values: dict[str, Any] = {}
        places: dict[str, str] = {}
        for document, folder, place in (*self._file(), self._variables(), (self._all_flags(), None, _flag)):
            checked = _checked(document, folder, place)
            listeners = values.get("listeners", {}) | checked.listeners
            places |= {f"listeners.{name}": place(["listeners", name]) for name in checked.listeners}
            values |= {name: getattr(checked, name) for name in checked.model_fields_set} | {"listeners": listeners}
            places |= {name: place([name]) for name in checked.model_fields_set}
            places |= {f"models.{name}": place(["models", name, "bundle"]) for name in checked.models}
        models = dict(values.get("models", {}))
        for name, folder in _named_folders(self.bundles).items():
            places.pop(f"models.{name}", None)
            models[name] = Assignment.model_construct(
                bundle=folder, device=models[name].device if name in models else None
            )
        return Settings().model_copy(update=values | {"models": models}), places

    def _all_flags(self) -> dict[str, object]:
        pairs = [argument.partition("=") for argument in self.listen]
        if len({protocol for protocol, _, _ in pairs}) < len(pairs):
            raise ConfigError("--listen: each protocol may be given once. The configuration file can have more.")
        listeners = {protocol: {"protocol": protocol, "bind": url} for protocol, _, url in pairs}
        return {**self.flags, "listeners": listeners}

    def _file(self) -> list[tuple[Mapping[str, object], Path | None, Callable[[_Keys], str]]]:
        if not (named := self.file or self.environment.get(CONFIG_VARIABLE)):
            return []
        path = Path(named)
        # Notepad's "ANSI". A name that it garbled would be a file that is not found.
        document = parse_toml(text := read_toml_text(path, ConfigError, fallback="cp1252"), path, ConfigError)
        if isinstance(version := document.get("format_version"), int) and version > FORMAT_VERSION:
            raise ConfigError(f"{path} has format version {version}; this taktd reads {FORMAT_VERSION}. Upgrade taktd.")
        return [(document, path.parent, partial(_place_in_file, path, text))]

    def _variables(self) -> tuple[Mapping[str, object], Path | None, Callable[[_Keys], str]]:
        known = [*VARIABLES, *_OTHER_VARIABLES]
        for variable in self.environment.keys() - known:
            if variable in ("TAKTD_MODEL", "TAKTD_MODELS", "TAKTD_BUNDLE"):
                raise ConfigError(f"{variable}: models are named in the configuration file, or as NAME=BUNDLE")
            # Only near misses: Kubernetes, for one, sets variables that begin with a service's name.
            names = [name.removeprefix("TAKTD_") for name in known]
            if variable.startswith("TAKTD_") and (
                near := difflib.get_close_matches(variable[6:].upper(), names, 1, 0.74)
            ):
                raise ConfigError(f"{variable}: unknown variable; the nearest is TAKTD_{near[0]}")
        given = {
            name: text for variable, name in VARIABLES.items() if (text := self.environment.get(variable, "").strip())
        }
        lists = {name: [part.strip() for part in given[name].split(",")] for name in LISTS if name in given}
        return {**given, **lists}, None, lambda keys: f"TAKTD_{str(keys[0]).upper()}"


def check_bundles(settings: Settings, places: Mapping[str, str]) -> None:
    """Their manifests, so that a wrong path is reported with its place."""
    for name, model in settings.models.items():
        try:
            open_bundle(model.bundle)
        except BundleError as error:
            place = places.get(f"models.{name}")
            raise ConfigError(f"{place}: {error}") if place else error from None


def _checked(document: Mapping[str, object], folder: Path | None, place: Callable[[_Keys], str]) -> Settings:
    try:
        return Settings.model_validate(dict(document), context=folder)
    except ValidationError as cause:
        # A misspelt key is why the right one is missing.
        problems = sorted(cause.errors(), key=lambda problem: problem["type"] == "missing")[:_MAX_PROBLEMS_SHOWN]
        raise ConfigError("\n".join(f"{place(problem['loc'])}: {explain(problem)}" for problem in problems)) from cause


def _flag(keys: _Keys) -> str:
    return "--listen" if keys[0] == "listeners" else f"--{str(keys[0]).replace('_', '-')}"


def _place_in_file(path: Path, text: str, keys: _Keys) -> str:
    line = line_of(text, keys) or line_of(text, keys[:-1])
    name = ".".join(key[:100] for key in keys if isinstance(key, str) and key not in ("", "[key]"))
    return f"{path}, line {line}: {name}" if line else f"{path}: {name}"


def _named_folders(arguments: Sequence[str]) -> dict[str, Path]:
    folders: dict[str, Path] = {}
    for argument in arguments:
        name, _, path = argument.partition("=")
        # Training runs often have folders such as lr=1e-4.
        if not name or not path or "/" in name or Path(argument).is_dir():
            name, path = Path(os.path.abspath(argument)).name, argument  # noqa: PTH100  (keeps a symlink's name)
        if name in folders:
            raise ConfigError(f"two models are named {name!r}. Give each a name of its own with NAME=BUNDLE.")
        folders[name] = Path(os.path.expanduser(path))  # noqa: PTH111  (it does not raise for an unknown user)
    return folders
