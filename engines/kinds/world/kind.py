"""World models as a kind of model: their three operations, their cases and their measures of error."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from pydantic import model_validator

from taktd.engines.arrays import Floats, Tensors
from taktd.engines.backends.base import Backend
from taktd.engines.backends.executor import Executor
from taktd.engines.bundle.manifest import ErrorLimits, Precision
from taktd.engines.bundle.plan import ExecutionPlan
from taktd.engines.bundle.store import Bundle
from taktd.engines.errors import CaseError, LatentError, listing
from taktd.engines.kinds.base import ArrayField, Kind, Model, ObservationField, Reply, Task
from taktd.engines.kinds.cases import (
    DRIFT_LIMITS,
    Case,
    Figures,
    Scorer,
    difference,
    drift,
    relative_error,
    seeded_by,
    take_answers,
)
from taktd.engines.kinds.images import tabletop
from taktd.engines.kinds.inputs import RawObservation, names_sent
from taktd.engines.kinds.world.model import MAX_CLIP_FRAMES, MAX_HORIZON, MAX_SEQUENCES, WorldModel
from taktd.engines.kinds.world.spec import Vector, WorldSpec
from taktd.engines.progress import Progress, quiet
from taktd.engines.stepping import Steps

FIGURES = {
    "latents": "latent_drift",
    "future": "rollout_drift",
    "rewards": "reward_error",
    "values": "value_error",
    "pixels": "frame_error",
}
"""Each answer of a case, and the figure that it is judged by."""
_HORIZON, _SEQUENCES = 8, 4
# Where the actions hardly change the latent, the change is taken to be this share of it.
_SMALLEST_CHANGE = 0.1
_MID_GREY = 127.5


class Encode(Task[WorldModel]):
    """A request for the latent of an observation."""

    observation: ObservationField

    @property
    def inputs(self) -> dict[str, Any]:
        return self.observation

    def run(self, model: WorldModel, inputs: RawObservation) -> Steps[Reply]:
        return Reply(_space_of(model), {"latent": (yield from model.encoding(inputs))})


class Imagine(Task[WorldModel]):
    """A request for the future that follows an observation or a latent, under some actions."""

    observation: ObservationField | None = None
    latent: ArrayField | None = None
    latent_space: str | None = None
    actions: ArrayField
    frames: bool | None = None

    @model_validator(mode="after")
    def _has_one_start(self) -> "Imagine":
        if (self.latent is None) == (self.observation is None):
            raise ValueError("expected either 'observation' or 'latent' to start from")
        return self

    @property
    def inputs(self) -> dict[str, Any]:
        return self.observation or {}

    def run(self, model: WorldModel, inputs: RawObservation) -> Steps[Reply]:
        fields, start = _space_of(model, self.latent_space), inputs if self.latent is None else self.latent
        return Reply(fields, vars((yield from model.imagining(start, self.actions, bool(self.frames)))))


class Decode(Task[WorldModel]):
    """A request for the frames that some latents stand for."""

    latents: ArrayField
    latent_space: str | None = None

    def run(self, model: WorldModel, inputs: RawObservation) -> Steps[Reply]:
        return Reply(_space_of(model, self.latent_space), {"frames": (yield from model.decoding(self.latents))})


class WorldKind(Kind[WorldSpec]):
    """Models that encode an observation as a latent, and may predict the next one or decode it."""

    spec_type = WorldSpec
    operations: ClassVar[Mapping[str, type[Task[Any]]]] = {"encode": Encode, "imagine": Imagine, "decode": Decode}
    request_limits: ClassVar[Mapping[str, int]] = {
        "horizon_steps": MAX_HORIZON,
        "action_sequences": MAX_SEQUENCES,
        "clip_frames": MAX_CLIP_FRAMES,
    }

    def describe(self) -> dict[str, Any]:
        spec, dynamics, size = self.spec, self.spec.dynamics, self.spec.decoded_size
        cameras = [names_sent(spec.rename, camera.name) | camera.describe() for camera in spec.cameras]
        vectors = [names_sent(spec.rename, vector.name) | vector.describe() for vector in spec.vectors]
        return {
            "inputs": cameras + vectors,
            "latent": spec.latent.model_dump(),
            "frames_per_latent": spec.frames_per_latent,
            "dynamics": dynamics
            and {
                "action": dynamics.action.describe(),
                "fps": dynamics.fps,
                "action_space": dynamics.space,
                "gives": dynamics.gives,
            },
            "decoded_shape": size and [size.height, size.width, 3],
            "surprise": spec.surprise and spec.surprise.model_dump(),
        }

    def model(self, executor: Executor, encoder: Model | None = None) -> WorldModel:
        return WorldModel(self.spec, executor)

    @property
    def picture_input(self) -> str:
        return self.spec.input_names[0]

    @property
    def history_ticks(self) -> int | None:
        """The shortest clip that uses every stage."""
        return self.spec.frames_per_latent and 1 + self.spec.frames_per_latent

    def case_from(self, name: str, arrays: Tensors) -> Case:
        """Actions that the file lacks are drawn. A policy's case will do, if it has the inputs."""
        answers = take_answers(name, arrays, list(FIGURES))
        renamed = {self.spec.rename.get(key, key): array for key, array in arrays.items()}
        inputs = {key: renamed[key] for key in (*self.spec.input_names, "actions") if key in renamed}
        return Case(name, {**inputs, **self._actions_for(inputs, seeded_by(inputs))}, answers)

    def synthetic_cases(self, seed: int) -> Iterator[Case]:
        spec, rng = self.spec, np.random.default_rng(seed)
        for index in itertools.count():
            inputs: Tensors = {camera.name: tabletop(rng, camera.size) for camera in spec.cameras}
            inputs |= {vector.name: _drawn(vector, rng) for vector in spec.vectors}
            if spec.frames_per_latent:  # The shortest clip that uses every stage.
                shifts = range(1 + spec.frames_per_latent)
                inputs = {
                    name: np.stack([np.roll(frame, 2 * shift, 1) for shift in shifts]) for name, frame in inputs.items()
                }
            yield Case(f"synthetic case {index}", {**inputs, **self._actions_for(inputs, rng)})

    def reach_every_stage(self, cases: Sequence[Case]) -> bool:
        """Single frames go past the stages that work across time."""
        clips = (value for case in cases for value in case.inputs.values() if np.ndim(value) == 4 and len(value) > 1)
        return not self.spec.frames_per_latent or next(clips, None) is not None

    @property
    def answer_keys(self) -> Sequence[str]:
        predicted = ["future", *(f"{name}s" for name in self.spec.dynamics.gives)] if self.spec.dynamics else []
        return ["latents", *predicted, *(["pixels"] if self.spec.decoded_size else [])]

    def default_limits(self, precision: Precision) -> ErrorLimits:
        return {FIGURES[key]: DRIFT_LIMITS[precision] for key in self.answer_keys}

    def scorer(self) -> Scorer:
        return _LatentScorer()

    def spec_against(self, reference: Bundle) -> WorldSpec:
        """Latents that are held to the reference's mean the same, so the policies that read those may read these."""
        latent = self.spec.latent.model_copy(update={"space": reference.spec_of(WorldSpec).latent.space})
        return self.spec.model_copy(update={"latent": latent})

    def _actions_for(self, inputs: Tensors, rng: np.random.Generator) -> Tensors:
        if not self.spec.dynamics or "actions" in inputs:
            return {}
        return {"actions": _drawn(self.spec.dynamics.action, rng, (_SEQUENCES, _HORIZON))}


