"""Verifying a bundle on its own cases or on the user's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Generic, TypeVar

from taktd.engines.backends.base import Backend
from taktd.engines.backends.cpu import CpuBackend
from taktd.engines.background import compare as background
from taktd.engines.background.cases import Sample, read_sample, sample_files
from taktd.engines.bundle.background_spec import BackgroundSpec
from taktd.engines.bundle.manifest import Limits, Tolerance, Yardsticks
from taktd.engines.bundle.store import Bundle, open_bundle
from taktd.engines.errors import BundleError, listing
from taktd.engines.model import BackgroundModel, Model
from taktd.engines.progress import Progress, announced, quiet
from taktd.engines.verify.cases import Case, case_sources, read_case_for, recorded_case, with_true_answers
from taktd.engines.verify.compare import Report, answered_by, completed_by
from taktd.engines.verify.recording.reader import Recorded
from taktd.engines.verify.yardsticks import MEASURED_CASES, measure_yardsticks

Result = TypeVar("Result", Report, background.Findings)
Limit = TypeVar("Limit", Tolerance, Limits)


@dataclass(frozen=True)
class Verification(Generic[Result, Limit]):
    report: Result
    tolerance: Limit
    answers_from: list[str]
    yardsticks: Yardsticks | None = None
    made_up_left_out: int = 0
    """How many of a recording's requests were timing probes and benchmarks."""


def verify_bundle(
    folder: Path,
    backend: Backend,
    cases: Path | None = None,
    reference: Path | None = None,
    progress: Progress = quiet,
    encoder: Path | None = None,
) -> Verification[Report, Tolerance]:
    """A policy. If it reads latents, the reference is its float32 encoder."""
    bundle = open_bundle(folder)
    if encoder and not bundle.policy.encoder:
        raise BundleError(f"--encoder: {folder} reads frames, not a world model's latents. Leave it out.")
    made_up: list[int] = []
    paths = case_sources(cases, on_made_up=made_up.append) if cases else bundle.case_files
    paths = paths if reference else with_true_answers(paths)
    progress(f"Loading {folder}")
    model, judge = Model.load(bundle, backend, progress, [open_bundle(encoder)] if encoder else ()), None
    if reference:
        theirs, their_backend = load_reference(reference, backend)
        judge = Model.load(bundle, their_backend, others=[theirs]) if encoder else Model.load(theirs, their_backend)
    sources: set[str] = set()

    def answered_cases() -> Iterator[Case]:
        for index, path in enumerate(announced(paths, "Verifying", progress)):
            if isinstance(path, Recorded) and not judge:
                sources.add("recording")
                yield recorded_case(bundle.policy, path)
                continue
            case = read_case_for(bundle.policy, path)
            if case.is_answered:
                sources.add("cases" if cases else bundle.manifest.cases[index].answers_from)
            completed = completed_by(judge.policy, case) if judge else case
            if completed is not case:
                sources.add("reference")
            yield completed

    report, yardsticks = model.verify(answered_cases()), bundle.manifest.yardsticks
    # A quantized model would add its own rounding to what it measured.
    exact = judge or (model if model.variant.precision == "fp32" and not encoder else None)
    if exact and (cases or not yardsticks):
        some = [read_case_for(bundle.policy, path) for path in paths[:MEASURED_CASES]]
        yardsticks = measure_yardsticks(exact.policy, [answered_by(exact.policy, case) for case in some], progress)
    return Verification(report, model.tolerance, sorted(sources), yardsticks, sum(made_up))


def verify_background(
    folder: Path, backend: Backend, cases: Path | None = None, reference: Path | None = None, progress: Progress = quiet
) -> Verification[background.Findings, Limits]:
    """A segmenter or a world model. A reference's answers replace those of the bundle's own cases."""
    bundle = open_bundle(folder)
    made_up: list[int] = []
    paths = sample_files(cases, made_up.append) if cases else bundle.case_files
    progress(f"Loading {folder}")
    model = BackgroundModel.load(bundle, backend, progress)
    if reference:
        check_reference(open_bundle(reference), model.engine.spec)
    judge = BackgroundModel.load(*load_reference(reference, backend)) if reference else None
    sources = {"reference"} if judge else set()

    def answered_cases() -> Iterator[Sample]:
        for index, path in enumerate(announced(paths, "Verifying", progress)):
            case = read_sample(model.engine.spec, path)
            case = replace(case, answers={}) if judge and not cases else case
            if case.answers:
                sources.add("cases" if cases else bundle.manifest.cases[index].answers_from)
            yield background.completed_by(judge.engine, case) if judge else case

    findings = model.verify(answered_cases())
    assert isinstance(model.variant.tolerance, dict)
    return Verification(findings, model.variant.tolerance, sorted(sources), made_up_left_out=sum(made_up))


def check_readers(world: Bundle, policies: Sequence[Path], backend: Backend) -> list[Report]:
    """Each policy's stored cases, with this world model's encoder in place of the one that answered them."""
    reports = []
    for bundle in map(open_bundle, policies):
        if not bundle.policy.encoder:
            raise BundleError(f"--policy: {bundle.folder} reads frames, not a world model's latents")
        model = Model.load(bundle, backend.suited_to(bundle), others=[world])
        report = model.verify(read_case_for(bundle.policy, path) for path in bundle.case_files)
        reports.append(replace(report, failures=[f"{bundle.folder}: {failure}" for failure in report.failures]))
    return reports


def check_reference(reference: Bundle, spec: BackgroundSpec) -> None:
    theirs = reference.manifest.spec
    if type(theirs) is not type(spec):
        raise BundleError(f"--reference: {reference.folder} is a {reference.manifest.kind} model, and this is not")
    if (labels := getattr(theirs, "labels", None)) != getattr(spec, "labels", None):
        raise BundleError(
            f"--reference: {reference.folder} has the labels {listing(labels or ())}, and this has others"
        )


def load_reference(folder: Path, backend: Backend) -> tuple[Bundle, Backend]:
    bundle = open_bundle(folder)
    # A fault of the GPU's that spoilt both alike would go unseen.
    if backend.name != "cpu" or backend.emulates:
        backend = CpuBackend() if bundle.has_variant_for("cpu") else backend
    backend = backend.suited_to(bundle)
    if (precision := backend.variant_of(bundle).precision) != "fp32":
        raise BundleError(f"--reference: expected an fp32 bundle, but {folder} is {precision}")
    return bundle, backend
