"""From float32 graphs to a bundle's variants: one for the CPU's kernels, one for a GPU's."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from taktd.engines.backends.cpu import CpuBackend
from taktd.engines.backends.emulation import EmulatingBackend
from taktd.engines.bundle.manifest import EMULATION, Calibration, Precision, Stage, Tolerance, Variant
from taktd.engines.bundle.policy_spec import PolicySpec
from taktd.engines.errors import CaseError, CheckpointError
from taktd.engines.graph.builder import Graph
from taktd.engines.graph.tensorrt_rules import FIRST_WITH_FP4, OLDEST, violations
from taktd.engines.kernels import trace_kernels, written_kernels
from taktd.engines.policy.pipeline import Policy
from taktd.engines.progress import Progress, announced
from taktd.engines.quantize.calibration import calibrate
from taktd.engines.quantize.explicit import lower_precision
from taktd.engines.quantize.int8 import quantize_graph
from taktd.engines.verify.cases import Case
from taktd.engines.verify.compare import Report, compare

Target = Literal["cpu", "gpu"]

CPU_PRECISIONS = ("fp32", "int8")
# ONNX Runtime's CUDA provider would run Q/DQ nodes as float arithmetic with rounding: an emulation.
CUDA_PRECISIONS = ("fp32", "fp16")


def stage_file(precision: Precision, name: str, target: Target) -> str:
    return f"{precision}/{name}{'.gpu' if target == 'gpu' else ''}.onnx"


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
class VariantMaker:
    spec: PolicySpec
    folder: Path
    precision: Precision
    tolerance: Tolerance
    cases: Sequence[Case]
    """With answers."""
    calibration_cases: Sequence[Case]
    calibration: Calibration | None
    progress: Progress

    def make(self, target: Target, float_stages: Sequence[Stage]) -> tuple[Variant, Report]:
        """Raises unless the variant is accurate enough. A GPU's is judged by emulating it."""
        stages = float_stages if self.precision == "fp32" else self._lowered(target, float_stages)
        if target == "gpu":
            self._check_for_tensorrt(stages)
        report = self._verified(target, stages)
        self.progress("Counting the arithmetic")
        if target == "cpu":
            backends, kernels = ["cpu"], trace_kernels(self.spec, stages, self.folder, self.cases[0])
        else:
            backends = ["tensorrt", *(["cuda"] if self.precision in CUDA_PRECISIONS else []), EMULATION]
            kernels = written_kernels(self.spec, stages, self.folder)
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
        cases = announced(self.calibration_cases, f"Calibrating for the {target.upper()}", self.progress)
        statistics = calibrate(self.spec, stages, self.folder, cases)
        lowered = []
        for stage in stages:
            self.progress(f"Quantizing the {stage.name} graph to {self.precision}")
            graph = Graph.load(self.folder / stage.file)
            if target == "cpu":
                quantize_graph(graph, statistics[stage.name].products)
            else:
                lower_precision(graph, self.precision, stage.role, statistics[stage.name])
            lowered.append(stage.model_copy(update={"file": stage_file(self.precision, stage.name, target)}))
            graph.save(self.folder / lowered[-1].file)
        return lowered

    def _check_for_tensorrt(self, stages: Sequence[Stage]) -> None:
        version = FIRST_WITH_FP4 if self.precision == "nvfp4" else OLDEST
        for stage in stages:
            if found := violations(Graph.load(self.folder / stage.file), version):
                raise CheckpointError(
                    f"TensorRT would refuse the {stage.name} graph in {self.precision}: {found[0]}. "
                    "Choose another --precision, or leave the GPU out with --for cpu."
                )

    def _verified(self, target: Target, stages: Sequence[Stage]) -> Report:
        policy = Policy.load(self.spec, stages, self.folder, CpuBackend() if target == "cpu" else EmulatingBackend())
        cases = announced(self.cases, f"Verifying for the {target.upper()}", self.progress)
        refusal = f"{self.precision} is not accurate enough for this policy on a {target.upper()}"
        try:
            report = compare(policy, cases, self.tolerance, self.calibration.case_digests if self.calibration else ())
        except CaseError as error:  # The float32 graph has answered it, so this is an overflow.
            raise CheckpointError(f"{refusal}: {error} Calibrate on such cases, or use --precision fp32.") from error
        if not report.passed:
            raise CheckpointError(
                f"{refusal}: {'; '.join(report.failures)}. Calibrate on your robot's data with --calibration, use a "
                "higher --precision, or accept more with --tolerance."
                + (" --for cpu leaves the GPU out." if target == "gpu" and self.precision in CPU_PRECISIONS else "")
            )
        return report
