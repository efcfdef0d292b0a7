"""The slow path back to the starting pose, as one command for each tick. It keeps no clock and does no I/O."""

import math
from collections.abc import Iterator, Mapping

from taktd.robots import Joint

Pose = dict[str, float]

# At its fastest, a joint moves at this share of its speed limit, and would cross its range in this time.
_SPEED_SHARE, _CROSSING_S = 0.5, 4.0
_SHORTEST_S, _WITHOUT_LIMITS_S = 1.0, 3.0
# Of the easing curve: its top speed over its mean speed.
_PEAK = 1.5
_ARRIVAL_SHARE = 0.05
_LONGEST_IF_NEAR_S, _LONGEST_S = 30.0, 3600.0


class ReturnPath:
    """A straight line, eased at both ends. Grippers go last, so that nothing is dropped on the way.

    It ends at the start even if that is outside the range: there the arm rested without torque.
    """

    def __init__(self, joints: Mapping[str, Joint], start: Pose, commanded: Pose, measured: Pose, hz: float) -> None:
        """`joints` are those under position control."""
        self._joints, self._start, self._goal, self._hz = joints, start, dict(start), hz
        self._grippers = [name for name, joint in joints.items() if joint.gripper]
        self._arm = [name for name in joints if name not in self._grippers]
        # A gripper keeps its command, or it would let go of what it squeezes.
        self._origin = {name: (commanded if name in self._grippers else measured)[name] for name in joints}
        # One tolerance for all, since a joint with a narrow range sags no less than the others.
        sizes = [abs(size) for name in self._arm for size in (_span(joints[name]), start[name], self._distance(name))]
        self._tolerance = _ARRIVAL_SHARE * max(filter(math.isfinite, sizes), default=0)
        # A joint that barely moved in training has a speed limit at which one count of its encoder takes minutes.
        for name in joints:
            is_near = abs(commanded[name] - start[name]) <= self._tolerance
            if self._seconds(name) > (_LONGEST_IF_NEAR_S if is_near else _LONGEST_S):
                self._origin[name] = self._goal[name] = commanded[name]

    @property
    def duration_s(self) -> float:
        return (self._ticks(self._arm) + self._ticks(self._grippers)) / self._hz

    def arm_poses(self) -> Iterator[Pose]:
        """The arm's commands. There is at least one, as an arm that is back may have been commanded elsewhere."""
        return self._poses(self._origin, self._arm, max(self._ticks(self._arm), 1))

    def gripper_poses(self) -> Iterator[Pose]:
        """The grippers' commands, for when the arm is back."""
        return self._poses(self._goal, self._grippers, self._ticks(self._grippers))

    def astray(self, measured: Pose) -> Pose:
        """The joints that have not arrived, and where they are. A gripper may be kept open by what it holds."""
        return {name: measured[name] for name in self._arm if abs(measured[name] - self._start[name]) > self._tolerance}

    def _poses(self, others: Pose, names: list[str], ticks: int) -> Iterator[Pose]:
        for tick in range(1, ticks + 1):
            share = tick / ticks
            left = 1 - share**2 * (3 - 2 * share)
            yield others | {name: self._goal[name] - left * self._distance(name) for name in names}

    def _distance(self, name: str) -> float:
        return self._goal[name] - self._origin[name]

    def _ticks(self, names: list[str]) -> int:
        return math.ceil(self._hz * max(map(self._seconds, names), default=0))

    def _seconds(self, name: str) -> float:
        joint, distance = self._joints[name], abs(self._distance(name))
        if not distance:
            return 0
        mean_s = max(
            distance / (joint.max_speed or math.inf) / _SPEED_SHARE,
            distance / max(_span(joint), distance) * _CROSSING_S,
        )
        return max(_PEAK * mean_s, _SHORTEST_S) if mean_s else _WITHOUT_LIMITS_S


def _span(joint: Joint) -> float:
    return math.inf if joint.low is None or joint.high is None else joint.high - joint.low
