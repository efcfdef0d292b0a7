"""What the machine draws when idle, and how much more under each model, learnt from windows of metered time."""

from collections.abc import Mapping

import numpy as np

_QUIET_KEPT_S, _BUSY_KEPT_S = 20.0, 1200.0
_MIN_QUIET_S = 1.0
# Models are taken to draw alike until their windows say otherwise. In squared busy seconds.
_PRIOR_WEIGHT = 1e-3
_MIN_BUSY_S_TO_KNOW = 2.0
_DOUBTFUL_WEIGHT = 0.02


class Draw:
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
        """Only from quiet time. Extrapolating from busy windows would hang on how exactly the sensor smears."""
        return self._quiet_j / self._quiet_s if self._quiet_s >= _MIN_QUIET_S else None

    def active_w(self, idle_w: float) -> dict[str, float]:
        """Above idle, while each model runs."""
        products, above_idle = self._moments[2:, 2:], self._moments[2:, 0] - idle_w * self._moments[2:, 1]
        common_w = above_idle.sum() / max(products.sum(), 1e-12)
        prior = _PRIOR_WEIGHT * np.eye(len(products))
        watts = np.linalg.solve(products + prior, above_idle + _PRIOR_WEIGHT * common_w)
        return dict(zip(self._columns, watts.clip(min=1e-6).tolist(), strict=True))

    def knows(self, model: str) -> bool:
        return self._busy_s.get(model, 0) >= _MIN_BUSY_S_TO_KNOW
