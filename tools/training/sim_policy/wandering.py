"""The expert with a wandering hand. In its own episodes, the state gives the action away."""

from collections.abc import Iterator

import numpy as np

from taktd.robots.sim.robot import SimRobot
from taktd.robots.sim.scenes import SimVector
from taktd.robots.sim.tasks import TASKS
from tools.training.sim_policy.expert import TOP_SPEED_M_S, expert_action


def wander(robot: SimRobot, seed: int, ticks: int) -> Iterator[SimVector]:
    """Begins an episode, and yields each action just before it is carried out."""
    rng = np.random.default_rng([seed, 3])
    robot.reset(TASKS[seed % len(TASKS)], seed)
    planned, stray, stray_ticks = np.array([0, 0, 0, 1.0]), None, 0
    for _ in range(ticks):
        if not stray_ticks:
            stray_ticks = rng.integers(3, 20)
            velocity = rng.normal(0, rng.choice([0, 0.15, 0.3]), 3).clip(-TOP_SPEED_M_S, TOP_SPEED_M_S)
            opening = rng.random() if rng.random() < 0.25 else planned[3]
            stray = np.append(velocity, opening) if rng.random() < 0.35 else None
        stray_ticks -= 1
        planned = expert_action(robot.scene, robot.task, planned)
        action = planned + rng.normal(0, 0.02, 4) * (1, 1, 1, 0) if stray is None else stray
        yield action
        robot.act(action)
