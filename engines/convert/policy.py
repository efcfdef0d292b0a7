"""From a policy's checkpoint or float32 bundle to a verified bundle."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from taktd.engines.backends.cpu import CpuBackend
from taktd.engines.bundle.manifest import FORMAT_VERSION, AnswerSource, Manifest, Stage, Tolerance, Yardsticks
from taktd.engines.bundle.store import Bundle, open_bundle, record_files, staged_bundle, write_manifest
from taktd.engines.convert.fewer_steps import take_fewer_steps, with_fewer_steps
from taktd.engines.convert.options import ConvertOptions, Target, is_bundle
from taktd.engines.convert.stages import remove_other_graphs, write_for_targets
from taktd.engines.convert.variants import VariantMaker
from taktd.engines.errors import CheckpointError
from taktd.engines.families import read_checkpoint
from taktd.engines.families.checkpoint.interface import Hints
from taktd.engines.families.checkpoint.source import Source
from taktd.engines.kinds.policy.host import HostRunner, Session
from taktd.engines.kinds.policy.pipeline import Policy
from taktd.engines.kinds.policy.spec import PolicySpec
from taktd.engines.progress import Progress, announced
from taktd.engines.verify.cases import Case, store_cases
from taktd.engines.verify.compare import DEFAULT_TOLERANCE, Report, answered_by, compare, completed_by
from taktd.engines.verify.selection import Selection, select_cases
from taktd.engines.verify.yardsticks import measure_yardsticks


@dataclass(frozen=True)
class _FloatModel:
    """Written into the bundle's folder. The first of `stages` answers the cases."""

    family: str
    source: str
    spec: PolicySpec
    stages: dict[Target, list[Stage]]
    chosen: Selection
    answers_from: Sequence[AnswerSource]
    """For the cases that came with answers."""
    notes: list[str]


@dataclass(frozen=True)
class _Subject:
    spec: PolicySpec
    folder: Path
    tolerance: Tolerance
    cases: Sequence[Case]
    chosen: Selection

    @property
    def calibration_cases(self) -> Sequence[Case]:
        return self.chosen.calibration_cases

    def run(self, sessions: Sequence[tuple[Stage, Session]], cases: Iterable[Case]) -> None:
        policy = Policy(self.spec, HostRunner(self.spec, sessions), self.folder)
        for case in cases:
            policy.predict(case.observation, case.noise)

    def runs_per_request(self, role: str) -> int:
        return self.spec.runs_per_request(role)

    def answered(self, stages: Sequence[Stage], cases: Iterable[Case]) -> list[Case]:
        policy = Policy.load(self.spec, stages, self.folder, CpuBackend())
        return [answered_by(policy, case) for case in cases]

    def judge(self, stages: Sequence[Stage], backend: CpuBackend, cases: Iterable[Case]) -> Report:
        policy, calibration = Policy.load(self.spec, stages, self.folder, backend), self.chosen.calibration
        return compare(policy, cases, self.tolerance, calibration.case_digests if calibration else ())


def convert_policy(
    source: str, destination: Path, options: ConvertOptions, progress: Progress
) -> tuple[Bundle, Report]:
    targets, tolerance = options.targets, options.tolerance or DEFAULT_TOLERANCE[options.precision]
    with staged_bundle(destination, replace=options.replace) as folder:
        progress(f"Reading {source}")
        model = (_copy_bundle if is_bundle(source) else _build_checkpoint)(source, folder, options, progress)
        spec, chosen = with_fewer_steps(model.spec, options.solver_steps), model.chosen
        answering, answers_from = next(iter(model.stages.values())), model.answers_from
        cases, yardsticks = _answer_cases(model.spec, answering, folder, chosen, progress)
        subject = _Subject(spec, folder, tolerance, cases, chosen)
        if spec != model.spec:
            for stages in model.stages.values():
                take_fewer_steps(stages, folder, spec)
            cases = [replace(case, actions_with_all_steps=case.actions) for case in cases]
            cases = subject.answered(answering, announced(cases, "Answering with fewer steps", progress))
            subject, answers_from = replace(subject, cases=cases), []
        maker = VariantMaker(
            subject,
            folder,
            options.precision,
            tolerance,
            chosen.calibration,
            progress,
            options.times_kernels,
            options.static_scales,
        )
        made, reports = zip(*(maker.make(target, model.stages[target]) for target in targets), strict=True)
        variants = [variant for some in made for variant in some]

        progress(f"Writing {destination}")
        remove_other_graphs(folder, variants)
        manifest = Manifest(
            format_version=FORMAT_VERSION,
            kind="policy",
            family=model.family,
            source=model.source,
            policy=spec,
            variants=variants,
            cases=store_cases(folder, cases, answers_from, "float32_graph"),
            yardsticks=yardsticks,
            notes=model.notes + chosen.notes + maker.notes + [_emulated_errors(report) for report in reports[1:]],
            files=record_files(folder),
        )
        write_manifest(folder, manifest)
    return Bundle(destination, manifest), reports[0]


