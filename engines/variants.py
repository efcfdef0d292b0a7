"""From float32 graphs to a bundle's variants: one for the CPU's kernels, one for a GPU's."""

import contextlib
import gc
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from taktd.engines.backends.cpu import CpuBackend
from taktd.engines.backends.emulation import EmulatingBackend
from taktd.engines.bundle.manifest import EMULATION, Calibration, Limits, Precision, Stage, Tolerance, Variant
from taktd.engines.errors import CaseError, CheckpointError
from taktd.engines.families.recipe import StageRecipe
from taktd.engines.graph.builder import Graph
from taktd.engines.graph.tensorrt_rules import FIRST_WITH_FP4, OLDEST, violations
from taktd.engines.kernels import trace_kernels, written_kernels
from taktd.engines.options import CPU_PRECISIONS, CUDA_PRECISIONS, Target
from taktd.engines.policy.host import Session
from taktd.engines.progress import Progress, announced
from taktd.engines.quantize.calibration import calibrate
from taktd.engines.quantize.convolutions import quantize_for_cpu
from taktd.engines.quantize.explicit import lower_precision
from taktd.engines.quantize.int8 import quantize_graph

_WORTH_COLLECTING_BYTES = 100 * 10**6


class _Verdict(Protocol):
    @property
    def failures(self) -> list[str]: ...


Verdict = TypeVar("Verdict", bound=_Verdict, covariant=True)


class Subject(Protocol[Verdict]):
    """A model of any kind, with the cases that it is judged on."""

    @property
    def cases(self) -> Sequence[Any]: ...

    @property
    def calibration_cases(self) -> Sequence[Any]: ...

    def run(self, sessions: Sequence[tuple[Stage, Session]], cases: Iterable[Any]) -> None: ...

    def runs_per_request(self, role: str) -> int: ...

    def judge(self, stages: Sequence[Stage], backend: CpuBackend, activity: str, progress: Progress) -> Verdict: ...


def stage_file(precision: Precision, name: str, target: Target) -> str:
    return f"{precision}/{name}{'.gpu' if target == 'gpu' else ''}.onnx"


def write_float_stages(
    parts: Sequence[StageRecipe],
    target: Target,
    folder: Path,
    progress: Progress,
    *,
    shares_with_cpu: bool = False,
    precision: Precision = "fp32",
) -> list[Stage]:
    stages = []
    for part in parts:
        progress(f"Building the {part.name} graph for the {target.upper()}")
        stage = Stage(name=part.name, role=part.role, file=stage_file(precision, part.name, target))
        stages.append(stage if part.rate == "same" else stage.model_copy(update={"rate": part.rate}))
        sharing = folder / stage_file("fp32", part.name, "cpu") if shares_with_cpu else None
        (graph := part.build(target == "gpu")).save(folder / stage.file, sharing=sharing)
        graph.release()
    return stages


def remove_other_graphs(folder: Path, variants: Sequence[Variant]) -> None:
    kept = {(folder / stage.file).with_suffix("") for variant in variants for stage in variant.stages}
    for path in list(folder.glob("fp32/*")):
        if path.with_suffix("") not in kept:
            path.unlink()
    with contextlib.suppress(OSError):  # It still holds some.
        (folder / "fp32").rmdir()


def weighed(stage: Stage, folder: Path) -> Stage:
    """With the sizes that the memory estimate and the bandwidth floor need."""
    path = folder / stage.file
    if stage.is_plan:
        return stage.model_copy(update={"weight_bytes": path.stat().st_size})
    constants = Graph.load(path).ir.initializers.values()
    sizes = {value: value.const_value.nbytes for value in constants if value.const_value is not None}
    tables = [value for value in sizes if all(node.op_type == "Gather" and not index for node, index in value.uses())]
    return stage.model_copy(
        update={"weight_bytes": sum(sizes.values()), "table_bytes": sum(map(sizes.__getitem__, tables))}
    )


@dataclass(frozen=True)
class VariantMaker(Generic[Verdict]):
    subject: Subject[Verdict]
    folder: Path
    precision: Precision
    tolerance: Tolerance | Limits
    calibration: Calibration | None
    progress: Progress

    def make(self, target: Target, float_stages: Sequence[Stage]) -> tuple[Variant, Verdict]:
        """Raises unless the variant is accurate enough. A GPU's is judged by emulating it."""
        stages = float_stages if self.precision == "fp32" else self._lowered(target, float_stages)
        if target == "gpu":
            self._check_for_tensorrt(stages)
        report = self._verified(target, stages)
        self.progress("Counting the arithmetic")
        if target == "cpu":
            backends, kernels = (
                ["cpu"],
                trace_kernels(stages, self.folder, partial(self.subject.run, cases=self.subject.cases[:1])),
            )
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

    def _lowered(self, target: Target, stages: Sequence[Stage]) -> list[Stage]:
        cases = announced(self.subject.calibration_cases, f"Calibrating for the {target.upper()}", self.progress)
        statistics = calibrate(stages, self.folder, partial(self.subject.run, cases=cases))
        lowered = []
        for stage in stages:
            self.progress(f"Quantizing the {stage.name} graph to {self.precision}")
            graph = Graph.load(self.folder / stage.file)
            if stage.name not in statistics:
                raise CheckpointError(f"no calibration case reaches the {stage.name} stage. A video model needs clips.")
            if target == "cpu":
                quantize_for_cpu(graph, statistics[stage.name].convolutions)
                quantize_graph(graph, statistics[stage.name].products)
            else:
                lower_precision(graph, self.precision, stage.role, statistics[stage.name])
            lowered.append(stage.model_copy(update={"file": stage_file(self.precision, stage.name, target)}))
            graph.save(self.folder / lowered[-1].file)
            graph.release()
            if weighed(stage, self.folder).weight_bytes > _WORTH_COLLECTING_BYTES:
                gc.collect()  # The weights that were replaced are in nodes that are no longer part of it.
        return lowered

    def _check_for_tensorrt(self, stages: Sequence[Stage]) -> None:
        version = FIRST_WITH_FP4 if self.precision == "nvfp4" else OLDEST
        for stage in stages:
            if found := violations(Graph.load(self.folder / stage.file), version):
                raise CheckpointError(
                    f"TensorRT would refuse the {stage.name} graph in {self.precision}: {found[0]}. "
                    "Choose another --precision, or leave the GPU out with --for cpu."
                )

    def _verified(self, target: Target, stages: Sequence[Stage]) -> Verdict:
        backend = CpuBackend() if target == "cpu" else EmulatingBackend()
        refusal = f"{self.precision} is not accurate enough for this model on a {target.upper()}"
        try:
            report = self.subject.judge(stages, backend, f"Verifying for the {target.upper()}", self.progress)
        except CaseError as error:  # The float32 graph has answered it, so this is an overflow.
            raise CheckpointError(f"{refusal}: {error} Calibrate on such cases, or use --precision fp32.") from error
        if report.failures:
            raise CheckpointError(
                f"{refusal}: {'; '.join(report.failures)}. Calibrate on your robot's data with --calibration, use a "
                "higher --precision, or accept more with --tolerance."
                + (" --for cpu leaves the GPU out." if target == "gpu" and self.precision in CPU_PRECISIONS else "")
            )
        return report
