"""From a run and a reference to a profile, or to the reason why there can be none.

The run is first aligned with the reference, since a meter has its own clock and the on-board sensors are late.
"""

import itertools
from collections.abc import Mapping, Sequence
from datetime import datetime, timezone

import numpy as np

from taktd.telemetry.bridge.files import FORMAT_VERSION, TICK_S, CalibrationRun, EnergyProfile, Signal
from taktd.telemetry.errors import CalibrationError
from taktd.telemetry.meter.log import MeterLog
from taktd.telemetry.sensors.domain import CPU_LOAD, PowerDomain, widest
from taktd.telemetry.series import Float64Array, Series

MAX_CLOCK_OFFSET_S = 120.0
MAX_HELD_OUT_ERROR = 0.08
MIN_EXPLAINED = 0.8
MIN_STEPS = 20
MAX_SEARCHED_S = 48 * 3600
# Left out at each end of a step, as a share of it: sensors and meters blur a change in different ways.
_EDGE = 0.1
# A square term must earn its place by this factor.
_WORTH_A_CURVE = 0.9
# A guess at how fast a small computer's cooler follows its load.
_WARMING_S = 20.0

# The grids on which a run is aligned with its reference.
_COARSE_S, _FINE_S = 0.5, 0.05
_LAGS_S = np.arange(-0.5, 2.5, _FINE_S)
_BLOCK_S = 1.0


def fit_to_meter(run: CalibrationRun, log: MeterLog, *, trust_clock: bool = True) -> EnergyProfile:
    domains, series = _signals(run, run.domains), log.series
    first_s, last_s = series.times_s[0], series.times_s[-1]
    slack_s = run.seconds * (1 - MIN_STEPS / len(run.step_ends_s))
    earliest_s, latest_s = first_s - slack_s, last_s - run.seconds + slack_s
    if latest_s < earliest_s:
        raise CalibrationError(
            f"the log lasts {last_s - first_s:.0f} s and the run {run.seconds:.0f} s. Log all of it."
        )
    expected_s = None if log.epoch_s is None or not trust_clock else run.started_epoch_s - log.epoch_s
    if expected_s is not None:
        earliest_s, latest_s = (
            max(earliest_s, expected_s - MAX_CLOCK_OFFSET_S),
            min(latest_s, expected_s + MAX_CLOCK_OFFSET_S),
        )
        if latest_s < earliest_s:
            raise CalibrationError(
                f"the log does not overlap the run: it goes from {_moment(run.started_epoch_s - expected_s + first_s)} "
                f"for {last_s - first_s:.0f} s, and the run from {_moment(run.started_epoch_s)} for "
                f"{run.seconds:.0f} s. If it is the right log, and a clock or a time zone is wrong, add --ignore-clock."
            )
    if latest_s - earliest_s > MAX_SEARCHED_S:
        raise CalibrationError(f"at most {MAX_SEARCHED_S // 3600} hours of a log are searched. Cut it down to the run.")
    signals = {domain.name: _series(run, domain.name) for domain in domains}
    start_s = _find_start(signals, run.seconds, series, earliest_s, latest_s)
    start_s, lag_s = _refine(signals, run.seconds, series, start_s, same_clock=False)
    offset_s = None if log.epoch_s is None else round(log.epoch_s + start_s - run.started_epoch_s, 2)
    profile = _fit(run, domains, series, start_s, lag_s, "the meter")
    return profile.model_copy(update={"clock_offset_s": offset_s})


def fit_to_sensor(run: CalibrationRun, name: str) -> EnergyProfile:
    """The profile does without the reference's whole chip, so that it lasts when that is gone."""
    reference = check_reference(run.domains, name)
    domains = _signals(run, [domain for domain in run.domains if domain.source != reference.source])
    signals, series = {domain.name: _series(run, domain.name) for domain in domains}, _series(run, name)
    _, lag_s = _refine(signals, run.seconds, series, 0, same_clock=True)
    return _fit(run, domains, series, 0, lag_s, name).model_copy(update={"boundary": reference.boundary})


def check_reference(domains: Sequence[PowerDomain], name: str) -> PowerDomain:
    wide = {domain.name: domain for domain in domains if domain.boundary in ("board", "module", "package")}
    if name not in wide:
        offered = ", ".join(wide) or "this machine has none, so use --meter"
        raise CalibrationError(f"--reference: {name!r} is no sensor of the whole device. Those are: {offered}.")
    return wide[name]


