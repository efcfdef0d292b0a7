"""Reads the settings, and says what is wrong with them. A flag overrides the environment, which overrides the file."""

import difflib
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from taktd.engines.documents import read_toml
from taktd.engines.errors import BundleError, ConfigError
from taktd.engines.kinds.registry import open_bundle
from taktd.robots.wire import shown
from taktd.runtime.config.settings import FORMAT_VERSION, LISTS, SETTABLE, Assignment, DaemonSettings, ListenerSettings

VARIABLES = {f"TAKTD_{name.upper()}": name for name in SETTABLE}
CONFIG_VARIABLE = "TAKTD_CONFIG"
_OTHER_VARIABLES = (CONFIG_VARIABLE, "TAKTD_CACHE_DIR", "TAKTD_ENDPOINT", "TAKTD_CLIENT_KEY", "TAKTD_SERVER_KEY")
_MAX_PROBLEMS_SHOWN = 8

_Keys = Sequence[str | int]


_MEANT = {"port": "bind", "host": "bind", "address": "bind", "gpu": "tensorrt", "rtx": "tensorrt-rtx", "path": "bundle"}
_TOO_MANY = {
    "bind": "there are {count} addresses, and at most {limit} are allowed; remove some, or start a second daemon",
    "listeners": "there are {count} listeners, and at most {limit} are allowed; remove some, or start a second daemon",
}


@dataclass(frozen=True)
class SettingsSources:
    """The file, the variables and the flags from which the settings are read."""

    file: Path | None = None
    environment: Mapping[str, str] = field(default_factory=dict)
    flags: Mapping[str, object] = field(default_factory=dict)
    bundles: Sequence[str] = ()
    """Each is [NAME=]BUNDLE."""
    listen: Sequence[str] = ()
    """Each is PROTOCOL=URL."""

    def read(self) -> tuple[DaemonSettings, dict[str, str]]:
        """The settings, and where each was set, for messages. It reads the file anew."""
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
        return DaemonSettings().model_copy(update=values | {"models": models}), places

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
        document = read_toml(path, ConfigError)
        if isinstance(version := document.get("format_version"), int) and version > FORMAT_VERSION:
            raise ConfigError(f"{path} has format version {version}; this taktd reads {FORMAT_VERSION}. Upgrade taktd.")
        return [(document, path.parent, partial(_place_in_file, path))]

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


def check_bundles(settings: DaemonSettings, places: Mapping[str, str]) -> None:
    """Opens each bundle's manifest, so that a wrong path is reported with its place."""
    for name, model in settings.models.items():
        try:
            open_bundle(model.bundle)
        except BundleError as error:
            place = places.get(f"models.{name}")
            raise ConfigError(f"{place}: {error}") if place else error from None


def _checked(document: Mapping[str, object], folder: Path | None, place: Callable[[_Keys], str]) -> DaemonSettings:
    try:
        return DaemonSettings.model_validate(dict(document), context=folder)
    except ValidationError as cause:
        # A misspelt key is why the right one is missing.
        problems = sorted(cause.errors(), key=lambda problem: problem["type"] == "missing")[:_MAX_PROBLEMS_SHOWN]
        raise ConfigError("\n".join(f"{place(problem['loc'])}: {_explain(problem)}" for problem in problems)) from cause


def _flag(keys: _Keys) -> str:
    return "--listen" if keys[0] == "listeners" else f"--{str(keys[0]).replace('_', '-')}"


def _place_in_file(path: Path, keys: _Keys) -> str:
    name = ".".join(key[:100] for key in keys if isinstance(key, str) and key not in ("", "[key]"))
    return f"{path}: {name}"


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


def _nearest(word: str, choices: Collection[str]) -> str:
    word = word[:100].lower().replace("-", "_")
    if _MEANT.get(word) in choices:
        return _MEANT[word]
    return max(choices, key=lambda choice: (word in choice, difflib.SequenceMatcher(None, word, choice).ratio()))


def _explain(problem: ErrorDetails) -> str:
    """What is wrong with a setting, and what was probably meant."""
    keys, came, context = problem["loc"], problem["input"], problem.get("ctx", {})
    is_a_listeners = keys[0] == "listeners"
    if problem["type"] == "extra_forbidden":
        if is_a_listeners and keys[-1] not in SETTABLE:
            return f"unknown key; the nearest is {_nearest(str(keys[-1]), ListenerSettings.model_fields)!r}"
        if len(keys) > 1 and keys[-1] in SETTABLE:
            return "this is a setting of the whole daemon; move it above the first [table]"
        if len(keys) == 1 and keys[0] in Assignment.model_fields:
            return "this is a model's setting; put it below a line such as [models.arm]"
        if len(keys) == 1 and isinstance(came, dict) and came and came.keys() <= set(SETTABLE):
            return "there is no such table; put its keys at the top of the file"
        known = (Assignment if len(keys) > 1 else DaemonSettings).model_fields
        return f"unknown key; the nearest is {_nearest(str(keys[-1]), known)!r}"
    if problem["type"] == "missing":
        return "it is missing" + '; add a line such as bundle = "my-policy"' * (not is_a_listeners)
    if problem["type"] == "too_long":
        return _TOO_MANY[str(keys[0])].format(count=len(came), limit=context["max_length"])
    if problem["type"] == "too_short":
        return f"it is empty; give at least one {'joint' if is_a_listeners else 'address'}, or remove it"
    if problem["type"] == "string_too_short":
        return f"a table's name is empty; write one such as [{keys[0]}.arm]"
    if problem["type"] in ("model_type", "dict_type") and is_a_listeners and len(keys) <= 2:
        return "expected a table such as [listeners.arm], with protocol and bind below it"
    if problem["type"] in ("model_type", "dict_type") and not is_a_listeners:
        return 'expected a table such as [models.arm], with bundle = "my-policy" below it'
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should be", "expected")
    if problem["type"].startswith("bool_"):
        reason = "expected true or false"
    elif choices := re.findall(r"'([\w.-]+)'", str(context.get("expected", ""))):
        reason += f"; the nearest is {_nearest(str(came), choices)!r}"
    return reason if isinstance(came, dict) and problem["type"] == "value_error" else f"got {shown(came)}, but {reason}"
