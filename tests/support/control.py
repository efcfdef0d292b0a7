"""The control loop on a made-up clock, with chunks handed to it as data."""

import numpy as np

from taktd.robots import Chunk, Joint, Limits, Timing
from taktd.robots.control.action_queue import MODES
from taktd.robots.control.binding import Binding, JointVector, PolicyFacts
from taktd.robots.control.loop import ControlLoop, LoopSettings
from taktd.robots.control.timing import LatencyEstimate

INF = float("inf")


def facts(names=("pan",), *, rows=16, hz=30, space="absolute", statistics=None, state=None):
    action = JointVector(len(names), list(names), statistics or {})
    return PolicyFacts("first", rows, rows, hz, space, action, state or action, "observation.state")


def free(*names, **limits):
    unlimited = {"low": -INF, "high": INF, "max_speed": INF, "max_acceleration": INF}
    return Limits([Joint(name, **unlimited | limits) for name in names])


def chunk_of(actions, fingerprint="first", instance="daemon"):
    actions = np.array(actions, np.float32)
    return Chunk(actions.reshape(len(actions), -1), Timing(5, 4, 1, 0, 3, {}), "arm", fingerprint, instance, ())


def constant(*row, rows=16):
    return lambda rig, request: np.tile(row, (rows, 1))


def ramp(rows=16):
    """Goes on from wherever the robot is, by 1 per row."""
    return lambda rig, request: rig.pose + 1 + np.arange(rows)[:, None]


class Rig:
    """`answer(rig, request)` gives rows, a Chunk, an error, or None for a lost reply. The arm follows its command."""

    def __init__(self, answer, mode="async", *, policy=None, limits=None, hz=None, delay_s=0.1, pose=0.0, **settings):
        policy = policy or facts()
        self.binding = Binding(policy, limits or free(*policy.action.names), hz)
        self.answer, self.delay_s = answer, delay_s
        estimate = LatencyEstimate(0 if callable(delay_s) else delay_s)
        self.loop = ControlLoop(self.binding, LoopSettings(MODES.get(mode, mode), **settings), estimate)
        self.pose = np.full(policy.action.size, pose, np.float64)
        self.now_s, self.requests, self.commands, self.under_way = 0.0, [], [], []

    def tick(self, fault=None):
        self._deliver()
        if fault is not None:
            self.loop.observe_fault(self.now_s, fault)
        elif request := self.loop.observe(self.now_s, self.pose.copy()):
            self.requests.append(request)
            outcome = self.answer(self, request)
            if outcome is not None:
                outcome = chunk_of(outcome) if isinstance(outcome, np.ndarray) else outcome
                delay_s = self.delay_s(self) if callable(self.delay_s) else self.delay_s
                self.under_way.append((self.now_s + delay_s, request.id, outcome))
            self._deliver()
        command = self.loop.command(self.now_s)
        moved = self.pose + command.action / self.binding.hz
        self.pose = np.where(self.binding.joints.is_velocity, moved, command.action)
        self.now_s += 1 / self.binding.hz
        self.commands.append(command)
        return command

    def run(self, ticks, fault=None):
        return [self.tick(fault) for _ in range(ticks)]

    def until_moving(self):
        return next(command for _ in range(10_000) if not (command := self.tick()).holding)

    def _deliver(self):
        due = [reply for reply in self.under_way if reply[0] <= self.now_s + 1e-9]
        self.under_way = [reply for reply in self.under_way if reply[0] > self.now_s + 1e-9]
        for arrived_s, request_id, outcome in sorted(due, key=lambda reply: reply[0]):
            self.loop.receive(request_id, outcome, arrived_s)


def actions(commands, joint=0):
    return [float(command.action[joint]) for command in commands if not command.holding]
