"""What `taktd verify` does: a bundle against its own cases or the user's, or against a float32 reference."""

import logging
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from taktd.engines.backends.base import Backend
from taktd.engines.backends.cpu import CpuBackend
from taktd.engines.backends.registry import has_variant_for
from taktd.engines.bundle.manifest import SensitivityBaselines
from taktd.engines.bundle.store import Bundle
from taktd.engines.errors import BundleError, CaseError, listing
from taktd.engines.kinds.base import Kind
from taktd.engines.kinds.cases import Case, Report
from taktd.engines.kinds.policy.accuracy import MEASURED_CASES, blindness_warning
from taktd.engines.kinds.policy.spec import PolicySpec
from taktd.engines.kinds.registry import kind_of, open_bundle
from taktd.engines.progress import Progress, announced, quiet
from taktd.engines.verify.cases import CaseSource, case_sources, read_case, stored_cases
from taktd.engines.verify.loaded import LoadedBundle, answered_by, completed_by, load_bundle
from taktd.engines.verify.recording.reader import Recorded
from taktd.engines.verify.replay import recorded_case

_log = logging.getLogger("taktd")


@dataclass(frozen=True)
class Verification:
    """A report, with where its reference outputs came from and what to hold its figures against."""

    report: Report
    answers_from: list[str]
    made_up_left_out: int
    """How many of a recording's requests were timing probes and benchmarks."""
    baselines: SensitivityBaselines | None = None
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()


def verify_bundle(
    folder: Path,
    backend: Backend,
    cases: Path | None = None,
    reference: Path | None = None,
    progress: Progress = quiet,
    encoder: Path | None = None,
) -> Verification:
    """Measure a bundle's errors. For a policy that reads latents, the reference is its float32 encoder."""
    bundle = open_bundle(folder)
    kind, is_policy = kind_of(bundle), isinstance(bundle.manifest.spec, PolicySpec)
    if encoder and not bundle.spec_of(PolicySpec).encoder:
        raise BundleError(f"--encoder: {folder} reads frames, not a world model's latents. Leave it out.")
    made_up: list[int] = []
    sources = case_sources(kind, cases, made_up.append) if cases else bundle.case_files
    # A recording holds only a policy's answers.
    trusts_recording = is_policy and not reference
    sources = _with_true_answers(sources) if trusts_recording else sources
    progress(f"Loading {folder}")
    loaded, judge = load_bundle(bundle, backend, progress, [open_bundle(encoder)] if encoder else ()), None
    if reference and encoder:
        theirs = open_bundle(reference)
        judge = load_bundle(bundle, reference_backend(theirs, backend), others=[theirs])
    elif reference:
        judge = load_reference(kind, open_bundle(reference), backend)
    origins: set[str] = set()
    held: set[str] = set()

    def answered(index: int, source: CaseSource) -> Case:
        if isinstance(source, Recorded) and trusts_recording:
            origins.add("recording")
            return recorded_case(kind.spec, source)
        case = read_case(kind, source)
        if judge and not cases and not is_policy:  # A policy's stored answers may be LeRobot's own, so they stay.
            case = replace(case, answers={})
        if kind.is_answered(case):
            origins.add("cases" if cases else bundle.manifest.cases[index].answers_from)
        if judge and (completed := completed_by(kind, judge.model, case, "reference")) is not case:
            origins.add("reference")
            return completed
        return case

    def all_answered() -> Iterator[Case]:
        for index, source in enumerate(announced(sources, "Verifying", progress)):
            held.update((case := answered(index, source)).answers)
            yield case

    result = Verification(loaded.verify(all_answered()), sorted(origins), sum(made_up))
    if not is_policy:
        return replace(result, notes=list(filter(None, [unchecked(kind.answer_keys, held)])))
    baselines = bundle.manifest.yardsticks
    # A quantized model would add its own rounding to what it measured.
    exact = judge or (loaded if loaded.variant.precision == "fp32" and not encoder else None)
    if exact and (cases or not baselines):
        some = [answered_by(kind, exact.model, read_case(kind, each), "reference") for each in sources[:MEASURED_CASES]]
        baselines = kind.measure_baselines(exact.model, some, progress)
    return _with_baselines(result, baselines, kind.spec, has_other_cases=cases is not None)


