"""From a checkpoint to a verified bundle."""

import json
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from taktd.engines.backends.cpu import CpuBackend
from taktd.engines.bundle.manifest import (
    FORMAT_VERSION,
    AnswerSource,
    Manifest,
    Precision,
    Stage,
    StoredCase,
    Tolerance,
    Variant,
)
from taktd.engines.bundle.policy_spec import PolicySpec
from taktd.engines.bundle.store import Bundle, record_files, staged_bundle, write_manifest
from taktd.engines.checkpoint.interface import Hints
from taktd.engines.checkpoint.source import Source
from taktd.engines.errors import CheckpointError
from taktd.engines.families import read_checkpoint
from taktd.engines.families.recipe import Recipe
from taktd.engines.graph.builder import Graph
from taktd.engines.kernels import trace_kernels
from taktd.engines.policy.pipeline import Policy
from taktd.engines.progress import Progress, announced, quiet
from taktd.engines.quantize.calibration import calibrate
from taktd.engines.quantize.int8 import quantize_graph
from taktd.engines.verify.cases import Case, write_case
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


def convert(
    source: str, destination: Path, options: ConvertOptions | None = None, progress: Progress = quiet
) -> tuple[Bundle, Report]:
    """Write a bundle, and return it with its errors on its stored cases. On any failure, nothing is written."""
    options = options or ConvertOptions()
    quantizes = options.precision != "fp32"
    tolerance = options.tolerance or DEFAULT_TOLERANCE[options.precision]
    with staged_bundle(destination, replace=options.replace) as folder:
        progress(f"Reading {source}")
        recipe = read_checkpoint(Source(source), options.hints)
        spec = recipe.spec
        (folder / spec.instruction.tokenizer).write_text(json.dumps(recipe.tokenizer), encoding="utf-8")
        chosen = select_cases(spec, folder, cases=options.cases, calibration=options.calibration, calibrates=quantizes)

        stages = _write_float_stages(recipe, folder, progress)
        cases = _answer_cases(spec, stages, folder, chosen, progress)
        if quantizes:
            stages = _quantize(spec, stages, folder, chosen.calibration_cases, progress)
        calibrated_on = chosen.calibration.case_digests if chosen.calibration else ()
        policy = Policy.load(spec, stages, folder, CpuBackend())
        report = compare(policy, announced(cases, "Verifying", progress), tolerance, calibrated_on)
        del policy
        if not report.passed:
            raise CheckpointError(
                f"{options.precision} is not accurate enough for this policy: {'; '.join(report.failures)}. Calibrate "
                "on your robot's data with --calibration, use --precision fp32, or accept more with --tolerance."
            )

        progress("Counting the arithmetic")
        variant = Variant(
            precision=options.precision,
            backends=[CpuBackend.name],
            stages=stages,
            tolerance=tolerance,
            calibration=chosen.calibration,
            kernels=trace_kernels(spec, stages, folder, cases[0]),
        )
        progress(f"Writing {destination}")
        stored = _store_cases(folder, cases, len(chosen.answered), recipe.answers_from)
        manifest = Manifest(
            format_version=FORMAT_VERSION,
            kind="policy",
            family=recipe.family,
            source=source,
            policy=spec,
            variants=[variant],
            cases=stored,
            notes=recipe.notes + chosen.notes,
            files=record_files(folder),
        )
        write_manifest(folder, manifest)
    return Bundle(destination, manifest), report


def _write_float_stages(recipe: Recipe, folder: Path, progress: Progress) -> list[Stage]:
    stages = []
    for part in recipe.stages:
        progress(f"Building the {part.name} graph")
        stages.append(Stage(name=part.name, role=part.role, file=f"fp32/{part.name}.onnx"))
        part.build().save(folder / stages[-1].file)
    recipe.tensors.check_all_used()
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


def _quantize(
    spec: PolicySpec, stages: Sequence[Stage], folder: Path, cases: Sequence[Case], progress: Progress
) -> list[Stage]:
    """Replace the float32 stages with INT8 ones."""
    statistics = calibrate(spec, stages, folder, CpuBackend(), announced(cases, "Calibrating", progress))
    quantized = []
    for stage in stages:
        progress(f"Quantizing the {stage.name} graph")
        graph = Graph.load(folder / stage.file)
        quantize_graph(graph, statistics[stage.name])
        quantized.append(stage.model_copy(update={"file": f"int8/{stage.name}.onnx"}))
        graph.save(folder / quantized[-1].file)
    shutil.rmtree(folder / "fp32")
    return quantized


def _store_cases(folder: Path, cases: Sequence[Case], given: int, given_by: AnswerSource) -> list[StoredCase]:
    stored = []
    for index, case in enumerate(cases):
        file = f"cases/{index}.npz"
        write_case(folder / file, case)
        stored.append(StoredCase(file=file, answers_from=given_by if index < given else "float32_graph"))
    return stored
