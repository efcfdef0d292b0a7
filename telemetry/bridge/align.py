"""Where a run lies in a meter's log, and how late the on-board sensors are."""

from collections.abc import Mapping

import numpy as np

from taktd.telemetry.sensors.load import CPU_LOAD
from taktd.telemetry.series import Numbers, Series

_COARSE_S, _FINE_S = 0.5, 0.05
_LAGS_S = np.arange(-0.5, 2.5, _FINE_S)
_BLOCK_S = 1.0


def signal_means(signals: Mapping[str, Series], starts_s: Numbers, ends_s: Numbers, lag_s: float) -> Numbers:
    """A column for each signal. The CPU's load is never late, which is what tells a lag from a clock's offset."""
    lags_s = {name: 0 if name == CPU_LOAD.name else lag_s for name in signals}
    return np.column_stack([signals[name].mean_watts(starts_s + lag, ends_s + lag) for name, lag in lags_s.items()])


def find_start(
    signals: Mapping[str, Series], seconds: float, reference: Series, earliest_s: float, latest_s: float
) -> float:
    """The time on the reference's clock, within the bounds, at which the signals explain it best."""
    ticks_s = np.arange(0, seconds - _COARSE_S, _COARSE_S)
    columns = _centred(signal_means(signals, ticks_s, ticks_s + _COARSE_S, 0))
    directions, sizes, _ = np.linalg.svd(columns, full_matrices=False)
    grid_s = earliest_s + _COARSE_S * np.arange(int((latest_s - earliest_s) / _COARSE_S) + len(ticks_s))
    watts = _centred(reference.mean_watts(grid_s, grid_s + _COARSE_S))

    def sliding(values: Numbers, kernel: Numbers) -> Numbers:
        return np.correlate(values, kernel, "valid")

    ones = np.ones(len(ticks_s))
    explained = sum(
        (sliding(watts, row) ** 2 for row in directions.T[sizes > 1e-9]), np.zeros(len(watts) - len(ones) + 1)
    )
    variation = sliding(watts**2, ones) - sliding(watts, ones) ** 2 / len(ones)
    return float(grid_s[np.argmax(explained / np.maximum(variation, 1e-9 * variation.max() + 1e-12))])


def refine(
    signals: Mapping[str, Series], seconds: float, reference: Series, start_s: float, *, same_clock: bool
) -> tuple[float, float]:
    """The start and the lag that leave the least unexplained."""
    blocks_s = np.arange(3, seconds - 3 - _BLOCK_S, _BLOCK_S / 2)
    starts_s = start_s + (np.zeros(1) if same_clock else np.arange(-3, 3, _FINE_S))
    shifted_s = blocks_s[:, None] + starts_s
    watts = _centred(reference.mean_watts(shifted_s, shifted_s + _BLOCK_S))
    best = (np.inf, start_s, 0.0)
    for lag_s in _LAGS_S if signals.keys() - {CPU_LOAD.name} else [0.0]:
        columns = _centred(signal_means(signals, blocks_s, blocks_s + _BLOCK_S, lag_s))
        left = np.square(watts - columns @ np.linalg.lstsq(columns, watts, rcond=None)[0]).sum(axis=0)
        shares = left / np.maximum(np.square(watts).sum(axis=0), 1e-12)
        # Where a sensor sees nearly all, lag and offset trade against each other. The smaller lag is the likelier.
        best = min(best, (shares.min() * (1 + 0.02 * abs(lag_s)), float(starts_s[shares.argmin()]), float(lag_s)))
    return best[1], round(best[2], 3)


def _centred(values: Numbers) -> Numbers:
    """A gap becomes the mean, where it pulls a fit nowhere."""
    known = ~np.isnan(values)
    mean = np.nansum(values, axis=0) / np.maximum(known.sum(axis=0), 1)
    return np.where(known, values - mean, 0.0)
