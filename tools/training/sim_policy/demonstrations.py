"""Training data: the expert recovering from shoves, pauses, late reactions and a moved object."""

import multiprocessing
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from taktd.robots.sim.robot import SimRobot
from taktd.robots.sim.scenes import SimVector
from taktd.robots.sim.tasks import CAMERA, STATE, TASKS
from taktd.runtime.evaluation.episodes import FIRST_TRAINING_SEED
from tools.training.sim_policy.expert import TOP_SPEED_M_S, expert_action

CHUNK_ROWS = 32
_FRAME_EVERY_TICKS = 3
_LONGEST_EPISODE_TICKS = 220

Samples = dict[str, np.ndarray]


def collect(episodes: int, processes: int) -> Samples:
    seeds = np.array_split(FIRST_TRAINING_SEED + np.arange(episodes), processes)
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        parts = list(pool.map(_collect, seeds))
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}


def _collect(seeds: np.ndarray) -> Samples:
    samples: defaultdict[str, list[np.ndarray]] = defaultdict(list)
    with SimRobot() as robot:
        for seed in seeds.tolist():
            rng = np.random.default_rng([seed, 1])
            robot.reset(TASKS[seed % len(TASKS)], seed)
            action, ticks = np.array([0, 0, 0, 1.0]), 0
            while ticks < _LONGEST_EPISODE_TICKS and not robot.succeeded:
                length = int(rng.integers(9, 45))
                action = _upset(robot, _demonstrate(robot, action, length, samples), rng)
                ticks += length
    return {key: np.stack(values) for key, values in samples.items()}


def _demonstrate(
    robot: SimRobot, action: SimVector, ticks: int, samples: defaultdict[str, list[np.ndarray]]
) -> SimVector:
    """The expert goes on past the end, and is then wound back, so that no chunk holds the upset that follows."""
    scene, actions, starts = robot.scene, [], []
    for tick in range(ticks + CHUNK_ROWS):
        if tick < ticks and tick % _FRAME_EVERY_TICKS == 0:
            observation = robot.observe()
            markers = [position for position, _ in scene.markers] or [scene.object] * 2
            samples["frames"].append(observation[CAMERA])
            samples["states"].append(observation[STATE])
            samples["tasks"].append(np.array(TASKS.index(robot.task)))
            samples["places"].append(np.float32([scene.object, scene.grip_point, *markers]).ravel())
            starts.append(tick)
        elif tick == ticks:
            at_end = scene.snapshot()
        actions.append(action := expert_action(scene, robot.task, action))
        robot.act(action)
    samples["chunks"] += [np.float32(actions[start : start + CHUNK_ROWS]) for start in starts]
    scene.restore(at_end)
    return actions[ticks - 1]


def _upset(robot: SimRobot, action: SimVector, rng: np.random.Generator) -> SimVector:
    scene, action = robot.scene, action.copy()
    kind = rng.choice(["shove", "pause", "late", "moved"], p=[0.35, 0.15, 0.2, 0.3])
    if kind == "shove":
        action[:3] = np.clip(action[:3] + rng.normal(0, 0.2, 3), -TOP_SPEED_M_S, TOP_SPEED_M_S)
        action[3] = 1 - action[3] if rng.random() < 0.15 else action[3]
    elif kind == "pause":
        action[:3] = 0
    elif kind == "moved" and np.linalg.norm(scene.hand - scene.grip_point) > 0.075:
        scene.move_object(rng, distance_m=0.03)
    for _ in range(rng.integers(1, 13)):
        robot.act(action)
    return action
