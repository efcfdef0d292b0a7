"""The hold's one clock, the latch's causes, and the commands that end a run."""

import re
from pathlib import Path

import numpy as np
import pytest

from support.control import Rig, actions, chunk_of, constant, facts, free, ramp
from taktd.robots import RequestError
from taktd.robots.control.action_queue import MODES
from taktd.robots.control.supervisor import HALTED, TRANSITIONS, ControlState, Event, Hold

NO_FRAME = Hold("bad_observation", "no frame")


def test_the_manual_shows_the_table_that_is_in_force():
    manual = (Path(__file__).parents[3] / "docs/control.md").read_text()
    for event in Event:
        row = re.search(rf"^\| \*\*{event.name.title()}\*\*[^|]*\|(.*)\|$", manual, re.MULTILINE)[1]
        expected = [
            TRANSITIONS[state][event].name.lower() if event in TRANSITIONS[state] else "" for state in ControlState
        ]
        assert [cell.strip() for cell in row.split("|")] == expected


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("blocks_s", [0, 0.2, 0.3, 0.9])
def test_readings_that_fail_slowly_latch_a_second_after_the_last_action(mode, blocks_s):
    rig = Rig(ramp(), mode)
    rig.until_moving()
    ran_out_s = rig.now_s
    while rig.now_s < 6:
        rig.now_s += blocks_s
        held_s = rig.now_s - ran_out_s
        assert rig.tick(NO_FRAME).latched == (held_s > 1) or held_s == pytest.approx(1)
    assert not actions(rig.run(60))


def test_a_chunk_that_comes_as_the_hold_becomes_too_long_is_not_played():
    rig = Rig(lambda _, request: np.full(2, request.id), policy=facts(rows=2), delay_s=0.1, max_hold_s=0.2)
    rig.until_moving()
    while not rig.tick().holding or not rig.under_way:
        pass
    rig.now_s += 0.2
    assert rig.tick().latched


def test_a_reset_does_not_forgive_the_time_spent_in_faults():
    rig = Rig(constant(1), policy=facts(space="velocity"))
    rig.until_moving()
    for _ in range(3):
        command = rig.run(15, NO_FRAME)[-1]
        rig.loop.reset()
    assert command.latched


def test_the_time_between_two_episodes_is_no_hold():
    rig = Rig(constant(1), "sync", horizon=1, delay_s=2.0)
    rig.run(118)
    assert not rig.loop.stop(rig.now_s).latched
    rig.loop.reset()
    rig.now_s += 60
    assert rig.until_moving().action == 1


@pytest.mark.parametrize("has_state", [True, False])
def test_a_missing_frame_after_resume_does_not_pull_the_arm_back(has_state):
    rig = Rig(constant(44), limits=free("pan", low=-100, high=100, max_speed=60), pose=44)
    rig.run(10)
    rig.loop.latch(HALTED)
    home = np.array([-60.0])
    for _ in range(0 if has_state else 2):
        rig.pose = home
        rig.tick()
    rig.loop.resume()
    rig.loop.observe_fault(rig.now_s, NO_FRAME, home if has_state else None)
    assert rig.loop.command(rig.now_s).action == -60


def test_a_change_of_model_does_not_replace_a_halt():
    rig = Rig(lambda *_: chunk_of(np.zeros(16), fingerprint="second"), auto_resume=True)
    rig.tick()
    rig.loop.latch(HALTED)
    assert {(command.reason, command.latched) for command in rig.run(30)} == {("halted", True)}


@pytest.mark.parametrize("names", [["x"], ["x", "gripper"]])
def test_a_velocity_is_stopped_after_a_reset_and_a_failed_reading(names):
    rig = Rig(constant(*[10] * len(names)), policy=facts(names, space="velocity"))
    rig.until_moving()
    rig.loop.reset()
    assert rig.tick(NO_FRAME).action[0] == 0
    assert rig.loop.stop(rig.now_s).action[0] == 0


def test_an_arm_that_was_stopped_and_reset_is_not_pulled_back_from_home():
    rig = Rig(constant(10))
    rig.until_moving()
    assert rig.loop.stop(rig.now_s).action == 10
    rig.loop.reset()
    with pytest.raises(RequestError, match="no position to hold yet"):
        rig.tick(NO_FRAME)
    assert rig.loop.stop(rig.now_s) is None


@pytest.mark.parametrize(("away_s", "expected"), [(0, [10]), (2, None)])
def test_after_a_reset_a_stop_repeats_a_position_only_if_the_arm_cannot_have_left_it(away_s, expected):
    rig = Rig(constant(10))
    rig.until_moving()
    rig.loop.reset()
    command = rig.loop.stop(rig.now_s + away_s)
    assert (command and command.action.tolist()) == expected


def test_readings_that_fail_after_a_reset_latch_even_though_they_raise():
    rig = Rig(constant(10))
    rig.until_moving()
    rig.loop.reset()
    for _ in range(60):
        rig.now_s += 1 / 30
        with pytest.raises(RequestError):
            rig.tick(NO_FRAME)
    assert rig.tick().latched


def test_a_new_model_does_not_forget_that_a_velocity_stands():
    rig = Rig(constant(10, 1), policy=facts(["x", "gripper"], space="velocity"))
    rig.until_moving()
    rig.loop.reset()
    rig.loop.bind(rig.binding)
    assert rig.loop.stop(rig.now_s + 5).action.tolist() == [0, 1]
