"""From float32 graphs to a bundle's variants: one for the CPU's kernels, one for a GPU's."""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from taktd.engines.arrays import Array
from taktd.engines.backends.cpu import CpuBackend
from taktd.engines.backends.emulation import EmulatingBackend
from taktd.engines.bundle.manifest import EMULATION, Calibration, Limits, Precision, Stage, Tolerance, Variant
from taktd.engines.conversion.kernels import trace_kernels, written_kernels
from taktd.engines.conversion.lowering import Lowering
from taktd.engines.conversion.options import CPU_PRECISIONS, CUDA_PRECISIONS, Target
from taktd.engines.conversion.stages import weighed
from taktd.engines.errors import CaseError, CheckpointError
from taktd.engines.graph.builder import Graph
from taktd.engines.graph.tensorrt_rules import FIRST_WITH_FP4, OLDEST, violations
from taktd.engines.policy.host import Session
from taktd.engines.progress import Progress, announced, quiet
from taktd.engines.quantize.calibration import calibrate
from taktd.engines.quantize.plan import MOST_SPLITS, Layer, Trial, find_plan

BUDGET = 2 / 3
"""The share of each limit that quantization may take on the stored cases. The rest is for unseen ones."""
_RANKING_CASES = 2


class _Verdict(Protocol):
    @property
    def failures(self) -> list[str]: ...

    @property
    def figures(self) -> dict[str, float]: ...


Verdict = TypeVar("Verdict", bound=_Verdict, covariant=True)


class Subject(Protocol[Verdict]):
    """A model of any kind, with the cases that it is judged on."""

    @property
    def cases(self) -> Sequence[Any]: ...

    @property
    def calibration_cases(self) -> Sequence[Any]: ...

    def run(self, sessions: Sequence[tuple[Stage, Session]], cases: Iterable[Any]) -> None: ...

    def runs_per_request(self, role: str) -> int: ...

    def answered(self, stages: Sequence[Stage], cases: Iterable[Any]) -> Sequence[Any]:
        """With the answers of these float32 stages."""

    def judge(self, stages: Sequence[Stage], backend: CpuBackend, cases: Iterable[Any]) -> Verdict: ...


