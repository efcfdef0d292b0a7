"""Units, as headers and cells spell them."""

import functools
import re
from dataclasses import dataclass
from typing import Literal

Quantity = Literal["time", "power", "volts", "amps", "energy"]


@dataclass(frozen=True)
class Unit:
    quantity: Quantity
    in_si: float


_PREFIXES = {"": 1, "k": 1e3, "m": 1e-3, "u": 1e-6, "n": 1e-9, "kilo": 1e3, "milli": 1e-3, "micro": 1e-6, "nano": 1e-9}
# Also as it looks when UTF-8, or a DOS, Japanese, Chinese or Korean code page, is read as a Western one.
_MICRO = re.compile("[µμ\ufffd]+|Âµ|Î¼|æ|[ƒ\x83]?Ê|¦?Ì|¥?ì")
_BASES: dict[tuple[Quantity, float], str] = {
    ("power", 1): "w watt watts",
    ("volts", 1): "v volt volts",
    ("amps", 1): "a amp amps ampere amperes",
    ("energy", 1): "j ws joule joules",
    ("energy", 3600): "wh watthour watthours",
    ("time", 1): "s sec secs second seconds",
}
# Case does not count: no robot draws megawatts.
_UNITS = {
    prefix + name: Unit(quantity, factor * size)
    for (quantity, size), names in _BASES.items()
    for name in names.split()
    for prefix, factor in _PREFIXES.items()
    if prefix + name != "na"
} | {
    **dict.fromkeys(("min", "minutes"), Unit("time", 60)),
    **dict.fromkeys(("h", "hours"), Unit("time", 3600)),
    **dict.fromkeys(("d", "days"), Unit("time", 86400)),
    "millis": Unit("time", 1e-3),
}


@functools.lru_cache(256)
def unit_named(text: str) -> Unit | None:
    plain = _MICRO.sub("u", text.strip("()[] ")).lower()
    return Unit("amps", 1e-9) if text.strip("()[] ") == "nA" else _UNITS.get(re.sub(r"[-·* ]", "", plain))


def unit_in_header(name: str) -> Unit | None:
    """In brackets, or as the last word: `Current(uA)`, `voltage_V`, `P/W`, `Watts`."""
    name = re.sub(r"(?i)((?:power|energy).*?)\s*\([ABC]\)$", r"\1", name)  # A phase.
    bracketed = re.findall(r"[(\[]([^)\]]*)[)\]]", name)
    words = re.findall(r"[^\W\d_]+", name)
    if bracketed and (unit := unit_named(bracketed[-1])):
        return unit
    # A lone letter may be a phase's or a channel's, as in `Power A`.
    if (
        bracketed
        or not words
        or (len(words) > 1 and words[-1].lower() in ("a", "d", "h", "min") and not _may_end_so(name))
    ):
        return None
    has_prefix = len(words) > 2 and words[-2].lower() in _PREFIXES
    return unit_named("".join(words[-2:]) if has_prefix else words[-1])


def _may_end_so(name: str) -> bool:
    return bool(re.search(r"(?i)(curr|amp|^i[^a-z]).*a$|(time|elapsed|^t[^a-z]).*(d|h|min)$", name))
