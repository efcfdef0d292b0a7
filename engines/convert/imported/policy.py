"""From a user's manifest and files to a policy's recipe: their graphs, between adapters to taktd's own tensors."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from taktd.engines.backends.registry import has_variant_for, variant_for
from taktd.engines.bundle.store import Bundle
from taktd.engines.convert.imported import manifest as tables
from taktd.engines.convert.imported.manifest import PolicyManifest, beside
from taktd.engines.convert.imported.model_file import ModelFile, is_plan, load_onnx, read_model_file, refuse_own_noise
from taktd.engines.convert.imported.policy_spec import TOKENIZER_NAME, policy_spec
from taktd.engines.documents import read_json
from taktd.engines.errors import CheckpointError
from taktd.engines.families.blocks.inputs import resize_graph, token_ids, tokens_present
from taktd.engines.families.recipe import Recipe, StageRecipe
from taktd.engines.graph.builder import Graph, Value, ints
from taktd.engines.kinds.policy.spec import PolicySpec
from taktd.engines.kinds.registry import open_bundle
from taktd.engines.kinds.world.spec import WorldSpec

NAMESPACE, STEP_NAMESPACE = "model.", "step."


def read_policy(description: PolicyManifest, path: Path) -> Recipe:
    """`path` is the manifest's."""
    models = [read_model_file(beside(path, part.file)) for part in description.parts]
    if len({is_plan(each.path) for each in models}) > 1:
        raise CheckpointError(f"{path}: the two files must both be ONNX, or both be TensorRT plans")
    encoder = _open_encoder(description, path)
    spec = policy_spec(description, models, path, encoder)
    documents = {}
    for tokens in description.of_kind(tables.TokenIdsTable).values():
        tokenizer = read_json(beside(path, tokens.tokenizer), CheckpointError)
        documents[TOKENIZER_NAME] = tokenizer | {"padding": None, "truncation": None}
    stages = _stages(description, models, spec)
    return Recipe("imported", spec, stages, None, documents=documents, precision=description.precision, encoder=encoder)


def _open_encoder(description: PolicyManifest, path: Path) -> Bundle | None:
    for latent in description.of_kind(tables.LatentTable).values():
        bundle = open_bundle(beside(path, latent.encoder))
        is_float = has_variant_for(bundle, "cpu") and variant_for(bundle, "cpu").precision == "fp32"
        if not isinstance(bundle.manifest.spec, WorldSpec) or not is_float:
            raise CheckpointError(
                f"{path}: the encoder must be the fp32 bundle of a world model, and {bundle.folder} is not"
            )
        return bundle
    return None


def _stages(description: PolicyManifest, models: Sequence[ModelFile], spec: PolicySpec) -> list[StageRecipe]:
    """All are portable, since the user's graphs are the same for every device."""
    stages = []
    if not spec.encoder:
        stages.append(StageRecipe("resize", "camera", lambda _: resize_graph(spec.images.size, portable=True)))
    for part, model in zip(description.parts, models, strict=True):
        is_step, role = part is description.step, "step" if part is description.parts[-1] else "encode"
        adapter, own = ("step_inputs", "step") if is_step else ("inputs", "model")
        build = model.path if is_plan(model.path) else partial(_users_graph, part, model)
        stages.append(StageRecipe(adapter, role, partial(_inputs_graph, part, models, spec)))
        stages.append(StageRecipe(own, role, build, namespace=STEP_NAMESPACE if is_step else NAMESPACE))
    return [*stages, StageRecipe("outputs", "step", lambda _: _outputs_graph(description, models[-1], spec))]


def _users_graph(part: tables.FileTable, model: ModelFile, _: bool) -> Graph:
    graph = load_onnx(model.path)
    for value in (*graph.ir.inputs, *graph.ir.outputs):
        value.shape = ir.Shape(part.tensors[str(value.name)].shape)
    refuse_own_noise(graph, model.path)
    return graph


