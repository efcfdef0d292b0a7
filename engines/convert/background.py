"""From a segmenter's or a world model's checkpoint, manifest or float32 bundle to a verified bundle."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from taktd.engines.backends.cpu import CpuBackend
from taktd.engines.backends.emulation import EmulatingBackend
from taktd.engines.background.cases import Sample
from taktd.engines.background.compare import Findings, answers_of, compare, completed_by, default_limits, unchecked
from taktd.engines.background.loading import engine_for
from taktd.engines.background.network import HostNetwork
from taktd.engines.background.selection import Samples, select_samples
from taktd.engines.bundle.background_spec import BackgroundSpec, WorldSpec
from taktd.engines.bundle.manifest import (
    FORMAT_VERSION,
    AnswerSource,
    Limits,
    Manifest,
    Precision,
    Stage,
    StoredCase,
    Variant,
)
from taktd.engines.bundle.store import Bundle, open_bundle, record_files, staged_bundle, write_manifest
from taktd.engines.convert.draft import Draft, marked_stages, write_draft
from taktd.engines.convert.imported.bundle import UNCHECKED
from taktd.engines.convert.imported.model_file import backends_for
from taktd.engines.convert.kernels import written_kernels
from taktd.engines.convert.options import ConvertOptions
from taktd.engines.convert.stages import remove_other_graphs, with_weight_sizes
from taktd.engines.convert.variants import VariantMaker
from taktd.engines.errors import CheckpointError, listing
from taktd.engines.graph.builder import Graph
from taktd.engines.kinds.policy.host import Session
from taktd.engines.model import BackgroundModel
from taktd.engines.progress import Progress, announced, quiet
from taktd.engines.verify.cases import write_arrays
from taktd.engines.verify.run import check_readers, check_reference, load_reference


@dataclass(frozen=True)
class _Subject:
    spec: BackgroundSpec
    folder: Path
    limits: Limits
    cases: Sequence[Sample]
    chosen: Samples

    @property
    def calibration_cases(self) -> Sequence[Sample]:
        return self.chosen.calibration_cases

    def run(self, sessions: Sequence[tuple[Stage, Session]], cases: Iterable[Sample]) -> None:
        engine = engine_for(self.spec, HostNetwork(sessions))
        for case in cases:
            answers_of(engine, case)

    def runs_per_request(self, role: str) -> int:
        return 1

    def answered(self, stages: Sequence[Stage], cases: Iterable[Sample]) -> list[Sample]:
        engine = engine_for(self.spec, CpuBackend().network(stages, self.folder, quiet))
        return [replace(case, answers=answers_of(engine, case)) for case in cases]

    def judge(self, stages: Sequence[Stage], backend: CpuBackend, cases: Iterable[Sample]) -> Findings:
        engine = engine_for(self.spec, backend.network(stages, self.folder, quiet))
        return compare(
            engine, cases, self.limits, self.chosen.calibration.case_digests if self.chosen.calibration else ()
        )


def convert_background(
    source: str, destination: Path, options: ConvertOptions, progress: Progress
) -> tuple[Bundle, Findings]:
    """On any failure, nothing is written."""
    with staged_bundle(destination, replace=options.replace) as folder:
        progress(f"Reading {source}")
        reference = open_bundle(options.reference) if options.reference else None
        if options.solver_steps:
            raise CheckpointError("--solver-steps applies only to a policy. Leave it out.")
        draft = write_draft(source, folder, options, progress)
        spec, lowers = _in_space_of(reference, draft.spec), options.precision != "fp32"
        if lowers and draft.precision != "fp32":
            raise CheckpointError(f"{source} is {draft.precision} already. Leave out --precision.")
        precision = options.precision if lowers else draft.precision
        limits = _limits(spec, precision, options.limits)
        given = options.cases or (reference.case_files[0].parent if reference else draft.cases)
        chosen = select_samples(spec, cases=given, calibration=options.calibration, calibrates=lowers)
        cases = _asked(reference, chosen.stored, options, progress) if reference else chosen.stored
        if (answers := {name for case in cases for name in case.answers}) and (note := unchecked(limits, answers)):
            draft.notes.append(note)
        # What is to be quantized, and what taktd has built, must first be right in float32.
        as_given = limits if draft.family == "imported" and not lowers else default_limits(spec, "fp32")
        cases = _answered(draft, cases, None if reference else as_given, folder, progress)
        subject = _Subject(spec, folder, limits, cases, chosen)
        if draft.family == "imported" and not lowers:
            variants, findings = _as_given(draft, subject, options, progress)
        else:
            maker = VariantMaker(
                subject,
                folder,
                precision,
                limits,
                chosen.calibration,
                progress,
                options.times_kernels,
                options.static_scales,
            )
            stages = marked_stages(draft, folder) if draft.family == "imported" else draft.stages
            made = [maker.make(target, stages[target]) for target in options.targets]
            variants, findings = [variant for some, _ in made for variant in some], made[0][1]
            _check_lowered(variants, source)
            draft.notes.extend(maker.notes)

        progress(f"Writing {destination}")
        remove_other_graphs(folder, variants)
        stored = _store(subject.cases, _answer_sources(draft, chosen, options), folder)
        if all(case.answers_from == "import" for case in stored):
            draft.notes.append(UNCHECKED)
        manifest = Manifest.model_validate(
            {
                "format_version": FORMAT_VERSION,
                "kind": (kind := "world" if isinstance(spec, WorldSpec) else "segmentation"),
                "family": draft.family,
                "source": draft.source,
                kind: spec,
                "variants": variants,
                "cases": stored,
                "notes": draft.notes + chosen.notes,
                "files": record_files(folder),
            }
        )
        write_manifest(folder, manifest)
        on_cpu = dict.fromkeys("cpu" in variant.backends for variant in variants)
        for backend in (CpuBackend() if is_cpus else EmulatingBackend() for is_cpus in on_cpu):
            if failures := [
                text
                for found in check_readers(Bundle(folder, manifest), options.policies, backend)
                for text in found.failures
            ]:
                raise CheckpointError(
                    f"{source} in {precision} would change a policy's actions: {'; '.join(failures)}."
                )
    return Bundle(destination, manifest), findings


def _in_space_of(reference: Bundle | None, spec: BackgroundSpec) -> BackgroundSpec:
    """Latents that are held to the reference's mean the same, so the policies that read those may read these."""
    if reference is None:
        return spec
    check_reference(reference, spec)
    theirs = reference.manifest.spec
    if isinstance(spec, WorldSpec) and isinstance(theirs, WorldSpec):
        return spec.model_copy(update={"latent": spec.latent.model_copy(update={"space": theirs.latent.space})})
    return spec


