"""The simulated robot and its camera, as a control loop sees them. Call `require_simulator` before importing it."""

import mujoco
import numpy as np
from numpy.typing import ArrayLike, NDArray

from taktd.robots.sim.scenes import FaucetScene, PuckScene, Scene
from taktd.robots.sim.tasks import CAMERA, FRAME_PX, HZ, LABELS, STATE, TASKS, SimTask

_MARKER_RADIUS_M = 0.02
_ARM_GROUP = 5
_LABEL_OF_BODY = {"base": "gripper", "faucetBase": "faucet", "obj": "puck"}

# As on a real sensor, no two frames are equal, so a scene at rest does not look like a frozen camera.
_NOISE_LEVELS = 2
# The disturbance comes when the hand is about to arrive, and moves the object by more than the gripper's width.
_DISTURB_WITHIN_M, _DISTURB_BY_M = 0.12, 0.08


class SimCamera:
    """A camera on a scene. Software rendering is slow, so the policy's camera leaves out all that it can."""

    def __init__(self, scene: Scene, size_px: int, *, whole_arm: bool = False) -> None:
        self._scene = scene
        model = scene.model
        model.vis.quality.offsamples = model.vis.quality.shadowsize = 0
        model.vis.quality.numslices, model.vis.quality.numstacks, model.vis.quality.numquads = 12, 6, 1
        model.vis.global_.offwidth = model.vis.global_.offheight = size_px
        on_arm = model.body_rootid[model.geom_bodyid] == model.body("base").id
        model.geom_group[on_arm & (model.geom_type == mujoco.mjtGeom.mjGEOM_MESH)] = _ARM_GROUP
        self._options = mujoco.MjvOption()
        self._options.geomgroup[_ARM_GROUP] = whole_arm
        self._view = mujoco.MjvCamera()
        self._view.lookat[:] = 0, 0.72, 0.1
        self._view.distance, self._view.azimuth, self._view.elevation = 0.95 if whole_arm else 0.72, -130, -42
        self._renderer = mujoco.Renderer(model, size_px, size_px)
        for flag in (mujoco.mjtRndFlag.mjRND_SHADOW, mujoco.mjtRndFlag.mjRND_REFLECTION):
            self._renderer.scene.flags[flag] = False

    def capture(self) -> NDArray[np.uint8]:
        self._arrange()
        return np.asarray(self._renderer.render())

    def labels(self) -> NDArray[np.uint8]:
        """For each pixel, the index in LABELS of what it shows."""
        self._arrange()
        self._renderer.enable_segmentation_rendering()
        index, kind = np.moveaxis(self._renderer.render(), 2, 0)
        self._renderer.disable_segmentation_rendering()
        model = self._scene.model
        names = (_LABEL_OF_BODY.get(model.body(root).name, "background") for root in model.body_rootid)
        by_body = np.array([LABELS.index(name) for name in names], np.uint8)
        by_body[(by_body == LABELS.index("gripper")) & (model.body_weldid == 0)] = 0  # The arm's pedestal.
        labels = np.where(kind == mujoco.mjtObj.mjOBJ_GEOM, by_body[model.geom_bodyid[index]], 0)
        return np.where(kind == mujoco.mjtObj.mjOBJ_UNKNOWN, LABELS.index("marker"), labels).astype(np.uint8)

    def _arrange(self) -> None:
        mujoco.mj_camlight(self._scene.model, self._scene.data)
        self._renderer.update_scene(self._scene.data, self._view, self._options)
        drawing = self._renderer.scene
        for position, colour in self._scene.markers:
            size, upright = np.full(3, _MARKER_RADIUS_M), np.eye(3).ravel()
            ball = drawing.geoms[drawing.ngeom]
            mujoco.mjv_initGeom(ball, mujoco.mjtGeom.mjGEOM_SPHERE, size, position, upright, np.array(colour, "f"))
            ball.segid, ball.objtype, ball.objid = drawing.ngeom, mujoco.mjtObj.mjOBJ_UNKNOWN, 0
            drawing.ngeom += 1

    def close(self) -> None:
        self._renderer.close()


class SimRobot:
    """A simulated arm with a camera.

    Time passes only in `act`, by 1/80 s. An episode depends only on its task, its seed and the actions.
    """

    def __init__(self, frame_px: int = FRAME_PX) -> None:
        self._scenes: dict[str, Scene] = {"faucet": FaucetScene(), "puck": PuckScene()}
        self._cameras = {name: SimCamera(scene, frame_px) for name, scene in self._scenes.items()}
        self.reset(TASKS[0], seed=0)

    @property
    def scene(self) -> Scene:
        return self._scenes[self.task.scene]

    @property
    def succeeded(self) -> bool:
        return self.scene.is_done(self.task)

    def reset(self, task: SimTask, seed: int, *, disturbed: bool = False) -> None:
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
