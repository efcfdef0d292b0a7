"""The last stop before the robot: ranges, step limits, the hold, and the ramp out of it."""

import numpy as np

from taktd.robots.control.binding import Binding

Extent = tuple[np.ndarray, np.ndarray]
"""The lowest and the highest that each joint may be."""


class Governor:
    """The limiter that each command passes last.

    Limits apply to the last command given, so they hold across chunk seams without knowing of them.
    """

    def __init__(self, binding: Binding, last: np.ndarray) -> None:
        self._bounds = binding.bounds
        self._is_velocity, self._is_gripper = binding.joints.is_velocity, binding.joints.is_gripper
        self._has_velocity = bool(self._is_velocity.any())
        self._max_step = np.where(self._is_velocity, self._bounds.max_acceleration, self._bounds.max_speed) / binding.hz
        self._longest_command_s = binding.longest_command_ticks / binding.hz
        self.last = self._ramp_from = last
        self._ramp_ticks = self._ramped = 0

    @property
    def has_velocity_standing(self) -> bool:
        return bool(self.last[self._is_velocity].any())

    def hold(self) -> np.ndarray:
        """The last position, and zero velocity."""
        self.last = np.where(self._is_velocity, 0.0, self.last)
        return self.last

    def start_from(self, pose: np.ndarray, *, with_grippers: bool = False) -> None:
        """Someone may have moved the arm. A gripper keeps its command, or it would let go of what it squeezes."""
        is_kept = self._is_velocity | (self._is_gripper & (not with_grippers)) | np.isnan(pose)
        self.last = np.where(is_kept, self.last, pose)

    def begin_ramp(self, ticks: int) -> None:
        self._ramp_from, self._ramp_ticks, self._ramped = self.last, ticks, 0

    def move(self, target: np.ndarray, extent: Extent, ticks: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """The command, and which joints a limit held back. Its velocities stand for `ticks` rows."""
        bounds = self._bounds
        if self._ramped < self._ramp_ticks:
            # The mean of the shares that those rows would have had, so that the ramp costs the same travel.
            share = sum(min((self._ramped + tick) / self._ramp_ticks, 1) for tick in range(1, ticks + 1)) / ticks
            self._ramped += ticks
            target = np.where(self._is_gripper, target, self._ramp_from + share * (target - self._ramp_from))
        # Where limits conflict, the safer one comes last: a position never jumps, and a velocity always stops.
        last = self.last
        self.last = _clip(_clip(target, bounds.low, bounds.high), last - self._max_step, last + self._max_step)
        if self._has_velocity:
            change = ticks * self._max_step
            self._set_velocities(_clip(target, last - change, last + change), extent)
        return self.last, self.last != target

    def repeat(self, extent: Extent) -> np.ndarray:
        """The last command again. Its velocities stand anew, from nearer to the end of the range."""
        if self._has_velocity:
            self._set_velocities(self.last, extent)
        return self.last

    def _set_velocities(self, wanted: np.ndarray, extent: Extent) -> None:
        """None may carry a joint out of its range before the next step, however late. fmax skips unknown poses."""
        bounds = self._bounds
        slowest = np.fmax(np.minimum((bounds.low - extent[0]) / self._longest_command_s, 0), -bounds.max_speed)
        fastest = np.fmin(np.maximum((bounds.high - extent[1]) / self._longest_command_s, 0), bounds.max_speed)
        self.last = np.where(self._is_velocity, _clip(wanted, slowest, fastest), self.last)


def _clip(values: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """np.clip costs several times as much on arrays this small."""
    clipped: np.ndarray = np.minimum(np.maximum(values, low), high)
    return clipped
