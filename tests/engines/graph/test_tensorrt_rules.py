"""The checker passes every graph that is made for TensorRT, and catches a breach of each rule."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto
from onnx.helper import make_node as node

from support.gpu import LOWER_PRECISIONS, save_onnx, toy_bundle
from taktd.engines.backends.registry import variant_for
from taktd.engines.builtin import SIM_POLICY
from taktd.engines.graph.builder import Graph
from taktd.engines.graph.tensorrt_rules import NEWEST, OLDEST, violations
from taktd.engines.kinds.policy.solver import Integrator
from taktd.engines.kinds.registry import open_bundle


def graphs_of(folder, backend="tensorrt"):
    bundle = open_bundle(folder)
    stages = [Graph.load(folder / stage.file) for stage in variant_for(bundle, backend).stages]
    return [*stages, Integrator(bundle.manifest.spec).graph()]


@pytest.mark.parametrize("precision", ["fp32", *LOWER_PRECISIONS])
def test_every_graph_for_tensorrt_passes_and_has_fixed_shapes(gpu_bundle, precision):
    for graph in graphs_of(gpu_bundle(precision)):
        assert violations(graph, (10, 8) if precision == "nvfp4" else OLDEST) == violations(graph, NEWEST) == []
        varying = [value.name for step in graph.ir for value in step.outputs if not value.shape.is_static()]
        assert len(varying) == (graph.ir.name == "resize"), "only the frame, once it is cast, may vary"


def test_so_do_the_built_in_policy_and_the_adapters(tmp_path):
    assert [violations(graph) for graph in graphs_of(SIM_POLICY["fp32"]) + graphs_of(toy_bundle(tmp_path))] == [[]] * 10


def test_the_cpus_graphs_and_fp4_on_jetpack_6_do_not(int8_bundle, gpu_bundle):
    found = " ".join(problem for graph in graphs_of(int8_bundle, "cpu") for problem in violations(graph))
    for phrase in ("opset 23", "DynamicQuantizeMatMul", "MultiHeadAttention", "RotaryEmbedding"):
        assert phrase in found
    assert "FLOAT4E2M1 is not supported" in " ".join(violations(graphs_of(gpu_bundle("nvfp4"))[3]))


def quantized_x(scale=np.float32(0.1), zero=np.int8(0), **attributes):  # noqa: B008
    nodes = [
        node("QuantizeLinear", ["x", "s", "z"], ["q"], **attributes),
        node("DequantizeLinear", ["q", "s", "z"], ["y"], **attributes),
    ]
    return nodes, {"s": scale, "z": zero}


def weights(shape, dtype, scale_shape, **attributes):
    nodes = [node("DequantizeLinear", ["w", "s"], ["y"], **attributes)]
    return nodes, {"w": np.ones(shape, dtype), "s": np.ones(scale_shape, np.float32)}


INT4, FP4 = ml_dtypes.int4, ml_dtypes.float4_e2m1fn
BREACHES = {
    "no such operator": ([node("DynamicQuantizeLinear", ["x"], ["y", "s", "z"])], {}),
    "ignores its seed": ([node("RandomNormalLike", ["x"], ["y"])], {}),
    "types or shapes do not fit": ([node("Add", ["x", "c"], ["y"])], {"c": np.float16(1)}),
    "DOUBLE is not supported": ([node("Cast", ["x"], ["y"], to=TensorProto.DOUBLE)], {}),
    "zero point must be a constant zero": quantized_x(zero=np.int8(3)),
    "UINT8 is not one of TensorRT's quantized types": quantized_x(zero=np.uint8(0)),
    "activation may have only one scale": quantized_x(np.ones(24, np.float32), np.zeros(24, np.int8), axis=1),
    "INT4 is for weights only": quantized_x(zero=np.zeros((), INT4)),
    "scale must be constant": (
        [node("ReduceMax", ["x"], ["s"], keepdims=0), node("QuantizeLinear", ["x", "s", "z"], ["y"])],
        {"z": np.int8(0)},
    ),
    "INT4 has no blocks of 32": weights((64, 2), INT4, (2, 2), axis=0, block_size=32),
    "INT8 has no blocks": weights((64, 2), np.int8, (1, 2), axis=0, block_size=64),
    "FLOAT4E2M1 has no blocks of 32": weights((2, 64), FP4, (2, 2), axis=1, block_size=32),
    "do not divide its axis of 96": weights((96, 2), INT4, (2, 2), axis=0, block_size=64),
    "even last axis": weights((64, 3), INT4, (1, 3), axis=0, block_size=64),
}


def check(folder, nodes, constants, opset=23, version=NEWEST):
    ends = {"x": (TensorProto.FLOAT, [2, 24])}, {"y": (TensorProto.UNDEFINED, None)}
    return violations(Graph.load(save_onnx(folder / "graph.onnx", nodes, *ends, constants, opset)), version)


@pytest.mark.parametrize("phrase", BREACHES)
def test_a_planted_breach_is_named(tmp_path, phrase):
    assert any(phrase in problem for problem in check(tmp_path, *BREACHES[phrase]))


def test_their_lawful_twins_pass(tmp_path):
    for lawful in (
        quantized_x(),
        weights((4, 6), np.int8, (6,), axis=1),
        weights((128, 2), INT4, (2, 2), axis=0, block_size=64),
    ):
        assert check(tmp_path, *lawful, opset=21, version=OLDEST) == []
