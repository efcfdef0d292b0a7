"""The graphs on either side of a user's file, between its tensors and taktd's."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from taktd.engines.convert.imported import description as kinds
from taktd.engines.convert.imported.description import Description
from taktd.engines.convert.imported.model_file import ModelFile
from taktd.engines.convert.imported.spec import per_value
from taktd.engines.families.blocks import instruction
from taktd.engines.graph.builder import Graph, Value, ints
from taktd.engines.kinds.policy.spec import PolicySpec

NAMESPACE, STEP_NAMESPACE = "model.", "step."


def inputs_graph(part: kinds.Part, models: Sequence[ModelFile], spec: PolicySpec) -> Graph:
    """`models` are the first file's and, if there is one, the step's."""
    graph, size, is_step = Graph.new("inputs", portable=True), spec.images.size, isinstance(part, kinds.Step)
    model, namespace = (models[1], STEP_NAMESPACE) if is_step else (models[0], NAMESPACE)
    known: dict[str, Value] = {}

    def given(name: str, shape: Sequence[int], dtype: ir.DataType = ir.DataType.FLOAT) -> Value:
        if name not in known:
            known[name] = graph.input(name, shape, dtype)
        return known[name]

    reads_text = any(isinstance(tensor, kinds.TokenIds | kinds.TokenMask) for tensor in part.inputs.values())
    present = instruction.tokens_present(graph, spec) if reads_text else None
    for name, tensor in part.inputs.items():
        dtype = ir.DataType.from_numpy(model.dtypes[name])
        if isinstance(tensor, kinds.Image):
            x = _images(graph, given("pixels", [len(spec.cameras), 3, size.height, size.width]), tensor, spec)
            x = x if dtype.is_floating_point() else graph.op("Round", x)
        elif isinstance(tensor, kinds.Latent):
            assert spec.encoder is not None
            x = given("latents", [1, *spec.encoder.latent_shape])
        elif isinstance(tensor, kinds.Context):
            source = tensor.of or name
            x = given(NAMESPACE + source, tensor.shape, ir.DataType.from_numpy(models[0].dtypes[source]))
            x = graph.op("Cast", x, to=dtype)
        elif isinstance(tensor, kinds.Time):
            assert isinstance(part, kinds.Step)
            times = (part.noise_time + np.arange(part.steps) * part.step_size).astype(np.float32)
            table = np.repeat(times, math.prod(tensor.shape)).reshape(part.steps, -1)
            x = graph.op("Gather", table, given("step", [1], ir.DataType.INT64))
        elif isinstance(tensor, kinds.State):
            x = _widened(graph, given("state", [1, 1, spec.state.size]), 1, tensor.shape[-1] - spec.state.size)
        elif isinstance(tensor, kinds.TokenIds):
            x = graph.op("Where", present, instruction.token_ids(graph, spec), ints(tensor.pad_id))
        elif isinstance(tensor, kinds.TokenMask):
            x = graph.op("Cast", present, to=ir.DataType.FLOAT)
        elif isinstance(tensor, kinds.Constant):
            x = graph.constant(np.full(tensor.shape, tensor.value, np.float32))
        else:
            x = given("noisy_actions", [1, *spec.noise_shape])
        graph.output(namespace + name, graph.reshape(x, *tensor.shape), tensor.shape, dtype)
    return graph


def outputs_graph(description: Description, model: ModelFile, spec: PolicySpec) -> Graph:
    graph, (rows, width) = Graph.new("outputs", portable=True), spec.noise_shape
    ((name, tensor),) = (item for item in description.parts[-1].outputs.items() if isinstance(item[1], kinds.Actions))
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


def _images(graph: Graph, pixels: Value, image: kinds.Image, spec: PolicySpec) -> Value:
    """The resize stage gives `pixels` in [-1, 1]."""
    order = [camera.name for camera in spec.cameras]
    mean, std = (np.array(values).reshape(3, 1, 1) for values in per_value(image, 3))
    x = graph.op("Gather", pixels, ints(*map(order.index, image.cameras)))
    x = graph.op("Mul", x, (0.5 / std).astype(np.float32))
    x = graph.op("Add", x, ((0.5 - mean) / std).astype(np.float32))
    return x if image.layout == "channels_first" else graph.op("Transpose", x, perm=[0, 2, 3, 1])


def _widened(graph: Graph, x: Value, rows: int, columns: int) -> Value:
    return graph.op("Concat", x, np.zeros((1, rows, columns), np.float32), axis=2) if columns else x
