"""Lowers a variant's precision, but for the layers that are fragile or that run faster in float."""

import itertools
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Generic

import numpy as np

from taktd.engines.arrays import Array
from taktd.engines.backends.cpu import CpuBackend
from taktd.engines.bundle.manifest import Limits, Stage
from taktd.engines.convert.examination import AnyVerdict, Examiner, Verdict
from taktd.engines.convert.lowering import Lowering
from taktd.engines.progress import announced, quiet
from taktd.engines.quantize.calibration import calibrate
from taktd.engines.quantize.plan import MOST_SPLITS, Layer, Trial, find_plan

BUDGET = 2 / 3
"""The share of each limit that quantization may take on the stored cases. The rest is for unseen ones."""
_RANKING_CASES = 2


class MixedPrecision(Generic[Verdict]):
    def __init__(
        self,
        examiner: Examiner[Verdict],
        float_stages: Sequence[Stage],
        limits: Limits,
        times_kernels: bool,
        static_scales: bool,
    ) -> None:
        """Calibrates."""
        self._examiner, self._float_stages, self._limits = examiner, float_stages, limits
        subject, target = examiner.subject, examiner.target
        cases = announced(subject.calibration_cases, f"Calibrating for the {target.upper()}", examiner.progress)
        statistics = calibrate(float_stages, examiner.folder, partial(subject.run, cases=cases))
        lanes = self._lanes if times_kernels and target == "cpu" else None
        self._lowering = Lowering(
            float_stages, examiner.folder, examiner.precision, target, statistics, lanes, static_scales
        )

    def write(self) -> tuple[Sequence[Stage], Verdict, list[str]]:
        """The stages, their verdict, and notes on what stayed in float."""
        lowering, progress = self._lowering, self._examiner.progress
        faster = lowering.faster_in_float(progress)

        @lru_cache(maxsize=1)
        def attempt(*fragile: Layer) -> tuple[Sequence[Stage], Verdict]:
            stages = lowering.write([*faster, *fragile], progress)
            return stages, self._examiner.verify(stages)

        figures = [name for name in attempt()[1].figures if name in self._limits]
        errors, fragile = self._in_budgets(attempt()[1], figures), []
        over = [name for name, error in zip(figures, errors, strict=True) if error > 1]
        layers = [layer for layer in lowering.layers if layer not in faster]
        if over and layers and self._examiner.precision != "fp16":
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
        examiner, numbers = self._examiner, itertools.count(1)
        cases = examiner.subject.answered(self._float_stages, examiner.subject.calibration_cases[:_RANKING_CASES])

        def errors_with_only(layers: Sequence[Layer]) -> Array:
            examiner.progress(f"Finding the fragile layers: trial {next(numbers)} of at most {2 * MOST_SPLITS}")
            stages = self._lowering.write({*self._lowering.layers} - {*layers}, quiet)
            return self._in_budgets(examiner.judge(stages, cases), figures)

        return errors_with_only

    def _in_budgets(self, verdict: AnyVerdict, figures: Sequence[str]) -> Array:
        return np.array([verdict.figures.get(name, 0) / (BUDGET * self._limits[name]) for name in figures])

    def _lanes(self, stage: Stage) -> int:
        cameras = self._examiner.subject.runs_per_request("camera")
        return CpuBackend().lanes_for(cameras) if stage.role == "camera" else 1

    def _note(self, kept: Sequence[Layer], reason: str) -> str:
        stages = ", ".join(f"{count} in {name}" for name, count in Counter(layer.stage for layer in kept).items())
        count = f"{len(kept)} of {len(self._lowering.layers)} layers"
        return f"For the {self._examiner.target.upper()}, {count} stay in float ({stages}): {reason}."
