"""Percentiles of durations."""

import math
from collections.abc import Iterable


def percentiles_ms(durations_ms: Iterable[float]) -> dict[str, float | None]:
    """p50 and p99 by nearest rank, so each was really observed: with under 100 samples, p99 is the largest."""
    ordered = sorted(durations_ms)

    def rank(percent: int) -> float | None:
        return ordered[math.ceil(percent * len(ordered) / 100) - 1] if ordered else None

    return {"p50": rank(50), "p99": rank(99)}
