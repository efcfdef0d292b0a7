"""The files of a model's stages, in a bundle that is being written."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir

from taktd.engines.bundle.manifest import Precision, Stage, Variant
from taktd.engines.convert.options import ConvertOptions, Target
from taktd.engines.families.checkpoint.tensors import Tensors
from taktd.engines.families.recipe import StageRecipe
from taktd.engines.graph.builder import Graph
from taktd.engines.progress import Progress


def stage_file(precision: Precision, name: str, target: Target) -> str:
    return f"{precision}/{name}{'.gpu' if target == 'gpu' else ''}.onnx"


def cuda_file(gpu_file: str) -> str:
    """Of a float16 graph's twin for ONNX Runtime, which reads the same weights."""
    return f"{gpu_file.removesuffix('.gpu.onnx')}.cuda.onnx"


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
        role = (part.role_on_gpu if target == "gpu" else None) or part.role
        stage = Stage(name=part.name, role=role, file=stage_file(precision, part.name, target))
        stages.append(stage if part.rate == "same" else stage.model_copy(update={"rate": part.rate}))
        sharing = folder / stage_file("fp32", part.name, "cpu") if shares_with_cpu else None
        (graph := part.build(target == "gpu")).save(folder / stage.file, sharing=sharing)
        graph.release()
    return stages


def write_for_targets(
    parts: Sequence[StageRecipe], tensors: Tensors, folder: Path, options: ConvertOptions, progress: Progress
) -> dict[Target, list[Stage]]:
    """The CPU's graphs are built even for a GPU: they give the answers that its own are held to."""
    stages: dict[Target, list[Stage]] = {"cpu": write_float_stages(parts, "cpu", folder, progress)}
    tensors.check_all_used()
    if "gpu" in options.targets:
        shares = options.precision == "fp32" and "cpu" in options.targets
        stages["gpu"] = write_float_stages(parts, "gpu", folder, progress, shares_with_cpu=shares)
    return stages


def remove_other_graphs(folder: Path, variants: Sequence[Variant]) -> None:
    kept = {(folder / stage.file).with_suffix("") for variant in variants for stage in variant.stages}
    # A GPU's float32 graph may read the CPU's weights.
    shared = {
        folder / "fp32" / tensor.location
        for stem in kept
        if stem.parent.name == "fp32"
        for value in ir.load(f"{stem}.onnx").graph.initializers.values()
        if isinstance(tensor := value.const_value, ir.ExternalTensor)
    }
    for path in list(folder.glob("fp32/*")):
        if path.with_suffix("") not in kept and path not in shared:
            path.unlink()
    with contextlib.suppress(OSError):  # It still holds some.
        (folder / "fp32").rmdir()


def with_weight_sizes(stage: Stage, folder: Path) -> Stage:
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
