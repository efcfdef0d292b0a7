"""The last stop before the robot: ranges, step limits, the hold, and the ramp out of it."""

import numpy as np

from taktd.robots.control.binding import Binding


class Governor:
    """Limits apply to the last command given, so they hold across chunk seams without knowing of them."""

    def __init__(self, binding: Binding, start: np.ndarray) -> None:
        """`start` is the pose. Its entries for joints under velocity control are not used."""
        self._hz, self._bounds = binding.hz, binding.bounds
        self._is_velocity, self._is_gripper = binding.joints.is_velocity, binding.joints.is_gripper
        self._has_velocity = bool(self._is_velocity.any())
        self._max_step = np.where(self._is_velocity, self._bounds.max_acceleration, self._bounds.max_speed) / self._hz
        self.last = np.where(self._is_velocity, 0.0, start)
        self._ramp_from = self.last
        self._ramp_ticks = self._ramped = 0

    def hold(self) -> np.ndarray:
        """The last position, and zero velocity."""
        self.last = np.where(self._is_velocity, 0.0, self.last)
        return self.last

    def start_from(self, pose: np.ndarray) -> None:
        """Someone may have moved the arm. A gripper keeps its command, or it would let go of what it squeezes."""
        self.last = np.where(self._is_velocity | self._is_gripper | np.isnan(pose), self.last, pose)

    def begin_ramp(self, ticks: int) -> None:
        self._ramp_from, self._ramp_ticks, self._ramped = self.last, ticks, 0

    def move(self, target: np.ndarray, pose: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The command, and which joints a limit held back."""
        bounds = self._bounds
        if self._ramped < self._ramp_ticks:
            self._ramped += 1
            eased = self._ramp_from + self._ramped / self._ramp_ticks * (target - self._ramp_from)
            target = np.where(self._is_gripper, target, eased)
        # Where limits conflict, the safer one comes last: a position never jumps, and a velocity always stops.
        step_low, step_high = self.last - self._max_step, self.last + self._max_step
        self.last = _clip(_clip(target, bounds.low, bounds.high), step_low, step_high)
        if self._has_velocity:
            # A velocity may not carry a joint out of its range within the tick. fmax and fmin skip unknown poses.
            slowest = np.fmax(np.minimum((bounds.low - pose) * self._hz, 0), -bounds.max_speed)
            fastest = np.fmin(np.maximum((bounds.high - pose) * self._hz, 0), bounds.max_speed)
            np.copyto(self.last, _clip(_clip(target, step_low, step_high), slowest, fastest), where=self._is_velocity)
        return self.last, self.last != target


def _clip(values: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """np.clip costs several times as much on arrays this small."""
    clipped: np.ndarray = np.minimum(np.maximum(values, low), high)
    return clipped
