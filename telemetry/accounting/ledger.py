"""Splits measured energy into idle and each model's share. It keeps no clock and reads no sensor.

No sensor resolves one request, so none is metered by itself. Each window's energy above idle goes to the spans in it,
in proportion to their time and to their model's draw.
"""

import cmath
import math
from bisect import bisect_left
from collections import OrderedDict, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

_QUIET_KEPT_S, _BUSY_KEPT_S = 20.0, 1200.0
_MIN_QUIET_S = 1.0
# Models are taken to draw alike until their windows say otherwise. In squared busy seconds.
_PRIOR_WEIGHT = 1e-3
_MIN_BUSY_S_TO_KNOW = 2.0
_DOUBTFUL_WEIGHT = 0.02

# How much of each harmonic a sensor that watches a quarter of its period takes for a change in the mean.
_HARMONICS = {k: 2 * math.sin(k * math.pi / 4) / (k * math.pi / 4) for k in (1, 2, 3)}
_KEPT_PER_REQUEST = 0.97
# Requests at random phases pass this about once in e⁶ times.
_BEYOND_CHANCE = 6
_SMALLEST_BIAS = 0.1

MAX_ACCOUNTS = 256
MAX_HISTORY_ROWS = 720
SETTLING_S = 1.5
"""How long after a request the machine is taken to be idle again."""
# Even a fast sensor is read, and held, at intervals.
_MIN_SPREAD_S = 0.2
# How much of a window's shortfall below idle is kept to offset later noise, in seconds of idling.
_MAX_DEBT_S = 5.0

AccountKey = tuple[str, ...]
"""A model; or a model and a robot; or those and an episode."""


class DrawEstimate:
    """An estimate of what the machine draws when idle, and how much more under each model, from metered windows."""

    def __init__(self) -> None:
        self._quiet_j = self._quiet_s = 0.0
        self._columns: dict[str, int] = {}
        # Products of each window's (joules, seconds, busy seconds by model) with themselves.
        self._moments = np.zeros((2, 2))
        self._busy_s: dict[str, float] = {}

    def add_quiet(self, joules: float, seconds: float) -> None:
        kept = max(1 - seconds / _QUIET_KEPT_S, 0)
        self._quiet_j, self._quiet_s = kept * self._quiet_j + joules, kept * self._quiet_s + seconds

    def add(self, joules: float, seconds: float, busy_s: Mapping[str, float], *, trusted: bool = True) -> None:
        """A window that is not trusted counts only until there are better ones."""
        for model in busy_s:
            if model not in self._columns:
                self._columns[model] = len(self._moments)
                self._moments = np.pad(self._moments, (0, 1))
            self._busy_s[model] = self._busy_s.get(model, 0) + trusted * busy_s[model]
        row = np.array([joules, seconds, *(busy_s.get(model, 0.0) for model in self._columns)])
        kept, weight = 1 - seconds / _BUSY_KEPT_S, 1 if trusted else _DOUBTFUL_WEIGHT
        self._moments = kept * self._moments + weight * np.outer(row, row)

    def idle_w(self) -> float | None:
        """The idle power, from quiet time only. Busy windows would make it hang on how exactly the sensor smears."""
        return self._quiet_j / self._quiet_s if self._quiet_s >= _MIN_QUIET_S else None

    def active_w(self, idle_w: float) -> dict[str, float]:
        """The power above idle while each model runs."""
        products, above_idle = self._moments[2:, 2:], self._moments[2:, 0] - idle_w * self._moments[2:, 1]
        common_w = above_idle.sum() / max(products.sum(), 1e-12)
        prior = _PRIOR_WEIGHT * np.eye(len(products))
        watts = np.linalg.solve(products + prior, above_idle + _PRIOR_WEIGHT * common_w)
        return dict(zip(self._columns, watts.clip(min=1e-6).tolist(), strict=True))

    def knows(self, model: str) -> bool:
        return self._busy_s.get(model, 0) >= _MIN_BUSY_S_TO_KNOW


class PhaseLock:
    """A test of whether a model's requests keep step with a sensor that watches only a part of each period.

    Such a sensor then sees too much or too little. The test takes Fourier sums of the recent requests, at the sensor's
    frequency and its multiples.
    """

    def __init__(self, period_s: float) -> None:
        self._period_s = period_s
        self._sums, self._chance = dict.fromkeys(_HARMONICS, 0j), dict.fromkeys(_HARMONICS, 0.0)
        self._requests = 0.0

    def add(self, start_s: float, end_s: float) -> None:
        self._requests = _KEPT_PER_REQUEST * self._requests + 1
        for harmonic in _HARMONICS:
            turn = 2j * math.pi * harmonic / self._period_s
            term = (cmath.exp(turn * end_s) - cmath.exp(turn * start_s)) / turn / max(end_s - start_s, 1e-6)
            self._sums[harmonic] = _KEPT_PER_REQUEST * self._sums[harmonic] + term
            self._chance[harmonic] = _KEPT_PER_REQUEST**2 * self._chance[harmonic] + abs(term) ** 2

    @property
    def is_locked(self) -> bool:
        return any(
            abs(total) ** 2 > _BEYOND_CHANCE * self._chance[harmonic]
            and _HARMONICS[harmonic] * abs(total) > _SMALLEST_BIAS * self._requests
            for harmonic, total in self._sums.items()
        )


