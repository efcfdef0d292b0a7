"""Robot profiles: TOML files that list a robot's joints and their limits."""

import dataclasses
import difflib
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from taktd.robots.errors import TaktdError
from taktd.robots.limits import Joint, Limits
from taktd.robots.profiles.files import decode, read_bytes, refusal
from taktd.robots.profiles.urdf import Urdf, read_urdf
from taktd.robots.wire import shown

FORMAT_VERSION = 1

_MAX_BYTES = 256 * 1024
_BUILT_IN = Path(__file__).parent
_KEYS = ("format_version", "description", "urdf", "angles", "command_timeout_s", "joints")
_JOINT_KEYS = tuple(field.name for field in dataclasses.fields(Joint))
# What URDF and MoveIt call the same things. By spelling alone, max_velocity is nearest to max_acceleration.
_OTHER_WORDS = {
    **dict.fromkeys(("lower", "min", "min_position"), "low"),
    **dict.fromkeys(("upper", "max", "max_position"), "high"),
    **dict.fromkeys(("velocity", "max_velocity"), "max_speed"),
}


def built_in_names() -> list[str]:
    return sorted(path.stem for path in _BUILT_IN.glob("*.toml"))


def is_urdf_path(source: object) -> bool:
    return isinstance(source, str | os.PathLike) and Path(source).suffix.lower() in (".urdf", ".xacro")


def load_limits(source: str | os.PathLike[str]) -> Limits:
    """The limits of a built-in profile by its name, or of a .toml profile or a .urdf, in radians, by its path."""
    if not isinstance(source, str | os.PathLike):
        raise refusal("limits", f"expected the name of a profile or a path, got {shown(source)}")
    if source in built_in_names():
        return _read_profile(_BUILT_IN / f"{source}.toml")
    path = Path(source)
    if path.suffix.lower() == ".toml":
        return _read_profile(path)
    if is_urdf_path(path):
        return read_urdf(path)
    raise refusal(
        "limits",
        f"{os.fspath(source)!r:.200} is not a built-in profile. Use one of {', '.join(built_in_names())}, "
        "or the path of a .toml or .urdf file.",
    )


def _read_profile(path: Path) -> Limits:
    document = _parse(path)
    _check_version(document, path)
    _check_keys(document, _KEYS, path)
    for key in ("description", "urdf", "angles"):
        if not isinstance(document.get(key, ""), str):
            raise refusal(path, f"{key}: expected text in quotes, got {shown(document[key])}")
    limits = _joint_limits(document, path)
    try:
        return dataclasses.replace(limits, command_timeout_s=document.get("command_timeout_s"))
    except (TaktdError, OverflowError) as cause:
        raise refusal(path, f"{cause}. Leave command_timeout_s out if the robot has none.") from cause


def _joint_limits(document: Mapping[str, Any], path: Path) -> Limits:
    urdf = _linked_urdf(document, path)
    if urdf is not None and "joints" not in document:
        return urdf.limits()
    tables = document.get("joints")
    if not isinstance(tables, list) or not tables or not all(isinstance(table, dict) for table in tables):
        raise refusal(path, "expected a [[joints]] table, with double brackets, for each joint")
    joints = [_joint(table, f"{path}: [[joints]] number {number}") for number, table in enumerate(tables, 1)]
    if urdf is not None:
        joints = [urdf.complete(joint) for joint in joints]
    try:
        return Limits(joints)
    except TaktdError as cause:
        raise refusal(path, f"{cause}. Give each name and alias to one joint only.") from cause


def _parse(path: Path) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    text = decode(read_bytes(path, _MAX_BYTES), path)
    try:
        document: dict[str, Any] = tomllib.loads(text)
    except (ValueError, RecursionError) as cause:
        hint = ". It holds non-breaking spaces, which look like spaces; retype them." if "\xa0" in text else ""
        raise refusal(path, f"not valid TOML: {cause}{hint}") from cause
    return document


def _check_version(document: Mapping[str, Any], path: Path) -> None:
    version = document.get("format_version")
    if version is None:
        raise refusal(path, f"format_version is missing. Make `format_version = {FORMAT_VERSION}` the first line.")
    if type(version) is not int or version < 1:
        raise refusal(path, f"format_version: expected the whole number {FORMAT_VERSION}, got {shown(version)}")
    if version > FORMAT_VERSION:
        raise refusal(path, f"format_version is {shown(version)}, but this taktd reads {FORMAT_VERSION}; upgrade taktd")


def _check_keys(table: Mapping[str, Any], known: Sequence[str], where: object) -> None:
    for key in table:
        if key in known:
            continue
        if key in _KEYS:
            fix = "Move it above the first [[joints]] line."
        elif key in _JOINT_KEYS:
            fix = "Move it below a [[joints]] line."
        else:
            nearest = difflib.get_close_matches(_OTHER_WORDS.get(key, key.lower()), known, n=1)
            fix = f"Did you mean {shown(nearest[0])}?" if nearest else f"The keys are {', '.join(known)}."
        raise refusal(where, f"unknown key {shown(key)}. {fix}")


def _linked_urdf(document: Mapping[str, Any], path: Path) -> Urdf | None:
    angles = document.get("angles")
    if "urdf" not in document:
        if angles is not None:
            raise refusal(path, "angles converts only a URDF's figures. Remove it, and use the policy's units.")
        return None
    if angles not in ("degrees", "radians"):
        got = "" if angles is None else f", got {shown(angles)}"
        raise refusal(path, f'beside urdf, expected the policy\'s unit as angles = "degrees" or "radians"{got}')
    return Urdf(path.parent / document["urdf"].replace("\\", "/"), degrees=angles == "degrees")


def _joint(table: Mapping[str, Any], where: str) -> Joint:
    _check_keys(table, _JOINT_KEYS, where)
    name, aliases = table.get("name"), table.get("aliases", [])
    if not isinstance(name, str) or not name.strip():
        raise refusal(where, f'expected a name, such as name = "elbow", got {"none" if name is None else shown(name)}')
    if not isinstance(aliases, list):
        raise refusal(where, f'aliases: expected a list, such as ["elbow_joint"], got {shown(aliases)}')
    try:
        return Joint(**{**table, "aliases": tuple(aliases)})
    except TaktdError as cause:
        raise refusal(where, str(cause)) from cause
    except OverflowError as cause:
        raise refusal(where, "a number is too large. Write inf for no limit.") from cause
