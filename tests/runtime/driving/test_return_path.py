"""The way back to the starting pose."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from taktd.robots import Joint
from taktd.runtime.driving.return_path import ReturnPath

POSITIONS = st.floats(-120, 120)


def joints(**limits):
    return {"pan": Joint("pan", **{"low": -100, "high": 100, "max_speed": 270} | limits)}


@given(POSITIONS, POSITIONS, POSITIONS, st.floats(30, 300) | st.just(math.inf), st.integers(1, 60))
def test_it_goes_straight_from_the_measured_pose_to_the_start_at_half_the_speed_limit_or_less(
    start, commanded, measured, max_speed, hz
):
    way = ReturnPath(joints(max_speed=max_speed), {"pan": start}, {"pan": commanded}, {"pan": measured}, hz)
    path = [measured, *(pose["pan"] for pose in way.arm_poses())]
    steps = np.abs(np.diff(path))
    assert path[-1] == start
    assert steps.max() * hz <= min(max_speed / 2, 240 / 4) + 1e-6
    assert steps.sum() <= abs(start - measured) + 1e-6


def test_a_joint_without_limits_takes_three_seconds():
    free = joints(low=-math.inf, high=math.inf, max_speed=math.inf)
    assert ReturnPath(free, {"pan": 0}, {"pan": 500}, {"pan": 500}, 30).duration_s == 3


def test_a_gripper_keeps_squeezing_until_the_arm_is_back_and_may_be_kept_from_closing():
    both = joints() | {"jaw": Joint("jaw", 0, 100, 500, gripper=True)}
    way = ReturnPath(both, {"pan": 0, "jaw": 80}, {"pan": 50, "jaw": 5}, {"pan": 50, "jaw": 30}, 30)
    poses = [*way.arm_poses(), *way.gripper_poses()]
    assert {pose["jaw"] for pose in poses if pose["pan"] != 0} == {5}
    assert poses[-1] == {"pan": 0, "jaw": 80}
    assert (way.astray({"pan": 3, "jaw": 30}), way.astray({"pan": 20, "jaw": 80})) == ({}, {"pan": 20})


@pytest.mark.parametrize(("high", "max_speed"), [(0.001, 0.001), (0, math.ulp(0))])
def test_one_encoder_count_of_a_joint_that_barely_moved_in_training_does_not_draw_out_the_return(high, max_speed):
    both = joints() | {"roll": Joint("roll", 0, high, max_speed)}
    way = ReturnPath(both, {"pan": 0, "roll": 0}, {"pan": 50, "roll": 0.088}, {"pan": 50, "roll": 0.088}, 30)
    assert (way.duration_s, way.astray({"pan": 0, "roll": 0.088})) == (1.5, {})
