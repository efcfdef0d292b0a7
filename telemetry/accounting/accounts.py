"""Feeds the ledgers from the traces, and says what the machine draws now. It keeps no clock."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from taktd.telemetry.accounting.ledger import Ledger, Span
from taktd.telemetry.bridge.files import EnergyProfile
from taktd.telemetry.sensors.domain import CPU_LOAD, PowerDomain
from taktd.telemetry.sensors.traces import Traces

# Of varying length, so that a steady robot's requests fall unevenly into them. That is what tells models apart.
_WINDOW_S = (0.4, 0.9)
_NOW_S, _BRIDGED_NOW_S = 1.0, 5.0


@dataclass(frozen=True)
class _Gauge:
    """One way to put joules on a stretch of time."""

    label: tuple[str, str, str]
    """Boundary, origin and source."""
    parts: Sequence[PowerDomain]
    joules: Callable[[float, float], float | None]
    lag_s: float = 0.0


class EnergyAccounts:
    """A machine's ledgers, one for each way of measuring it, and its present power."""

    def __init__(self, traces: Traces) -> None:
        self.profile: EnergyProfile | None = None
        self._traces, self._random = traces, random.Random(0)
        self._ledgers: dict[tuple[str, str, str], Ledger] = {}

    def needed(self, now_s: float) -> set[str]:
        """The domains that the ledgers read."""
        return {part.name for gauge in self._gauges(now_s) for part in gauge.parts}

    def advance(self, now_s: float, spans: Sequence[Span]) -> None:
        for gauge in self._gauges(now_s):
            if gauge.label not in self._ledgers:
                blind_s = next((part.blind_period_s for part in gauge.parts if part.blind_period_s), None)
                self._ledgers[gauge.label] = Ledger(max(part.averaging_s for part in gauge.parts), blind_s)
            ledger = self._ledgers[gauge.label]
            first_s, last_s = self._traces.span_s([part.name for part in gauge.parts])
            start_s = max(ledger.until_s, first_s + max(-gauge.lag_s, 0))
            # A request that has not begun yet will be smeared back by up to a tenth of a second.
            last_s = min(last_s - max(gauge.lag_s, 0), now_s - 0.1)
            while (end_s := start_s + self._random.uniform(*_WINDOW_S)) <= last_s:
                # A counter that stands still is stuck: no machine draws nothing.
                if joules := gauge.joules(start_s, end_s):
                    rail = next((part.name for part in gauge.parts if part.shows_an_instant), None)
                    holds = self._traces.holds(rail, start_s, end_s) if rail else []
                    ledger.book(start_s, end_s, joules, spans, holds)
                ledger.until_s = start_s = end_s

    def ledgers(self, now_s: float, *, detailed: bool = False) -> list[dict[str, Any]]:
        """Each ledger's report: the widest first, and last those whose sensor has gone."""
        live = [gauge.label for gauge in self._gauges(now_s) if gauge.label in self._ledgers]
        return [
            dict(zip(("boundary", "origin", "source"), label, strict=True))
            | {"live": label in live, "behind_s": now_s - self._ledgers[label].until_s}
            | self._ledgers[label].report(detailed=detailed)
            for label in dict.fromkeys([*live, *self._ledgers])
            if self._ledgers[label].seconds
        ]

    def power(self, now_s: float) -> dict[str, Any]:
        """`total_w` is the widest figure. The GPU alone is no total, and is left to `measured`."""
        metered = self._traces.metered(now_s)
        watts = self._traces.watts([part.name for part in metered.parts], _NOW_S) if metered else None
        measured = None
        if metered and watts and sum(watts):
            measured = {
                "watts": sum(watts),
                "boundary": metered.boundary,
                "origin": metered.origin,
                "source": metered.source,
            }
        bridged, profile = None, self._usable_profile(now_s)
        if profile and (signals := self._traces.watts(profile.names, _BRIDGED_NOW_S)):
            bridged = profile.estimate(signals)
        total = bridged or (measured if measured and measured["boundary"] != "gpu" else {})
        return {
            "total_w": total.get("watts"),
            **{key: total.get(key) for key in ("boundary", "origin", "source")},
            "measured": measured,
            "bridged": bridged,
            "domains": self._traces.describe(now_s, _NOW_S),
        }

    def missing_signals(self, now_s: float) -> list[str]:
        working, broken = map(_names_by_stored_name, self._traces.domains(now_s))
        return [broken.get(name, name) for name in self.profile.names if name not in working] if self.profile else []

    def _usable_profile(self, now_s: float) -> EnergyProfile | None:
        """An estimate never stands in for the sensor that it was fitted to while that still works."""
        working = _names_by_stored_name(self._traces.domains(now_s)[0])
        if self.profile is None or self.profile.reference in working or set(self.profile.names) - working.keys():
            return None
        return self.profile.renamed(working)

    def _gauges(self, now_s: float) -> list[_Gauge]:
        gauges = []
        if profile := self._usable_profile(now_s):
            parts = [domain for domain in self._traces.domains(now_s)[0] if domain.name in profile.names]
            label = profile.boundary, "calibrated estimate", profile.source
            gauges.append(_Gauge(label, parts, partial(self._bridged_joules, profile), profile.lag_s))
        if metered := self._traces.metered(now_s):
            label = metered.boundary, metered.origin, metered.source
            gauges.append(_Gauge(label, metered.parts, partial(self._summed_joules, metered.parts)))
        return gauges

    def _summed_joules(self, parts: Sequence[PowerDomain], start_s: float, end_s: float) -> float | None:
        joules = [self._traces.joules(part.name, start_s, end_s) for part in parts]
        return None if None in joules else sum(filter(None, joules))

    def _bridged_joules(self, profile: EnergyProfile, start_s: float, end_s: float) -> float | None:
        signals = []
        for name in profile.names:
            lag_s = 0 if name == CPU_LOAD.name else profile.lag_s
            if (joules := self._traces.joules(name, start_s + lag_s, end_s + lag_s)) is None:
                return None
            signals.append(joules / (end_s - start_s))
        return max(profile.watts(signals), 0) * (end_s - start_s)


def _names_by_stored_name(domains: Sequence[PowerDomain]) -> dict[str, str]:
    return {domain.stored_name: domain.name for domain in domains}
