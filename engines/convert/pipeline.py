"""The one way from any source to a bundle: read, build, answer, quantize, verify, write."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from taktd.engines.backends.cpu import CpuBackend, EmulatingBackend
from taktd.engines.backends.executor import HostExecutor
from taktd.engines.bundle.manifest import (
    AnswerSource,
    ErrorLimits,
    Manifest,
    Precision,
    SensitivityBaselines,
    Stage,
    Variant,
)
from taktd.engines.bundle.store import Bundle, record_files, staged_bundle, write_manifest
from taktd.engines.convert.imported.marking import marked_stages
from taktd.engines.convert.imported.model_file import backend_to_run, backends_for
from taktd.engines.convert.options import ConvertOptions
from taktd.engines.convert.sources import Source, StagesByTarget, open_source
from taktd.engines.convert.stages import remove_other_graphs, take_fewer_steps, with_fewer_steps
from taktd.engines.convert.variants import make_variants, variant_as_given
from taktd.engines.convert.verifier import VariantVerifier
from taktd.engines.errors import CaseError, CheckpointError, listing
from taktd.engines.families.recipe import VISION_STAGE
from taktd.engines.kinds.base import Kind, Model
from taktd.engines.kinds.cases import Case, Report
from taktd.engines.kinds.registry import kind_for, open_bundle
from taktd.engines.kinds.world.kind import load_encoder
from taktd.engines.progress import Progress, announced, quiet
from taktd.engines.verify.cases import store_cases
from taktd.engines.verify.dataset.info import is_dataset
from taktd.engines.verify.loaded import compare, completed_by
from taktd.engines.verify.proof import LeRobotSetup, running_lerobot
from taktd.engines.verify.run import COMPARED, check_reference, load_reference, unchecked, verify_policies_on
from taktd.engines.verify.selection import CaseSelection, select_cases

UNCHECKED = (
    "No case came with an answer, so nothing has shown that the manifest matches training. --cases DIR checks that."
)
_USED_TRAINING_DATA = "Used the training dataset. --no-training-data leaves it out."


def convert(
    location: str | Path, destination: Path, options: ConvertOptions | None = None, progress: Progress = quiet
) -> tuple[Bundle, Report]:
    """Write a bundle, and return it with its first variant's errors. On any failure, nothing is written."""
    with staged_bundle(destination, replace=bool(options and options.replace)) as folder:
        progress(f"Reading {location}")
        conversion = _Conversion(open_source(str(location), options or ConvertOptions()), folder, progress)
        manifest, report = conversion.run(destination)
    return Bundle(destination, manifest), report


