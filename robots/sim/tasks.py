"""What the simulated robot is, and what it can be asked to do."""

from dataclasses import dataclass
from typing import Literal

HZ = 80
CAMERA = "observation.images.front"
STATE = "observation.state"
FRAME_PX = 96
JOINTS = ("x", "y", "z", "gripper")
"""The action: the hand's velocity in m/s, and the gripper's opening from 0 (closed) to 1."""
STATE_NAMES = (*JOINTS, "x_velocity", "y_velocity", "z_velocity")
EPISODE_TICKS = 2 * HZ
LABELS = ("background", "gripper", "faucet", "puck", "marker")
"""What a pixel of the camera can show."""


@dataclass(frozen=True)
class SimTask:
    """One thing that the simulated robot can be asked to do."""

    name: str
    instruction: str
    scene: Literal["faucet", "puck"]


# The two tasks of a scene look exactly alike, so only the instruction tells them apart.
TASKS = (
    SimTask("faucet-open", "open the faucet", "faucet"),
    SimTask("faucet-close", "close the faucet", "faucet"),
    SimTask("push", "push the puck to the green marker", "puck"),
    SimTask("pick-place", "lift the puck to the blue marker", "puck"),
)


def twin_of(task: SimTask) -> SimTask:
    """The other task of the same scene."""
    return next(other for other in TASKS if other.scene == task.scene and other != task)
