"""A bundle's variants: one for the CPU's kernels and one for a GPU's, or a user's graphs as they came."""

from collections.abc import Sequence
from contextlib import closing
from functools import partial

from taktd.engines.bundle.manifest import EMULATION, Kernel, Stage, Variant
from taktd.engines.convert.imported.model_file import backend_to_run
from taktd.engines.convert.kernels import trace_kernels, written_kernels
from taktd.engines.convert.mixed_precision import MixedPrecision
from taktd.engines.convert.options import CPU_PRECISIONS, CUDA_PRECISIONS, ConvertOptions, Target
from taktd.engines.convert.stages import cuda_file, with_weight_sizes
from taktd.engines.convert.verifier import VariantVerifier
from taktd.engines.errors import CheckpointError
from taktd.engines.kinds.cases import Report
from taktd.engines.progress import announced


def make_variants(
    verifier: VariantVerifier, target: Target, float_stages: Sequence[Stage], options: ConvertOptions
) -> tuple[list[Variant], Report, list[str]]:
    """The target's variants, which do the same arithmetic, with their errors and notes on what stayed in float.

    Raises unless they are accurate enough.
    """
    precision, folder = verifier.precision, verifier.folder
    if precision == "fp32":
        stages, report, notes = float_stages, verifier.verify(target, float_stages), list[str]()
    else:
        stages, report, notes = MixedPrecision(verifier, target, float_stages, options).write()
    if report.failures:
        raise CheckpointError(
            f"{verifier.refusal(target)}: {'; '.join(report.failures)}. Calibrate on your robot's data with "
            "--calibration, use a higher --precision, or accept more with --tolerance."
            + (" --for cpu leaves the GPU out." if target == "gpu" and precision in CPU_PRECISIONS else "")
        )
    verifier.progress("Counting the arithmetic")
    if target == "cpu":
        backends = ["cpu"]
        kernels = trace_kernels(stages, folder, partial(verifier.run, cases=verifier.cases.stored[:1]))
    else:
        backends = ["tensorrt", *(["cuda"] if precision == "fp32" else []), EMULATION]
        kernels = written_kernels(stages, folder, verifier.kind.plan.runs)
    variant = _variant(verifier, stages, backends, kernels)
    if (shares := variant.share_by_precision) and precision not in shares:
        # It would get that precision's name and its wide limits for nothing.
        raise CheckpointError(
            f"no layer of this model can run in {precision}; it would be {' and '.join(shares)}. "
            "Convolutions and image encoders stop at eight bits. Choose a higher --precision."
        )
    if target == "cpu" or "cuda" in backends or precision not in CUDA_PRECISIONS:
        return [variant], report, notes
    twins = [stage.model_copy(update={"file": cuda_file(stage.file)}) for stage in variant.stages]
    return [variant, variant.model_copy(update={"backends": ["cuda"], "stages": twins})], report, notes


def variant_as_given(
    verifier: VariantVerifier, stages: Sequence[Stage], backends: list[str], name: str
) -> tuple[Variant, Report]:
    """A user's graphs in the precision that they came in. Raises unless they are accurate enough."""
    with closing(backend_to_run(stages, verifier.folder, verifier.precision)) as backend:
        report = verifier.compare_on(backend, stages, announced(verifier.cases.stored, "Verifying", verifier.progress))
    if not report.passed:
        advice = f" {report.advice}" if report.advice else ""
        raise CheckpointError(f"{name} is too far from the reference: {'; '.join(report.failures)}.{advice}")
    variant = _variant(verifier, stages, backends, written_kernels(stages, verifier.folder, verifier.kind.plan.runs))
    return variant.model_copy(update={"built_for": backend.plan_target}) if backend.plan_target else variant, report


def _variant(verifier: VariantVerifier, stages: Sequence[Stage], backends: list[str], kernels: list[Kernel]) -> Variant:
    return Variant(
        precision=verifier.precision,
        backends=backends,
        stages=[with_weight_sizes(stage, verifier.folder) for stage in stages],
        tolerance=verifier.limits,
        calibration=verifier.cases.calibration,
        kernels=kernels,
    )
