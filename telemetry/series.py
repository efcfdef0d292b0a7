"""Power over time, with gaps: the one form that every meter's log and recorded signal is brought into."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

Float64Array = NDArray[np.float64]


@dataclass(frozen=True)
class Series:
    """Energy over time, which may have gaps."""

    times_s: Float64Array
    """Rising."""
    joules: Float64Array
    """Between each time and the next. NaN is a gap."""

    @property
    def total_j(self) -> float:
        return float(self.joules.sum(where=~np.isnan(self.joules)))

    @property
    def covered_s(self) -> float:
        return float(np.diff(self.times_s).sum(where=~np.isnan(self.joules)))

    def mean_watts(self, starts_s: Float64Array, ends_s: Float64Array, min_coverage: float = 0.8) -> Float64Array:
        """The mean power of each stretch, or NaN where too little of it is covered."""
        joules, seconds = (
            np.interp(ends_s, self.times_s, total) - np.interp(starts_s, self.times_s, total)
            for total in self._cumulative
        )
        return np.where(seconds >= min_coverage * (ends_s - starts_s), joules / np.maximum(seconds, 1e-12), np.nan)

    @cached_property
    def _cumulative(self) -> tuple[Float64Array, Float64Array]:
        joules, seconds = np.zeros((2, len(self.times_s)))
        known = ~np.isnan(self.joules)
        np.copyto(joules[1:], self.joules, where=known)
        np.subtract(self.times_s[1:], self.times_s[:-1], out=seconds[1:], where=known)
        return joules.cumsum(out=joules), seconds.cumsum(out=seconds)
