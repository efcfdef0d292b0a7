"""From float32 graphs to a bundle's variants: one for the CPU's kernels, one for a GPU's."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Generic

from taktd.engines.bundle.manifest import EMULATION, Calibration, Limits, Precision, Stage, Tolerance, Variant
from taktd.engines.convert.examination import Examiner, Subject, Verdict
from taktd.engines.convert.kernels import trace_kernels, written_kernels
from taktd.engines.convert.mixed_precision import MixedPrecision
from taktd.engines.convert.options import CPU_PRECISIONS, CUDA_PRECISIONS, Target
from taktd.engines.convert.stages import cuda_file, with_weight_sizes
from taktd.engines.errors import CheckpointError
from taktd.engines.progress import Progress


@dataclass(frozen=True)
class VariantMaker(Generic[Verdict]):
    subject: Subject[Verdict]
    folder: Path
    precision: Precision
    tolerance: Tolerance | Limits
    calibration: Calibration | None
    progress: Progress
    times_kernels: bool = True
    static_scales: bool = False
    notes: list[str] = field(default_factory=list)
    """Which layers were left in float, and why."""

    def make(self, target: Target, float_stages: Sequence[Stage]) -> tuple[list[Variant], Verdict]:
        """The target's variants, which do the same arithmetic. Raises unless that is accurate enough."""
        examiner = Examiner(self.subject, self.folder, self.precision, target, self.progress)
        if self.precision == "fp32":
            stages, report = float_stages, examiner.verify(float_stages)
        else:
            stages, report, notes = MixedPrecision(
                examiner, float_stages, dict(self.tolerance), self.times_kernels, self.static_scales
            ).write()
            self.notes.extend(notes)
        if report.failures:
            raise CheckpointError(
                f"{examiner.refusal}: {'; '.join(report.failures)}. Calibrate on your robot's data with "
                "--calibration, use a higher --precision, or accept more with --tolerance."
                + (" --for cpu leaves the GPU out." if target == "gpu" and self.precision in CPU_PRECISIONS else "")
            )
        self.progress("Counting the arithmetic")
        if target == "cpu":
            backends = ["cpu"]
            kernels = trace_kernels(stages, self.folder, partial(self.subject.run, cases=self.subject.cases[:1]))
        else:
            backends = ["tensorrt", *(["cuda"] if self.precision == "fp32" else []), EMULATION]
            kernels = written_kernels(stages, self.folder, self.subject.runs_per_request)
        variant = Variant(
            precision=self.precision,
            backends=backends,
            stages=[with_weight_sizes(stage, self.folder) for stage in stages],
            tolerance=self.tolerance,
            calibration=self.calibration,
            kernels=kernels,
        )
        if target == "cpu" or "cuda" in backends or self.precision not in CUDA_PRECISIONS:
            return [variant], report
        twins = [stage.model_copy(update={"file": cuda_file(stage.file)}) for stage in variant.stages]
        return [variant, variant.model_copy(update={"backends": ["cuda"], "stages": twins})], report
