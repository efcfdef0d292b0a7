"""A task that a small policy learns on a CPU: bring a hand to the red disc, which only the camera shows.

LeRobot's commands find it with `--env.discover_packages_path=benchmarks.reach --env.type=reach`.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from lerobot.configs import FeatureType, PolicyFeature
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from lerobot.envs.configs import EnvConfig

TASK = "Reach the red disc."
JOINTS = ["x", "y"]
FPS = 10
STEPS = 10
FRAME_PX = 64
# Lengths are in halves of the table, which spans -1 to 1.
DISC_RADIUS = 0.14
HAND_RADIUS = 0.08
MAX_MOVE = 0.4
SUCCESS_DISTANCE = 0.1

Observation = dict[str, Any]


class Reach(gym.Env):
    """A table seen from above, with a hand, a red goal and a blue decoy. An action is where the hand should go.

    The reward is minus the distance to the goal. An episode succeeds if the hand ends it at the goal.
    """

    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": FPS}
    render_mode = "rgb_array"
    task = task_description = TASK

    def __init__(self) -> None:
        frame = gym.spaces.Box(0, 255, (FRAME_PX, FRAME_PX, 3), np.uint8)
        self.action_space = gym.spaces.Box(-1, 1, (2,), np.float32)
        self.observation_space = gym.spaces.Dict(
            {"pixels": gym.spaces.Dict({"top": frame}), "agent_pos": self.action_space}
        )
        centres = (np.arange(FRAME_PX) + 0.5) * 2 / FRAME_PX - 1
        self._pixels = np.stack(np.meshgrid(centres, centres), axis=-1)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Observation, dict]:
        super().reset(seed=seed)
        self.hand, self.goal, self._decoy = self.np_random.uniform(-0.75, 0.75, (3, 2))
        self._table_grey = self.np_random.uniform(90, 130)
        self._steps = 0
        return self._observe(), {"is_success": False}

    def step(self, action: np.ndarray) -> tuple[Observation, float, bool, bool, dict]:
        self.hand = self.hand + _shortened(np.clip(action, -1, 1) - self.hand)
        self._steps += 1
        distance = float(np.linalg.norm(self.goal - self.hand))
        ended = self._steps == STEPS
        return self._observe(), -distance, ended, False, {"is_success": ended and distance < SUCCESS_DISTANCE}

    def render(self) -> np.ndarray:
        frame = np.full((FRAME_PX, FRAME_PX, 3), self._table_grey)
        for centre, radius, colour in (
            (self._decoy, DISC_RADIUS, (40, 70, 220)),
            (self.goal, DISC_RADIUS, (230, 40, 40)),
            (self.hand, HAND_RADIUS, (60, 200, 80)),
        ):
            # Soft edges show a position to less than a pixel.
            inside_px = (radius - np.linalg.norm(self._pixels - centre, axis=-1, keepdims=True)) * FRAME_PX / 2
            frame += np.clip(inside_px + 0.5, 0, 1) * (colour - frame)
        return frame.round().astype(np.uint8)

    def _observe(self) -> Observation:
        return {"pixels": {"top": self.render()}, "agent_pos": self.hand.astype(np.float32)}


def _shortened(move: np.ndarray) -> np.ndarray:
    return move * MAX_MOVE / max(MAX_MOVE, np.linalg.norm(move))


gym.register("gym_reach/Reach-v0", Reach, max_episode_steps=STEPS)


@EnvConfig.register_subclass("reach")
@dataclass
class ReachConfig(EnvConfig):
    """The task as LeRobot's commands know it."""

    task: str | None = "Reach-v0"
    fps: int = FPS
    features: dict[str, PolicyFeature] = field(
        default_factory=lambda: {
            "action": PolicyFeature(FeatureType.ACTION, (2,)),
            "agent_pos": PolicyFeature(FeatureType.STATE, (2,)),
            "pixels/top": PolicyFeature(FeatureType.VISUAL, (FRAME_PX, FRAME_PX, 3)),
        }
    )
    features_map: dict[str, str] = field(
        default_factory=lambda: {
            "action": "action",
            "agent_pos": "observation.state",
            "pixels/top": "observation.images.top",
        }
    )

    @property
    def gym_kwargs(self) -> dict:
        return {}


def record(root: Path, seeds: range, *, video: bool = False) -> None:
    """Writes a LeRobotDataset with one scripted demonstration for each seed."""
    joints = {"dtype": "float32", "shape": (2,), "names": JOINTS}
    camera = {
        "dtype": "video" if video else "image",
        "shape": (FRAME_PX, FRAME_PX, 3),
        "names": ["height", "width", "channels"],
    }
    features = {"observation.images.top": camera, "observation.state": joints, "action": joints}
    dataset = LeRobotDataset.create(f"local/{root.name}", FPS, features, root=root, use_videos=video)
    env = Reach()
    for seed in seeds:
        observation, _ = env.reset(seed=seed)
        for _ in range(STEPS):
            action = (env.hand + _shortened(env.goal - env.hand)).astype(np.float32)
            seen = {
                "observation.images.top": observation["pixels"]["top"],
                "observation.state": observation["agent_pos"],
            }
            dataset.add_frame({**seen, "action": action, "task": TASK})
            # The hand is jostled, or a policy would learn to stay wherever it has stopped.
            observation, *_ = env.step(action + env.np_random.normal(0, 0.15, 2))
        dataset.save_episode()
    dataset.finalize()
