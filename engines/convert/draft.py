"""A segmenter's or a world model's graphs as they come, before any is quantized or judged."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from taktd.engines.bundle.background_spec import BackgroundSpec
from taktd.engines.bundle.manifest import (
    AnswerSource,
    Precision,
    Stage,
)
from taktd.engines.bundle.store import open_bundle
from taktd.engines.convert.imported.background import read_manifest
from taktd.engines.convert.imported.marking import mark_quantizable
from taktd.engines.convert.options import ConvertOptions, Target, is_bundle, is_manifest
from taktd.engines.convert.stages import write_float_stages, write_for_targets
from taktd.engines.errors import CheckpointError
from taktd.engines.families import background_reader
from taktd.engines.families.checkpoint.source import Source
from taktd.engines.families.recipe import Recipe
from taktd.engines.graph.builder import Graph
from taktd.engines.progress import Progress


@dataclass(frozen=True)
class Draft:
    """Written into the bundle's folder. The first of `stages` answers the cases."""

    family: str
    source: str
    spec: BackgroundSpec
    precision: Precision
    stages: dict[Target, list[Stage]]
    notes: list[str]
    cases: Path | None = None
    answers_from: Sequence[AnswerSource] = ()


def write_draft(source: str, folder: Path, options: ConvertOptions, progress: Progress) -> Draft:
    return _copy_bundle(source, folder, options) if is_bundle(source) else _build(source, folder, options, progress)


def _build(source: str, folder: Path, options: ConvertOptions, progress: Progress) -> Draft:
    recipe: Recipe
    if is_manifest(source):
        options.hints.refuse_all_but("a manifest")
        recipe, source = read_manifest(Path(source)), Path(source).name
    else:
        reader = background_reader(checkpoint := Source(source))
        assert reader is not None
        recipe = reader(checkpoint, options.hints)
    assert isinstance(recipe.spec, BackgroundSpec)
    if recipe.tensors is None:
        own = write_float_stages(recipe.stages, "cpu", folder, progress, precision=recipe.precision)
        stages: dict[Target, list[Stage]] = {"cpu": own, "gpu": own}
    else:
        stages = write_for_targets(recipe.stages, recipe.tensors, folder, options, progress)
    return Draft(recipe.family, source, recipe.spec, recipe.precision, stages, recipe.notes)


def _copy_bundle(source: str, folder: Path, options: ConvertOptions) -> Draft:
    bundle = open_bundle(Path(source))
    manifest, spec = bundle.manifest, bundle.manifest.world or bundle.manifest.segmentation
    assert spec is not None
    options.hints.refuse_all_but("a bundle")
    if options.precision == "fp32":
        raise CheckpointError(f"{source} is a bundle already. Only a lower --precision can be made of it.")
    own = manifest.variants[0]
    stages: dict[Target, list[Stage]] = {
        target: (
            own if manifest.family == "imported" else bundle.variant_for("cpu" if target == "cpu" else "tensorrt")
        ).stages
        for target in options.targets
    }
    bundle.copy_without_cases(folder)
    notes, sources = (
        [f"Made from the fp32 bundle {bundle.fingerprint}."],
        [case.answers_from for case in manifest.cases],
    )
    return Draft(
        manifest.family, manifest.source, spec, own.precision, stages, notes, bundle.case_files[0].parent, sources
    )


def marked_stages(draft: Draft, folder: Path) -> dict[Target, list[Stage]]:
    stages = []
    for stage in next(iter(draft.stages.values())):
        stages.append(stage.model_copy(update={"file": f"fp32/{stage.name}.marked.onnx"}))
        mark_quantizable(Graph.load(folder / stage.file)).save(folder / stages[-1].file)
    return {"cpu": stages, "gpu": stages}