def _build_checkpoint(source: str, folder: Path, options: ConvertOptions, progress: Progress) -> _FloatModel:
    recipe = read_checkpoint(Source(source), options.hints)
    spec = recipe.spec
    assert isinstance(spec, PolicySpec) and recipe.tensors is not None
    with_fewer_steps(spec, options.solver_steps)  # Refused before the slow work, if at all.
    for name, document in recipe.documents.items():
        (folder / name).write_text(json.dumps(document), encoding="utf-8")
    chosen = _select_cases(spec, folder, options, options.cases)
    stages = write_for_targets(recipe.stages, recipe.tensors, folder, options, progress)
    answers_from = [recipe.answers_from] * len(chosen.answered)
    return _FloatModel(recipe.family, source, spec, stages, chosen, answers_from, recipe.notes)


def _copy_bundle(source: str, folder: Path, options: ConvertOptions, progress: Progress) -> _FloatModel:
    bundle = open_bundle(Path(source))
    manifest = bundle.manifest
    if manifest.family == "imported" or any(variant.precision != "fp32" for variant in manifest.variants):
        raise CheckpointError(f"{source} is not an fp32 bundle of taktd's own graphs. Convert its checkpoint instead.")
    if (options.precision == "fp32" and not options.solver_steps) or options.hints != Hints():
        raise CheckpointError(
            f"{source} is a bundle already. Only a lower --precision or fewer --solver-steps can be made of it, with "
            "--calibration, --cases, --tolerance and --for; for anything else, convert its checkpoint."
        )
    stages = {target: bundle.variant_for("cpu" if target == "cpu" else "tensorrt").stages for target in options.targets}
    bundle.copy_without_cases(folder)
    chosen = _select_cases(bundle.policy, folder, options, options.cases or bundle.case_files[0].parent)
    sources = [case.answers_from for case in manifest.cases]
    answers_from: list[AnswerSource] = ["given"] * len(chosen.answered) if options.cases else sources
    notes = [f"Made from the fp32 bundle {bundle.fingerprint}."]
    return _FloatModel(manifest.family, manifest.source, bundle.policy, stages, chosen, answers_from, notes)


def _select_cases(spec: PolicySpec, folder: Path, options: ConvertOptions, cases: Path | None) -> Selection:
    calibrates = options.precision != "fp32"
    return select_cases(spec, folder, cases=cases, calibration=options.calibration, calibrates=calibrates)


def _answer_cases(
    spec: PolicySpec, stages: Sequence[Stage], folder: Path, chosen: Selection, progress: Progress
) -> tuple[list[Case], Yardsticks]:
    """Hold the float32 graph to the answers that were given, and let it answer the other cases."""
    policy = Policy.load(spec, stages, folder, CpuBackend())
    if chosen.answered:
        report = compare(policy, announced(chosen.answered, "Comparing float32", progress), DEFAULT_TOLERANCE["fp32"])
        if not report.passed:
            raise CheckpointError(
                f"the float32 graph does not give the answers in --cases: {'; '.join(report.failures)}. "
                "They must come from this checkpoint, run in float32 with the noise that each case holds."
            )
    asked = announced(chosen.answered + chosen.unanswered, "Answering in float32", progress)
    cases = [completed_by(policy, case) for case in asked]
    return cases, measure_yardsticks(policy, cases, progress)


def _emulated_errors(report: Report) -> str:
    drift = "" if report.latent_drift is None else f"; latent drift {report.latent_drift:.3g}"
    return (
        f"The GPU's variant, emulated on a CPU: largest error {report.action_max_sigma:.3g} σ, "
        f"RMS {report.action_rms_sigma:.3g} σ{drift}."
    )
