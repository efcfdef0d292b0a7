"""When chunks are asked for, and how they are joined."""

import numpy as np
import pytest

from support.control import Rig, actions, constant, facts, ramp
from taktd.robots.control.action_queue import MODES, ActionQueue
from taktd.robots.control.timing import LatencyEstimate, Verdict, next_slot
from taktd.runtime.evaluation.episodes import EVALUATED_MODES

GAPLESS = ["async", "ensemble", "rtc"]


@pytest.mark.parametrize("mode", GAPLESS)
def test_f7_a_slow_first_chunk_starts_at_row_0_and_leaves_no_trace(mode):
    rig = Rig(ramp(30), mode, policy=facts(rows=30), horizon=10, delay_s=lambda rig: 0.3 if rig.now_s else 0.7)
    played = actions(rig.run(300))
    np.testing.assert_allclose(played, np.arange(1, 280), rtol=1e-6)
    assert [exchange.skipped_ticks for exchange in rig.loop.record.exchanges][:3] == [0, 9, 9]
    assert rig.binding.ticks_of_seconds(rig.loop.latency.seconds) == 9


@pytest.mark.parametrize("mode", GAPLESS)
def test_f10_no_pause_and_no_step_back_in_1000_ticks(mode):
    rig = Rig(ramp(), mode, delay_s=0.15)
    commands = rig.run(1000)
    assert [command.holding for command in commands] == [True] * 5 + [False] * 995
    np.testing.assert_allclose(np.diff(actions(commands)), 1, atol=1e-3)
    report = rig.loop.record.report()
    assert (report.starved_ticks, report.held_ticks) == (0, {"waiting": 5})
    assert report.seam_jump_sigma.max < 1e-3


def test_the_baseline_that_plays_from_row_0_does_step_back():
    rig = Rig(ramp(), EVALUATED_MODES["row0"], delay_s=0.15)
    assert np.diff(actions(rig.run(100))).min() == -4


def test_sync_plays_its_horizon_then_pauses_without_latching_however_slow_the_model():
    commands = Rig(ramp(), "sync", horizon=4, delay_s=2.0).run(128)
    assert [command.reason for command in commands] == (["waiting"] * 60 + [None] * 4) * 2
    assert actions(commands) == list(range(1, 9))


def test_the_horizon_spaces_the_requests():
    rig = Rig(ramp(50), policy=facts(rows=50), horizon=10, delay_s=0.1)
    rig.run(100)
    sent = [round(exchange.sent_s * 30) for exchange in rig.loop.record.exchanges]
    assert set(np.diff(sent[1:])) == {10}


def test_f11_a_chunk_that_is_too_slow_is_refused_with_a_rate_that_works():
    binding = Rig(ramp()).binding
    verdict = Verdict.judge(binding, MODES["async"], 16, latency_s=0.8)
    assert (verdict.feasible, verdict.delay_ticks, verdict.max_hz) == (False, 24, 10)
    assert verdict.margin_ms == pytest.approx(8 / 30 * 1e3 - 800)
    assert "hz=10 or less" in str(verdict)
    assert "mode='sync'" in str(verdict)
    in_sync = Verdict.judge(binding, MODES["sync"], 16, latency_s=0.8)
    assert (in_sync.feasible, in_sync.moving_share) == (True, 16 / 40)


@pytest.mark.parametrize("mode", GAPLESS)
@pytest.mark.parametrize("hz", [10, 10.5, 30, 90])
@pytest.mark.parametrize("latency_s", [0.25, 0.28, 0.8])
def test_the_verdict_is_what_then_happens(mode, hz, latency_s):
    rig = Rig(ramp(), mode, hz=hz, delay_s=latency_s, auto_resume=True)
    rig.run(ticks := 1500)
    verdict = Verdict.judge(rig.binding, MODES[mode], 16, latency_s)
    assert verdict.feasible == (rig.loop.record.report().starved_ticks == 0)
    assert verdict.moving_share == pytest.approx(len(actions(rig.commands[100:])) / (ticks - 100), abs=0.03)


def test_f11_an_expired_chunk_is_never_played():
    rig = Rig(lambda rig, request: np.full(16, request.id), policy=facts(["grip"]), delay_s=0.8, auto_resume=True)
    rig.run(100)
    assert [exchange.fate for exchange in rig.loop.record.exchanges] == ["used", "expired", "used", "expired"]
    assert set(actions(rig.commands)) == {1, 3}


def test_the_estimate_ignores_warm_ups_and_one_spike_and_forgets_two():
    estimate, seen = LatencyEstimate(), []
    for seconds in [9, 0.1, 0.1, 0.1, 5, 4, *[0.1] * 9]:
        estimate.add(seconds, "first daemon")
        seen.append(estimate.seconds)
    assert seen == [0, *[0.1] * 4, *[4] * 9, 0.1]
    estimate.add(9, "restarted")
    estimate.add(9, "restarted again")
    assert estimate.seconds == 0.1


def test_the_ensemble_has_acts_weights_and_takes_the_newest_gripper():
    chunks = np.random.default_rng(0).normal(size=(20, 8, 2))
    queue = ActionQueue(MODES["ensemble"], is_gripper=np.array([False, True]))
    for tick, chunk in enumerate(chunks):
        queue.splice(chunk, played_at_observation=tick)
        oldest_first = [chunks[made, tick - made, 0] for made in range(max(tick - 7, 0), tick + 1)]
        expected = np.average(oldest_first, weights=np.exp(-0.01 * np.arange(len(oldest_first))))
        np.testing.assert_allclose(queue.pop(), [expected, chunk[0, 1]])


