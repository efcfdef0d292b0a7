"""Matching a policy to a robot."""

import numpy as np
import pytest

from support.control import INF, Rig, constant, facts, free
from taktd.robots import Joint, Limits, RequestError
from taktd.robots.control.action_queue import MODES
from taktd.robots.control.binding import Binding, JointVector
from taktd.robots.profiles import load_limits

MODEL, ROBOT = ["pan", "lift", "grip"], ["grip", "pan", "lift"]


@pytest.mark.parametrize("mode", MODES)
def test_f2_every_mode_sends_the_robots_order(mode):
    rig = Rig(constant(1, 2, 3), mode, policy=facts(MODEL), limits=free(*ROBOT))
    assert {tuple(command.action) for command in rig.run(60) if not command.holding} == {(3, 1, 2)}
    prefixes = [request.prefix for request in rig.requests if request.prefix is not None]
    assert {tuple(row) for prefix in prefixes for row in prefix} == ({(1, 2, 3)} if mode == "rtc" else set())


@pytest.mark.parametrize(
    ("state_names", "from_robot", "for_policy"),
    [
        (None, [3, 1, 2], [1, 2, 3]),
        (["lift.pos", "grip.pos", "pan.pos"], [3, 1, 2], [2, 3, 1]),
        (["pan", "force", "lift", "grip", "pan.vel", "grip.vel"], [3, 9, 1, 2, 30, 10], [1, 9, 2, 3, 10, 30]),
    ],
)
def test_f2_the_state_is_reordered_too(state_names, from_robot, for_policy):
    binding = Binding(facts(MODEL, state=JointVector(len(from_robot), state_names, {})), free(*ROBOT))
    assert np.array(from_robot)[binding.joints.state_order].tolist() == for_policy
    assert binding.pose_in(np.array(from_robot)).tolist() == [3, 1, 2]


@pytest.mark.parametrize(
    ("robot", "phrase"),
    [(["grip", "pan", "tilt"], "'lift', but the robot has only"), ([*ROBOT, "wrist"], "'wrist' is 0 times")],
)
def test_f2_a_joint_that_one_side_lacks_is_refused(robot, phrase):
    with pytest.raises(RequestError, match=phrase):
        Binding(facts(MODEL), free(*robot))


@pytest.mark.parametrize(
    ("statistics", "low", "high"),
    [
        ({"min": [-10], "max": [50], "q01": [0], "q99": [1]}, -10, 50),
        ({"q01": [0], "q99": [8], "mean": [1], "std": [1]}, 0, 8),
        ({"mean": [100], "std": [5]}, 85, 115),
    ],
)
def test_without_a_profile_the_limits_come_from_training(statistics, low, high):
    bounds = Binding(facts(statistics=statistics)).bounds
    assert (bounds.low, bounds.high, bounds.max_speed) == (low, high, high - low)


def test_a_relative_policys_range_is_its_states_and_a_velocity_policys_speed_is_its_actions():
    moves, places = {"min": [-2], "max": [1]}, JointVector(1, ["pan"], {"min": [30], "max": [90]})
    relative = Binding(facts(space="relative", statistics=moves, state=places)).bounds
    velocity = Binding(facts(space="velocity", statistics=moves, state=places)).bounds
    assert (relative.low, relative.high, velocity.high, velocity.max_speed) == (30, 90, INF, 2)


def test_no_statistics_and_no_limits_is_refused():
    with pytest.raises(RequestError, match="Pass limits="):
        Binding(facts())


def test_a_lerobot_so101_policy_fits_its_profile_and_other_units_are_noticed(caplog):
    names = ["shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll", "gripper"]

    def policy(reach):
        return facts([f"{name}.pos" for name in names], statistics={"min": [-reach] * 6, "max": [reach] * 6})

    assert Binding(policy(80), load_limits("so101")).joints.is_gripper.tolist() == [False] * 5 + [True]
    assert not caplog.text
    Binding(policy(0.8), load_limits("so101"))
    assert "policy's units" in caplog.text
    with pytest.raises(RequestError, match="40 times as far"):
        Binding(policy(80), free(*names, low=-2, high=2))
    with pytest.raises(RequestError, match="limited to 100 to 200, but was between -80 and 80"):
        Binding(policy(80), free(*names, low=100, high=200))


@pytest.mark.parametrize(
    "make",
    [
        lambda: Joint("pan", low=2, high=1),
        lambda: Joint("pan", max_speed=0),
        lambda: Joint("pan", high=float("nan")),
        lambda: Joint("pan", low="1"),
        lambda: Joint("pan", aliases="base"),
        lambda: Limits([Joint("pan"), Joint("tilt", aliases=["pan.pos"])]),
        lambda: Limits([Joint("tilt")]).select(["pan"]),
    ],
)
def test_limits_that_make_no_sense_are_refused_by_name(make):
    with pytest.raises(RequestError, match="'pan'"):
        make()
