"""Whether a pose, a profile and a policy can be in the same units. docs/control.md gives the rules."""

import math
from collections.abc import Mapping
from itertools import compress

import numpy as np

from taktd.robots.control.binding import Binding, training_span
from taktd.robots.wire import shown

OPT_OUT = "If the units are right, pass check_units=False."

_TIMES_LIMITS, _TIMES_TRAINING = 2, 5
# Degrees are 57 times radians, and a task may use a quarter of a joint's range.
_OTHER_SCALE = 15
_OUTSIDE_WIDTHS = 0.03
_MOST_RADIANS, _MOST_DEGREES, _ENCODER_TICKS = 7.0, 400.0, 4096
# What a pose that is too small may be in: the least size of figures in the expected unit, the factor and the offset.
_CONVERSIONS = (
    ("radians where degrees are expected", _MOST_RADIANS, math.degrees(1), 0),
    ("metres where millimetres are expected", _MOST_RADIANS, 1000, 0),
    ("degrees where encoder ticks are expected", _MOST_DEGREES, _ENCODER_TICKS / 360, _ENCODER_TICKS / 2),
    ("radians where encoder ticks are expected", _MOST_DEGREES, _ENCODER_TICKS / math.tau, _ENCODER_TICKS / 2),
)
_UNKNOWN = (math.nan, math.nan)


