"""A LeRobot robot under a Controller. LeRobot itself, which is optional, is imported only to make one."""

import importlib
import math
import pkgutil
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import make_dataclass
from typing import Any, Protocol

import numpy as np

from taktd.robots.control.supervisor import Command
from taktd.robots.errors import failure
from taktd.robots.limits import bare_name
from taktd.robots.observations import made_up_observation
from taktd.robots.wire import shown

_IMAGES = "observation.images."


class LeRobotRobot(Protocol):
    """The part of lerobot.robots.Robot that taktd uses."""

    @property
    def observation_features(self) -> Mapping[str, Any]: ...

    @property
    def action_features(self) -> Mapping[str, Any]: ...

    @property
    def is_calibrated(self) -> bool: ...

    @property
    def is_connected(self) -> bool: ...

    def connect(self, calibrate: bool = True) -> None: ...

    def get_observation(self) -> Mapping[str, Any]: ...

    def send_action(self, action: dict[str, float]) -> object: ...

    def disconnect(self) -> None: ...


def make_robot(arguments: Sequence[str]) -> LeRobotRobot:
    """A robot from the `--robot.…` flags that LeRobot's own commands take. It is not connected."""
    try:
        draccus, robots = importlib.import_module("draccus"), importlib.import_module("lerobot.robots")
        # A type of robot or camera is known once its module has been imported.
        for package in (robots, importlib.import_module("lerobot.cameras")):
            for module in (module for module in pkgutil.iter_modules(package.__path__) if module.ispkg):
                with suppress(ImportError):
                    importlib.import_module(f"{package.__name__}.{module.name}")
        importlib.import_module("lerobot.utils.import_utils").register_third_party_plugins()
    except ImportError as cause:
        fix = f"It needs Python 3.12 or later, and: {sys.executable} -m pip install 'taktd[lerobot]'"
        raise failure("invalid_argument", f"cannot import LeRobot ({cause}). {fix}") from cause
    try:
        flags = draccus.parse(
            make_dataclass("Flags", [("robot", robots.RobotConfig)]), args=list(arguments), exit_on_error=False
        )
        robot: LeRobotRobot = robots.make_robot_from_config(flags.robot)
    except Exception as cause:  # Each robot's constructor has errors of its own.
        raise failure("invalid_argument", f"LeRobot cannot make that robot: {cause.__cause__ or cause}") from cause
    return robot


def arms_of(robot: LeRobotRobot) -> list[Any]:
    """The parts that each have a bus, cameras and settings: the robot itself, or its two arms."""
    arms = [getattr(robot, side, None) for side in ("left_arm", "right_arm")]
    return arms if all(hasattr(arm, "get_observation") for arm in arms) else [robot]


