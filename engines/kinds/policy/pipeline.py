"""A policy: encode the observation once, then run the solver over the result."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from taktd.engines.arrays import Array, Floats
from taktd.engines.backends.base import Backend
from taktd.engines.bundle.manifest import Stage
from taktd.engines.errors import InferenceError, listing
from taktd.engines.kinds.policy import joints
from taktd.engines.kinds.policy.guidance import Guidance, Prefix
from taktd.engines.kinds.policy.instruction import InstructionEncoder
from taktd.engines.kinds.policy.noise import checked_noise, draw_noise
from taktd.engines.kinds.policy.observation import RawObservation, check_observation
from taktd.engines.kinds.policy.runner import Runner
from taktd.engines.kinds.policy.spec import PolicySpec
from taktd.engines.kinds.policy.tensors import Inputs, camera_tensors, shared_tensors
from taktd.engines.kinds.policy.training_range import Outlier, TrainingRange
from taktd.engines.kinds.policy.wiring import check_wiring, tensors_read
from taktd.engines.kinds.world.model import WorldModel
from taktd.engines.progress import Progress, quiet
from taktd.engines.stepping import Step, Steps, StepTimes, finish


@dataclass(frozen=True)
class Prediction:
    actions: Floats
    """(rows, joints) in the robot's units. Row 0 is for the observation's own tick."""
    latents: Floats | None
    """What the solver read, for verification."""
    warnings: list[str]
    outliers: list[Outlier]


class Policy:
    """Keeps nothing from one request to the next. Use it from the thread that loaded it."""

    def __init__(self, spec: PolicySpec, runner: Runner, folder: Path, encoder: WorldModel | None = None) -> None:
        """`encoder` is the one that the spec names."""
        check_wiring(spec, runner.stages)
        self.spec = spec
        self.runner, self.times, self._encoder = runner, StepTimes(), encoder
        self._wanted = tensors_read(runner.stages)
        self._instructions = InstructionEncoder(spec.instruction, folder)
        self._trained = TrainingRange.of_state(spec)
        self._rng = np.random.default_rng()

    @classmethod
    def load(
        cls,
        spec: PolicySpec,
        stages: Sequence[Stage],
        folder: Path,
        backend: Backend,
        progress: Progress = quiet,
        encoder: WorldModel | None = None,
    ) -> "Policy":
        return cls(spec, backend.runner(spec, stages, folder, progress), folder, encoder)

    def draw_noise(self) -> Floats:
        return draw_noise(self.spec, self._rng)

    def predict(
        self,
        raw: RawObservation,
        noise: Array | str | None = None,
        prefix: Prefix | None = None,
        *,
        with_latents: bool = True,
    ) -> Prediction:
        """On a GPU, the latents cost a second download."""
        return finish(self.predicting(raw, noise, prefix, with_latents), self.times)

    def predicting(
        self, raw: RawObservation, noise: Array | str | None, prefix: Prefix | None, with_latents: bool
    ) -> Steps[Prediction]:
        """On a CPU, several may be under way at once."""
        spec = self.spec
        observation = check_observation(raw, spec)
        state, origin = joints.normalize_state(observation.state, spec), joints.action_origin(observation.state, spec)
        ids = self._instructions.encode(observation.instruction, state)
        start, step_noise = checked_noise(self.draw_noise() if noise is None else noise, spec)
        guidance, is_flow = None if prefix is None else Guidance(prefix, spec, origin), spec.solver.method == "flow"
        inputs = Inputs(
            cameras=[camera_tensors(view, spec.images, self._wanted) for view in observation.views],
            shared=shared_tensors(spec, ids, state, observation.views, self._wanted),
            noise=start,
            guidance=guidance if is_flow else None,
        )
        if step_noise is not None:
            inputs.shared["step_noise"] = step_noise
        if self._encoder is not None:
            frames = {view.camera.name: view.frame for view in observation.views}
            latent = yield from self._encoder.encoding(frames | {spec.state.name: observation.state})
            inputs.shared["latents"] = latent[None]
        actions, latents = yield from self.runner.solve(inputs, with_latents)
        yield Step("finish")
        actions = actions[spec.solver.first_row :][: spec.action.rows]
        actions = guidance.blended_into(actions) if guidance and not is_flow else actions
        actions = joints.unnormalize_actions(actions, spec) + origin
        outliers = self._trained.outliers(observation.state)
        if not np.isfinite(actions).all():
            far = f" It is far outside training at {listing(each.joint for each in outliers)}." if outliers else ""
            raise InferenceError(
                f"the model gave NaN or infinite actions. Check that the state is in training's units.{far}"
            )
        return Prediction(actions, latents, observation.warnings, outliers)
