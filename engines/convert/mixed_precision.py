"""Lowers a variant's precision, but for the layers that are fragile or that run faster in float."""

import itertools
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache, partial

import numpy as np

from taktd.engines.arrays import Array
from taktd.engines.backends.cpu import CpuBackend
from taktd.engines.bundle.manifest import Stage
from taktd.engines.convert.lowering import Lowering
from taktd.engines.convert.options import ConvertOptions, Target
from taktd.engines.convert.verifier import VariantVerifier
from taktd.engines.kinds.cases import Report
from taktd.engines.progress import announced, quiet
from taktd.engines.quantize.calibration import calibrate
from taktd.engines.quantize.plan import MOST_SPLITS, QuantizableLayer, Trial, find_plan

BUDGET = 2 / 3
"""The share of each limit that quantization may take on the stored cases. The rest is for unseen ones."""
_RANKING_CASES = 2


class MixedPrecision:
    """The search for a target's quantized stages. Making it calibrates."""

    def __init__(
        self, verifier: VariantVerifier, target: Target, float_stages: Sequence[Stage], options: ConvertOptions
    ) -> None:
        self._verifier, self._float_stages, self._limits = verifier, float_stages, verifier.limits
        self._target: Target = target
        cases = announced(verifier.cases.calibration_cases, f"Calibrating for the {target.upper()}", verifier.progress)
        statistics = calibrate(float_stages, verifier.folder, partial(verifier.run, cases=cases))
        lanes = self._lanes if options.times_kernels and target == "cpu" else None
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