class Wiring:
    """A mapping between a LeRobot robot's features and a policy's inputs and actions.

    Making one raises if they do not fit, before anything is connected.
    """

    def __init__(self, robot: LeRobotRobot, description: Mapping[str, Any], task: str | None) -> None:
        if (kind := description.get("kind", "policy")) != "policy":
            raise failure("incompatible_model", f"{shown(description['name'])} is a {kind} model, not a policy")
        features, inputs = robot.observation_features, description["inputs"]
        self.joints = list(robot.action_features)
        self._numbers = [name for name, kind in features.items() if not isinstance(kind, tuple)]
        self._cameras = [name for name, kind in features.items() if isinstance(kind, tuple)]
        self._inputs, self._task = inputs, task
        self._shapes = {_IMAGES + name: features[name] for name in self._cameras}
        self._fixed = {entry["name"]: task for entry in inputs if entry["type"] == "text"}
        if self._fixed and task is None:
            raise failure("invalid_argument", "this policy reads an instruction. Give it with --task.")
        offered = set(self._shapes)
        for entry in inputs:
            if (
                entry["type"] == "image"
                and entry["required"]
                and offered.isdisjoint([entry["name"], *entry["aliases"]])
            ):
                problem = f"the policy needs the camera {shown(entry['name'].removeprefix(_IMAGES))}"
                raise failure("incompatible_model", f"{problem}, and --robot.cameras has {shown(self._cameras)}")
        state = next((entry for entry in inputs if entry["type"] == "vector"), None)
        self._state_name = state["name"] if state else None
        if state:
            self._check_state(state["shape"][0], state["joints"], description["outputs"][0]["joints"] or ())
        elif unmeasured := [name for name in self.joints if not (name.endswith(".pos") and name in self._numbers)]:
            problem = f"the policy reads no state, and the robot measures no position for {shown(unmeasured)}"
            raise failure("incompatible_model", f"{problem}. Drive this robot with a Controller of your own.")

    def check_kinds(self, velocity_joints: Sequence[str]) -> None:
        """A rate's hold would send a position to zero, and a position's hold would keep a wheel turning."""
        for name in self.joints:
            if not name.endswith((".pos", ".vel")):
                problem = f"cannot tell what holds {shown(name)} still: its name ends in neither .pos nor .vel"
                raise failure("incompatible_model", f"{problem}. Drive this robot with a Controller of your own.")
            if name.endswith(".vel") != (name in velocity_joints):
                gives = "a velocity" if name in velocity_joints else "a position"
                raise failure("incompatible_model", f"the policy gives {gives} for the robot's {shown(name)}")

    def observation(self, reading: Mapping[str, Any]) -> dict[str, object]:
        frames = {_IMAGES + name: reading.get(name) for name in self._cameras}
        state = np.array([reading.get(name, np.nan) for name in self._numbers], np.float64)
        return {**frames, **self._fixed, **({self._state_name: state} if self._state_name else {})}

    def pose_beside_state(self, measured: Mapping[str, float] | None) -> list[float] | None:
        """The Controller's `pose`, which only a policy without a state needs."""
        return None if self._state_name else [(measured or {}).get(name, math.nan) for name in self.joints]

    def made_up_observation(self) -> Mapping[str, object]:
        """An observation with frames of the sizes that the robot declares, for the daemon to accept or refuse."""
        inputs = [entry for entry in self._inputs if entry["type"] != "image"]
        for entry in self._inputs:
            for name in self._shapes.keys() & {entry["name"], *entry["aliases"]}:
                shape = self._shapes[name]
                is_known = len(shape) == 3 and None not in shape
                inputs.append(entry | {"name": name, "required": True, "shape": shape if is_known else entry["shape"]})
        return made_up_observation(inputs, self._task or "")

    def measured(self, reading: Mapping[str, Any]) -> dict[str, float]:
        """The robot's finite readings, without the frames."""
        numbers = np.array([reading.get(name, np.nan) for name in self._numbers], np.float64).tolist()
        return {name: value for name, value in zip(self._numbers, numbers, strict=True) if math.isfinite(value)}

    def pose(self, reading: Mapping[str, Any]) -> dict[str, float]:
        """The joints under position control, by their actions' names. Raises if one is not measured."""
        measured, pose = self.measured(reading), {}
        for index, joint in enumerate(self.joints):
            if joint.endswith(".pos"):
                # A state that does not name the joint mirrors the action, as the Controller also takes it to.
                names = [name for name in (joint, bare_name(joint)) if name in self._numbers]
                name = next(iter(names or self._numbers[index:]), joint)
                if name not in measured:
                    problem = f"expected a finite number for {shown(name)}, got {shown(reading.get(name))}"
                    raise failure("invalid_observation", problem)
                pose[joint] = measured[name]
        return pose

    def action(self, command: Command) -> dict[str, float]:
        return dict(zip(self.joints, command.action.tolist(), strict=True))

    def _check_state(self, size: int, names: Sequence[str] | None, driven: Sequence[str]) -> None:
        """The Controller orders the joints, if the robot reads them as it drives them. The rest must be in place."""
        own = [bare_name(name) for name in self.joints]
        read = [name for name in self._numbers if name in self.joints]
        is_in_place = len(self._numbers) == size and read == [name for name in self.joints if name in read]
        for theirs, ours in zip(names or (), self._numbers, strict=False):
            is_joint = bare_name(theirs) in map(bare_name, driven)
            is_in_place &= (
                (bare_name(ours) in own and theirs.endswith(".vel") == ours.endswith(".vel"))
                if is_joint
                else theirs == ours
            )
        if not is_in_place:
            expected = shown(list(names)) if names else f"{size} values"
            raise failure(
                "incompatible_model", f"the policy's state is {expected}, and the robot's is {shown(self._numbers)}"
            )
