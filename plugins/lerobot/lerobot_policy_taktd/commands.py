"""What `lerobot-eval` and `lerobot-rollout` were asked to do, and whether the served policy fits that.

LeRobot 0.6 tells a policy without a checkpoint nothing of the command's --rename_map or of its robot. It also builds
the state in the robot's order of joints, and its sync engine ignores `action_feature_names`. So the plugin finds the
command's configuration itself, and matches the joints by name.
"""

import inspect
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lerobot_policy_taktd.configuration_taktd import TaktdConfig
from lerobot_policy_taktd.served import ServedPolicy
from taktd.robots.errors import failure
from taktd.robots.limits import bare_name
from taktd.robots.observations import made_up_observation

_log = logging.getLogger("taktd.lerobot")
_JOINT_ENDINGS = (".pos", ".vel")
"""`lerobot-rollout` leaves out a robot's other numbers."""


@dataclass(frozen=True)
class JointOrder:
    """For each column of the policy's state and action, the robot's column. None stands for the same order."""

    state: list[int] | None = None
    action: list[int] | None = None


def running_command(config: TaktdConfig) -> Any:
    """The configuration of the LeRobot command that is making this policy, or None if a user's own code is."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if getattr(command := frame.f_locals.get("cfg"), "policy", None) is config:
            return command
    return None


def check_environment(command: Any, config: TaktdConfig, served: ServedPolicy) -> None:
    """The observation is checked when the first one comes, since an environment's own steps may change it."""
    if config.action_feature and (size := config.action_feature.shape[0]) != served.joint_count:
        problem = f"the policy {served.name!r} gives actions of {served.joint_count} values"
        raise failure("incompatible_model", f"{problem}, and the environment takes {size}. Serve one trained for it.")
    if getattr(getattr(command, "env", None), "max_parallel_tasks", 1) > 1:
        problem = "--env.max_parallel_tasks would have its threads play each other's chunks"
        raise failure("invalid_argument", f"{problem}. Use --eval.batch_size for several environments at once.")


def fit_robot(command: Any, config: TaktdConfig, served: ServedPolicy) -> JointOrder:
    """Raises unless the policy fits the rollout's robot, which is not yet connected."""
    from lerobot.robots import make_robot_from_config  # Late: a simulation needs none of the drivers.

    if command.inference.type == "rtc" and (served.history or 1) > 1:
        problem = f"the policy reads the last {served.history} ticks, and LeRobot's RTC shows it only one"
        raise failure("incompatible_model", f"{problem}. Use --inference.type=sync, or `taktd run --mode rtc`.")
    if "text" in served.types.values() and not command.task:
        raise failure("invalid_argument", "this policy reads an instruction. Give it with --task.")
    if (trained_hz := served.action["fps"]) and trained_hz != command.fps:
        _log.warning(
            "the policy was trained at %g Hz, and --fps is %g: it moves at another speed.", trained_hz, command.fps
        )

    robot = make_robot_from_config(command.robot)
    features = robot.observation_features
    _check_cameras({name: shape for name, shape in features.items() if isinstance(shape, tuple)}, config, served)
    read = [name for name, kind in features.items() if kind is float and name.endswith(_JOINT_ENDINGS)]
    driven = [name for name in robot.action_features if name.endswith(_JOINT_ENDINGS)]
    action_names = served.action["joints"] if config.match_joints else None
    action = _columns("action", action_names, served.joint_count, driven)
    if served.state is None:
        return JointOrder(None, action)
    size = served.state["shape"][0]
    # LeRobot's convention: a state without names mirrors the action.
    state_names = served.state["joints"] or (action_names if size == served.joint_count else None)
    return JointOrder(_columns("state", state_names if config.match_joints else None, size, read), action)


def _check_cameras(shapes: Mapping[str, tuple[int | None, ...]], config: TaktdConfig, served: ServedPolicy) -> None:
    """The daemon judges the frames' sizes, on a made-up observation."""
    keys = {f"observation.images.{name}": shape for name, shape in shapes.items()}
    offered = {config.rename_map.get(key, key): shape for key, shape in keys.items()}
    served.check_names([*offered, "observation.state", "task"])
    inputs = [entry for entry in served.inputs if entry["type"] != "image"]
    for name, shape in offered.items():
        if name in served.types:
            if None in shape:  # Known only once it is connected.
                return
            inputs.append({"name": name, "type": "image", "required": True, "shape": shape, "history": served.history})
    served.predict(made_up_observation(inputs))


def _columns(what: str, names: Sequence[str] | None, size: int, robot_names: Sequence[str]) -> list[int] | None:
    if len(robot_names) != size:
        problem = f"the policy's {what} has {size} values, and the robot's has {len(robot_names)}: {list(robot_names)}"
        raise failure("incompatible_model", f"{problem}. Serve a policy that was trained for this robot.")
    if names is None:
        _log.warning("the policy's %s is taken in the robot's order of joints: %s", what, list(robot_names))
        return None
    # A name without .pos or .vel matches either, but a position never matches a velocity.
    matches = np.array([[name in (ours, bare_name(ours)) for ours in robot_names] for name in names])
    if not ((matches.sum(0) == 1).all() and (matches.sum(1) == 1).all()):
        problem = f"the policy's {what} is {list(names)}, and the robot's is {list(robot_names)}"
        fix = "If they are the same joints in the same order, add --policy.match_joints=false."
        raise failure("incompatible_model", f"{problem}. {fix}")
    return [int(column) for column in matches.argmax(1)]