@dataclass(frozen=True)
class VariantMaker(Generic[Verdict]):
    subject: Subject[Verdict]
    folder: Path
    precision: Precision
    tolerance: Tolerance | Limits
    calibration: Calibration | None
    progress: Progress
    times_kernels: bool = True
    notes: list[str] = field(default_factory=list)
    """Which layers were left in float, and why."""

    def make(self, target: Target, float_stages: Sequence[Stage]) -> tuple[Variant, Verdict]:
        """Raises unless the variant is accurate enough. A GPU's is judged by emulating it."""
        if self.precision == "fp32":
            stages, report = float_stages, self._verified(target, float_stages)
        else:
            stages, report = self._lowered(target, float_stages)
        if report.failures:
            raise CheckpointError(
                f"{self._refusal(target)}: {'; '.join(report.failures)}. Calibrate on your robot's data with "
                "--calibration, use a higher --precision, or accept more with --tolerance."
                + (" --for cpu leaves the GPU out." if target == "gpu" and self.precision in CPU_PRECISIONS else "")
            )
        self.progress("Counting the arithmetic")
        if target == "cpu":
            backends = ["cpu"]
            kernels = trace_kernels(stages, self.folder, partial(self.subject.run, cases=self.subject.cases[:1]))
        else:
            backends = ["tensorrt", *(["cuda"] if self.precision in CUDA_PRECISIONS else []), EMULATION]
            kernels = written_kernels(stages, self.folder, self.subject.runs_per_request)
        variant = Variant(
            precision=self.precision,
            backends=backends,
            stages=[weighed(stage, self.folder) for stage in stages],
            tolerance=self.tolerance,
            calibration=self.calibration,
            kernels=kernels,
        )
        return variant, report

    def _lowered(self, target: Target, float_stages: Sequence[Stage]) -> tuple[Sequence[Stage], Verdict]:
        cases = announced(self.subject.calibration_cases, f"Calibrating for the {target.upper()}", self.progress)
        statistics = calibrate(float_stages, self.folder, partial(self.subject.run, cases=cases))
        lanes = self._lanes if self.times_kernels and target == "cpu" else None
        lowering = Lowering(float_stages, self.folder, self.precision, target, statistics, lanes)
        if lanes:
            self.progress("Timing integer kernels against float ones")
        faster = lowering.faster_in_float()

        @lru_cache(maxsize=1)
        def attempt(*fragile: Layer) -> tuple[Sequence[Stage], Verdict]:
            stages = lowering.write([*faster, *fragile], self.progress)
            return stages, self._verified(target, stages)

        figures = [name for name in attempt()[1].figures if name in dict(self.tolerance)]
        errors, fragile = self._in_budgets(attempt()[1], figures), []
        over = [name for name, error in zip(figures, errors, strict=True) if error > 1]
        if over and self.precision != "fp16" and (layers := [each for each in lowering.layers if each not in faster]):
            trial = self._sensitivity(lowering, target, float_stages, figures)
            fragile = find_plan(layers, errors, trial, lambda kept: self._in_budgets(attempt(*kept)[1], figures))
            if not fragile:
                attempt.cache_clear()  # The trials have written over its files.
        self._note(target, lowering, faster, "that measured faster on this CPU")
        self._note(target, lowering, fragile, f"they added the most to {' and '.join(over)}")
        self.notes.extend(
            f"The {name} stage has float attention: that measured faster on this CPU." for name in lowering.untiled
        )
        return attempt(*fragile)

    def _sensitivity(
        self, lowering: Lowering, target: Target, float_stages: Sequence[Stage], figures: Sequence[str]
    ) -> Trial:
        """The errors with only some layers quantized: on calibration cases, so that the stored ones stay unseen."""
        cases = self.subject.answered(float_stages, self.subject.calibration_cases[:_RANKING_CASES])
        numbers = itertools.count(1)

        def errors_with_only(layers: Sequence[Layer]) -> Array:
            self.progress(f"Finding the fragile layers: trial {next(numbers)} of at most {2 * MOST_SPLITS}")
            stages = lowering.write({*lowering.layers} - {*layers}, quiet)
            return self._in_budgets(self._judged(target, stages, cases), figures)

        return errors_with_only

    def _in_budgets(self, verdict: _Verdict, figures: Sequence[str]) -> Array:
        limits = dict(self.tolerance)
        return np.array([verdict.figures.get(name, 0) / (BUDGET * limits[name]) for name in figures])

    def _lanes(self, stage: Stage) -> int:
        return CpuBackend().lanes_for(self.subject.runs_per_request("camera")) if stage.role == "camera" else 1

    def _note(self, target: Target, lowering: Lowering, kept: Sequence[Layer], reason: str) -> None:
        if kept:
            stages = ", ".join(f"{count} in {name}" for name, count in Counter(layer.stage for layer in kept).items())
            count = f"{len(kept)} of {len(lowering.layers)} layers"
            self.notes.append(f"For the {target.upper()}, {count} stay in float ({stages}): {reason}.")

    def _check_for_tensorrt(self, stages: Sequence[Stage]) -> None:
        version = FIRST_WITH_FP4 if self.precision == "nvfp4" else OLDEST
        for stage in stages:
            if found := violations(Graph.load(self.folder / stage.file), version):
                raise CheckpointError(
                    f"TensorRT would refuse the {stage.name} graph in {self.precision}: {found[0]}. "
                    "Choose another --precision, or leave the GPU out with --for cpu."
                )

    def _verified(self, target: Target, stages: Sequence[Stage]) -> Verdict:
        if target == "gpu":
            self._check_for_tensorrt(stages)
        cases = announced(self.subject.cases, f"Verifying for the {target.upper()}", self.progress)
        return self._judged(target, stages, cases)

    def _judged(self, target: Target, stages: Sequence[Stage], cases: Iterable[Any]) -> Verdict:
        try:
            return self.subject.judge(stages, CpuBackend() if target == "cpu" else EmulatingBackend(), cases)
        except CaseError as error:  # The float32 graph has answered it, so this is an overflow.
            advice = "Calibrate on such cases, or use --precision fp32."
            raise CheckpointError(f"{self._refusal(target)}: {error} {advice}") from error

    def _refusal(self, target: Target) -> str:
        return f"{self.precision} is not accurate enough for this model on a {target.upper()}"
