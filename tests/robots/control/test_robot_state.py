"""One wrong reading of the joints, and readings that only look wrong."""

import numpy as np
import pytest

from support.control import Rig, actions, constant, facts, free
from taktd.robots.control.action_queue import MODES
from taktd.robots.control.supervisor import HALTED

LIMITS = free("pan", low=-100, high=100, max_speed=270)


def staying(space, mode, **options):
    def stay(rig, _):
        return np.full(16, rig.pose[0] if space == "absolute" else 0.0)

    return Rig(stay, mode, policy=facts(space=space), limits=LIMITS, pose=50, horizon=4, **options)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("space", ["relative", "absolute"])
@pytest.mark.parametrize("wrong", [-90, 0, 47, 2048, 3e38])
def test_one_wrong_reading_moves_nothing_whenever_it_comes(mode, space, wrong):
    for tick in range(1, 16):
        rig = staying(space, mode)
        rig.run(tick)
        rig.pose = np.array([float(wrong)])
        rig.run(20)
        assert {command.action[0] for command in rig.commands} == {50}
        assert actions(rig.commands[-10:])


@pytest.mark.parametrize("wrong", [-90, 2048])
def test_the_hold_of_a_wrong_first_reading_is_given_up_after_two_others(wrong):
    rig = staying("relative", "async", delay_s=0.01)
    for reading in [wrong, *[50] * 20]:
        rig.pose = np.array([float(reading)])
        rig.tick()
    assert [command.holding for command in rig.commands[:2]] == [True, True]
    assert {command.action[0] for command in rig.commands[2:]} == {50}
    assert not rig.commands[-1].holding


def test_a_joint_that_was_really_pushed_is_believed_on_the_next_tick():
    rig = staying("relative", "ensemble", delay_s=0)
    rig.run(5)
    asked = []
    for _ in range(2):
        rig.pose = np.array([10.0])
        rig.tick()
        asked.append(len(rig.requests))
    assert asked == [5, 6]


@pytest.mark.parametrize("joints", [1, 14])
@pytest.mark.parametrize("noise", [0.3, 30])
def test_a_noisy_sensor_does_not_starve_the_robot(joints, noise):
    names, rng = [f"joint {index}" for index in range(joints)], np.random.default_rng(0)
    rig = Rig(constant(*[0] * joints, rows=30), policy=facts(names, rows=30), limits=free(*names, low=-100, high=100))
    for _ in range(600):
        rig.pose = rng.normal(0, noise, joints)
        rig.tick()
    assert not any(command.holding for command in rig.commands[20:])


@pytest.mark.parametrize("wrong", [-90, 190, 2048])
def test_an_arm_that_was_read_through_its_latch_is_not_moved_by_a_wrong_reading_on_resume(wrong):
    rig = staying("relative", "async")
    rig.loop.latch(HALTED)
    rig.run(60)
    rig.loop.resume()
    rig.pose = np.array([float(wrong)])
    assert {command.action[0] for command in rig.run(20)} == {50}
    assert not rig.commands[-1].holding


def test_a_reading_on_the_way_to_a_distant_command_is_doubted_too():
    rig = staying("relative", "ensemble", delay_s=0)
    for reading in [50, 50, -60, -60, -60]:
        rig.pose = np.array([float(reading)])
        rig.loop.latch(HALTED)
        rig.tick()
    before = rig.loop.robot.pose.copy()
    rig.pose = np.array([0.0])
    rig.tick()
    assert rig.loop.robot.pose == before == -60
