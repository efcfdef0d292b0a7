"""The simulated robot as a control loop sees it: observe, then act. Call `require_simulator` before importing it."""

import numpy as np
from numpy.typing import ArrayLike

from taktd.robots.sim.camera import Camera
from taktd.robots.sim.scenes import FaucetScene, PuckScene, Scene
from taktd.robots.sim.tasks import CAMERA, FRAME_PX, HZ, STATE, TASKS, Task

# As on a real sensor, no two frames are equal, so a scene at rest does not look like a frozen camera.
_NOISE_LEVELS = 2
# The disturbance comes when the hand is about to arrive, and moves the object by more than the gripper's width.
_DISTURB_WITHIN_M, _DISTURB_BY_M = 0.12, 0.08


class SimRobot:
    """Time passes only in `act`, by 1/80 s. An episode depends only on its task, its seed and the actions."""

    def __init__(self, frame_px: int = FRAME_PX) -> None:
        self._scenes: dict[str, Scene] = {"faucet": FaucetScene(), "puck": PuckScene()}
        self._cameras = {name: Camera(scene, frame_px) for name, scene in self._scenes.items()}
        self.reset(TASKS[0], seed=0)

    @property
    def scene(self) -> Scene:
        return self._scenes[self.task.scene]

    @property
    def succeeded(self) -> bool:
        return self.scene.is_done(self.task)

    def reset(self, task: Task, seed: int, *, disturbed: bool = False) -> None:
        self.task = task
        self._layout_rng, self._sensor_rng = np.random.default_rng(seed).spawn(2)
        self.scene.reset(self._layout_rng)
        self._disturbance_due = disturbed
        self._velocity = np.zeros(3)

    def read_state(self) -> np.ndarray:
        return np.array([*self.scene.hand, self.scene.opening, *self._velocity], np.float32)

    def observe(self) -> dict[str, object]:
        frame = self._cameras[self.task.scene].capture()
        noise = self._sensor_rng.integers(-_NOISE_LEVELS, _NOISE_LEVELS + 1, frame.shape, np.int16)
        frame = (frame + noise).clip(0, 255).astype(np.uint8)
        return {CAMERA: frame, STATE: self.read_state(), "task": self.task.instruction}

    def labels(self) -> np.ndarray:
        """What each pixel of the frame truly shows, as an index into LABELS."""
        return self._cameras[self.task.scene].labels()

    def act(self, action: ArrayLike) -> None:
        scene = self.scene
        before = scene.hand
        scene.advance(np.asarray(action, np.float64))
        self._velocity = (scene.hand - before) * HZ
        if self._disturbance_due and np.linalg.norm(scene.hand - scene.grip_point) < _DISTURB_WITHIN_M:
            self._disturbance_due = False
            scene.move_object(self._layout_rng, _DISTURB_BY_M)

    def close(self) -> None:
        for camera in self._cameras.values():
            camera.close()

    def __enter__(self) -> "SimRobot":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
