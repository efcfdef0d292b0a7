"""The graphs on either side of a user's file, between its tensors and taktd's."""

import numpy as np
import onnx_ir as ir

from taktd.engines.bundle.policy_spec import PolicySpec
from taktd.engines.graph import instruction
from taktd.engines.graph.builder import Graph, Value, ints
from taktd.engines.imported import description as kinds
from taktd.engines.imported.description import Description
from taktd.engines.imported.model_file import ModelFile
from taktd.engines.imported.spec import per_value

NAMESPACE = "model."


def inputs_graph(description: Description, model: ModelFile, spec: PolicySpec) -> Graph:
    graph, size = Graph.new("inputs", portable=True), spec.images.size
    if spec.encoder:
        seen = graph.input("latents", [1, *spec.encoder.latent_shape])
    else:
        seen = graph.input("pixels", [len(spec.cameras), 3, size.height, size.width])
    present = instruction.tokens_present(graph, spec) if spec.instruction else None
    for name, tensor in description.inputs.items():
        dtype = ir.DataType.from_numpy(model.dtypes[name])
        if isinstance(tensor, kinds.Image):
            x = _images(graph, seen, tensor, spec)
            x = x if dtype.is_floating_point() else graph.op("Round", x)
        elif isinstance(tensor, kinds.Latent):
            x = seen
        elif isinstance(tensor, kinds.State):
            x = _widened(graph, graph.input("state", [1, 1, spec.state.size]), 1, tensor.shape[-1] - spec.state.size)
        elif isinstance(tensor, kinds.TokenIds):
            x = graph.op("Where", present, instruction.token_ids(graph, spec), ints(tensor.pad_id))
        elif isinstance(tensor, kinds.TokenMask):
            x = graph.op("Cast", present, to=ir.DataType.FLOAT)
        elif isinstance(tensor, kinds.Constant):
            x = graph.constant(np.full(tensor.shape, tensor.value, np.float32))
        else:
            x = graph.input("noisy_actions", [1, *spec.noise_shape])
        graph.output(NAMESPACE + name, graph.reshape(x, *tensor.shape), tensor.shape, dtype)
    return graph


def outputs_graph(description: Description, model: ModelFile, spec: PolicySpec) -> Graph:
    graph, (rows, width) = Graph.new("outputs", portable=True), spec.noise_shape
    ((name, tensor),) = description.of_kind(kinds.Actions).items()
    x = graph.input(NAMESPACE + name, tensor.shape, ir.DataType.from_numpy(model.dtypes[name]))
    x = graph.reshape(graph.op("Cast", x, to=ir.DataType.FLOAT), 1, rows, -1)
    x = _widened(graph, x, rows, width - tensor.shape[-1])
    graph.output("velocity", graph.op("Sub", x, graph.input("noisy_actions", [1, rows, width])), [1, rows, width])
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
