"""A case with its reference output, and the report on how far a model is from a set of them. Both serve every kind."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from taktd.engines.arrays import Array, Tensors
from taktd.engines.bundle.manifest import AnswerSource, ErrorLimits, Precision
from taktd.engines.errors import CaseError

Figures = dict[str, float]
"""Errors by name, such as `latent_drift`. Each has a limit of the same name."""

# The formats after INT8 round more coarsely, and get twice and four times its limits.
DRIFT_LIMITS: dict[Precision, float] = {
    "fp32": 1e-3,
    "fp16": 0.02,
    "int8": 0.12,
    "fp8": 0.24,
    "int4": 0.48,
    "nvfp4": 0.48,
}


@dataclass(frozen=True)
class Case:
    """One request to a model, with the right answers if they are known. The keys are those of its .npz file."""

    name: str
    inputs: dict[str, Array | str]
    answers: Tensors = field(default_factory=dict)
    arguments: Tensors = field(default_factory=dict)
    """What the answers depend on beside the inputs, such as a policy's noise."""
    answers_from: AnswerSource | None = None

    @property
    def digest(self) -> str:
        """Identifies the inputs, to tell later whether calibration has seen them."""
        return digest_of(self.inputs)


@dataclass(frozen=True)
class CaseResult:
    """A model's errors on one case."""

    name: str
    figures: Figures
    used_for_calibration: bool


@dataclass(frozen=True)
class Report:
    """A model's errors on a set of cases, held against its limits."""

    figures: Figures
    """Over all cases. One for which no case held an answer is absent."""
    limits: ErrorLimits
    failures: list[str]
    cases: list[CaseResult]
    title: str
    summary: str
    """The figures in words."""
    advice: str
    """A sentence on what the failures mean, if the kind can tell."""
    details: dict[str, Any]
    """What else the kind measures, such as each joint's error."""

    @property
    def passed(self) -> bool:
        return not self.failures


class Scorer(ABC):
    """A kind's measures of error, for one pass over a set of cases. Each figure has its own limit."""

    title = "The worst error"

    def check(self, case: Case) -> None:
        """Raise a CaseError if the case lacks an answer without which its figures would mislead."""
        if not case.answers:
            raise no_answer(case)

    @abstractmethod
    def score(self, case: Case, found: Tensors) -> Figures:
        """The errors of the model's answers, for those of them that the case holds."""

    def report(self, cases: list[CaseResult], limits: ErrorLimits) -> Report:
        figures = self._overall([case.figures for case in cases])
        failures = [
            self._failure(name, figure, limits.get(name, 0))
            for name, figure in figures.items()
            if not figure <= limits.get(name, 0)
        ]
        advice = self._advice(figures, limits) if failures else ""
        return Report(figures, limits, failures, cases, self.title, self._summary(figures), advice, self._details())

    def _overall(self, cases: Sequence[Figures]) -> Figures:
        """By default the worst case's."""
        names = dict.fromkeys(name for figures in cases for name in figures)
        return {name: max(figures.get(name, 0) for figures in cases) for name in names}

    def _failure(self, name: str, figure: float, limit: float) -> str:
        return f"{name} is {figure:.3g}, over the limit of {limit:g}"

    def _summary(self, figures: Figures) -> str:
        return ", ".join(f"{name} {figure:.3g}" for name, figure in figures.items())

    def _advice(self, figures: Figures, limits: ErrorLimits) -> str:
        return ""

    def _details(self) -> dict[str, Any]:
        return {}


def take_answers(case_name: str, arrays: Tensors, keys: Sequence[str], masks: Sequence[str] = ()) -> Tensors:
    """Remove those keys from a file's arrays. All but the `masks` must hold floats."""
    answers = {key: arrays.pop(key) for key in keys if key in arrays}
    for key, answer in answers.items():
        if answer.dtype.kind not in ("bui" if key in masks else "f") or not np.isfinite(answer).all():
            wanted = "booleans" if key in masks else "finite floating-point numbers"
            raise CaseError(f"{case_name}: {key!r} must hold {wanted}")
    return answers


def no_answer(case: Case, lacking: str = "answer") -> CaseError:
    return CaseError(f"{case.name} holds no {lacking}. Give a float32 bundle to answer it with --reference.")


def seeded_by(inputs: Mapping[str, Array | str]) -> np.random.Generator:
    """A generator for what a case lacks, so that the same case always gets the same."""
    return np.random.default_rng(int(digest_of(inputs), 16))


def digest_of(values: Mapping[str, Array | str]) -> str:
    digest = hashlib.sha256()
    for _, value in sorted(values.items()):
        digest.update(value.encode(errors="replace") if isinstance(value, str) else value.tobytes())
    return digest.hexdigest()[:16]


def difference(case: Case, key: str, found: Array) -> Array:
    """The model's answer less the case's. For masks, where they differ."""
    if found.shape != (expected := case.answers[key]).shape:
        raise CaseError(
            f"{case.name}: {key!r} has shape {expected.shape} but the model gives {found.shape}. "
            "Is the case from another checkpoint?"
        )
    return np.asarray(found != expected.astype(bool) if found.dtype == bool else found.astype(np.float64) - expected)


def drift(case: Case, key: str, found: Array) -> float:
    """The error's RMS, as a share of the answer's."""
    return relative_error(difference(case, key, found), case.answers[key])


def relative_error(error: Array, expected: Array) -> float:
    return rms(error) / max(rms(expected), float(np.finfo(np.float32).tiny))


def rms(values: Array) -> float:
    return float(np.sqrt(np.mean(np.square(values, dtype=np.float64))))