def _signals(run: CalibrationRun, domains: Sequence[PowerDomain]) -> list[PowerDomain]:
    whole = [domain for domain in domains if np.mean([value is not None for value in run.watts[domain.name]]) > 0.9]
    if CPU_LOAD not in whole:
        raise CalibrationError("the run lacks the CPU's load, from /proc/stat. Record it again.")
    metered = widest(whole)
    return [*(metered.parts if metered else ()), CPU_LOAD]


def _series(run: CalibrationRun, name: str) -> Series:
    watts = np.array(run.watts[name], np.float64)
    return Series(TICK_S * np.arange(len(watts) + 1.0), TICK_S * watts)


def _fit(
    run: CalibrationRun, domains: Sequence[PowerDomain], reference: Series, start_s: float, lag_s: float, name: str
) -> EnergyProfile:
    edges_s = np.array([0, *run.step_ends_s])
    starts_s, ends_s = edges_s[:-1] + _EDGE * np.diff(edges_s), edges_s[1:] - _EDGE * np.diff(edges_s)
    values = _signal_means({domain.name: _series(run, domain.name) for domain in domains}, starts_s, ends_s, lag_s)
    watts = reference.mean_watts(starts_s + start_s, ends_s + start_s)
    known = ~np.isnan(watts) & ~np.isnan(values).any(axis=1)
    if known.sum() < MIN_STEPS:
        raise CalibrationError(
            f"{name} and the sensors cover only {known.sum()} of the run's {len(known)} steps, and {MIN_STEPS} are "
            "needed. Log the whole run, without gaps."
        )
    values, watts = values[known], watts[known]
    curved, weights, misses = _best_model(values, watts, _warming(edges_s, known, values, watts))
    error, explained = _rms(misses) / max(watts.mean(), 1e-9), 1 - _rms(misses) ** 2 / max(watts.var(), 1e-12)
    if watts.min() <= 0 or watts.std() < 0.01 * watts.mean():
        raise CalibrationError(
            f"the fit is poor: {name} does not follow the workload ({watts.min():.3g} to {watts.max():.3g} W). "
            "Check that it measures this device, and that other programs leave the CPU free."
        )
    if explained < MIN_EXPLAINED:
        raise CalibrationError(
            f"the fit is poor: {name} does not follow the workload (the signals explain {max(explained, 0):.0%}). "
            "Check that it is of this run and this device alone, and that it reads at least every two seconds."
        )
    if error > MAX_HELD_OUT_ERROR:
        raise CalibrationError(
            f"the fit is poor: its held-out error is {error:.1%}, over the limit of {MAX_HELD_OUT_ERROR:.0%}. "
            "Something that no signal shows draws power. Stop other programs and motors, or record for more --seconds."
        )
    squares = dict(zip(curved, weights[1 + len(domains) :], strict=True))
    return EnergyProfile(
        format_version=FORMAT_VERSION,
        device=run.device,
        power_mode=run.power_mode,
        boundary="wall",
        reference=name,
        constant_w=weights[0],
        signals=[
            Signal(
                name=domain.name,
                boundary=domain.boundary,
                lowest=values[:, index].min(),
                highest=values[:, index].max(),
                linear=weights[1 + index],
                quadratic=squares.get(index, 0),
            )
            for index, domain in enumerate(domains)
        ],
        lag_s=lag_s,
        clock_offset_s=None,
        held_out_error=error,
        interval_w=float(np.quantile(np.abs(misses), 0.95, method="higher")),
    )


def _best_model(
    values: Float64Array, watts: Float64Array, warming: Float64Array
) -> tuple[tuple[int, ...], Float64Array, Float64Array]:
    """Which signals get a square term; the weights; and each step's error when it is left out of the fit.

    A step is too short for a fan to follow it, so the signals alone would give the slopes of a cold machine. `warming`
    takes that up during the fit, and is then dropped: under a steady load it is zero.
    """
    fits = []
    for count in range(3):
        for curved in itertools.combinations(range(values.shape[1]), count):
            design = np.column_stack([np.ones(len(watts)), values, values[:, curved] ** 2, warming])
            held_out = np.array([_solve(design[rest], watts[rest]) for rest in ~np.eye(len(watts), dtype=bool)])
            terms = design * held_out
            score = _rms(terms.sum(axis=1) - watts) / _WORTH_A_CURVE**count
            fits.append((score, curved, _solve(design, watts)[:-1], terms[:, :-1].sum(axis=1) - watts))
    return min(fits, key=lambda fit: fit[0])[1:]