def test_lerobots_rule_blends_every_joint():
    queue = ActionQueue(EVALUATED_MODES["lerobot"], is_gripper=np.array([False, True]))
    queue.splice(np.full((2, 2), 10.0), 0)
    queue.splice(np.full((3, 2), 20.0), 0)
    np.testing.assert_allclose(queue.queued, [[17, 17], [17, 17], [20, 20]])


def test_a_faster_robot_gets_interpolated_rows_and_a_gripper_that_is_never_between():
    rows = np.array([[0, 0], [3, 1], [9, 0], [0, 1]])
    rig = Rig(lambda *_: rows, "sync", policy=facts(["pan", "gripper"], rows=4, hz=10), hz=30, delay_s=0)
    commands = rig.run(12)
    np.testing.assert_allclose(actions(commands), [0, 1, 2, 3, 5, 7, 9, 6, 3, 0, 0, 0], atol=1e-6)
    assert actions(commands, 1) == [0, 0, 0, 1, 1, 1, 0, 0, 0, 1, 1, 1]


def test_seams_between_two_rows_keep_the_speed_of_an_interpolated_motion():
    step = 30 / 100
    rig = Rig(lambda rig, _: rig.pose + step + np.arange(16), "rtc", hz=100, delay_s=0.07, horizon=4)
    np.testing.assert_allclose(np.diff(actions(rig.run(300))), step, atol=1e-4)
    np.testing.assert_allclose(np.diff(rig.requests[-1].prefix[:, 0]), 1, atol=1e-4)
    assert rig.requests[-1].delay_rows == 3


def test_slow_motion_covers_the_same_path_under_velocity_control():
    rig = Rig(constant(3.0), "rtc", policy=facts(space="velocity"), hz=10, delay_s=0)
    rig.run(30)
    assert rig.pose == pytest.approx(3)  # 30 rows are one second of the policy's time.
    np.testing.assert_allclose(rig.requests[-1].prefix, 3)


def test_f8_the_prefix_is_only_the_rows_that_are_left():
    rig = Rig(constant(95.0, rows=10), "rtc", policy=facts(rows=10), pose=95, delay_s=7 / 30)
    rig.run(15)
    assert rig.requests[0].prefix is None
    assert rig.requests[2].prefix.tolist() == [[95]] * 3


def test_f9_a_relative_prefix_is_seen_from_the_new_state():
    policy = facts(["pan", "gripper"], space="relative")
    rig = Rig(constant(5.0, 0.7), "rtc", policy=policy, pose=10, horizon=1)
    np.testing.assert_allclose(rig.until_moving().action, [15, 0.7])
    rig.pose = np.array([12, 0.2])
    np.testing.assert_allclose(rig.tick().action, [15, 0.7])
    np.testing.assert_allclose(rig.requests[-1].prefix[0], [3, 0.7])


def test_the_report_has_seams_ages_jitter_and_the_latencys_parts():
    policy = facts(["pan", "gripper"], statistics={"std": [2, 1]})
    rig = Rig(lambda rig, request: np.tile([3.0 * request.id, request.id % 2], (16, 1)), policy=policy, horizon=6)
    rig.run(40)
    rig.now_s += 0.004
    rig.tick()
    report = rig.loop.record.report()
    assert (report.seam_jump_sigma.mean, report.seam_step_sigma.mean, report.step_sigma.max) == (1.5, 1.5, 0)
    assert report.observation_age_ms.max == pytest.approx(1e3 * 11 / 30)
    assert report.tick_jitter_ms.max == pytest.approx(4)
    assert (report.transfer_ms.p50, report.queue_ms.p50, report.engine_ms.p50) == (1, 1, 3)


def test_deadlines_do_not_drift_and_a_stall_brings_no_burst():
    assert [next_slot(slot, slot / 50 + 0.003, 50) for slot in (0, 1, 10**6)] == [1, 2, 10**6 + 1]
    assert next_slot(10, began_s=1.001, hz=50) == 51
    assert next_slot(10, began_s=1.019, hz=50) == 52


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("phase", range(6))
def test_a_new_instruction_is_asked_about_at_once_and_owes_nothing_to_the_old(mode, phase):
    rig = Rig(constant(1, rows=50), mode, policy=facts(rows=50))
    rig.run(10 + phase)
    rig.answer, asked, waits_ticks = constant(2, rows=50), len(rig.requests), 3 * bool(rig.under_way)
    rig.loop.change_task()
    played = [command.action[0] for command in rig.run(12)]
    assert set(played[3 + waits_ticks :]) == {2}
    assert set(played) == {1, 2}
    assert rig.requests[asked].prefix is None


def test_an_instruction_that_changes_on_every_tick_is_still_followed():
    rig = Rig(ramp())
    for _ in range(100):
        rig.loop.change_task()
        rig.tick()
    assert len(actions(rig.commands)) == 97


@pytest.mark.parametrize(("transfer_s", "is_named"), [(1.1, True), (0.01, False)])
def test_the_verdict_names_a_slow_transfer_and_jpeg(transfer_s, is_named):
    verdict = str(Verdict.judge(Rig(ramp()).binding, MODES["async"], 16, 1.12, transfer_s))
    assert ("1100 ms of that is the transfer" in verdict, "jpeg_quality" in verdict) == (is_named, is_named)
