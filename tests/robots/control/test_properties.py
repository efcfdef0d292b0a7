"""The splicer and the limits under random delay, loss, reordering, faults and resets."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from support.control import Rig, facts, free
from taktd.robots.control.action_queue import MODES
from taktd.robots.control.supervisor import Hold
from taktd.robots.errors import failure

quick = settings(max_examples=60)
modes, seeds = st.sampled_from(list(MODES)), st.integers(0, 2**32)


def unreliable(rng, answer):
    def answer_or_fail(rig, request):
        luck = rng.random()
        return None if luck < 0.1 else failure("connection_lost", "") if luck < 0.15 else answer(rig, request)

    return answer_or_fail


def upset(rig, rng):
    """One tick. The time-out is short, so that a given-up reply often arrives after its successor's."""
    if rng.random() < 0.1:
        rig.loop.resume()
    return rig.tick(Hold("stale_observation", "") if rig.commands and rng.random() < 0.01 else None)


@quick
@given(modes, seeds, st.integers(2, 40))
def test_each_action_is_the_row_for_its_tick_from_this_episode(mode, seed, rows):
    rng, episode, moved = np.random.default_rng(seed), 0, 0

    def counting(rig, request):
        return 1000.0 * episode + moved + np.arange(rows)

    # A gripper is neither blended nor ramped, so its column shows exactly which row was played.
    policy = facts(["gripper"], rows=rows)
    rig = Rig(unreliable(rng, counting), mode, policy=policy, delay_s=lambda _: rng.exponential(0.15), timeout_s=0.3)
    for _ in range(300):
        if not (command := upset(rig, rng)).holding:
            assert command.action == 1000 * episode + moved
            moved += 1
        if rng.random() < 0.01:
            rig.loop.reset()
            episode, moved = episode + 1, 0
            rig.commands.clear()
    assert rig.loop.record.report().requests["used"] > 0


@quick
@given(modes, seeds, st.sampled_from(["absolute", "relative"]), st.sampled_from([7, 30, 100]))
def test_no_chunk_gets_past_the_limits(mode, seed, space, hz):
    rng = np.random.default_rng(seed)

    def wild(rig, request):
        return rng.standard_cauchy((16, 3)) * (np.nan if rng.random() < 0.05 else 10)

    names = ["arm.pos", "gripper.pos", "base.vel"]
    limits = free(*names, low=-5, high=8, max_speed=20, max_acceleration=50)
    rig = Rig(
        unreliable(rng, wild),
        mode,
        policy=facts(names, space=space),
        limits=limits,
        hz=hz,
        delay_s=lambda _: rng.exponential(0.15),
        timeout_s=0.3,
    )
    last = np.zeros(3)
    for _ in range(300):
        command = upset(rig, rng)
        assert ((rig.pose >= -5 - 1e-4) & (rig.pose <= 8 + 1e-4)).all()
        assert (np.abs(command.action - last)[:2] <= 20 / hz + 1e-4).all()
        assert abs(command.action[2]) <= min(20, abs(last[2]) + 50 / hz + 1e-4)
        if command.holding:
            assert command.action.tolist() == [*last[:2], 0]
        last = command.action
