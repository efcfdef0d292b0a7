"""A bundle's variants: for the CPU and for a GPU, with fragile layers left in float, or as a user gave them."""

import itertools
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from functools import lru_cache, partial

import numpy as np

from taktd.engines.arrays import Array
from taktd.engines.backends.cpu import CpuBackend
from taktd.engines.backends.native.library import KernelLibrary, best_library
from taktd.engines.bundle.manifest import EMULATION, Kernel, Stage, Variant
from taktd.engines.convert.imported.model_file import backend_to_run
from taktd.engines.convert.kernels import trace_kernels, written_kernels
from taktd.engines.convert.lowering import Lowering
from taktd.engines.convert.options import CPU_PRECISIONS, CUDA_PRECISIONS, ConvertOptions, Target
from taktd.engines.convert.stages import cuda_file, with_weight_sizes
from taktd.engines.convert.verifier import VariantVerifier
from taktd.engines.errors import CheckpointError
from taktd.engines.families.recipe import VISION_STAGE
from taktd.engines.kinds.cases import Report
from taktd.engines.progress import announced, quiet
from taktd.engines.quantize.calibration import calibrate
from taktd.engines.quantize.plan import MOST_SPLITS, QuantizableLayer, Trial, find_plan

BUDGET = 2 / 3
"""The share of each limit that quantization may take on the stored cases. The rest is for unseen ones."""
_RANKING_CASES = 2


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
        raise CheckpointError(f"{name} gives other answers from one run to the next: {'; '.join(report.failures)}.")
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


class MixedPrecision:
    """The search for a target's quantized stages. Making it calibrates."""

    def __init__(
        self, verifier: VariantVerifier, target: Target, float_stages: Sequence[Stage], options: ConvertOptions
    ) -> None:
        self._verifier, self._float_stages, self._limits = verifier, float_stages, verifier.limits
        self._target: Target = target
        cases = announced(verifier.cases.calibration_cases, f"Calibrating for the {target.upper()}", verifier.progress)
        is_made_up = verifier.cases.calibration is not None and verifier.cases.calibration.data == "synthetic"
        # Scales that are found at run time need each channel's usual size, and not its rare peaks.
        is_brief = is_made_up and verifier.precision == "int8" and not options.static_scales
        statistics = calibrate(
            float_stages, verifier.folder, partial(verifier.run, cases=cases), [VISION_STAGE] * is_brief
        )
        # The native kernels gain on every shape, so there is nothing to time.
        times_kernels = options.times_kernels and target == "cpu" and not isinstance(best_library(), KernelLibrary)
        lanes = self._lanes if times_kernels else None
        self._lowering = Lowering(
            float_stages, verifier.folder, verifier.precision, target, statistics, lanes, options.static_scales
        )

    def write(self) -> tuple[Sequence[Stage], Report, list[str]]:
        """The stages, their report, and notes on what stayed in float."""
        lowering, progress = self._lowering, self._verifier.progress
        faster = lowering.faster_in_float(progress)

        @lru_cache(maxsize=1)
        def attempt(*fragile: QuantizableLayer) -> tuple[Sequence[Stage], Report]:
            stages = lowering.write([*faster, *fragile], progress)
            return stages, self._verifier.verify(self._target, stages)

        figures = [name for name in attempt()[1].figures if name in self._limits]
        errors, fragile = self._in_budgets(attempt()[1], figures), []
        over = [name for name, error in zip(figures, errors, strict=True) if error > 1]
        layers = [layer for layer in lowering.layers if layer not in faster]
        if over and layers and self._verifier.precision != "fp16":
            trial = self._sensitivity(figures)
            fragile = find_plan(layers, errors, trial, lambda kept: self._in_budgets(attempt(*kept)[1], figures))
            if not fragile:
                attempt.cache_clear()  # The trials have written over its files.
        reasons = (
            (faster, "that measured faster on this CPU"),
            (fragile, f"they added the most to {' and '.join(over)}"),
        )
        notes = [self._note(kept, reason) for kept, reason in reasons if kept]
        notes += [
            f"The {name} stage has float attention: that measured faster on this CPU." for name in lowering.untiled
        ]
        return *attempt(*fragile), notes

    def _sensitivity(self, figures: Sequence[str]) -> Trial:
        """The errors with only some layers quantized: on calibration cases, so that the stored ones stay unseen."""
        verifier, numbers = self._verifier, itertools.count(1)
        cases = verifier.answered(self._float_stages, verifier.cases.calibration_cases[:_RANKING_CASES])

        def errors_with_only(layers: Sequence[QuantizableLayer]) -> Array:
            verifier.progress(f"Finding the fragile layers: trial {next(numbers)} of at most {2 * MOST_SPLITS}")
            stages = self._lowering.write({*self._lowering.layers} - {*layers}, quiet)
            return self._in_budgets(verifier.judge(self._target, stages, cases), figures)

        return errors_with_only

    def _in_budgets(self, report: Report, figures: Sequence[str]) -> Array:
        return np.array([report.figures.get(name, 0) / (BUDGET * self._limits[name]) for name in figures])

    def _lanes(self, stage: Stage) -> int:
        return CpuBackend().lanes_by_role(self._verifier.kind.plan).get(stage.role, 1)

    def _note(self, kept: Sequence[QuantizableLayer], reason: str) -> str:
        stages = ", ".join(f"{count} in {name}" for name, count in Counter(layer.stage for layer in kept).items())
        count = f"{len(kept)} of {len(self._lowering.layers)} layers"
        return f"For the {self._target.upper()}, {count} stay in float ({stages}): {reason}."