class UnitsCheck:
    """The evidence about a robot's units: each joint's span in training and in the profile, or NaN for none."""

    def __init__(self, binding: Binding, *, state_holds_pose: bool = True) -> None:
        joints, policy = binding.joints, binding.policy
        self._names, self._is_arm, self._space = joints.names, ~joints.is_gripper, policy.space
        statistics = policy.state.statistics if state_holds_pose else {}
        read = np.array([_evidence(statistics, column) for column in joints.state_columns])
        self._actions = np.array([_evidence(policy.action.statistics, column) for column in joints.columns])
        has_state = (joints.state_columns >= 0) & bool(statistics)
        commands_position = ~(joints.is_velocity | joints.is_relative | (has_state & np.isnan(read[:, 0])))
        sent = np.where(commands_position[:, None], self._actions, np.nan)
        self._trained = np.stack([np.fmin(read[:, 0], sent[:, 0]), np.fmax(read[:, 1], sent[:, 1])], axis=1)
        given = np.array([(joint.low, joint.high) for joint in joints.limits.joints], np.float64)
        self._limited = np.where(np.isfinite(given).all(axis=1, keepdims=True), given, np.nan)
        self.mismatch = self._profile_problem()
        """Why the profile and the policy cannot share their units."""

    def pose_problem(self, pose: np.ndarray) -> str | None:
        return self._too_large(pose) or self._too_small(pose)

    def change_from(self, old: "UnitsCheck") -> str | None:
        """Why a new policy cannot be in the old one's units."""
        pairs = [(old._trained, self._trained)] + [(old._actions, self._actions)] * (old._space == self._space)
        for before, after in pairs:
            ratio = _typical(_size(after) / _size(before), self._is_arm)
            if ratio > _OTHER_SCALE or ratio < 1 / _OTHER_SCALE:
                joints = self._listing(self._is_arm & np.isfinite(_size(after) / _size(before)))
                cause = "degrees after radians" if ratio > 1 else "radians after degrees"
                return f"the new model's figures for {joints} are {ratio:.3g} times the old one's: {cause}?"
        return None

    def _profile_problem(self) -> str | None:
        ratios = _size(self._limited) / _size(self._trained)
        compared = self._is_arm & np.isfinite(ratios)
        if not _typical(ratios, compared) > _OTHER_SCALE:
            return None
        trained, (low, high) = _size(self._trained)[compared].max(), self._limited[compared].T
        if trained <= _MOST_RADIANS and 2 * _MOST_RADIANS < _size(self._limited)[compared].max() <= _ENCODER_TICKS:
            cause = "a policy in radians or metres, and limits in degrees or millimetres"
        elif low.min() >= 0 and _MOST_DEGREES < high.max() <= _ENCODER_TICKS:
            cause = "a policy in degrees, and limits in encoder ticks"
        else:
            return None
        problem = (
            f"the limits of {self._listing(compared)} reach {high.max():g}, but training stayed within ±{trained:.3g}"
        )
        return f"{problem}: {cause}? Give the limits, and the robot's state, in the policy's units."

    def _too_large(self, pose: np.ndarray) -> str | None:
        # A joint that stays near its zero says nothing about the scale, so it takes the arm's.
        limited, trained = (
            np.maximum(size, np.fmax(_typical(size, self._is_arm), 0))
            for size in (_size(self._limited), _size(self._trained))
        )
        reach = np.abs(pose)
        beyond_limits = (reach > _TIMES_LIMITS * limited) & ~(reach <= _TIMES_LIMITS * trained)
        beyond_training = reach > np.where(reach <= limited, _OTHER_SCALE, _TIMES_TRAINING) * trained
        if not (wrong := beyond_limits | beyond_training).any():
            return None
        expected = np.where(beyond_limits, limited, trained)[wrong].max()
        cause = "encoder ticks, or millimetres where metres are expected"
        if reach[wrong].max() <= _MOST_DEGREES:
            cause = "degrees or percent where radians or fractions are expected"
        source = "the limits are" if beyond_limits.any() else "training stayed"
        return f"{self._readings(pose, wrong)}, but {source} within ±{expected:.3g}: {cause}?"

    def _too_small(self, pose: np.ndarray) -> str | None:
        """Small figures are also those of an arm near its zero, so a conversion has to explain the whole pose."""
        spans = np.where(np.isnan(self._trained), self._limited, self._trained)
        if not (judged := self._is_arm & np.isfinite(pose) & (spans[:, 1] > spans[:, 0])).any():
            return None
        low, high = spans[judged].T

        def outside_widths(values: np.ndarray) -> np.ndarray:
            return np.asarray(np.maximum(low - values, values - high).clip(min=0) / (high - low))

        outside = outside_widths(pose[judged])
        if outside.max() <= _OUTSIDE_WIDTHS or np.abs(pose[judged]).max() > _size(spans)[judged].max() / 4:
            return None
        for cause, least_size, factor, offset in _CONVERSIONS:
            converted = outside_widths(pose[judged] * factor + offset)
            if _size(spans)[judged].max() > least_size and converted.max() < outside.max() / 2:
                judged[judged] = outside > 0
                expected = ", ".join(f"{low:.3g} to {high:.3g}" for low, high in spans[judged])
                return f"{self._readings(pose, judged)}, against an expected {expected}: {cause}?"
        return None

    def _listing(self, chosen: np.ndarray) -> str:
        return ", ".join(map(shown, compress(self._names, chosen)))

    def _readings(self, pose: np.ndarray, chosen: np.ndarray) -> str:
        pairs = compress(zip(self._names, pose, strict=True), chosen)
        return ", ".join(f"{shown(name)} reads {value:.4g}" for name, value in pairs)


def _evidence(statistics: Mapping[str, list[float]], column: int) -> tuple[float, float]:
    """A joint that never moved shows no scale, and a mean of 0 with a deviation of 1 is a stand-in for statistics."""
    span = training_span(statistics, column)
    if span is None or span[0] >= span[1]:
        return _UNKNOWN
    mean, deviation = (statistics[name][column] if name in statistics else None for name in ("mean", "std"))
    return _UNKNOWN if deviation == 0 or (mean, deviation) == (0, 1) else span


def _size(spans: np.ndarray) -> np.ndarray:
    return np.asarray(np.abs(spans).max(axis=1))


def _typical(values: np.ndarray, chosen: np.ndarray) -> float:
    known = values[chosen & np.isfinite(values)]
    return float(np.median(known)) if len(known) else math.nan
