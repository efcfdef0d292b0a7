"""The judge of a variant that is being made. A GPU's is held to TensorRT's rules, and emulated."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from taktd.engines.backends.base import Backend
from taktd.engines.backends.cpu import CpuBackend, EmulatingBackend
from taktd.engines.backends.executor import HostExecutor, HostGraph, LoadedStage
from taktd.engines.bundle.manifest import ErrorLimits, Precision, Stage
from taktd.engines.convert.options import Target
from taktd.engines.errors import CaseError, CheckpointError
from taktd.engines.graph.builder import Graph
from taktd.engines.graph.tensorrt_rules import FIRST_WITH_FP4, OLDEST, violations
from taktd.engines.kinds.base import Kind, Model
from taktd.engines.kinds.cases import Case, Report
from taktd.engines.progress import Progress, announced
from taktd.engines.verify.loaded import answered_by, compare
from taktd.engines.verify.selection import CaseSelection


@dataclass(frozen=True)
class VariantVerifier:
    """A model of any kind with its cases and limits, which runs and judges whatever stages it is given."""

    kind: Kind[Any]
    encoder: Model | None
    precision: Precision
    limits: ErrorLimits
    cases: CaseSelection
    progress: Progress

    @property
    def folder(self) -> Path:
        return self.kind.folder

    def with_stored_cases(self, cases: list[Case]) -> "VariantVerifier":
        return replace(self, cases=replace(self.cases, stored=cases))

    def refusal(self, target: Target) -> str:
        return f"{self.precision} is not accurate enough for this model on a {target.upper()}"

    def run(self, stages: Sequence[LoadedStage[HostGraph]], cases: Iterable[Case]) -> None:
        """Put the cases through graphs that are loaded already, such as those that calibration watches."""
        model = self.kind.model(HostExecutor(stages, self.kind.plan), self.encoder)
        for case in cases:
            model.answer(case)

    def answered(self, stages: Sequence[Stage], cases: Iterable[Case]) -> list[Case]:
        """The cases with the answers of these float32 stages."""
        model = self.kind.load(stages, CpuBackend(), encoder=self.encoder)
        return [answered_by(self.kind, model, case, "float32_graph") for case in cases]

    def compare_on(self, backend: Backend, stages: Sequence[Stage], cases: Iterable[Case]) -> Report:
        model = self.kind.load(stages, backend, encoder=self.encoder)
        return compare(self.kind, model, cases, self.limits, self.cases.calibration)

    def judge(self, target: Target, stages: Sequence[Stage], cases: Iterable[Case]) -> Report:
        """A CPU's with ONNX Runtime's kernels, which every machine has."""
        try:
            return self.compare_on(
                CpuBackend(native_kernels=False) if target == "cpu" else EmulatingBackend(), stages, cases
            )
        except CaseError as error:  # The float32 graph has answered it, so this is an overflow.
            raise CheckpointError(
                f"{self.refusal(target)}: {error} Calibrate on such cases, or use --precision fp32."
            ) from error

    def verify(self, target: Target, stages: Sequence[Stage]) -> Report:
        """Judge the stages on the cases that the bundle will store."""
        if target == "gpu":
            self._check_for_tensorrt(stages)
        cases = announced(self.cases.stored, f"Verifying for the {target.upper()}", self.progress)
        return self.judge(target, stages, cases)

    def _check_for_tensorrt(self, stages: Sequence[Stage]) -> None:
        version = FIRST_WITH_FP4 if self.precision == "nvfp4" else OLDEST
        for stage in stages:
            if found := violations(Graph.load(self.folder / stage.file), version):
                raise CheckpointError(
                    f"TensorRT would refuse the {stage.name} graph in {self.precision}: {found[0]}. "
                    "Choose another --precision, or leave the GPU out with --for cpu."
                )
