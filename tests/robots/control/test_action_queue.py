"""Velocities when the loop does not keep its rate."""

import numpy as np
import pytest

from support.control import Rig, actions, constant, facts, free
from taktd.robots import Limits
from taktd.robots.control.action_queue import MODES

VELOCITY = facts(space="velocity", rows=50)


def ten_units(rig, _):
    """20 a second for half a second, and then none."""
    return np.where(rig.loop._queue.played + np.arange(50) < 15, 20.0, 0.0)


def path(rig, intervals_s):
    """Of an arm on which each velocity stands until the next step."""
    poses = []
    for interval_s in intervals_s:
        extra_s = interval_s - 1 / rig.binding.hz
        command = rig.tick()
        rig.pose, rig.now_s = rig.pose + command.action * extra_s, rig.now_s + extra_s
        poses.append(rig.pose[0])
    return poses


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("rate_hz", [300, 45, 30, 28, 20, 15, 11, 5, 4])
def test_a_chunk_travels_as_far_at_any_rate(mode, rate_hz):
    rig = Rig(ten_units, mode, policy=VELOCITY, delay_s=0.6 if mode == "sync" else 0.3)
    poses = path(rig, [1 / rate_hz] * 4 * rate_hz)
    assert poses[-1] == pytest.approx(10, abs=20 / 30 / 2)
    assert not any(command.latched for command in rig.commands)


@pytest.mark.parametrize("seed", range(20))
def test_late_steps_are_made_up_for_and_never_by_more_speed(seed):
    rig = Rig(ten_units, policy=VELOCITY)
    poses = path(rig, np.random.default_rng(seed).choice([0.01, 1 / 30, 0.05, 0.25], 60, p=[0.2, 0.5, 0.15, 0.15]))
    assert poses[-1] == pytest.approx(10, abs=20 / 30)
    assert np.abs(actions(rig.commands)).max() <= 20


@pytest.mark.parametrize("intervals_s", [[0.2] * 20, [1 / 30] * 15 + [0.28] * 10, [1 / 30] * 120])
def test_a_late_step_does_not_carry_a_joint_out_of_its_range(intervals_s):
    poses = path(Rig(constant(20, rows=50), policy=VELOCITY, limits=free("pan", high=9)), intervals_s)
    assert 8.99 < max(poses) <= 9 + 1e-5


def test_a_rate_that_cannot_be_served_gives_a_hold_that_says_so():
    rig = Rig(ten_units, policy=VELOCITY)
    assert not any(path(rig, [1 / 3] * 10))
    assert (rig.commands[-1].reason, rig.commands[-1].latched) == ("stalled", True)
    assert "must stay above 3.5 Hz" in rig.commands[-1].detail


def test_jitter_leaves_the_rows_as_they_are():
    rows = np.random.default_rng(0).normal(size=50).astype(np.float32) + 5
    rig = Rig(lambda *_: rows, "sync", policy=VELOCITY, delay_s=0)
    path(rig, np.diff(np.arange(51) / 30 + np.random.default_rng(1).uniform(0, 0.003, 51)))
    assert actions(rig.commands) == rows.tolist()


def test_a_simulator_that_waits_for_each_step_gets_every_row():
    stepped = Limits(free("pan").joints, command_timeout_s=1 / 30)
    rig = Rig(lambda *_: np.arange(50), "sync", policy=VELOCITY, limits=stepped, delay_s=0)
    path(rig, [0.2] * 50)
    assert actions(rig.commands) == list(range(50))


@pytest.mark.parametrize("horizon", [1, 2, 4, 16])
@pytest.mark.parametrize("periods", [[1.4], [1, 1, 1, 1, 4]])
def test_the_pauses_of_sync_lose_no_account_of_the_travel(horizon, periods):
    rig = Rig(constant(3.0, rows=50), "sync", policy=VELOCITY, horizon=horizon)
    poses = path(rig, np.resize(periods, 3000) / 30)
    assert poses[-1] == pytest.approx(rig.loop._queue.played * 3 / 30, rel=0.03)
