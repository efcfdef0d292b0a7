"""Finds the layers of a user's float32 graph that can be quantized, and spells them as taktd's own graphs do."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import IdentityEliminationPass, LiftConstantsToInitializersPass, NameFixPass

from taktd.engines.bundle.manifest import Stage
from taktd.engines.convert.stages import users_stages
from taktd.engines.errors import CheckpointError
from taktd.engines.families.blocks import layers
from taktd.engines.graph.builder import PORTABLE_OPSET, Graph, constant_array, is_constant
from taktd.engines.graph.inference import infer_types
from taktd.engines.graph.marks import QUANTIZABLE

# Layers that read raw inputs are narrow, cheap and the most sensitive.
_MIN_INPUTS = 16
_PRODUCTS = ("Conv", "Gemm", "MatMul")


def marked_stages(stages: Sequence[Stage], folder: Path) -> list[Stage]:
    """An imported model's stages, with a marked copy in place of each of the user's graphs."""
    marked = {
        stage: stage.model_copy(update={"file": f"fp32/{stage.name}.marked.onnx"}) for stage in users_stages(stages)
    }
    for stage, copy in marked.items():
        _mark_quantizable(Graph.load(folder / stage.file)).save(folder / copy.file)
    return [marked.get(stage, stage) for stage in stages]


def _mark_quantizable(graph: Graph) -> Graph:
    if graph.ir.opset_imports[""] < PORTABLE_OPSET:
        graph = _upgraded(graph)
    LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(graph.model)
    IdentityEliminationPass()(graph.model)
    NameFixPass()(graph.model)  # Layers go by their names, which an exporter may leave out.
    infer_types(graph)
    heads = _detection_heads(graph)
    for node in list(graph.ir):
        if node in heads or node.op_type not in _PRODUCTS or not is_constant(node.inputs[1]):
            continue
        weight = constant_array(node.inputs[1])
        has_fixed_bias = all(map(is_constant, filter(None, node.inputs[2:])))
        if node.op_type == "Conv" and has_fixed_bias and weight.ndim == 4 and weight.shape[1] >= _MIN_INPUTS:
            node.metadata_props[QUANTIZABLE] = "1"
        elif node.op_type != "Conv" and weight.ndim == 2 and not node.attributes.get_int("transA", 0):
            _respell_product(graph, node)
    for output in list(graph.ir.outputs):  # What comes out stays in float32 behind this.
        graph.ir.outputs.remove(output)
        name, output.name = str(output.name), f"narrow:{output.name}"
        assert output.shape is not None and output.dtype is not None
        graph.output(name, output, output.shape.numpy(), output.dtype)
    return graph


def _detection_heads(graph: Graph) -> set[ir.Node]:
    """The last layers before a table of instances.

    In eight bits, boxes would move by pixels, and no score could rise above the highest that calibration saw.
    """
    found: set[ir.Node] = set()
    ahead = [node for output in graph.ir.outputs if output.name == "detections" and (node := output.producer())]
    while ahead:
        if (node := ahead.pop()) in found:
            continue
        found.add(node)
        # A convolution with one output only takes the mean of the bins for a box's side.
        if node.op_type not in _PRODUCTS or not is_constant(node.inputs[1]) or len(constant_array(node.inputs[1])) == 1:
            ahead += node.predecessors()
    return found


def _respell_product(graph: Graph, node: ir.Node) -> None:
    x, weight, bias, *_ = (*node.inputs, None)
    rows = constant_array(weight) if node.attributes.get_int("transB", 0) else constant_array(weight).T
    result = node.outputs[0]
    if x is None or rows.shape[1] < _MIN_INPUTS or result.shape is None or not result.shape.is_static():
        return
    y = layers.affine(
        graph, graph.reshape(x, 1, -1, rows.shape[1]), rows * np.float32(node.attributes.get_float("alpha", 1.0))
    )
    beta = np.array(node.attributes.get_float("beta", 1.0), np.float32)
    if bias is not None:
        y = graph.op("Add", y, constant_array(bias) * beta if is_constant(bias) else graph.op("Mul", bias, beta))
    graph.replace(result, graph.reshape(y, *result.shape.numpy()))


def _upgraded(graph: Graph) -> Graph:
    try:
        model = ir.to_proto(ir.external_data.load_to_model(graph.model))
        upgraded = Graph(ir.from_proto(onnx.version_converter.convert_version(model, PORTABLE_OPSET)))
    except (RuntimeError, ValueError, onnx.shape_inference.InferenceError) as cause:
        raise CheckpointError(
            f"cannot bring the graph to opset {PORTABLE_OPSET} ({cause}). Export it with that one."
        ) from cause
    upgraded.model.ir_version = max(upgraded.model.ir_version, 9)
    return upgraded
