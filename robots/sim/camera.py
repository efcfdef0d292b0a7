"""Pictures of a scene. Software rendering is slow, so the policy's camera leaves out all that it can."""

import mujoco
import numpy as np
from numpy.typing import NDArray

from taktd.robots.sim.scenes import Scene
from taktd.robots.sim.tasks import LABELS

_MARKER_RADIUS_M = 0.02
_ARM_GROUP = 5
_LABEL_OF_BODY = {"base": "gripper", "faucetBase": "faucet", "obj": "puck"}


class Camera:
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
