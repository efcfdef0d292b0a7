"""The five invariants of docs/control.md, under any order of faults. TAKTD_SEQUENCES and TAKTD_SEED set the run."""

import math
import os
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

from support.control import chunk_of, facts, free
from taktd.robots import RequestError
from taktd.robots.control.action_queue import MODES
from taktd.robots.control.binding import Binding
from taktd.robots.control.loop import ControlLoop, LoopSettings
from taktd.robots.control.supervisor import Hold
from taktd.robots.control.timing import LatencyEstimate
from taktd.robots.errors import failure

END, SPEED, MAX_HOLD_S, STALL_S, ROWS = 100, 60, 0.4, 0.25, 24
STROKE_SPEED, STROKE_ROWS = 20, 30
ROBOTS = {
    "absolute": ("absolute", ["pan", "gripper"]),
    "relative": ("relative", ["pan", "gripper"]),
    "velocity": ("velocity", ["x", "y"]),
    "velocity and a gripper": ("velocity", ["x", "gripper"]),
    "arm on a base": ("absolute", ["base.vel", "arm.pos"]),
}
# Between two steps, in periods: on time, hasty, slow, and stalled.
PACES = st.sampled_from([1, 1, 0.3, 1.2, 2, 6, 12, 40])


class Arm:
    """Positions follow their commands at once, and velocities stand in real time, up to the robot's own time-out."""

    def __init__(self, binding, start):
        self.is_velocity, self.timeout_s = binding.joints.is_velocity, 1 / binding.hz + STALL_S
        self.pose, self.command, self.stood_s = np.full(2, start), None, 0.0

    def wait(self, seconds):
        if self.command is not None:
            moving_s = min(seconds, max(self.timeout_s - self.stood_s, 0))
            self.pose = self.pose + self.is_velocity * self.command.action * moving_s
        self.stood_s += seconds

    def send(self, command):
        # In a hold it is limp, so it stays where a hand has put it.
        is_new = self.command is None or not command.holding or command.action != self.command.action
        self.pose = np.where(~self.is_velocity & is_new, command.action, self.pose)
        self.command, self.stood_s = command, 0.0


