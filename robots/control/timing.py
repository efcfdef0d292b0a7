"""The pace of the ticks, the latency of a chunk, and whether the two let the robot move without gaps."""

import math
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from taktd.robots.control.action_queue import Mode
from taktd.robots.control.binding import Binding

# Room for jitter, and for a robot whose own clock runs a little fast.
_BURST_TICKS, _CLOCK_SLACK = 3.0, 1.05

_LATENCY_SAMPLES = 10
_ENOUGH_TO_DROP_A_SPIKE = 3


def next_slot(slot: int, began_s: float, hz: float) -> int:
    """Slot n is due n / hz after the start, and this tick began at `began_s`.

    Slots less than half a period after a late tick are skipped: catching up would play actions too fast.
    """
    return max(slot + 1, math.ceil(began_s * hz + 0.5))


class Cadence:
    """The times of the caller's steps."""

    def __init__(self) -> None:
        self._last_s: float | None = None
        self._intervals_s = deque([0.0] * 3, maxlen=3)

    @property
    def usual_interval_s(self) -> float:
        """The median of the last three, so that one late step does not count."""
        return sorted(self._intervals_s)[1]

    def pause(self) -> None:
        self._last_s = None

    def step(self, now_s: float) -> float | None:
        """The time since the last step, or None after a pause."""
        last_s, self._last_s = self._last_s, now_s
        if last_s is None:
            return None
        self._intervals_s.append(now_s - last_s)
        return now_s - last_s


class Throttle:
    """A rate limit on the caller's steps.

    Limits are per tick, so a loop that runs faster than it has declared would pass them by that factor.
    """

    def __init__(self, hz: float) -> None:
        self._hz, self._credit_ticks, self._last_s = hz, _BURST_TICKS, -math.inf

    def admits(self, now_s: float) -> bool:
        self._credit_ticks = min(self._credit_ticks + (now_s - self._last_s) * self._hz * _CLOCK_SLACK, _BURST_TICKS)
        self._last_s = now_s
        admitted = self._credit_ticks >= 1
        self._credit_ticks -= admitted
        return admitted


def paced(hz: float, seconds: float = math.inf) -> Iterator[int]:
    """Counts from 0, once per period."""
    started_s, slot, count = time.monotonic(), 0, 0
    while slot < seconds * hz:
        if (early_s := started_s + slot / hz - time.monotonic()) > 0:
            time.sleep(early_s)
        slot = next_slot(slot, time.monotonic() - started_s, hz)
        yield count
        count += 1


class LatencyEstimate:
    """An estimate of how long the next chunk will take.

    The second slowest of the last ten: one spike does not count, two do, and both are soon forgotten.
    """

    def __init__(self, seconds: float = 0.0) -> None:
        self.seconds = seconds
        self.transfer_s = 0.0
        """The part of `seconds` that was not spent in the daemon."""
        self._samples_s: deque[tuple[float, float]] = deque(maxlen=_LATENCY_SAMPLES)
        self._instance: str | None = None

    def add(self, seconds: float, instance: str, transfer_s: float = 0.0) -> None:
        """The first answer of each daemon process is its warm-up, with the handshake, and is left out."""
        if instance != self._instance:
            self._instance = instance
            return
        self._samples_s.append((seconds, transfer_s))
        rank = -2 if len(self._samples_s) >= _ENOUGH_TO_DROP_A_SPIKE else -1
        self.seconds, self.transfer_s = sorted(self._samples_s)[rank]


class FixedLatency(LatencyEstimate):
    """A latency that is given, as a simulator's is, and that no answer changes."""

    def add(self, seconds: float, instance: str, transfer_s: float = 0.0) -> None:
        pass


@dataclass(frozen=True)
class Verdict:
    """A judgement of whether a mode can keep the robot moving, from the latency, the chunk's length and the rate."""

    mode: str
    hz: float
    policy_hz: float
    latency_ms: float
    delay_ticks: int
    chunk_ticks: int
    feasible: bool
    margin_ms: float
    """How much more latency still leaves no gap. Negative if there are gaps, as there always are in `sync`."""
    max_hz: float
    """The most rows per second that can be played without gaps. Interpolated ticks do not count."""
    moving_share: float
    """Of the time, unless the gaps are long enough to latch."""
    transfer_ms: float = 0.0
    """The part of the latency that was not spent in the daemon."""

    @classmethod
    def judge(
        cls, binding: Binding, mode: Mode, horizon_rows: int, latency_s: float, transfer_s: float = 0.0
    ) -> "Verdict":
        """A chunk loses its first `delay` ticks on the way, and has to last `delay` more for the next to come."""
        delay, length = binding.ticks_of_seconds(latency_s), binding.chunk_ticks
        pauses = mode.asks == "when_empty"
        feasible = pauses or 2 * delay <= length
        played = binding.ticks_of_rows(horizon_rows)
        return cls(
            mode=mode.name,
            hz=binding.hz,
            policy_hz=binding.policy.hz,
            latency_ms=1e3 * latency_s,
            delay_ticks=delay,
            chunk_ticks=length,
            feasible=feasible,
            margin_ms=1e3 * ((0 if pauses else length // 2) / binding.hz - latency_s),
            max_hz=binding.policy.rows // 2 / latency_s if latency_s else math.inf,
            moving_share=played / (played + delay) if pauses else 1.0 if feasible else length / (2 * delay),
            transfer_ms=1e3 * transfer_s,
        )

    def __str__(self) -> str:
        facts = f"a chunk takes {self.latency_ms:.0f} ms ({self.delay_ticks} ticks) and lasts {self.chunk_ticks} ticks"
        if self.moving_share < 1 and self.transfer_ms > max(self.latency_ms / 2, 1e3 / self.hz):
            facts += (
                f". {self.transfer_ms:.0f} ms of that is the transfer, so first send JPEG frames, with "
                "Client(jpeg_quality=90) or --jpeg-quality 90, or use a faster link"
            )
        rate = f"{_rounded_down(self.max_hz):g}"
        if not self.feasible:
            offer = f"{_rounded_down(min(self.max_hz, self.policy_hz)):g}"
            slower = f"Run with hz={offer} or less, or use" if self.max_hz else "Use"
            return f"{self.mode} at {self.hz:g} Hz is not feasible: {facts}. {slower} mode='sync', which pauses."
        outlook = f"{self.margin_ms:.0f} ms to spare"
        if self.moving_share < 1:
            outlook = f"moving {self.moving_share:.0%} of the time"
        return (
            f"{self.mode} at {self.hz:g} Hz is feasible, {outlook}: {facts}. Without gaps, up to {rate} rows a second."
        )


def _rounded_down(hz: float) -> float:
    """The rate to three digits. Rounded up, the rate on offer would be refused in its turn."""
    if not 0 < hz < math.inf:
        return hz
    unit: float = 10 ** (math.floor(math.log10(hz)) - 2)
    return math.floor(hz / unit + 1e-9) * unit
