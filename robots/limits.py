"""A robot's joints, in the order in which it reads and writes them, and how far and fast each may go."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real

from taktd.robots.errors import failure
from taktd.robots.wire import shown


@dataclass(frozen=True)
class Joint:
    """One joint of a robot, with how far and how fast it may go.

    In the units of the policy's state. A limit left at None comes from training; `math.inf` means none.
    """

    name: str
    low: float | None = None
    high: float | None = None
    max_speed: float | None = None
    """Units per second. For a joint under position control, this is the step limit."""
    max_acceleration: float | None = None
    """Units per second squared. It is the step limit of a joint under velocity control, and is not used otherwise."""
    gripper: bool | None = None
    """None decides by the name."""
    aliases: Sequence[str] = ()
    """What policies may call it besides `name`."""

    def __post_init__(self) -> None:
        names = [self.name, *self.aliases] if isinstance(self.aliases, list | tuple) else [None]
        if not all(isinstance(name, str) and name for name in names):
            self._refuse(f"expected a name and a list of aliases as text, got aliases {shown(self.aliases)}")
        for field in ("low", "high", "max_speed", "max_acceleration"):
            value = getattr(self, field)
            if value is not None and (isinstance(value, bool) or not isinstance(value, Real) or math.isnan(value)):
                self._refuse(f"{field}: expected a number, got {shown(value)}")
            if value is not None and field.startswith("max_") and value <= 0:
                self._refuse(f"{field}: expected a number above 0, got {value}")
        low, high = -math.inf if self.low is None else self.low, math.inf if self.high is None else self.high
        if low > high or low == math.inf or high == -math.inf:
            self._refuse(f"expected low to be at most high, got {low} and {high}")
        if not isinstance(self.gripper, bool | None):
            self._refuse(f"gripper: expected true or false, got {shown(self.gripper)}")

    def _refuse(self, problem: str) -> None:
        raise failure("invalid_argument", f"joint {shown(self.name)}: {problem}")


@dataclass(frozen=True)
class Limits:
    """A robot's joints with their limits, in the order in which it reads and writes them."""

    joints: Sequence[Joint]
    command_timeout_s: float | None = None
    """After how long the robot ends a velocity by itself; for a simulator, its step. None is never."""

    def __post_init__(self) -> None:
        if self.command_timeout_s is not None:
            check_positive("command_timeout_s", self.command_timeout_s)
        if not self.joints or not all(isinstance(joint, Joint) for joint in self.joints):
            raise failure("invalid_argument", f"limits: expected a list of Joint, got {shown(self.joints)}")
        names = Counter(name for joint in self.joints for name in {*map(bare_name, (joint.name, *joint.aliases))})
        if repeated := [name for name, count in names.items() if count > 1]:
            raise failure("invalid_argument", f"limits: the joint name {shown(repeated[0])} is used twice")

    def index(self, name: str) -> int | None:
        """The place of the joint with that name or alias."""
        wanted = bare_name(name)
        matches = (wanted in map(bare_name, (joint.name, *joint.aliases)) for joint in self.joints)
        return next((index for index, match in enumerate(matches) if match), None)

    def select(self, names: Sequence[str]) -> "Limits":
        """The limits of only these joints, in this order."""
        chosen = []
        for name in names:
            if (index := self.index(name)) is None:
                raise failure("invalid_argument", f"joints: {shown(name)} is not among the limits' {self.listing}")
            chosen.append(self.joints[index])
        return Limits(chosen, self.command_timeout_s)

    @property
    def listing(self) -> str:
        return ", ".join(shown(joint.name) for joint in self.joints)


def check_positive(name: str, value: object, *, at_most: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not (0 < float(value) <= at_most and value < math.inf):
        bound = "" if at_most == math.inf else f" and up to {at_most:g}"
        raise failure("invalid_argument", f"{name}: expected a finite number above 0{bound}, got {shown(value)}")


def bare_name(name: str) -> str:
    """LeRobot's datasets call a joint `elbow.pos` or `elbow.vel`, after how it is controlled."""
    return name[:-4] if name.endswith((".pos", ".vel")) else name
