"""A bundle loaded on a backend, and the comparison of any model with the reference outputs in its cases."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from taktd.engines.arrays import Tensors
from taktd.engines.backends.base import Backend
from taktd.engines.bundle.manifest import AnswerSource, Calibration, ErrorLimits, Variant
from taktd.engines.bundle.store import Bundle
from taktd.engines.errors import CaseError, VerificationError
from taktd.engines.kinds.base import Kind, Model
from taktd.engines.kinds.cases import Case, CaseResult, Report, no_answer
from taktd.engines.kinds.registry import kind_of
from taktd.engines.kinds.world.kind import load_encoder
from taktd.engines.progress import Progress, quiet
from taktd.engines.verify.cases import stored_cases

OnAnswer = Callable[[Case, Tensors], None]


@dataclass(frozen=True)
class LoadedBundle:
    """A bundle's model on a backend, with the limits that it is held to there."""

    bundle: Bundle
    kind: Kind[Any]
    variant: Variant
    model: Model
    limits: ErrorLimits
    encoder: Bundle | None

    def verify(self, cases: Iterable[Case], on_answer: OnAnswer | None = None) -> Report:
        return compare(self.kind, self.model, cases, self.limits, self.variant.calibration, on_answer)

    def self_test(self) -> Report:
        """Replay the stored cases, which also warms the model up and times its stages. Raises unless they pass."""
        folder = self.bundle.folder
        refusal = f"{folder} fails verification on this device"
        fix = f"`taktd verify {folder}` shows more; convert again to repair it."
        if self.encoder:
            refusal += f" with the encoder of {self.encoder.folder}"
            fix = "Serve it with a more accurate encoder."
        try:
            report = self.verify(stored_cases(self.kind, self.bundle))
        except CaseError as error:
            raise VerificationError(f"{refusal}: {error}") from error
        if not report.passed:
            raise VerificationError(
                " ".join(filter(None, [f"{refusal}: {'; '.join(report.failures)}.", report.advice, fix]))
            )
        return report


def load_bundle(
    bundle: Bundle, backend: Backend, progress: Progress = quiet, others: Sequence[Bundle] = ()
) -> LoadedBundle:
    """Check every file, and load the backend's variant. A model that reads latents finds its encoder among `others`."""
    kind = kind_of(bundle)
    encoder, encoder_model = kind.encoder_among(others), None
    bundle.check_files()
    variant = backend.variant_of(bundle)
    limits = variant.tolerance
    if encoder:
        encoder_model = load_encoder(encoder, backend, progress)
        # The pair is as coarse as its coarser half.
        theirs = kind.limits_with_encoder(backend.suited_to(encoder).variant_of(encoder).precision)
        limits = {name: max(limit, theirs.get(name, 0)) for name, limit in limits.items()}
    model = kind.load(variant.stages, backend, progress, encoder_model)
    return LoadedBundle(bundle, kind, variant, model, limits, encoder)


def compare(
    kind: Kind[Any],
    model: Model,
    cases: Iterable[Case],
    limits: ErrorLimits,
    calibration: Calibration | None = None,
    on_answer: OnAnswer | None = None,
) -> Report:
    """Run the cases, and hold the answers to theirs."""
    scorer, results = kind.scorer(), []
    seen: Collection[str] = calibration.case_digests if calibration else ()
    for case in cases:
        scorer.check(case)
        if not (figures := scorer.score(case, found := model.answer(case))):
            raise no_answer(case)
        if on_answer:
            on_answer(case, found)
        results.append(CaseResult(case.name, figures, case.digest in seen))
    return scorer.report(results, limits)


def answered_by(kind: Kind[Any], model: Model, case: Case, answers_from: AnswerSource) -> Case:
    """The case with that model's answers in place of any that it had."""
    case = kind.with_arguments(case)
    return replace(case, answers=model.answer(case), answers_from=answers_from)


def completed_by(kind: Kind[Any], model: Model, case: Case, answers_from: AnswerSource) -> Case:
    """The case with that model's answers where it has none, so that no figure goes unchecked."""
    if not kind.is_answered(case):
        return answered_by(kind, model, case, answers_from)
    if case.answers.keys() >= set(kind.answer_keys):
        return case
    return replace(case, answers=model.answer(case) | case.answers)
