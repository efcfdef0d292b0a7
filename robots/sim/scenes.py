"""Meta-World's arm, faucet and puck, arranged so that a picture does not give the task away."""

from abc import ABC, abstractmethod
from typing import Any

import mujoco
import numpy as np
from metaworld.envs import SawyerFaucetOpenEnvV3, SawyerPushEnvV3
from numpy.typing import NDArray

from taktd.robots.sim.tasks import HZ, SimTask

SimVector = NDArray[np.float64]
Marker = tuple[SimVector, tuple[float, float, float, float]]
"""A ball that only cameras see: its position and its colour."""

_SETTLING_TICKS = 50
_WHOLE_STATE = mujoco.mjtState.mjSTATE_INTEGRATION


class Scene(ABC):
    """The physics of one table. Positions are in metres."""

    hand_start: tuple[float, float, float]
    object_range: tuple[tuple[float, float], tuple[float, float]]

    def __init__(self, environment: Any) -> None:
        self._environment = environment
        self.model, self.data = environment.model, environment.data
        self.model.site_rgba[:, 3] = 0
        self.markers: list[Marker] = []
        self.data.mocap_pos[0] = self.hand_start
        for _ in range(_SETTLING_TICKS):
            self.advance(np.array([0, 0, 0, 1.0]))
        self._at_rest = self.snapshot()

    @property
    def hand(self) -> SimVector:
        return np.array(self._environment.get_endeff_pos())

    @property
    def opening(self) -> float:
        gap_m = np.linalg.norm(self.data.body("rightclaw").xpos - self.data.body("leftclaw").xpos)
        return min(float(gap_m) / 0.1, 1.0)

    def advance(self, action: SimVector) -> None:
        """One tick of Meta-World's own control: a displacement of the hand's target, and a grip effort."""
        environment = self._environment
        environment.set_xyz_action(action[:3] / HZ / environment.action_scale)
        effort = 1 - 2 * action[3]
        environment.do_simulation([effort, -effort], environment.frame_skip)
        mujoco.mj_kinematics(self.model, self.data)

    def reset(self, rng: np.random.Generator) -> None:
        self.restore(self._at_rest)
        self.place_object(rng.uniform(*self.object_range))

    def snapshot(self) -> SimVector:
        state = np.empty(mujoco.mj_stateSize(self.model, _WHOLE_STATE))
        mujoco.mj_getState(self.model, self.data, state, _WHOLE_STATE)
        return state

    def restore(self, state: SimVector) -> None:
        mujoco.mj_setState(self.model, self.data, state, _WHOLE_STATE)
        mujoco.mj_kinematics(self.model, self.data)

    def move_object(self, rng: np.random.Generator, distance_m: float) -> None:
        """Moves the object to a random place in its range that is at least this far away."""
        while np.linalg.norm((place := rng.uniform(*self.object_range)) - self.object[:2]) < distance_m:
            pass
        self.place_object(place)

    @property
    @abstractmethod
    def object(self) -> SimVector: ...

    @property
    @abstractmethod
    def grip_point(self) -> SimVector:
        """The part of the object that the hand goes for."""

    @abstractmethod
    def place_object(self, place: SimVector) -> None: ...

    @abstractmethod
    def is_done(self, task: SimTask) -> bool:
        """Whether the object is within Meta-World's distance of the goal."""


class FaucetScene(Scene):
    """A table with a faucet, to be opened or closed."""

    hand_start = (0.0, 0.5, 0.27)
    object_range = ((-0.1, 0.8), (0.1, 0.87))
    HANDLE_M = 0.175

    def __init__(self) -> None:
        super().__init__(SawyerFaucetOpenEnvV3())

    @property
    def object(self) -> SimVector:
        return np.array(self.data.body("faucet_link2").xpos)

    @property
    def angle_rad(self) -> float:
        """The handle's angle, positive towards open."""
        return float(self.data.joint("knob_Joint_1").qpos[0])

    @property
    def grip_point(self) -> SimVector:
        return np.asarray(self.object + self.HANDLE_M * np.array([np.sin(self.angle_rad), -np.cos(self.angle_rad), 0]))

    def place_object(self, place: SimVector) -> None:
        self.model.body("faucetBase").pos[:2] = place
        mujoco.mj_kinematics(self.model, self.data)

    def is_done(self, task: SimTask) -> bool:
        goal = self.object + np.array([self.HANDLE_M if task.name == "faucet-open" else -self.HANDLE_M, 0, 0])
        return bool(np.linalg.norm(self.grip_point - goal) <= 0.07)


class PuckScene(Scene):
    """A table with a puck, to be pushed or lifted to a marker."""

    hand_start = (0.0, 0.55, 0.25)
    object_range = ((-0.1, 0.6), (0.1, 0.7))

    def __init__(self) -> None:
        super().__init__(SawyerPushEnvV3())

    @property
    def object(self) -> SimVector:
        return np.array(self.data.body("obj").xpos)

    @property
    def grip_point(self) -> SimVector:
        return self.object

    def goal(self, task: SimTask) -> SimVector:
        return self.markers[task.name == "pick-place"][0]

    def reset(self, rng: np.random.Generator) -> None:
        super().reset(rng)
        on_table, in_air = (np.append(rng.uniform((-0.1, 0.82), (0.1, 0.9)), height) for height in (0.02, 0.18))
        self.markers = [(on_table, (0, 0.8, 0, 1)), (in_air, (0, 0, 0.8, 1))]

    def place_object(self, place: SimVector) -> None:
        joint = self.data.joint("objjoint")
        joint.qpos[:], joint.qvel[:] = (*place, 0.02, 1, 0, 0, 0), 0
        mujoco.mj_kinematics(self.model, self.data)

    def is_done(self, task: SimTask) -> bool:
        return bool(np.linalg.norm(self.object - self.goal(task)) <= (0.05 if task.name == "push" else 0.07))
