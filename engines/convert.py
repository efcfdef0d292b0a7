"""From a checkpoint, or from a float32 bundle, to a verified bundle."""

import json
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from taktd.engines.backends.cpu import CpuBackend
from taktd.engines.bundle.manifest import FORMAT_VERSION, AnswerSource, Manifest, Precision, Stage, Tolerance, Variant
from taktd.engines.bundle.policy_spec import PolicySpec
from taktd.engines.bundle.store import MANIFEST_NAME, Bundle, open_bundle, record_files, staged_bundle, write_manifest
from taktd.engines.checkpoint.interface import Hints
from taktd.engines.checkpoint.source import Source
from taktd.engines.errors import CheckpointError
from taktd.engines.families import read_checkpoint
from taktd.engines.families.recipe import Recipe
from taktd.engines.policy.pipeline import Policy
from taktd.engines.progress import Progress, announced, quiet
from taktd.engines.variants import CPU_PRECISIONS, Target, VariantMaker, stage_file
from taktd.engines.verify.cases import Case, store_cases
from taktd.engines.verify.compare import DEFAULT_TOLERANCE, Report, compare, completed_by
from taktd.engines.verify.selection import Selection, select_cases


@dataclass(frozen=True)
class ConvertOptions:
    precision: Precision = "fp32"
    calibration: Path | None = None
    cases: Path | None = None
    tolerance: Tolerance | None = None
    replace: bool = False
    hints: Hints = field(default_factory=Hints)
    only_for: Target | None = None

    @property
    def targets(self) -> list[Target]:
        possible: list[Target] = ["cpu", "gpu"] if self.precision in CPU_PRECISIONS else ["gpu"]
        if self.only_for and self.only_for not in possible:
            raise CheckpointError(f"a CPU can only emulate {self.precision}. Leave out --for cpu, or use fp32 or int8.")
        return [self.only_for] if self.only_for else possible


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


def convert(
    source: str, destination: Path, options: ConvertOptions | None = None, progress: Progress = quiet
) -> tuple[Bundle, Report]:
    """Write a bundle, and return it with its first variant's errors. On any failure, nothing is written."""
    options = options or ConvertOptions()
    targets, tolerance = options.targets, options.tolerance or DEFAULT_TOLERANCE[options.precision]
    with staged_bundle(destination, replace=options.replace) as folder:
        progress(f"Reading {source}")
        is_bundle = Path(source, MANIFEST_NAME).is_file() and not Path(source, "config.json").exists()
        model = (_copy_bundle if is_bundle else _build_checkpoint)(source, folder, options, progress)
        spec, chosen = model.spec, model.chosen
        cases = _answer_cases(spec, next(iter(model.stages.values())), folder, chosen, progress)
        maker = VariantMaker(
            spec, folder, options.precision, tolerance, cases, chosen.calibration_cases, chosen.calibration, progress
        )
        variants, reports = zip(*(maker.make(target, model.stages[target]) for target in targets), strict=True)

        progress(f"Writing {destination}")
        _remove_other_graphs(folder, variants)
        manifest = Manifest(
            format_version=FORMAT_VERSION,
            kind="policy",
            family=model.family,
            source=model.source,
            policy=spec,
            variants=list(variants),
            cases=store_cases(folder, cases, model.answers_from, "float32_graph"),
            notes=model.notes + chosen.notes + [_emulated_errors(report) for report in reports[1:]],
            files=record_files(folder),
        )
        write_manifest(folder, manifest)
    return Bundle(destination, manifest), reports[0]


def _build_checkpoint(source: str, folder: Path, options: ConvertOptions, progress: Progress) -> _FloatModel:
    recipe = read_checkpoint(Source(source), options.hints)
    spec = recipe.spec
    if spec.instruction:
        (folder / spec.instruction.tokenizer).write_text(json.dumps(recipe.tokenizer), encoding="utf-8")
    chosen = _select_cases(spec, folder, options, options.cases)
    # The CPU's graphs are built even for a GPU: they give the answers that its own are held to.
    stages: dict[Target, list[Stage]] = {"cpu": _write_float_stages(recipe, "cpu", folder, progress)}
    recipe.tensors.check_all_used()
    if "gpu" in options.targets:
        shares = options.precision == "fp32" and "cpu" in options.targets
        stages["gpu"] = _write_float_stages(recipe, "gpu", folder, progress, shares_with_cpu=shares)
    answers_from = [recipe.answers_from] * len(chosen.answered)
    return _FloatModel(recipe.family, source, spec, stages, chosen, answers_from, recipe.notes)


