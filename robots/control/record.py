"""What happened during a run. Counts cover all of it; distributions cover the last 100,000 samples."""

import copy
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np

from taktd.robots.control.supervisor import Command
from taktd.robots.results import Timing

_WINDOW = 100_000
_EXCHANGES = 1000


@dataclass(frozen=True)
class Exchange:
    """One request for a chunk: when it was sent, when it ended, and what became of it."""

    sent_s: float
    ended_s: float
    fate: str
    """"used", "expired", "abandoned", or an error's code."""
    skipped_ticks: int = 0


@dataclass(frozen=True)
class Spread:
    """A summary of a distribution. Its percentiles are by nearest rank, so each was really observed."""

    count: int
    mean: float
    p50: float
    p99: float
    max: float

    @classmethod
    def of(cls, samples: Iterable[float]) -> "Spread | None":
        values = np.fromiter(samples, np.float64)
        if not len(values):
            return None
        p50, p99, largest = np.percentile(values, [50, 99, 100], method="inverted_cdf").tolist()
        return cls(len(values), float(values.mean()), p50, p99, largest)


@dataclass(frozen=True)
class RunReport:
    """A controller's counts and distributions over its run. A distribution without samples is None."""

    ticks: int
    starved_ticks: int
    """The queue ran dry before the next chunk came. The first wait and `sync`'s pauses are "waiting" instead."""
    early_ticks: int
    """Steps that came faster than the rate, and only repeated the last command."""
    held_ticks: dict[str, int]
    """By reason."""
    clamps: dict[str, int]
    """Ticks on which a limit held the joint back."""
    requests: dict[str, int]
    """By fate."""
    tick_jitter_ms: Spread | None
    """How far the time between two steps was from the period."""
    observation_age_ms: Spread | None
    """At each action, the age of the newest observation behind it."""
    seam_jump_sigma: Spread | None
    """How far a splice moved the next target: RMS over the joints but grippers, in training's σ."""
    seam_step_sigma: Spread | None
    """From the last command to a new chunk's first target. It includes the motion that was planned anyway."""
    step_sigma: Spread | None
    """The same within a chunk, as a yardstick."""
    round_trip_ms: Spread | None
    transfer_ms: Spread | None
    queue_ms: Spread | None
    engine_ms: Spread | None
    predictions: dict[str, int]
    """A world model's, by fate: "confirmed", "surprising", "skipped" or an error's code."""
    surprise: Spread | None
    """How far they were off. From a run without surprises, it shows where the threshold belongs."""


class RunRecord:
    """The counts and samples that a run collects for its report."""

    def __init__(self) -> None:
        self.exchanges: deque[Exchange] = deque(maxlen=_EXCHANGES)
        self.samples: defaultdict[str, deque[float]] = defaultdict(partial(deque, maxlen=_WINDOW))
        self._ticks = self.early_ticks = 0
        self._held: Counter[str] = Counter()
        self._clamps: Counter[str] = Counter()
        self._fates: Counter[str] = Counter()
        self._predictions: Counter[str] = Counter()

    def add_command(self, command: Command) -> None:
        self._ticks += 1
        self._clamps.update(command.clamped)
        if command.reason is not None:
            self._held[command.reason] += 1

    @property
    def executed_ticks(self) -> int:
        return self._ticks - self._held.total() - self.early_ticks

    @property
    def starved_ticks(self) -> int:
        return self._held["starved"]

    def add_exchange(self, exchange: Exchange) -> None:
        self.exchanges.append(exchange)
        self._fates[exchange.fate] += 1

    def add_prediction(self, fate: str, surprise: float | None = None) -> None:
        self._predictions[fate] += 1
        if surprise is not None:
            self.samples["surprise"].append(surprise)

    def add_timing(self, timing: Timing) -> None:
        for name in ("round_trip_ms", "transfer_ms", "queue_ms", "engine_ms"):
            self.samples[name].append(getattr(timing, name))

    def snapshot(self) -> "RunRecord":
        """A quick copy, so that the slow arithmetic of a report need not keep a tick waiting."""
        twin = RunRecord()
        vars(twin).update({name: copy.copy(value) for name, value in vars(self).items()})
        twin.samples.update({name: values.copy() for name, values in self.samples.items()})
        return twin

    def report(self) -> RunReport:
        names = [name for name in RunReport.__annotations__ if name.endswith(("_ms", "_sigma", "surprise"))]
        spreads = {name: Spread.of(self.samples[name]) for name in names}
        held, clamps, fates = dict(self._held), dict(self._clamps), dict(self._fates)
        return RunReport(
            self._ticks,
            self.starved_ticks,
            self.early_ticks,
            held,
            clamps,
            fates,
            predictions=dict(self._predictions),
            **spreads,
        )