class Faults(RuleBasedStateMachine):
    @initialize(
        robot=st.sampled_from(list(ROBOTS)),
        mode=st.sampled_from(list(MODES)),
        policy=st.sampled_from(["stay", "wild", "strokes"]),
        hz=st.sampled_from([30, 15, 50]),
        auto_resume=st.sampled_from([False, False, True]),
        start=st.sampled_from([50.0, 20.0, 90.0]),
    )
    def connect(self, robot, mode, policy, hz, auto_resume, start):
        space, names = ROBOTS[robot]
        self.policy, self.auto_resume, self.hz = policy, auto_resume, 30 if policy == "strokes" else hz
        self.limits = free(*names, low=-END, high=END, max_speed=SPEED, max_acceleration=20 * SPEED)
        self.served = facts(names, rows=ROWS, space=space)
        binding = Binding(self.served, self.limits, self.hz)
        chosen = LoopSettings(MODES[mode], 8, MAX_HOLD_S, auto_resume, timeout_s=0.5)
        self.loop, self.joints = ControlLoop(binding, chosen, LatencyEstimate(0.03)), binding.joints
        self.arm, self.rng = Arm(binding, start), np.random.default_rng(0)
        self.now_s, self.replies, self.delay_s, self.fate = 0.0, [], 0.03, "answered"
        self.must_stay_latched, self.idle_since_s, self.grace_s, self.motion = False, None, None, None
        self.restart, self.may_be_at, self.readings, self.calm_readings = "reset", None, [], 9
        self.watched_s = 0
        self.steps(3, 1)

    @rule(count=st.integers(1, 10), pace=PACES)
    def steps(self, count, pace):
        for _ in range(count):
            self.step(pace, self.arm.pose)

    @rule(count=st.integers(1, 4), pace=PACES, has_state=st.booleans())
    def failed_readings(self, count, pace, has_state):
        for _ in range(count):
            self.step(pace, self.arm.pose if has_state else None, Hold("bad_observation", "no frame"))

    # Nothing can tell that the very first reading is wrong, and many in a short time are a noisy sensor.
    @precondition(lambda self: self.calm_readings >= 3 and not self.restart)
    @rule(joints=st.sampled_from([(1, 0), (0, 1), (1, 1)]))
    def wrong_reading(self, joints):
        self.step(1, self.arm.pose - np.multiply(joints, np.copysign(110, self.arm.pose)), is_wrong=True)

    @precondition(lambda self: self.calm_readings >= 3 and not self.restart)
    @rule(pace=PACES)
    def repeated_reading(self, pace):
        self.step(pace, self.arm.pose.copy(), is_wrong=True)

    @rule(delay_s=st.sampled_from([0.03, 0.15, 0.45, 0.9]), fate=st.sampled_from(["answered"] * 3 + ["lost", "error"]))
    def network(self, delay_s, fate):
        self.delay_s, self.fate = delay_s, fate

    @rule()
    def reload(self):
        self.served = replace(self.served, fingerprint=self.served.fingerprint + "'")

    @precondition(lambda self: self.arm.command.holding)
    @rule(to=st.sampled_from([20.0, 55.0, 99.5]))
    def hand(self, to):
        self.arm.pose, self.calm_readings = np.full(2, to), 0

    @rule()
    def reset(self):
        self.loop.reset()
        self.restart, self.idle_since_s, self.grace_s, self.motion = "reset", None, None, None

    @rule()
    def stop(self):
        if command := self.loop.stop(self.now_s):
            self.send(command)
        is_left_alone = self.restart == "reset" and not command
        assert self.arm.command.holding or is_left_alone, "5: the last command is not a stopping one"
        assert not self.arm.command.action[self.joints.is_velocity].any(), "5: a velocity stands"

    @rule()
    def halt(self):
        self.loop.latch(Hold("halted", ""))
        self.must_stay_latched = True

    @precondition(lambda self: self.must_stay_latched)
    @rule(takes_model=st.booleans())
    def resume(self, takes_model):
        if takes_model:
            self.loop.bind(Binding(self.served, self.limits, self.hz))
        self.loop.resume()
        self.must_stay_latched, self.idle_since_s, self.grace_s, self.motion = False, None, None, None
        self.restart = self.restart or "resume"

    def teardown(self):
        if hasattr(self, "arm"):
            self.stop()

    def step(self, pace, reading, fault=None, is_wrong=False):
        is_true = reading is self.arm.pose
        self.now_s += pace / self.hz
        self.arm.wait(pace / self.hz)
        reading = self.arm.pose.copy() if is_true else reading
        assert (np.abs(self.arm.pose) <= END + 1e-3).all(), "1: out of range"
        for reply in [reply for reply in self.replies if reply[2] <= self.now_s]:
            self.replies.remove(reply)
            self.loop.receive(*reply)
        try:
            if fault:
                self.loop.observe_fault(self.now_s, fault, reading)
            elif request := self.loop.observe(self.now_s, reading):
                self.ask(request, reading)
        except RequestError:
            assert (self.restart, reading) == ("reset", None)
            self.must_stay_latched |= self.loop.supervisor.latch is not None
            self.idle_since_s = self.now_s if self.idle_since_s is None else self.idle_since_s
            self.grace_s = 2 * self.loop.latency.seconds if self.grace_s is None else self.grace_s
            self.stop()
            return
        command = self.loop.command(self.now_s)
        self.calm_readings = 0 if is_wrong else self.calm_readings + is_true
        self.check_latch(command, fault)
        self.check_travel(command)
        self.send(command, reading if is_true else None)
        if reading is not None:
            self.watched_s = self.watched_s + pace / self.hz if command.latched else 0

    def ask(self, request, reading):
        is_velocity = self.joints.is_velocity
        rows = np.where(is_velocity, reading - self.arm.pose, np.where(self.joints.is_relative, 0, reading))
        rows = np.tile(rows, (ROWS, 1))
        if self.policy == "wild":
            rows = self.rng.choice([-150, 150, 150, 150], 2) + 30 * self.rng.standard_cauchy((ROWS, 2))
        elif self.policy == "strokes":
            rows = np.where(is_velocity, stroke(self.loop._queue.played + np.arange(ROWS))[:, None], rows)
        outcome = chunk_of(rows, self.served.fingerprint) if self.fate == "answered" else failure("connection_lost", "")
        if self.fate != "lost":
            self.replies.append((request.id, outcome, self.now_s + self.delay_s))

    def check_latch(self, command, fault):
        self.idle_since_s = self.now_s if self.idle_since_s is None else self.idle_since_s
        if self.grace_s is None and command.holding:
            self.grace_s = 2 * self.loop.latency.seconds
        is_overdue = self.now_s - self.idle_since_s > MAX_HOLD_S + (0 if fault else self.grace_s or 0) + 1e-6
        if self.auto_resume and command.holding:
            self.may_be_at = "measured"  # It may resume by itself.
        self.must_stay_latched |= (is_overdue and not self.auto_resume) or command.latched
        assert command.latched == self.must_stay_latched, "2: it did not latch, or let go"
        assert command.holding or not command.latched, "2: it moves while latched"
        if not command.holding:
            self.idle_since_s, self.grace_s = self.now_s + 1 / self.hz, None

    def check_travel(self, command):
        if self.policy != "strokes" or not self.joints.is_velocity[0] or command.holding or command.clamped:
            self.motion = None
            return
        played = self.loop._queue.played
        self.motion = self.motion or (played, self.arm.pose[0])
        planned = stroke(np.arange(self.motion[0], played)).sum() / self.hz
        # No controller can foresee one late step, nor take back a correction that was under way. And the ramp costs.
        slack = STROKE_SPEED * (self.arm.timeout_s + 0.2)
        assert abs(self.arm.pose[0] - self.motion[1] - planned) <= slack, "3: the travel depends on the loop's rate"

    def send(self, command, measured=None):
        is_position = ~self.joints.is_velocity
        starts = [] if self.arm.command is None else [self.arm.command.action]
        if measured is not None:
            self.readings = [*self.readings[-8:], measured]
        if self.restart and measured is not None:
            keeps_grip = self.joints.is_gripper & (self.restart == "resume")
            is_doubted = self.restart == "resume" and self.watched_s >= 1
            starts = [np.where(keeps_grip, starts[0], measured) if starts else measured] + self.readings * is_doubted
            self.restart, self.may_be_at = None, "measured"
        elif self.restart or self.may_be_at:
            starts += self.readings
        nearest = np.min([np.abs(command.action - start) for start in starts], axis=0)
        assert (nearest[is_position] <= SPEED / self.hz + 1e-3).all(), "1: more than one step"
        assert (np.abs(command.action[~is_position]) <= SPEED + 1e-3).all(), "1: too fast"
        if self.policy == "stay":
            assert (np.where(is_position, command.action > 19, command.action == 0)).all(), "4: redirected"
        self.may_be_at = self.may_be_at if command.holding else None
        self.arm.send(command)


def stroke(rows):
    """There and back, a second each."""
    return np.where(rows // STROKE_ROWS % 2, STROKE_SPEED, -STROKE_SPEED)


@pytest.mark.timeout(0)
def test_no_order_of_faults_breaks_an_invariant():
    sequences, first_seed = int(os.environ.get("TAKTD_SEQUENCES", "300")), int(os.environ.get("TAKTD_SEED", "0"))
    # In batches, because Hypothesis keeps every sequence that it has tried.
    batch = settings(
        max_examples=min(sequences, 1000), stateful_step_count=20, deadline=None, suppress_health_check=[*HealthCheck]
    )
    for number in range(math.ceil(sequences / 1000)):
        run_state_machine_as_test(seed(f"{first_seed}/{number}")(lambda: Faults()), settings=batch)
