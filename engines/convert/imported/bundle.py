"""From a user's manifest and file to a verified bundle."""

import json
import shutil
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import onnx_ir as ir

from taktd.engines.backends.base import Backend
from taktd.engines.backends.cpu import CpuBackend
from taktd.engines.backends.emulation import EmulatingBackend
from taktd.engines.bundle.manifest import FORMAT_VERSION, Manifest, Role, Stage, Tolerance, Variant
from taktd.engines.bundle.store import Bundle, open_bundle, record_files, staged_bundle, write_manifest
from taktd.engines.convert.imported import adapters
from taktd.engines.convert.imported.description import Description, Latent, TokenIds, beside, read_description
from taktd.engines.convert.imported.model_file import (
    ModelFile,
    backends_for,
    is_plan,
    load_onnx,
    read_model_file,
    refuse_own_noise,
    tensorrt_for,
)
from taktd.engines.convert.imported.spec import TOKENIZER_NAME, policy_spec
from taktd.engines.convert.kernels import written_kernels
from taktd.engines.convert.stages import with_weight_sizes
from taktd.engines.documents import read_json
from taktd.engines.errors import CheckpointError
from taktd.engines.families.blocks.image import resize_graph
from taktd.engines.kinds.policy.pipeline import Policy
from taktd.engines.kinds.policy.spec import PolicySpec
from taktd.engines.model import load_encoder
from taktd.engines.progress import Progress, announced, quiet
from taktd.engines.verify.cases import store_cases
from taktd.engines.verify.compare import DEFAULT_TOLERANCE, Report, compare, completed_by
from taktd.engines.verify.selection import select_cases

UNCHECKED = (
    "No case came with an answer, so nothing has shown that the manifest matches training. --cases DIR checks that."
)


def import_model(
    path: Path,
    destination: Path,
    *,
    cases: Path | None = None,
    tolerance: Tolerance | None = None,
    replace: bool = False,
    progress: Progress = quiet,
) -> tuple[Bundle, Report]:
    """`path` is the manifest's. On any failure, nothing is written."""
    description = read_description(path)
    tolerance = tolerance or DEFAULT_TOLERANCE[description.precision]
    with staged_bundle(destination, replace=replace) as folder:
        progress(f"Reading {description.file}")
        models = [read_model_file(beside(path, part.file)) for part in description.parts]
        model = models[0]
        if len({is_plan(each.path) for each in models}) > 1:
            raise CheckpointError(f"{path}: the two files must both be ONNX, or both be TensorRT plans")
        encoder = _open_encoder(description, path)
        spec = policy_spec(description, models, path, encoder)
        for tokens in description.of_kind(TokenIds).values():
            tokenizer = read_json(beside(path, tokens.tokenizer), CheckpointError)
            unpadded = tokenizer | {"padding": None, "truncation": None}
            (folder / TOKENIZER_NAME).write_text(json.dumps(unpadded), encoding="utf-8")
        chosen = select_cases(spec, folder, cases=cases, calibration=None, calibrates=False)
        if cases and not chosen.answered:
            needed = "'action'" if spec.solver.noise_law == "none" else "'action' and 'noise'"
            raise CheckpointError(f"--cases: the first cases in {cases} lack {needed}, so they would check nothing.")
        stages, backends, notes = _write_stages(description, models, spec, folder)

        tensorrt = tensorrt_for(model.path) if is_plan(model.path) else None
        backend: Backend = tensorrt or (CpuBackend() if "cpu" in backends else EmulatingBackend())
        with closing(backend):
            world = load_encoder(encoder, CpuBackend()) if encoder else None
            policy = Policy.load(spec, stages, folder, backend, progress, world)
            answered = [completed_by(policy, case) for case in chosen.answered + chosen.unanswered]
            report = compare(policy, announced(answered, "Verifying", progress), tolerance)
        if not report.passed:
            raise CheckpointError(
                f"{description.file} does not give the answers in --cases: {'; '.join(report.failures)}. Check the "
                f"mean, std, resize and order of the cameras in {path}, or accept more with --tolerance."
            )

        variant = Variant(
            precision=description.precision,
            backends=backends,
            stages=[with_weight_sizes(stage, folder) for stage in stages],
            tolerance=tolerance,
            calibration=None,
            kernels=written_kernels(stages, folder, spec.runs_per_request),
            built_for=tensorrt.target if tensorrt else None,
        )
        manifest = Manifest(
            format_version=FORMAT_VERSION,
            kind="policy",
            family="imported",
            source=model.path.name,
            policy=spec,
            variants=[variant],
            cases=store_cases(folder, answered, ["given"] * len(chosen.answered), "import"),
            notes=notes + chosen.notes + ([] if chosen.answered else [UNCHECKED]),
            files=record_files(folder),
        )
        write_manifest(folder, manifest)
    return Bundle(destination, manifest), report


def _open_encoder(description: Description, path: Path) -> Bundle | None:
    for latent in description.of_kind(Latent).values():
        bundle = open_bundle(beside(path, latent.encoder))
        if (
            bundle.manifest.world is None
            or not bundle.has_variant_for("cpu")
            or bundle.variant_for("cpu").precision != "fp32"
        ):
            raise CheckpointError(
                f"{path}: the encoder must be the fp32 bundle of a world model, and {bundle.folder} is not"
            )
        return bundle
    return None


def _write_stages(
    description: Description, models: Sequence[ModelFile], spec: PolicySpec, folder: Path
) -> tuple[list[Stage], list[str], list[str]]:
    """The stages, the backends that can run them, and notes."""
    stages, graphs, are_plans = [], [], is_plan(models[0].path)

    def added(name: str, role: Role, suffix: str = "onnx", namespace: str = "") -> Path:
        stages.append(Stage(name=name, role=role, file=f"imported/{name}.{suffix}", namespace=namespace))
        return folder / stages[-1].file

    if not spec.encoder:
        resize_graph(spec.images.size, portable=True).save(added("resize", "camera"))
    for part, model in zip(description.parts, models, strict=True):
        is_step = part is description.step
        role: Role = "step" if part is description.parts[-1] else "encode"
        adapters.inputs_graph(part, models, spec).save(added("step_inputs" if is_step else "inputs", role))
        namespace = adapters.STEP_NAMESPACE if is_step else adapters.NAMESPACE
        own = added("step" if is_step else "model", role, "plan" if are_plans else "onnx", namespace)
        if are_plans:
            shutil.copyfile(model.path, own)
            continue
        graphs.append((graph := load_onnx(model.path), own))
        for value in (*graph.ir.inputs, *graph.ir.outputs):
            value.shape = ir.Shape(part.tensors[str(value.name)].shape)
        refuse_own_noise(graph, model.path)
    adapters.outputs_graph(description, models[-1], spec).save(added("outputs", "step"))
    if are_plans:
        return stages, ["tensorrt"], []
    backends, notes = backends_for([graph for graph, _ in graphs], description.precision, models[0].path)
    for graph, own in graphs:
        graph.save(own)
    return stages, backends, notes
