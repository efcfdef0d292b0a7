"""Poses, profiles and policies in other units, and arms that are merely somewhere else."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.control import Rig, actions, constant, facts, free
from taktd.robots.control.binding import Binding, JointVector
from taktd.robots.control.units import UnitsCheck
from taktd.robots.profiles import load_limits

NAMES = ["shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll", "gripper"]
MEAN, DEVIATION = np.array([20, -60, 55, 70, -45, 20.0]), np.array([5, 10, 10, 6, 4, 6.0])
RADIANS, TICKS = np.pi / 180, 4096 / 360
SO101 = load_limits("so101")


def policy(scale=1.0, offset=0.0, space="absolute"):
    return facts(NAMES, space=space, statistics={"mean": MEAN * scale + offset, "std": DEVIATION * scale})


def rig_at(pose, trained, limits=None, **settings):
    return Rig(constant(*trained.action.statistics["mean"]), policy=trained, limits=limits, pose=pose, **settings)


@pytest.mark.parametrize(
    ("trained", "limits", "pose", "cause"),
    [
        (policy(RADIANS), free(*NAMES, low=-3.14, high=3.14), MEAN, "degrees or percent where radians"),
        (policy(RADIANS), None, MEAN, "degrees or percent where radians"),
        (policy(RADIANS, space="relative"), None, MEAN, "degrees or percent where radians"),
        (policy(), SO101, np.full(6, 2048), "encoder ticks"),
        (policy(), SO101, MEAN * RADIANS, "radians where degrees"),
        (policy(), None, (MEAN + DEVIATION) * RADIANS, "radians where degrees"),
        (policy(5), None, MEAN * 5 / 1000, "metres where millimetres"),
        (policy(TICKS, 2048), None, MEAN, "degrees where encoder ticks"),
        (policy(RADIANS), SO101, MEAN, "a policy in radians or metres, and limits in degrees"),
        (policy(RADIANS), SO101, np.zeros(6), "a policy in radians or metres, and limits in degrees"),
    ],
)
def test_other_units_hold_the_arm_where_it_is_and_name_the_joints_and_the_cause(trained, limits, pose, cause):
    rig = rig_at(pose, trained, limits)
    commands = rig.run(60)
    assert {tuple(command.action) for command in commands} == {tuple(pose.astype(np.float32))}
    assert ({command.reason for command in commands}, commands[-1].latched, rig.requests) == ({"wrong_units"}, True, [])
    assert cause in commands[0].detail
    assert "'elbow_flex'" in commands[0].detail
    rig.loop.resume()
    assert not actions(rig.run(10))
    assert actions(rig_at(pose, trained, limits, checks_units=False).run(10))


def test_limits_alone_are_enough_to_tell():
    rig = Rig(constant(0.5), limits=free("pan", low=-3.14, high=3.14, max_speed=3), pose=90)
    assert "'pan' reads 90, but the limits are within ±3.14" in rig.tick().detail


def test_units_that_change_in_a_run_never_become_a_command():
    rig = rig_at(MEAN, policy(), SO101)
    rig.run(10)
    asked = len(rig.requests)
    for tick in range(90):
        rig.pose = MEAN * TICKS + 2048
        np.testing.assert_array_equal(rig.tick().action, MEAN)
        if tick == 60:
            rig.loop.resume()
    assert (rig.commands[-1].reason, len(rig.requests)) == ("wrong_units", asked)


@given(st.sampled_from([1, RADIANS]), st.lists(st.floats(-8, 8), min_size=6, max_size=6))
def test_an_arm_up_to_eight_deviations_from_training_starts(scale, deviations):
    assert UnitsCheck(Binding(policy(scale))).pose_problem((MEAN + DEVIATION * deviations) * scale) is None


@pytest.mark.parametrize("limits", [None, SO101])
@pytest.mark.parametrize(
    "pose", [[0] * 6, [0.1, 0.2, -0.1, 0.1, 0.3, 1], [-2, -104, 98, 75, 3, 0], [110, 100, -96, -95, 170, 100]]
)
def test_an_arm_at_its_zero_folded_up_or_at_its_ends_starts(limits, pose):
    assert actions(rig_at(np.array(pose), policy(), limits).run(10))


def test_statistics_that_only_stand_in_for_real_ones_prove_nothing():
    unscaled = facts(NAMES, statistics={"mean": np.zeros(6), "std": np.ones(6)})
    assert actions(rig_at(MEAN, unscaled, SO101).run(10))


@pytest.mark.parametrize(("scale", "cause"), [(RADIANS, "radians after degrees"), (57.3, "degrees after"), (3, None)])
def test_a_new_model_in_other_units_is_told_from_one_with_other_training(scale, cause):
    problem = UnitsCheck(Binding(policy(scale))).change_from(UnitsCheck(Binding(policy())))
    assert problem is None if cause is None else cause in problem


@pytest.mark.parametrize(("limit", "trained"), [(3.14, 0.2), (10, 0.5), (1e6, 0.5)])
def test_a_task_may_use_a_small_part_of_its_range(limit, trained):
    small = facts(statistics={"min": [-trained], "max": [trained]})
    assert UnitsCheck(Binding(small, free("pan", low=-limit, high=limit))).mismatch is None


def test_a_joint_without_a_range_may_drive_far_between_episodes():
    rig = Rig(constant(9), policy=facts(space="velocity", statistics={"min": [-1], "max": [1]}))
    rig.run(60)
    rig.loop.reset()
    assert (rig.pose > 10, rig.until_moving().action) == (True, 9)


def test_a_state_without_names_is_no_evidence_about_a_pose_that_comes_beside_it():
    hand = JointVector(1, None, {"min": [0.1], "max": [0.5]})
    rig = Rig(constant(1), policy=facts(space="relative", state=hand), limits=free("pan", low=-90, high=90), pose=60)
    rig.loop.robot.note_source(is_given_pose=True)
    assert rig.until_moving().action == 61