def _limits(spec: BackgroundSpec, precision: Precision, changes: Limits) -> Limits:
    limits = default_limits(spec, precision)
    if unknown := changes.keys() - limits.keys():
        raise CheckpointError(f"--tolerance: for this model, expected {listing(limits)}; got {listing(unknown)}")
    return limits | changes


def _asked(reference: Bundle, cases: list[Sample], options: ConvertOptions, progress: Progress) -> list[Sample]:
    """With the reference's answers, where the user's own cases have none."""
    judge = BackgroundModel.load(*load_reference(reference.folder, CpuBackend())).engine
    cases = cases if options.cases else [replace(case, answers={}) for case in cases]
    return [completed_by(judge, case) for case in announced(cases, "Asking the reference", progress)]


def _answered(
    draft: Draft, cases: list[Sample], limits: Limits | None, folder: Path, progress: Progress
) -> list[Sample]:
    """Hold the graphs to the answers that were given, if there are limits, and let them answer the rest."""
    backend = CpuBackend() if draft.precision == "fp32" else EmulatingBackend()
    engine = engine_for(draft.spec, backend.network(next(iter(draft.stages.values())), folder, progress))
    if (answered := [case for case in cases if case.answers]) and limits:
        found = compare(engine, announced(answered, "Comparing with the cases", progress), limits)
        if not found.passed:
            raise CheckpointError(
                f"{draft.source} does not give the answers in --cases: {'; '.join(found.failures)}. They must come "
                "from these weights. In a manifest, check the mean, the std and the resize."
            )
    return [completed_by(engine, case) for case in announced(cases, "Answering", progress)]


def _as_given(
    draft: Draft, subject: _Subject, options: ConvertOptions, progress: Progress
) -> tuple[list[Variant], Findings]:
    """A user's graphs in the precision that they came in."""
    stages, folder = draft.stages["cpu"], subject.folder
    if options.only_for:
        raise CheckpointError("--for goes with a lower --precision. As they are, the graphs serve every device.")
    backends, notes = backends_for([Graph.load(folder / stage.file) for stage in stages], draft.precision, draft.source)
    draft.notes.extend(notes)
    backend = CpuBackend() if "cpu" in backends else EmulatingBackend()
    findings = subject.judge(stages, backend, announced(subject.cases, "Verifying", progress))
    if not findings.passed:
        frames = findings.figures.get("frame_error")
        moved = frames is not None and frames <= subject.limits["frame_error"]
        advice = " Its frames are right, but a policy reads the latents: see docs/world-models.md." if moved else ""
        raise CheckpointError(f"{draft.source} is too far from the reference: {'; '.join(findings.failures)}.{advice}")
    variant = Variant(
        precision=draft.precision,
        backends=backends,
        stages=[with_weight_sizes(stage, folder) for stage in stages],
        tolerance=subject.limits,
        calibration=None,
        kernels=written_kernels(stages, folder, subject.runs_per_request),
    )
    return [variant], findings


def _check_lowered(variants: Sequence[Variant], source: str) -> None:
    """It would get that precision's name and its wide limits for nothing."""
    for variant in variants:
        if (shares := variant.share_by_precision) and variant.precision not in shares:
            raise CheckpointError(
                f"no layer of {source} can run in {variant.precision}; it would be {' and '.join(shares)}. "
                "Convolutions and image encoders stop at eight bits. Choose a higher --precision."
            )


def _answer_sources(draft: Draft, chosen: Samples, options: ConvertOptions) -> list[AnswerSource]:
    if options.reference:
        return ["reference"] * len(chosen.stored)
    if draft.answers_from and not options.cases:
        return list(draft.answers_from)
    own: AnswerSource = "import" if draft.family == "imported" else "float32_graph"
    return ["given" if case.answers else own for case in chosen.stored]


def _store(cases: Sequence[Sample], sources: Sequence[AnswerSource], folder: Path) -> list[StoredCase]:
    stored = [StoredCase(file=f"cases/{index}.npz", answers_from=sources[index]) for index in range(len(cases))]
    for case, entry in zip(cases, stored, strict=True):
        write_arrays(folder / entry.file, case.inputs | case.answers)
    return stored