@dataclass
class Span:
    """A stretch of time in which a model worked on one request."""

    key: AccountKey
    start_s: float
    end_s: float = math.inf
    chunks: int = 0
    actions: int = 0
    """Those that the robot has executed since its last request."""


@dataclass
class Account:
    """The energy and the work of one model, robot or episode."""

    active_j: float = 0.0
    busy_s: float = 0.0
    chunks: int = 0
    actions: int = 0


@dataclass
class _Window:
    joules: float = 0.0
    seconds: float = 0.0
    shares: defaultdict[AccountKey, Account] = field(default_factory=lambda: defaultdict(Account))

    @property
    def busy_s(self) -> dict[str, float]:
        by_model: defaultdict[str, float] = defaultdict(float)
        for key, share in self.shares.items():
            by_model[key[0]] += share.busy_s
        return by_model

    def merge(self, other: "_Window") -> None:
        self.joules += other.joules
        self.seconds += other.seconds
        for key, share in other.shares.items():
            _add(self.shares[key if key in self.shares or len(self.shares) < MAX_ACCOUNTS else key[:1]], share)


class Ledger:
    """A split of measured energy into idle energy and each account's share.

    idle + active + unsplit = measured + correction. Where unsplit or correction grows, a note says why.
    """

    def __init__(self, averaging_s: float = 0.0, blind_period_s: float | None = None) -> None:
        self.measured_j = self.correction_j = self.idle_j = self.active_j = self.seconds = 0.0
        self.until_s = -math.inf
        self._spread_s, self._blind_period_s = max(averaging_s, _MIN_SPREAD_S), blind_period_s
        self._draw, self._unsplit = DrawEstimate(), _Window()
        self._models: defaultdict[AccountKey, Account] = defaultdict(Account)
        # Robots, and episodes.
        self._recent: list[OrderedDict[AccountKey, Account]] = [OrderedDict(), OrderedDict()]
        self._locks: dict[str, PhaseLock] = {}
        self._phase_note: str | None = None
        self._carry_j, self._last_busy_s = 0.0, -math.inf
        self._history: list[list[float]] = []
        self._row_s = 1.0

    def book(
        self,
        start_s: float,
        end_s: float,
        joules: float,
        spans: Sequence[Span],
        holds: Sequence[tuple[float, float]] = (),
    ) -> None:
        """Windows come in order. `spans` must hold all that are within a sensor's averaging time of this one.

        `holds` are for a sensor that shows instants: when each reading was taken, and for how long it counts.
        """
        spans = [
            span for span in spans if start_s - self._spread_s < span.end_s and span.start_s < end_s + self._spread_s
        ]
        window = self._window(start_s, end_s, joules, spans)
        self.measured_j, self.seconds, self.until_s = self.measured_j + joules, self.seconds + window.seconds, end_s
        if window.shares:
            self._last_busy_s = end_s
        if start_s - self._last_busy_s >= SETTLING_S:
            self._draw.add_quiet(joules, window.seconds)
        elif any(model in self._locks and self._locks[model].is_locked for model in window.busy_s):
            self._correct(window)
        else:
            self._draw.add(joules, window.seconds, _sampled_busy_s(spans, holds) if holds else window.busy_s)
            self._phase_note = None if window.shares else self._phase_note
        active_before_j = self.active_j
        if window.shares:
            self._unsplit.merge(window)
        else:
            self.idle_j += joules
        if self._unsplit.shares and (idle_w := self._draw.idle_w()) is not None:
            self._split(self._unsplit, idle_w)
            self._unsplit = _Window()
        self._remember([end_s, window.seconds, window.joules, self.active_j - active_before_j])

    def report(self, *, detailed: bool = False) -> dict[str, Any]:
        idle_w = self._draw.idle_w()
        notes = [self._phase_note] if self._phase_note else []
        if self._unsplit.shares:
            notes.append("the idle power is not known yet; three seconds without requests will show it")
        totals = {name: getattr(self, name) for name in ("seconds", "measured_j", "correction_j", "idle_j", "active_j")}
        accounts = {**self._models, **self._recent[0], **(self._recent[1] if detailed else {})}
        report = totals | {"unsplit_j": self._unsplit.joules, "idle_w": idle_w, "notes": notes}
        report["accounts"] = [_described(key, account) for key, account in accounts.items()]
        if detailed:
            names = ("end_s", "seconds", "joules", "active_j")
            report["history"] = [dict(zip(names, row, strict=True)) for row in self._history]
        return report

    def _window(self, start_s: float, end_s: float, joules: float, spans: Sequence[Span]) -> _Window:
        """The sensor smears each span over its averaging time, so this does too."""
        window, reach_s = _Window(joules, end_s - start_s), self._spread_s / 2
        for span in spans:
            first_s, last_s = span.start_s - reach_s, span.end_s + reach_s
            if first_s >= end_s or last_s <= start_s:
                continue
            share = window.shares[span.key]
            density = 1 - self._spread_s / (last_s - first_s)
            share.busy_s += density * (min(last_s, end_s) - max(first_s, start_s))
            if start_s < span.end_s <= end_s:
                share.chunks += span.chunks
                share.actions += span.actions
                if self._blind_period_s:
                    self._locks.setdefault(span.key[0], PhaseLock(self._blind_period_s)).add(span.start_s, span.end_s)
        return window

    def _correct(self, window: _Window) -> None:
        """The sensor is no guide now, but what it showed out of step is."""
        problem, idle_w = "requests are in step with a sensor that watches part-time", self._draw.idle_w()
        if idle_w is None or not all(map(self._draw.knows, window.busy_s)):
            self._phase_note = f"{problem}, so its reading may be far off; `taktd bench` on this daemon lets it learn"
            self._draw.add(window.joules, window.seconds, window.busy_s, trusted=False)
            return
        watts = self._draw.active_w(idle_w)
        expected_j = idle_w * window.seconds + sum(watts[model] * busy_s for model, busy_s in window.busy_s.items())
        self.correction_j += expected_j - window.joules
        window.joules = expected_j
        self._phase_note = f"{problem}, so their energy is estimated from their draw at other times"

    def _split(self, window: _Window, idle_w: float) -> None:
        # Noise may put a window below idle. Clipping alone would bias the total, so the shortfall is carried over.
        owed_j = window.joules - idle_w * window.seconds + self._carry_j
        active_j = min(max(owed_j, 0), window.joules)
        self._carry_j = max(owed_j - active_j, -_MAX_DEBT_S * idle_w)
        self.active_j, self.idle_j = self.active_j + active_j, self.idle_j + window.joules - active_j
        watts = self._draw.active_w(idle_w) if len(window.busy_s) > 1 else {}
        usual_w = sum(watts.values()) / len(watts) if watts else 1.0
        weights = {key: watts.get(key[0], usual_w) * share.busy_s + 1e-15 for key, share in window.shares.items()}
        whole = sum(weights.values())
        for key, share in window.shares.items():
            share.active_j = active_j * weights[key] / whole
            _add(self._models[key[:1]], share)
            for owner, accounts in zip((key[:2], key[:3])[: len(key) - 1], self._recent, strict=False):
                _add(accounts.setdefault(owner, Account()), share)
                accounts.move_to_end(owner)
                if len(accounts) > MAX_ACCOUNTS:
                    accounts.popitem(last=False)

    def _remember(self, row: list[float]) -> None:
        """The whole run in a bounded number of rows, which get longer as it does."""
        rows = self._history
        if rows and rows[-1][1] < self._row_s:
            row = _joined(rows.pop(), row)
        rows.append(row)
        if len(rows) == MAX_HISTORY_ROWS:
            rows[:] = map(_joined, rows[::2], rows[1::2])
            self._row_s *= 2


