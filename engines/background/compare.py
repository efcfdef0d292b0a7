"""How far a segmenter's or a world model's answers are from the right ones, and whether that is too far.

Each figure has its own limit. Good frames or masks never make up for latents that have moved.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

import numpy as np

from taktd.engines.arrays import Array
from taktd.engines.background.cases import Sample
from taktd.engines.background.engine import Engine
from taktd.engines.bundle.background_spec import BackgroundSpec, SegmentationSpec, WorldSpec
from taktd.engines.bundle.manifest import Limits, Precision
from taktd.engines.errors import CaseError, DeviceError, InferenceError, InputError, listing
from taktd.engines.verify.compare import DEFAULT_TOLERANCE, difference, relative_error

FIGURES = {
    "masks": "mask_error",
    "scores": "score_error",
    "latents": "latent_drift",
    "future": "rollout_drift",
    "rewards": "reward_error",
    "values": "value_error",
    "pixels": "frame_error",
}
_MASK_ERRORS: dict[Precision, float] = {"fp32": 0.01, "fp16": 0.02, "int8": 0.05, "fp8": 0.1, "int4": 0.2, "nvfp4": 0.2}
# The IoU of a mask of a few pixels is mostly chance, so a smaller one is judged as if it had this size.
_SMALLEST_MASK_SHARE = 1e-3
# Likewise, where the actions hardly change the latent.
_SMALLEST_CHANGE = 0.1
_LEAST_WEIGHT = 0.01
_MID_GREY = 127.5


@dataclass(frozen=True)
class CaseFigures:
    name: str
    figures: dict[str, float]
    used_for_calibration: bool


@dataclass(frozen=True)
class Findings:
    passed: bool
    failures: list[str]
    figures: dict[str, float]
    """Each of its worst case."""
    cases: list[CaseFigures]


def default_limits(spec: BackgroundSpec, precision: Precision) -> Limits:
    drift = DEFAULT_TOLERANCE[precision].latent_drift
    if isinstance(spec, SegmentationSpec):
        prompted = {"score_error": _MASK_ERRORS[precision], "latent_drift": drift} if spec.prompting else {}
        return {"mask_error": _MASK_ERRORS[precision]} | prompted
    predicted = ["rollout_drift", *(f"{name}_error" for name in spec.dynamics.gives)] if spec.dynamics else []
    return dict.fromkeys(["latent_drift", *predicted, *(["frame_error"] if spec.decoded_size else [])], drift)


def compare(engine: Engine, cases: Iterable[Sample], limits: Limits, calibrated_on: Collection[str] = ()) -> Findings:
    results = []
    for case in cases:
        found = answers_of(engine, case)
        if found.keys().isdisjoint(case.answers):
            raise CaseError(f"{case.name} holds no answer. Give a float32 bundle to answer it with --reference.")
        if isinstance(getattr(engine, "spec", None), WorldSpec) and "latents" not in case.answers:
            raise CaseError(f"{case.name} holds no 'latents', and nothing else shows that they have not moved.")
        figures = {FIGURES[name]: _figure(case, name, found) for name in found if name in case.answers}
        results.append(CaseFigures(case.name, figures, case.digest in calibrated_on))
    names = dict.fromkeys(name for result in results for name in result.figures)
    worst = {name: max(result.figures.get(name, 0) for result in results) for name in names}
    failures = [
        f"{name} is {figure:.3g}, over the limit of {limits.get(name, 0):g}"
        for name, figure in worst.items()
        if not figure <= limits.get(name, 0)
    ]
    return Findings(not failures, failures, worst, results)


def unchecked(limits: Limits, answers: Collection[str]) -> str | None:
    """A note on the figures for which there was no answer. `answers` may hold figures' names or their keys."""
    keys = [key for key, figure in FIGURES.items() if figure in limits and not {key, figure} & {*answers}]
    return f"Nothing given held {listing(keys)}, so that part was not checked against the original." if keys else None


def completed_by(reference: Engine, case: Sample) -> Sample:
    return replace(case, answers=answers_of(reference, case) | case.answers)


def answers_of(engine: Engine, case: Sample) -> dict[str, Array]:
    try:
        return engine.answer(case.inputs)
    except DeviceError:
        raise
    except (InputError, InferenceError) as error:
        raise CaseError(f"{case.name}: {error}") from error


def _figure(case: Sample, name: str, answers: dict[str, Array]) -> float:
    found, expected = answers[name], case.answers[name].astype(bool) if name == "masks" else case.answers[name]
    error = difference(case.name, name, found, expected)
    if name == "masks":
        wrong, union = (np.count_nonzero(masks, (-2, -1)) for masks in (error, found | expected))
        shares = wrong / np.maximum(union, _SMALLEST_MASK_SHARE * found.shape[-2] * found.shape[-1])
        if "scores" in answers:  # A prompt's masks are alternatives, and those that the model doubts go unused.
            return float(np.average(shares, weights=np.maximum(answers["scores"], _LEAST_WEIGHT)))
        return float(shares.max())  # One lost label must not hide among many.
    if name == "scores":
        return float(np.abs(error).mean())
    if name == "future":  # Against the change, or dynamics that did nothing would pass.
        start = case.answers["latents"]
        error = error - difference(case.name, "latents", answers["latents"], start)
        return min(relative_error(error, expected - start), relative_error(error, _SMALLEST_CHANGE * expected))
    return relative_error(error, expected - _MID_GREY if name == "pixels" else expected)
