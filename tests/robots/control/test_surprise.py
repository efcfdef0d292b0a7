"""What the loop does with a surprise, and which stretches are judged, on a made-up clock."""

import numpy as np
import pytest

from support.control import Rig, chunk_of, facts, free, ramp
from taktd.robots import RequestError
from taktd.robots.control.binding import Binding
from taktd.robots.control.supervisor import Hold
from taktd.robots.control.surprise import Stretches, WorldFacts

WORLD = {
    "name": "world",
    "inputs": [],
    "latent": {"space": "s"},
    "surprise": {"steps": 2, "threshold": 0.5},
    "dynamics": {"action": {"shape": [1], "joints": ["pan"]}, "fps": 30, "action_space": None},
}


def moving_rig():
    rig = Rig(ramp(60), "rtc", policy=facts(rows=60), horizon=40)
    rig.until_moving()
    rig.run(5)
    return rig


def test_a_surprise_brings_one_unguided_request_forward_and_costs_no_tick():
    rig = moving_rig()
    rig.loop.replan(rig.now_s - 0.05)
    assert not any(command.holding for command in rig.run(50))
    assert [request.prefix is None for request in rig.requests] == [True, True, False]


def test_a_surprise_that_the_policy_has_seen_already_changes_nothing():
    rig = moving_rig()
    rig.loop.replan(0.0)
    rig.run(20)
    assert len(rig.requests) == 1


def test_a_latch_stops_at_once_and_lasts_until_resume():
    rig = moving_rig()
    pose = rig.pose.copy()
    rig.loop.latch(Hold("surprise", "why"))
    assert {(command.reason, command.latched) for command in rig.run(60)} == {("surprise", True)}
    assert rig.pose == pose
    rig.loop.resume()
    assert rig.until_moving().action > pose


def stretches_of(times_s, binding, blind=()):
    stretches, ended = Stretches(steps=2), []
    for tick, now_s in enumerate(times_s):
        seen = (tick, np.array([100.0])) if stretches.is_due(binding) and tick not in blind else None
        if stretch := stretches.add(now_s, seen, np.array([100.0 + tick]), binding):
            ended.append((stretch.before, stretch.actions.ravel().tolist(), stretch.after, stretch.is_on_time))
    return ended


def test_stretches_hold_the_commands_between_two_observations_as_the_policys_rows():
    same, faster = Binding(facts(), free("pan")), Binding(facts(space="relative"), free("pan"), hz=60)
    assert stretches_of([0, 0.03, 0.5, 0.53, 0.56], same) == [(0, [100, 101], 2, False), (2, [102, 103], 4, True)]
    assert stretches_of(np.arange(6) / 60, faster) == [(0, [0, 2], 4, True)]
    assert stretches_of(np.arange(5) / 30, same, blind=[2]) == [(0, [100, 101, 102], 3, True)]


def test_a_change_of_model_does_not_take_over_a_surprises_latch():
    rig = Rig(lambda *_: chunk_of(np.zeros(16), fingerprint="second"), auto_resume=True)
    rig.tick()
    rig.loop.latch(Hold("surprise", "why"))
    assert rig.run(10)[-1].reason == "surprise"


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        ({"dynamics": None}, "not a world model with dynamics"),
        ({"dynamics": WORLD["dynamics"] | {"fps": 10}}, "its rate is 10"),
        ({"dynamics": WORLD["dynamics"] | {"action_space": "velocity"}}, "its action space"),
        ({"dynamics": WORLD["dynamics"] | {"action": {"shape": [1], "joints": ["lift"]}}}, "its joints"),
        ({"surprise": None}, "Pass surprise_threshold"),
    ],
)
def test_a_world_model_of_other_actions_is_refused(change, phrase):
    binding = Binding(facts(), free("pan"))
    assert WorldFacts.read(WORLD, binding, None).threshold == 0.5
    with pytest.raises(RequestError, match=phrase):
        WorldFacts.read(WORLD | change, binding, None)
