"""Which of the policy's columns is which of the robot's joints, by name, and how each is controlled."""

import re
from collections import defaultdict

import numpy as np

from taktd.robots.control.limits import Joint, Limits, bare_name
from taktd.robots.control.policy import PolicyFacts
from taktd.robots.errors import failure
from taktd.robots.wire import shown

_GRIPPER_NAME = re.compile("grip|finger|claw|jaw", re.IGNORECASE)


class JointMap:
    """Every array but `state_order` has one entry per joint, in the robot's order."""

    def __init__(self, policy: PolicyFacts, limits: Limits | None) -> None:
        """Without limits, the robot's order is the policy's."""
        if policy.action.names is None and limits is not None:
            raise failure(
                "incompatible_model",
                "the policy's joints have no names, so they cannot be matched to the robot's. "
                "Convert it again with --joints or --dataset.",
            )
        names = policy.action.names or [f"joint {index}" for index in range(policy.action.size)]
        self.limits = limits or Limits([Joint(name) for name in names])
        self.names = tuple(joint.name for joint in self.limits.joints)
        self.columns = _action_columns(names, self.limits)
        """Where each joint is in the policy's action."""
        self.state_columns, self.state_order = _state_layout(policy, self.limits, self.columns)
        """Where each joint's position is in the policy's state, or -1. And: state[state_order] is the policy's."""

        in_policy = [names[column] for column in self.columns]
        self.is_gripper = np.array(
            [
                bool(_GRIPPER_NAME.search(f"{joint.name} {name}")) if joint.gripper is None else joint.gripper
                for joint, name in zip(self.limits.joints, in_policy, strict=True)
            ]
        )
        # A mobile base has .vel joints beside its arm's .pos ones, and they too must stop in a hold.
        says_velocity, says_position = (
            np.array([name.endswith(end) for name in in_policy]) for end in (".vel", ".pos")
        )
        self.is_velocity = says_velocity | ((policy.space == "velocity") & ~self.is_gripper & ~says_position)
        self.is_relative = (policy.space == "relative") & ~self.is_gripper & ~self.is_velocity
        if policy.space == "velocity" and not self.is_velocity.any():
            raise failure("incompatible_model", "the action space is velocity, but no joint's name allows it")


def _action_columns(names: list[str], limits: Limits) -> np.ndarray:
    indices = [limits.index(name) for name in names]
    if None in indices:
        raise failure(
            "incompatible_model",
            f"the policy moves the joint {shown(names[indices.index(None)])}, but the robot has only "
            f"{limits.listing}. Add that name to the right joint's aliases, or use another profile.",
        )
    for index, joint in enumerate(limits.joints):
        if (count := indices.count(index)) != 1:
            raise failure(
                "incompatible_model",
                f"the robot's joint {shown(joint.name)} is {count} times among the policy's "
                f"{', '.join(map(shown, names))}. Name the joints that it should drive with joints=.",
            )
    return np.argsort(np.array(indices))


def _state_layout(policy: PolicyFacts, limits: Limits, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The robot lists its joints in its own order, in the places where the policy's state has joints."""
    state = policy.state
    by_quantity: defaultdict[str, dict[int, int]] = defaultdict(dict)
    if state.names is None and state.size == len(columns):
        by_quantity[""] = dict(enumerate(columns.tolist()))  # LeRobot's convention: the state mirrors the action.
    for column, name in enumerate(state.names or ()):
        if (joint := limits.index(name)) is not None:
            by_quantity[".vel" if name == f"{bare_name(name)}.vel" else ""].setdefault(joint, column)
    order = np.arange(state.size)
    for column_of in by_quantity.values():
        order[[column_of[joint] for joint in sorted(column_of)]] = sorted(column_of.values())
    return np.array([by_quantity[""].get(joint, -1) for joint in range(len(columns))]), order