def _warming(edges_s: Float64Array, known: np.ndarray, values: Float64Array, watts: Float64Array) -> Float64Array:
    """For each known step: how far the machine's heat still lags behind its load, by a straight-line fit's watts."""
    design = np.column_stack([np.ones(len(watts)), values])
    loads_w = np.interp(np.arange(len(known)), np.flatnonzero(known), design @ _solve(design, watts))
    heat_w, lags_w = loads_w.min(), []
    for load_w, seconds in zip(loads_w, np.diff(edges_s), strict=True):
        lags_w.append((heat_w - load_w) * np.exp(-seconds / 2 / _WARMING_S))
        heat_w = load_w + (heat_w - load_w) * np.exp(-seconds / _WARMING_S)
    return np.asarray(np.array(lags_w)[known])


def _solve(design: Float64Array, watts: Float64Array) -> Float64Array:
    """A signal that hardly moved gets no weight, where plain least squares would give it any."""
    terms = design[:, 1:]
    mean, size = terms.mean(axis=0), np.maximum(np.abs(terms).max(axis=0), 1e-9)
    weights = np.linalg.lstsq((terms - mean) / size, watts - watts.mean(), rcond=1e-3)[0] / size
    return np.array([watts.mean() - mean @ weights, *weights])


def _rms(values: Float64Array) -> float:
    return float(np.sqrt(np.mean(np.square(values))))


def _moment(epoch_s: float) -> str:
    return datetime.fromtimestamp(epoch_s, timezone.utc).strftime("%Y-%m-%d %H:%M:%S UTC")


def _signal_means(
    signals: Mapping[str, Series], starts_s: Float64Array, ends_s: Float64Array, lag_s: float
) -> Float64Array:
    """A column for each signal. The CPU's load is never late, which is what tells a lag from a clock's offset."""
    lags_s = {name: 0 if name == CPU_LOAD.name else lag_s for name in signals}
    return np.column_stack([signals[name].mean_watts(starts_s + lag, ends_s + lag) for name, lag in lags_s.items()])


def _find_start(
    signals: Mapping[str, Series], seconds: float, reference: Series, earliest_s: float, latest_s: float
) -> float:
    """The time on the reference's clock, within the bounds, at which the signals explain it best."""
    ticks_s = np.arange(0, seconds - _COARSE_S, _COARSE_S)
    columns = _centred(_signal_means(signals, ticks_s, ticks_s + _COARSE_S, 0))
    directions, sizes, _ = np.linalg.svd(columns, full_matrices=False)
    grid_s = earliest_s + _COARSE_S * np.arange(int((latest_s - earliest_s) / _COARSE_S) + len(ticks_s))
    watts = _centred(reference.mean_watts(grid_s, grid_s + _COARSE_S))

    def sliding(values: Float64Array, kernel: Float64Array) -> Float64Array:
        return np.correlate(values, kernel, "valid")

    ones = np.ones(len(ticks_s))
    explained = sum(
        (sliding(watts, row) ** 2 for row in directions.T[sizes > 1e-9]), np.zeros(len(watts) - len(ones) + 1)
    )
    variation = sliding(watts**2, ones) - sliding(watts, ones) ** 2 / len(ones)
    return float(grid_s[np.argmax(explained / np.maximum(variation, 1e-9 * variation.max() + 1e-12))])


def _refine(
    signals: Mapping[str, Series], seconds: float, reference: Series, start_s: float, *, same_clock: bool
) -> tuple[float, float]:
    """The start and the lag that leave the least unexplained."""
    blocks_s = np.arange(3, seconds - 3 - _BLOCK_S, _BLOCK_S / 2)
    starts_s = start_s + (np.zeros(1) if same_clock else np.arange(-3, 3, _FINE_S))
    shifted_s = blocks_s[:, None] + starts_s
    watts = _centred(reference.mean_watts(shifted_s, shifted_s + _BLOCK_S))
    best = (np.inf, start_s, 0.0)
    for lag_s in _LAGS_S if signals.keys() - {CPU_LOAD.name} else [0.0]:
        columns = _centred(_signal_means(signals, blocks_s, blocks_s + _BLOCK_S, lag_s))
        left = np.square(watts - columns @ np.linalg.lstsq(columns, watts, rcond=None)[0]).sum(axis=0)
        shares = left / np.maximum(np.square(watts).sum(axis=0), 1e-12)
        # Where a sensor sees nearly all, lag and offset trade against each other. The smaller lag is the likelier.
        best = min(best, (shares.min() * (1 + 0.02 * abs(lag_s)), float(starts_s[shares.argmin()]), float(lag_s)))
    return best[1], round(best[2], 3)


def _centred(values: Float64Array) -> Float64Array:
    """A gap becomes the mean, where it pulls a fit nowhere."""
    known = ~np.isnan(values)
    mean = np.nansum(values, axis=0) / np.maximum(known.sum(axis=0), 1)
    return np.where(known, values - mean, 0.0)