def _inputs_graph(part: tables.FileTable, models: Sequence[ModelFile], spec: PolicySpec, _: bool) -> Graph:
    """`models` are the first file's and, if there is one, the step's."""
    graph, size, is_step = Graph.new("inputs", portable=True), spec.images.size, isinstance(part, tables.StepTable)
    model, namespace = (models[1], STEP_NAMESPACE) if is_step else (models[0], NAMESPACE)
    known: dict[str, Value] = {}

    def given(name: str, shape: Sequence[int], dtype: ir.DataType = ir.DataType.FLOAT) -> Value:
        if name not in known:
            known[name] = graph.input(name, shape, dtype)
        return known[name]

    reads_text = any(
        isinstance(tensor, tables.TokenIdsTable | tables.TokenMaskTable) for tensor in part.inputs.values()
    )
    present = tokens_present(graph, spec) if reads_text else None
    for name, tensor in part.inputs.items():
        dtype = ir.DataType.from_numpy(model.dtypes[name])
        if isinstance(tensor, tables.ImageTable):
            x = _images(graph, given("pixels", [len(spec.cameras), 3, size.height, size.width]), tensor, spec)
            x = x if dtype.is_floating_point() else graph.op("Round", x)
        elif isinstance(tensor, tables.LatentTable):
            assert spec.encoder is not None
            x = given("latents", [1, *spec.encoder.latent_shape])
        elif isinstance(tensor, tables.ContextTable):
            source = tensor.of or name
            x = given(NAMESPACE + source, tensor.shape, ir.DataType.from_numpy(models[0].dtypes[source]))
            x = graph.op("Cast", x, to=dtype)
        elif isinstance(tensor, tables.TimeTable):
            assert isinstance(part, tables.StepTable)
            times = (part.noise_time + np.arange(part.steps) * part.step_size).astype(np.float32)
            table = np.repeat(times, math.prod(tensor.shape)).reshape(part.steps, -1)
            x = graph.op("Gather", table, given("step", [1], ir.DataType.INT64))
        elif isinstance(tensor, tables.StateTable):
            x = _widened(graph, given("state", [1, 1, spec.state_size]), 1, tensor.shape[-1] - spec.state_size)
        elif isinstance(tensor, tables.TokenIdsTable):
            x = graph.op("Where", present, token_ids(graph, spec), ints(tensor.pad_id))
        elif isinstance(tensor, tables.TokenMaskTable):
            x = graph.op("Cast", present, to=ir.DataType.FLOAT)
        elif isinstance(tensor, tables.ConstantTable):
            x = graph.constant(np.full(tensor.shape, tensor.value, np.float32))
        else:
            x = given("noisy_actions", [1, *spec.noise_shape])
        graph.output(namespace + name, graph.reshape(x, *tensor.shape), tensor.shape, dtype)
    return graph


def _outputs_graph(description: PolicyManifest, model: ModelFile, spec: PolicySpec) -> Graph:
    graph, (rows, width) = Graph.new("outputs", portable=True), spec.noise_shape
    ((name, tensor),) = (
        item for item in description.parts[-1].outputs.items() if isinstance(item[1], tables.ActionsTable)
    )
    x = graph.input(
        (STEP_NAMESPACE if description.step else NAMESPACE) + name,
        tensor.shape,
        ir.DataType.from_numpy(model.dtypes[name]),
    )
    x = graph.reshape(graph.op("Cast", x, to=ir.DataType.FLOAT), 1, rows, -1)
    x = _widened(graph, x, rows, width - tensor.shape[-1])
    x = x if description.step else graph.op("Sub", x, graph.input("noisy_actions", [1, rows, width]))
    graph.output("velocity", x, [1, rows, width])
    return graph


def _images(graph: Graph, pixels: Value, image: tables.ImageTable, spec: PolicySpec) -> Value:
    """The resize stage gives `pixels` in [-1, 1]."""
    order = [camera.name for camera in spec.cameras]
    mean, std = (np.array(values).reshape(3, 1, 1) for values in image.per_colour())
    x = graph.op("Gather", pixels, ints(*map(order.index, image.cameras)))
    x = graph.op("Mul", x, (0.5 / std).astype(np.float32))
    x = graph.op("Add", x, ((0.5 - mean) / std).astype(np.float32))
    return x if image.layout == "channels_first" else graph.op("Transpose", x, perm=[0, 2, 3, 1])


def _widened(graph: Graph, x: Value, rows: int, columns: int) -> Value:
    return graph.op("Concat", x, np.zeros((1, rows, columns), np.float32), axis=2) if columns else x