class _LatentScorer(Scorer):
    """Good frames never make up for latents that have moved."""

    def check(self, case: Case) -> None:
        super().check(case)
        if "latents" not in case.answers:
            raise CaseError(f"{case.name} holds no 'latents', and nothing else shows that they have not moved.")

    def score(self, case: Case, found: Tensors) -> Figures:
        return {FIGURES[key]: _figure(case, key, found) for key in found if key in case.answers}

    def _advice(self, figures: Figures, limits: ErrorLimits) -> str:
        are_frames_right = "frame_error" in figures and figures["frame_error"] <= limits["frame_error"]
        return "Its frames are right, but a policy reads the latents: see docs/world-models.md." * are_frames_right


def load_encoder(bundle: Bundle, backend: Backend, progress: Progress = quiet) -> WorldModel:
    """The encoder alone, as a policy's own copy, so that the policy never waits for the world model's other work."""
    bundle.check_files()
    backend = backend.suited_to(bundle)
    stages = [stage for stage in backend.variant_of(bundle).stages if stage.role == "encoder"]
    executor = backend.load(stages, bundle.folder, ExecutionPlan(), progress)
    return WorldModel(bundle.spec_of(WorldSpec), executor, only_encodes=True)


def _space_of(model: WorldModel, claimed: str | None = None) -> dict[str, Any]:
    if claimed not in (None, space := model.spec.latent.space):
        raise LatentError(
            f"the latent is of the space {listing([claimed or ''])}, and this model's is {space!r}. Encode it here."
        )
    return {"latent_space": space}


def _figure(case: Case, key: str, found: Tensors) -> float:
    expected = case.answers[key]
    if key == "future":  # Against the change, or dynamics that did nothing would pass.
        error = difference(case, key, found[key]) - difference(case, "latents", found["latents"])
        change = expected - case.answers["latents"]
        return min(relative_error(error, change), relative_error(error, _SMALLEST_CHANGE * expected))
    if key == "pixels":
        return relative_error(difference(case, key, found[key]), expected - _MID_GREY)
    return drift(case, key, found[key])


def _drawn(vector: Vector, rng: np.random.Generator, leading: Sequence[int] = ()) -> Floats:
    figures, shape = vector.statistics, (*leading, vector.size)
    if "std" not in figures and figures.keys() >= {"min", "max"}:
        return rng.uniform(figures["min"], figures["max"], shape).astype(np.float32)
    return np.asarray(figures.get("mean", 0) + figures.get("std", 1) * rng.standard_normal(shape), np.float32)