def _copy_bundle(source: str, folder: Path, options: ConvertOptions, progress: Progress) -> _FloatModel:
    bundle = open_bundle(Path(source))
    manifest = bundle.manifest
    if manifest.family == "imported" or any(variant.precision != "fp32" for variant in manifest.variants):
        raise CheckpointError(f"{source} is not an fp32 bundle of taktd's own graphs. Convert its checkpoint instead.")
    if options.precision == "fp32" or options.hints != Hints():
        raise CheckpointError(
            f"{source} is a bundle already. Only a lower --precision can be made of it, with --calibration, --cases, "
            "--tolerance and --for; for anything else, convert its checkpoint."
        )
    stages = {target: bundle.variant_for("cpu" if target == "cpu" else "tensorrt").stages for target in options.targets}
    bundle.check_files()
    for name in manifest.files.keys() - {case.file for case in manifest.cases}:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(bundle.folder / name, folder / name)
    chosen = _select_cases(manifest.policy, folder, options, options.cases or bundle.case_files[0].parent)
    sources = [case.answers_from for case in manifest.cases]
    answers_from: list[AnswerSource] = ["given"] * len(chosen.answered) if options.cases else sources
    notes = [f"Made from the fp32 bundle {bundle.fingerprint}."]
    return _FloatModel(manifest.family, manifest.source, manifest.policy, stages, chosen, answers_from, notes)


def _select_cases(spec: PolicySpec, folder: Path, options: ConvertOptions, cases: Path | None) -> Selection:
    calibrates = options.precision != "fp32"
    return select_cases(spec, folder, cases=cases, calibration=options.calibration, calibrates=calibrates)


def _write_float_stages(
    recipe: Recipe, target: Target, folder: Path, progress: Progress, *, shares_with_cpu: bool = False
) -> list[Stage]:
    stages = []
    for part in recipe.stages:
        progress(f"Building the {part.name} graph for the {target.upper()}")
        stages.append(Stage(name=part.name, role=part.role, file=stage_file("fp32", part.name, target)))
        sharing = folder / stage_file("fp32", part.name, "cpu") if shares_with_cpu else None
        part.build(target == "gpu").save(folder / stages[-1].file, sharing=sharing)
    return stages


def _answer_cases(
    spec: PolicySpec, stages: Sequence[Stage], folder: Path, chosen: Selection, progress: Progress
) -> list[Case]:
    """Hold the float32 graph to the answers that were given, and let it answer the other cases."""
    policy = Policy.load(spec, stages, folder, CpuBackend())
    if chosen.answered:
        report = compare(policy, announced(chosen.answered, "Comparing float32", progress), DEFAULT_TOLERANCE["fp32"])
        if not report.passed:
            raise CheckpointError(
                f"the float32 graph does not give the answers in --cases: {'; '.join(report.failures)}. "
                "They must come from this checkpoint, run in float32 with the noise that each case holds."
            )
    cases = announced(chosen.answered + chosen.unanswered, "Answering in float32", progress)
    return [completed_by(policy, case) for case in cases]


def _remove_other_graphs(folder: Path, variants: Sequence[Variant]) -> None:
    kept = {(folder / stage.file).with_suffix("") for variant in variants for stage in variant.stages}
    for path in list((folder / "fp32").iterdir()):
        if path.with_suffix("") not in kept:
            path.unlink()
    if not any((folder / "fp32").iterdir()):
        (folder / "fp32").rmdir()


def _emulated_errors(report: Report) -> str:
    drift = "" if report.latent_drift is None else f"; latent drift {report.latent_drift:.3g}"
    return (
        f"The GPU's variant, emulated on a CPU: largest error {report.action_max_sigma:.3g} σ, "
        f"RMS {report.action_rms_sigma:.3g} σ{drift}."
    )
