"""Percentiles of durations."""

import math
from collections.abc import Iterable


def percentiles_ms(durations_ms: Iterable[float]) -> dict[str, float | None]:
    """By nearest rank, so each figure was really observed: with under 100 samples, p99 is the largest."""
    ordered = sorted(durations_ms)

    def rank(percent: int) -> float | None:
        return ordered[math.ceil(percent * len(ordered) / 100) - 1] if ordered else None

    return {"p50": rank(50), "p99": rank(99)}