def _with_baselines(
    result: Verification, baselines: SensitivityBaselines | None, spec: PolicySpec, *, has_other_cases: bool
) -> Verification:
    """A policy's verification, with what helps to read its figures."""
    advice = "To see these beside the effect of camera noise, give a float32 bundle with --reference."
    warnings = list(filter(None, [blindness_warning(baselines)]))
    if spec.solver.trained_steps and has_other_cases:
        warnings.append(
            f"this bundle takes {spec.solver.steps} solver steps. Against answers that were made with "
            f"{spec.solver.trained_steps}, the error includes the cost of that."
        )
    return replace(result, baselines=baselines, notes=[] if baselines else [advice], warnings=warnings)


def unchecked(found: Collection[str], held: Collection[str]) -> str | None:
    """A note on those of the model's answers that no case held, if there are any."""
    keys = [key for key in found if key not in held]
    return f"Nothing given held {listing(keys)}, so that part was not checked against the original." if keys else None


def verify_policies_on(world: Bundle, policies: Sequence[Path], backend: Backend) -> list[Report]:
    """Each policy's stored cases, with this world model's encoder in place of the one that answered them."""
    reports = []
    for bundle in map(open_bundle, policies):
        if not bundle.spec_of(PolicySpec).encoder:
            raise BundleError(f"--policy: {bundle.folder} reads frames, not a world model's latents")
        loaded = load_bundle(bundle, backend.suited_to(bundle), others=[world])
        report = loaded.verify(stored_cases(loaded.kind, bundle))
        reports.append(replace(report, failures=[f"{bundle.folder}: {failure}" for failure in report.failures]))
    return reports


def check_reference(kind: Kind[Any], reference: Bundle) -> Any:
    """Raise unless the two can be compared. Returns the spec of a model that is held to that reference."""
    if reference.manifest.kind != kind.spec.kind:
        raise BundleError(f"--reference: {reference.folder} is a {reference.manifest.kind} model, and this is not")
    return kind.spec_against(reference)


def load_reference(kind: Kind[Any], reference: Bundle, backend: Backend, others: Sequence[Bundle] = ()) -> LoadedBundle:
    check_reference(kind, reference)
    return load_bundle(reference, reference_backend(reference, backend), others=others)


def reference_backend(reference: Bundle, backend: Backend) -> Backend:
    """The CPU if possible: a fault of the GPU's that spoilt both models alike would go unseen."""
    if (backend.name != "cpu" or backend.emulates) and has_variant_for(reference, "cpu"):
        backend = CpuBackend()
    backend = backend.suited_to(reference)
    if (precision := backend.variant_of(reference).precision) != "fp32":
        raise BundleError(f"--reference: expected an fp32 bundle, but {reference.folder} is {precision}")
    return backend


def _with_true_answers(sources: Sequence[CaseSource]) -> list[CaseSource]:
    """Of a recording, only what the last float32 bundle answered: a quantized one's actions would prove nothing."""
    recorded = [source for source in sources if isinstance(source, Recorded)]
    judges = [request.fingerprint for request in recorded if request.precision == "fp32"]
    if recorded and not judges:
        raise CaseError(
            f"{recorded[-1]} was answered in {recorded[-1].precision}, which is no reference. Give a float32 bundle "
            "with --reference, or see how far the two differ with `taktd replay`."
        )
    kept = [
        source
        for source in sources
        if not isinstance(source, Recorded) or (source.fingerprint, source.precision) == (judges[-1], "fp32")
    ]
    if len(kept) < len(sources):
        _log.warning("left out %d requests that another bundle than %s answered", len(sources) - len(kept), judges[-1])
    return kept