class _Conversion:
    """One source on its way into a folder. Making it refuses all that can be refused before the slow work."""

    def __init__(self, source: Source, folder: Path, progress: Progress) -> None:
        recipe, options = source.recipe, source.options
        self._source, self._options, self._folder, self._progress = source, options, folder, progress
        self._notes, self._targets = list(recipe.notes), options.targets
        self._stays_as_given = recipe.is_imported and not options.quantizes
        self._lerobot_release: str | None = None
        """The release of LeRobot that has answered the cases."""
        if options.quantizes and recipe.precision != "fp32":
            raise CheckpointError(f"{source.name} is {recipe.precision} already. Leave out --precision.")
        if self._stays_as_given and options.only_for:
            raise CheckpointError("--for goes with a lower --precision. As they are, the graphs serve every device.")
        if options.reference and options.solver_steps:
            raise CheckpointError("fewer --solver-steps give other answers than a --reference. Leave one of them out.")
        if options.against and options.reference:
            raise CheckpointError("--against and --reference both give the answers. Leave one of them out.")
        if options.policies and recipe.spec.kind != "world":
            raise CheckpointError("--policy goes with a world model. Leave it out.")
        self._precision: Precision = options.precision if options.quantizes else recipe.precision
        self._reference = open_bundle(options.reference) if options.reference else None
        kind = kind_for(recipe.spec, folder)
        self._kind = kind_for(check_reference(kind, self._reference), folder) if self._reference else kind
        self._final_spec = with_fewer_steps(self._kind.spec, options.solver_steps, is_imported=recipe.is_imported)
        self._limits = _limits(kind, self._precision, options.tolerance or {})

    def run(self, destination: Path) -> tuple[Manifest, Report]:
        source, folder = self._source, self._folder
        source.write_files(folder)
        chosen = self._select_cases()
        stages = source.write_graphs(folder, self._progress)
        first = next(iter(stages.values()))
        backends = self._backends_as_given(first) if self._stays_as_given else []

        encoder = load_encoder(source.recipe.encoder, CpuBackend()) if source.recipe.encoder else None
        verifier = VariantVerifier(self._kind, encoder, self._precision, self._limits, chosen, self._progress)
        cases, baselines = self._answer(verifier, first)
        verifier = self._take_fewer_steps(verifier.with_stored_cases(cases), stages)
        if self._stays_as_given:
            variant, report = variant_as_given(verifier, first, backends, source.name)
            variants = [variant]
        else:
            variants, report = self._make_variants(verifier, stages)

        self._progress(f"Writing {destination}")
        remove_other_graphs(folder, variants)
        stored = store_cases(folder, verifier.cases.stored)
        is_unchecked = all(case.answers_from == "import" for case in stored)
        manifest = Manifest.of(
            verifier.kind.spec,
            family=source.recipe.family,
            source=source.name,
            variants=variants,
            cases=stored,
            **({"yardsticks": baselines} if baselines else {}),
            notes=self._notes + [UNCHECKED] * is_unchecked,
            files=record_files(folder),
        )
        write_manifest(folder, manifest)
        self._verify_policies(Bundle(folder, manifest))
        return manifest, report

    def _select_cases(self) -> CaseSelection:
        """With LeRobot's answers, or with the reference's where the user's own cases have none."""
        source, options = self._source, self._options
        kind = kind_for(self._kind.spec, self._folder)  # Its own, so that a tokenizer that it loads does not stay.
        has_files = bool(options.cases and not is_dataset(options.cases))
        chosen = self._read_cases(kind, has_files=has_files)
        self._notes += chosen.notes
        if options.against:
            setup = LeRobotSetup(options.against, options.lerobot_python, options.hints.backbone, options.hints.base)
            with running_lerobot(kind, setup, self._progress) as lerobot:
                self._lerobot_release = f"{lerobot.name} {lerobot.version}"
                asked = announced(chosen.stored, f"Asking {lerobot.name}", self._progress)
                return replace(chosen, stored=[lerobot.answered(case) for case in asked])
        if self._reference:
            encoders = [source.recipe.encoder] if source.recipe.encoder else []
            judge = load_reference(kind, self._reference, CpuBackend(), encoders).model
            cases = chosen.stored if options.cases else [replace(case, answers={}) for case in chosen.stored]
            asked = announced(cases, "Asking the reference", self._progress)
            return replace(chosen, stored=[completed_by(kind, judge, case, "reference") for case in asked])
        if has_files and source.needs_answers and not any(map(kind.is_answered, chosen.stored)):
            lacking = "'noise'" if "action" in chosen.stored[0].answers else "'action'"
            raise CheckpointError(f"--cases: the first cases in {options.cases} lack {lacking}, so they check nothing.")
        return chosen

    def _read_cases(self, kind: Kind[Any], *, has_files: bool) -> CaseSelection:
        source, options = self._source, self._options
        cases = options.cases or self._reference or source.bundle
        select = partial(select_cases, kind, calibrates=options.quantizes, answers_from=source.recipe.answers_from)
        # Scales from real frames need not suit whatever the user's own files hold.
        wants_data = not (options.calibration or has_files) if options.quantizes else not cases
        if wants_data and options.uses_training_data and (dataset := source.training_dataset()):
            self._progress(f"Reading the training dataset in {dataset.folder}")
            try:
                chosen = select(cases, dataset) if options.quantizes else select(dataset, options.calibration)
                self._notes.append(_USED_TRAINING_DATA)
                return chosen
            except CaseError as error:
                self._notes.append(f"The training dataset was not used: {error}")
        return select(cases, options.calibration)

    def _backends_as_given(self, stages: Sequence[Stage]) -> list[str]:
        backends, notes = backends_for(stages, self._folder, self._precision, self._source.name)
        self._notes += notes
        return backends

    def _answer(
        self, verifier: VariantVerifier, stages: Sequence[Stage]
    ) -> tuple[list[Case], SensitivityBaselines | None]:
        """Hold the graphs as they came to the answers that were given, and let them answer the rest."""
        kind, progress, given = self._kind, self._progress, verifier.cases.stored
        answered = [case for case in given if kind.is_answered(case)]
        own: AnswerSource = "import" if self._source.recipe.is_imported else "float32_graph"
        with closing(backend_to_run(stages, self._folder, self._source.recipe.precision)) as backend:
            model = kind.load(stages, backend, progress, verifier.encoder)
            if isinstance(model.executor, HostExecutor):
                model.executor.remember(VISION_STAGE)  # The yardsticks show it the cases' frames again.
            if answered:
                self._hold_to_answers(model, answered)
            cases = [completed_by(kind, model, case, own) for case in announced(given, "Answering", progress)]
            baselines = None if self._stays_as_given else kind.measure_baselines(model, cases, progress)
        held, found = ({key for case in some for key in case.answers} for some in (answered, cases))
        if answered and (note := unchecked([key for key in kind.answer_keys if key in found], held)):
            self._notes.append(note)
        return cases, baselines

    def _hold_to_answers(self, model: Model, cases: Sequence[Case]) -> None:
        """What is to be quantized, and what taktd has built, must first be right in float32."""
        is_exact = not (self._stays_as_given or self._reference)
        limits = self._kind.default_limits("fp32") if is_exact else self._limits
        report = compare(self._kind, model, announced(cases, "Comparing with the cases", self._progress), limits)
        if self._lerobot_release and report.passed:
            self._notes.append(
                f"{COMPARED} {self._lerobot_release} on {len(cases)} cases, before quantizing: {report.summary}."
            )
        if report.passed:
            return
        problem, advice = "does not give the answers in --cases", self._source.advice
        if self._reference:
            problem, advice = "is too far from the reference", report.advice
        elif self._lerobot_release:
            problem = f"does not give the answers of {self._lerobot_release} for {self._options.against}"
            advice = (
                "Check that this is the same checkpoint, and that --lerobot-python has the release that trained it, "
                "which --lerobot-version names to taktd."
            )
        wider = "" if is_exact else " --tolerance accepts more."
        raise CheckpointError(f"{self._source.name} {problem}: {'; '.join(report.failures)}. {advice}{wider}")

    def _take_fewer_steps(self, verifier: VariantVerifier, stages: StagesByTarget) -> VariantVerifier:
        if self._final_spec == self._kind.spec:
            return verifier
        for some in stages.values():
            take_fewer_steps(some, self._folder, self._final_spec)
        verifier = replace(verifier, kind=kind_for(self._final_spec, self._folder))
        before = verifier.cases.stored
        after = verifier.answered(
            next(iter(stages.values())), announced(before, "Answering with fewer steps", self._progress)
        )
        return verifier.with_stored_cases(
            [
                replace(case, answers=case.answers | {"action_with_all_steps": old.answers["action"]})
                for case, old in zip(after, before, strict=True)
            ]
        )

    def _make_variants(self, verifier: VariantVerifier, stages: StagesByTarget) -> tuple[list[Variant], Report]:
        if self._source.recipe.is_imported:
            stages = dict.fromkeys(stages, marked_stages(next(iter(stages.values())), self._folder))
        variants, reports = [], []
        for target in self._targets:
            try:
                made, report, notes = make_variants(verifier, target, stages[target], self._options)
            except CheckpointError as error:
                if _USED_TRAINING_DATA not in self._notes:
                    raise
                raise CheckpointError(f"{error} {_USED_TRAINING_DATA}") from error
            variants += made
            reports.append(report)
            self._notes += notes
        self._notes += [f"The error of the GPU's variant, emulated on a CPU: {each.summary}." for each in reports[1:]]
        return variants, reports[0]

    def _verify_policies(self, world: Bundle) -> None:
        for is_cpus in dict.fromkeys("cpu" in variant.backends for variant in world.manifest.variants):
            reports = verify_policies_on(world, self._options.policies, CpuBackend() if is_cpus else EmulatingBackend())
            if failures := "; ".join(text for report in reports for text in report.failures):
                raise CheckpointError(
                    f"{self._source.name} in {self._precision} would change a policy's actions: {failures}."
                )


def _limits(kind: Kind[Any], precision: Precision, changes: ErrorLimits) -> ErrorLimits:
    limits = kind.default_limits(precision)
    if unknown := changes.keys() - limits.keys():
        raise CheckpointError(f"--tolerance: for this model, expected {listing(limits)}; got {listing(unknown)}")
    return limits | changes
