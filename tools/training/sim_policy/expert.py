"""A scripted demonstrator. It reads the simulator's true state, which the policy never sees."""

import numpy as np

from taktd.robots.sim.scenes import FaucetScene, PuckScene, Scene, SimVector
from taktd.robots.sim.tasks import SimTask

TOP_SPEED_M_S = 0.6
_GAIN_PER_S = 12.0
_SMOOTHING = 0.25
_FINGERTIPS_M = 0.045


def expert_action(scene: Scene, task: SimTask, previous: SimVector) -> SimVector:
    """Steers the hand's target towards a waypoint, with the velocity smoothed from the previous action's."""
    waypoint, opening = _turn(scene, task) if isinstance(scene, FaucetScene) else _carry(scene, task)
    velocity = _GAIN_PER_S * (waypoint - scene.data.mocap_pos[0])
    velocity *= TOP_SPEED_M_S / max(np.linalg.norm(velocity), TOP_SPEED_M_S)
    return np.append(previous[:3] + _SMOOTHING * (velocity - previous[:3]), opening)


def _ramp(value: float, low: float, high: float) -> float:
    return float(np.clip((value - low) / (high - low), 0, 1))


def _turn(scene: FaucetScene, task: SimTask) -> tuple[SimVector, float]:
    """Come down beside the handle, then sweep around the pivot."""
    side = 1 if task.name == "faucet-open" else -1
    offset = scene.hand - scene.object
    radius_m = 0.13
    lead_rad = side * (np.arctan2(offset[0], -offset[1]) - scene.angle_rad)
    misplaced_m = max(
        abs(np.hypot(*offset[:2]) - radius_m) - 0.015, radius_m * (lead_rad + 0.25), radius_m * (-0.65 - lead_rad)
    )
    is_down = offset[2] < _FINGERTIPS_M + 0.01
    pushing = is_down and lead_rad < -0.05 and misplaced_m < 0.035
    angle_rad = scene.angle_rad + side * (0.35 if pushing else -0.5)
    height_m = 0.025 + (0 if pushing else 0.085 * _ramp(misplaced_m, 0.005, 0.03))
    waypoint = scene.object + np.array([radius_m * np.sin(angle_rad), -radius_m * np.cos(angle_rad), height_m])
    if lead_rad >= -0.05 and offset[2] < _FINGERTIPS_M + 0.025:
        waypoint[:2] = scene.hand[:2]  # On the wrong side: rise before crossing the handle.
    return waypoint, 0.0


def _carry(scene: PuckScene, task: SimTask) -> tuple[SimVector, float]:
    """Come down a funnel over the puck, grip it, and take it to the marker."""
    offset = scene.hand - scene.object
    miss_m = np.hypot(*offset[:2])
    between_fingers = miss_m < 0.025 and offset[2] < _FINGERTIPS_M + 0.008
    if between_fingers and 0.3 < scene.opening < 0.6:
        return scene.goal(task) + offset, 0.0
    closed_on_nothing = scene.opening < 0.7 and not between_fingers
    height_m = 0.03 + 0.08 * max(_ramp(miss_m, 0.012, 0.05), 0.6 * closed_on_nothing)
    return scene.object + np.array([-0.005, 0, height_m]), float(not between_fingers or scene.opening <= 0.3)
