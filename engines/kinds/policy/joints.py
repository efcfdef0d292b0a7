"""Joint values between the robot's units and the model's."""

import numpy as np

from taktd.engines.arrays import Array, Floats
from taktd.engines.kinds.policy.spec import PolicySpec

# ALOHA's geometry, as LeRobot's adapt_to_pi_aloha has it. LeRobot applies it to normalised values, so we do too.
_MIRRORED = [1, 2, 8, 9]
_GRIPPERS = [6, 13]
_FINGER_RANGE_M = (0.01844, 0.058)
_LINK_M, _HORN_M = 0.036, 0.022
_MODEL_RANGE_RAD = (0.4, 1.5)
_SERVO_RANGE_RAD = (-0.6213, 1.491)

_STILL = 1e-6


def normalize_state(state: Floats, spec: PolicySpec) -> Floats:
    # In float64, because a joint that never moved in training has a scale of 5e-9.
    scaling = spec.state.scaling
    values = (state.astype(np.float64) - scaling.offset) / scaling.scale
    if scaling.mode not in ("IDENTITY", "MEAN_STD"):  # A hair below -1 would be another of π0.5's tokens.
        values[state == np.subtract(scaling.offset, scaling.scale).astype(np.float32)] = -1
    if spec.joint_convention == "pi_aloha":
        values[..., _MIRRORED] *= -1
        finger_m = _from_unit(values[..., _GRIPPERS], _FINGER_RANGE_M)
        sine = (_HORN_M**2 + finger_m**2 - _LINK_M**2) / (2 * _HORN_M * finger_m)
        values[..., _GRIPPERS] = _to_unit(np.arcsin(sine.clip(-1, 1)), _MODEL_RANGE_RAD)
    return np.asarray(values, np.float32)


def action_origin(state: Floats, spec: PolicySpec) -> Floats:
    """What the model's actions are measured from: the newest state for some joints, and else zero."""
    if spec.action.added_to_state is None:
        return np.zeros(spec.action.size, np.float32)
    return np.where(spec.action.added_to_state, np.atleast_2d(state)[-1, : spec.action.size], np.float32(0))


def unnormalize_actions(actions: Floats, spec: PolicySpec) -> Floats:
    """From (rows, the model's padded width) to (rows, joints)."""
    values = actions[:, : spec.action.size].astype(np.float64)
    if spec.joint_convention == "pi_aloha":
        values[:, _MIRRORED] *= -1
        values[:, _GRIPPERS] = _to_unit(_from_unit(values[:, _GRIPPERS], _MODEL_RANGE_RAD), _SERVO_RANGE_RAD)
    return np.asarray(values * spec.action.scaling.scale + spec.action.scaling.offset, np.float32)


def normalize_actions(actions: Floats, spec: PolicySpec) -> Floats:
    """The inverse, without the padding. NaN for a joint that never moved in training, whose value says nothing."""
    offset, scale = np.array(spec.action.scaling.offset), np.array(spec.action.scaling.scale)
    values = (actions - offset) / np.where(np.abs(scale) > _STILL * np.maximum(np.abs(offset), 1), scale, np.nan)
    if spec.joint_convention == "pi_aloha":
        values[:, _MIRRORED] *= -1
        values[:, _GRIPPERS] = _to_unit(_from_unit(values[:, _GRIPPERS], _SERVO_RANGE_RAD), _MODEL_RANGE_RAD)
    return np.asarray(values, np.float32)


def _from_unit(values: Array, span: tuple[float, float]) -> Array:
    return span[0] + values * (span[1] - span[0])


def _to_unit(values: Array, span: tuple[float, float]) -> Array:
    return (values - span[0]) / (span[1] - span[0])
