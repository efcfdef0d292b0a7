"""Training data: what the camera saw, what was done next, and where things truly were."""

import numpy as np

from taktd.robots.sim.robot import SimRobot
from taktd.robots.sim.tasks import CAMERA
from taktd.runtime.evaluation.episodes import FIRST_TRAINING_SEED
from tools.training.sim_policy.wandering import wander

FRAME_EVERY_TICKS = 4
_EPISODE_TICKS = 104
# Beyond those of the policy's demonstrations.
_FIRST_SEED = FIRST_TRAINING_SEED + 10**6


def collect(episodes: int) -> dict[str, np.ndarray]:
    """Every array begins with an axis of episodes and one of time."""
    with SimRobot() as robot:
        played = [_play(robot, seed) for seed in range(_FIRST_SEED, _FIRST_SEED + episodes)]
    return {key: np.stack([episode[key] for episode in played]) for key in played[0]}


def _play(robot: SimRobot, seed: int) -> dict[str, np.ndarray]:
    frames, states, places, actions = [], [], [], []
    for tick, action in enumerate(wander(robot, seed, _EPISODE_TICKS)):
        scene = robot.scene
        if tick % FRAME_EVERY_TICKS == 0:
            frames.append(robot.observe()[CAMERA])
        markers = [position for position, _ in scene.markers] or [scene.object] * 2
        states.append(robot.read_state())
        places.append(np.ravel([scene.object, scene.grip_point, *markers]))
        actions.append(action)
    numbers = {"states": states, "places": places, "actions": actions}
    return {"frames": np.stack(frames)} | {key: np.float32(values) for key, values in numbers.items()}