def _sampled_busy_s(spans: Sequence[Span], holds: Sequence[tuple[float, float]]) -> dict[str, float]:
    """What the readings happened to hit. Learning from that takes the luck of sampling out of each model's draw."""
    by_model: defaultdict[str, float] = defaultdict(float)
    taken_s = [taken for taken, _ in holds]
    for span in spans:  # Those of different devices overlap.
        for _, seconds in holds[bisect_left(taken_s, span.start_s) : bisect_left(taken_s, span.end_s)]:
            by_model[span.key[0]] += seconds
    return by_model


def _add(account: Account, share: Account) -> None:
    account.active_j += share.active_j
    account.busy_s += share.busy_s
    account.chunks += share.chunks
    account.actions += share.actions


def _joined(earlier: list[float], later: list[float]) -> list[float]:
    return [later[0], *(a + b for a, b in zip(earlier[1:], later[1:], strict=True))]


def _described(key: AccountKey, account: Account) -> dict[str, Any]:
    """A model's chunks may come from clients that report no actions, so only robots have joules per action."""
    owner = dict(zip(("model", "robot", "episode"), (*key, None, None), strict=False))
    per_chunk = account.active_j / account.chunks if account.chunks else None
    per_action = account.active_j / account.actions if account.actions and len(key) > 1 else None
    return owner | asdict(account) | {"j_per_chunk": per_chunk, "j_per_action": per_action}
