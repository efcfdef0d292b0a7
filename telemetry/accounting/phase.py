"""Whether requests keep step with a sensor that watches only a part of each period, and so sees too much or little."""

import cmath
import math

# How much of each harmonic a sensor that watches a quarter of its period takes for a change in the mean.
_HARMONICS = {k: 2 * math.sin(k * math.pi / 4) / (k * math.pi / 4) for k in (1, 2, 3)}
_KEPT_PER_REQUEST = 0.97
# Requests at random phases pass this about once in e⁶ times.
_BEYOND_CHANCE = 6
_SMALLEST_BIAS = 0.1


class PhaseLock:
    """Fourier sums of one model's recent requests, at the sensor's frequency and its multiples."""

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
