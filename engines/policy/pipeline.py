"""A flow-matching policy: encode the observation once, then run the solver over the result."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from taktd.engines.arrays import Array, Floats
from taktd.engines.backends.base import Backend
from taktd.engines.bundle.manifest import Role, Stage
from taktd.engines.bundle.policy_spec import PolicySpec
from taktd.engines.errors import InferenceError
from taktd.engines.policy import joints
from taktd.engines.policy.guidance import Guidance, Prefix
from taktd.engines.policy.instruction import InstructionEncoder
from taktd.engines.policy.noise import draw_noise
from taktd.engines.policy.observation import RawObservation, View, check_numbers, check_observation
from taktd.engines.policy.wiring import LoadedStage, check_wiring


@dataclass(frozen=True)
class Prediction:
    actions: Floats
    """(rows, joints) in the robot's units. Row 0 is for the observation's own tick."""
    latents: Floats | None
    """What the solver read, for verification."""
    stages_ms: dict[str, float]
    warnings: list[str]


class _Laps:
    """Books each stretch of time to one name, so that the stages add up to the whole."""

    def __init__(self) -> None:
        self.totals_ms: dict[str, float] = {}
        self._last_s = time.perf_counter()

    def book(self, name: str) -> None:
        now_s = time.perf_counter()
        self.totals_ms[name] = self.totals_ms.get(name, 0.0) + 1e3 * (now_s - self._last_s)
        self._last_s = now_s


class Policy:
    """Keeps nothing from one request to the next. Use it from one thread at a time."""

    def __init__(self, spec: PolicySpec, stages: Sequence[LoadedStage], folder: Path, camera_lanes: int = 1) -> None:
        check_wiring(spec, stages)
        self.spec = spec
        self._stages = stages
        self._instructions = InstructionEncoder(spec.instruction, folder)
        self._map = map if camera_lanes == 1 else ThreadPoolExecutor(camera_lanes, "taktd-camera").map
        self._rng = np.random.default_rng()

    @classmethod
    def load(cls, spec: PolicySpec, stages: Sequence[Stage], folder: Path, backend: Backend) -> "Policy":
        lanes = backend.lanes_for(sum(camera.required for camera in spec.cameras))
        loaded = [
            (stage, backend.load(folder / stage.file, lanes if stage.role == "camera" else 1)) for stage in stages
        ]
        return cls(spec, loaded, folder, lanes)

    # Overflow ends in the check for finite actions, with a better message than numpy's warning.
    @np.errstate(all="ignore")
    def predict(
        self, raw: RawObservation, noise: Array | str | None = None, prefix: Prefix | None = None
    ) -> Prediction:
        spec, laps = self.spec, _Laps()
        observation = check_observation(raw, spec)
        actions = draw_noise(spec, self._rng) if noise is None else check_numbers("noise", noise, spec.noise_shape)
        guidance = None if prefix is None else Guidance(prefix, spec)
        tensors = {
            "token_ids": self._instructions.encode(observation.instruction),
            "state": joints.normalize_state(observation.state, spec)[None, None],
        }
        laps.book("prepare")

        tensors |= self._encode_views(observation.views, laps)
        self._run("encode", tensors, laps)
        for step in range(spec.solver.steps):
            tensors |= {"noisy_actions": actions[None], "step": np.array([step], np.int64)}
            increment = np.float32(spec.solver.step_size) * self._run("step", tensors, laps)["velocity"][0]
            if guidance is not None:
                increment += guidance.correction(actions, increment, step)
            actions = actions + increment

        actions = joints.unnormalize_actions(actions, spec)
        if not np.isfinite(actions).all():
            raise InferenceError("the model gave NaN or infinite actions. Check that the state is in training's units.")
        laps.book("finish")
        return Prediction(actions, tensors.get("latents"), laps.totals_ms, observation.warnings)

    def _encode_views(self, views: Sequence[View], laps: _Laps) -> dict[str, Array]:
        """The last camera stage's outputs, joined over the views."""
        known = [_camera_tensors(view) for view in views]
        encoded: list[dict[str, Array]] = [{}]
        for stage, session in self._stages:
            if stage.role == "camera":
                encoded = list(self._map(session.run, known))
                known = [tensors | outputs for tensors, outputs in zip(known, encoded, strict=True)]
                laps.book(stage.name)
        return {name: np.concatenate([outputs[name] for outputs in encoded]) for name in encoded[0]}

    def _run(self, role: Role, tensors: dict[str, Array], laps: _Laps) -> dict[str, Array]:
        """Run the role's stages in order, adding their outputs to `tensors`. Returns those of the last."""
        outputs: dict[str, Array] = {}
        for stage, session in self._stages:
            if stage.role == role:
                outputs = session.run(tensors)
                tensors |= outputs
                laps.book(stage.name)
        return outputs


def _camera_tensors(view: View) -> dict[str, Array]:
    scaling = view.camera.scaling
    return {
        "frame": view.frame,
        "fitted_size": np.array(view.fitted_size, np.int64),
        "pixel_offset": np.array(scaling.offset, np.float32).reshape(3, 1, 1),
        "pixel_scale": np.array(scaling.scale, np.float32).reshape(3, 1, 1),
    }
