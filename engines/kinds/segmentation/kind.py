"""Segmenters as a kind of model: the segment operation, their cases and their measures of error."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import PlainValidator

from taktd.engines.arrays import Array, Tensors
from taktd.engines.backends.executor import Executor
from taktd.engines.bundle.manifest import ErrorLimits, Precision
from taktd.engines.bundle.store import Bundle
from taktd.engines.errors import BundleError, listing
from taktd.engines.kinds.base import FrameField, Kind, Model, Reply, Task
from taktd.engines.kinds.cases import DRIFT_LIMITS, Case, Figures, Scorer, difference, drift, seeded_by, take_answers
from taktd.engines.kinds.images import COMMON_CAMERA, tabletop
from taktd.engines.kinds.inputs import RawObservation
from taktd.engines.kinds.segmentation.model import (
    FRAME,
    PromptableSegmenter,
    Segmenter,
    SemanticSegmenter,
    checked_frame,
)
from taktd.engines.kinds.segmentation.prompts import MAX_PROMPTS, ObjectPrompt, read_prompts
from taktd.engines.kinds.segmentation.spec import SegmentationSpec
from taktd.engines.stepping import Steps

_ANSWERS = ("masks", "scores", "latents")
_PROMPTS_EACH = 2
_MASK_ERRORS: dict[Precision, float] = {"fp32": 0.01, "fp16": 0.02, "int8": 0.05, "fp8": 0.1, "int4": 0.2, "nvfp4": 0.2}
# The IoU of a mask of a few pixels is mostly chance, so a smaller one is judged as if it had this size.
_SMALLEST_MASK_SHARE = 1e-3
_LEAST_WEIGHT = 0.01


class Segment(Task[Segmenter]):
    """A request for the masks in a frame."""

    prompts: Annotated[Sequence[ObjectPrompt], PlainValidator(read_prompts)] = ()
    candidates: bool | None = None
    frame: FrameField

    @property
    def inputs(self) -> dict[str, Any]:
        return {FRAME: self.frame}

    def run(self, model: Segmenter, inputs: RawObservation) -> Steps[Reply]:
        frame = checked_frame(inputs[FRAME])
        found = yield from model.segmenting(frame, self.prompts, bool(self.candidates), runs_of)
        masks = [
            {"label": mask.label, "score": mask.score, "prompt": mask.prompt, "runs": len(mask.pixels)}
            for mask in found
        ]
        return Reply(
            {"size": frame.shape[:2], "masks": masks}, {"runs": np.concatenate([mask.pixels for mask in found])}
        )


class SegmentationKind(Kind[SegmentationSpec]):
    """Models that turn a frame into masks."""

    spec_type = SegmentationSpec
    operations: ClassVar[Mapping[str, type[Task[Any]]]] = {"segment": Segment}
    request_limits: ClassVar[Mapping[str, int]] = {"prompts": MAX_PROMPTS}

    def describe(self) -> dict[str, Any]:
        return {
            "inputs": [{"name": FRAME, "aliases": []} | self.spec.frame.describe()],
            "labels": self.spec.labels,
            "max_points": self.spec.prompting and self.spec.prompting.max_points,
        }

    def model(self, executor: Executor, encoder: Model | None = None) -> Segmenter:
        return (PromptableSegmenter if self.spec.prompting else SemanticSegmenter)(self.spec, executor)

    @property
    def picture_input(self) -> str:
        return FRAME

    def case_from(self, name: str, arrays: Tensors) -> Case:
        """Prompts that the file lacks are drawn. A policy's case will do: its first frame is taken."""
        answers = take_answers(name, arrays, _ANSWERS, masks=["masks"])
        frames = [array for array in arrays.values() if array.ndim == 3]
        inputs = {FRAME: frames[0]} if frames else {}
        inputs |= {key: arrays[key] for key in (FRAME, "points", "boxes") if key in arrays}
        return Case(name, {**inputs, **self._prompts_for(inputs, seeded_by(inputs))}, answers)

    def synthetic_cases(self, seed: int) -> Iterator[Case]:
        rng = np.random.default_rng(seed)
        for index in itertools.count():
            inputs: Tensors = {FRAME: tabletop(rng, COMMON_CAMERA if self.spec.prompting else self.spec.frame.size)}
            yield Case(f"synthetic case {index}", {**inputs, **self._prompts_for(inputs, rng)})

    @property
    def answer_keys(self) -> Sequence[str]:
        return _ANSWERS if self.spec.prompting else ["masks"]

    def default_limits(self, precision: Precision) -> ErrorLimits:
        prompted = {"score_error": _MASK_ERRORS[precision], "latent_drift": DRIFT_LIMITS[precision]}
        return {"mask_error": _MASK_ERRORS[precision]} | (prompted if self.spec.prompting else {})

    def scorer(self) -> Scorer:
        return _MaskScorer()

    def spec_against(self, reference: Bundle) -> SegmentationSpec:
        if (labels := reference.spec_of(SegmentationSpec).labels) != self.spec.labels:
            raise BundleError(
                f"--reference: {reference.folder} has the labels {listing(labels or ())}, and this has others"
            )
        return self.spec

    def _prompts_for(self, inputs: Tensors, rng: np.random.Generator) -> Tensors:
        has_frame = FRAME in inputs and inputs[FRAME].ndim == 3
        if not self.spec.prompting or not has_frame or inputs.keys() & {"points", "boxes"}:
            return {}
        shape = inputs[FRAME].shape
        size = np.array(shape[:0:-1] if shape[0] == 3 else shape[1::-1])
        points = size * rng.uniform(0.1, 0.9, (_PROMPTS_EACH, 2))
        corners = size * rng.uniform(0, 0.5, (_PROMPTS_EACH, 2))
        return {"points": points, "boxes": np.hstack([corners, corners + size * rng.uniform(0.2, 0.5, corners.shape)])}


class _MaskScorer(Scorer):
    def score(self, case: Case, found: Tensors) -> Figures:
        figures, held = {}, found.keys() & case.answers.keys()
        if "masks" in held:
            figures["mask_error"] = _mask_error(case, found["masks"], found.get("scores"))
        if "scores" in held:
            figures["score_error"] = float(np.abs(difference(case, "scores", found["scores"])).mean())
        if "latents" in held:
            figures["latent_drift"] = drift(case, "latents", found["latents"])
        return figures


def runs_of(pixels: Array) -> Array:
    """A mask as the lengths of its runs, row by row, starting with a run of False."""
    flat = pixels.ravel()
    changes = np.flatnonzero(flat[1:] != flat[:-1]) + 1
    return np.diff(np.concatenate([[0] * (1 + bool(flat[0])), changes, [flat.size]])).astype(np.uint32)


def _mask_error(case: Case, masks: Array, scores: Array | None) -> float:
    """One less the IoU."""
    wrong = np.count_nonzero(difference(case, "masks", masks), (-2, -1))
    union = np.count_nonzero(masks | case.answers["masks"].astype(bool), (-2, -1))
    shares = wrong / np.maximum(union, _SMALLEST_MASK_SHARE * masks.shape[-2] * masks.shape[-1])
    if scores is not None:  # A prompt's masks are alternatives, and those that the model doubts go unused.
        return float(np.average(shares, weights=np.maximum(scores, _LEAST_WEIGHT)))
    return float(shares.max())  # One lost label must not hide among many.
