"""Layers and integer attention that run over a few tokens at a time."""

import numpy as np
import onnx
import pytest

from support import edited_json, lerobot_case, load, make_bundle
from taktd.engines.backends.cpu import CpuBackend
from taktd.engines.families.blocks import layers
from taktd.engines.graph.builder import Graph
from taktd.engines.graph.tiling import tile
from taktd.engines.quantize.cpu import quantize_attention


def result_of(graph, folder, **inputs):
    graph.save(folder / "graph.onnx")
    return CpuBackend().session(folder / "graph.onnx").run(inputs)["y"]


@pytest.mark.parametrize(("tokens", "scans"), [(512, 2), (256, 0), (600, 0)])
def test_tiles_give_the_same_result_around_a_layer_that_mixes_tokens(tmp_path, tokens, scans):
    rng = np.random.default_rng(0)
    x, weight = rng.standard_normal((1, tokens, 8), np.float32), rng.standard_normal((8, 8), np.float32)
    graph = Graph.new("chain")
    given = graph.input("x", x.shape)
    with graph.token_by_token(tokens):
        first = layers.affine(graph, given, weight.T)
    mixed = graph.op("CumSum", first, np.array(1))
    with graph.token_by_token(tokens):
        y = graph.op("Add", graph.op("Mul", mixed, first), given)
    graph.output("y", y, x.shape)
    assert tile(graph) == bool(scans)
    assert sum(node.op_type == "Scan" for node in graph.ir) == scans
    expected = np.cumsum(x @ weight, axis=1) * (x @ weight) + x
    np.testing.assert_allclose(result_of(graph, tmp_path, x=x), expected, atol=2e-3)


@pytest.mark.parametrize("sharpness", [0, 1, 3])
def test_integer_attention_is_close_to_the_definition_despite_offsets_and_uneven_channels(tmp_path, sharpness):
    rng = np.random.default_rng(1)
    tokens, heads, width = 512, 3, 16
    query, key, value = rng.standard_normal((3, heads, tokens, width))
    sizes = np.exp(rng.normal(0, 1.5, (heads, 1, width)))
    query, key, value = sharpness * query / sizes, (key + 20) * sizes, value * sizes + 5
    scores = query @ key.transpose(0, 2, 1) / np.sqrt(width)
    weights = np.exp(scores - scores.max(axis=2, keepdims=True))
    expected = weights / weights.sum(axis=2, keepdims=True) @ value

    graph, shape = Graph.new("attention"), [1, tokens, heads * width]
    graph.output("y", layers.self_attention(graph, [graph.input(n, shape) for n in "qkv"], tokens, heads, width), shape)
    quantize_attention(graph)
    q, k, v = (x.transpose(1, 0, 2).reshape(shape).astype(np.float32) for x in (query, key, value))
    found = result_of(graph, tmp_path, q=q, k=k, v=v).reshape(tokens, heads, width).transpose(1, 0, 2)
    assert "MultiHeadAttention" not in {node.op_type for node in graph.ir}
    # In units of each channel's spread, the values alone round to steps of 3.3/64: a noise of 0.015.
    assert np.sqrt(np.mean(np.square((found - expected) / sizes))) < 0.03


def test_a_policy_with_many_patches_is_tiled_and_stays_within_its_limits(checkpoint):
    with edited_json(checkpoint / "config.json") as config:
        config |= {"resize_imgs_with_padding": [256, 256], "num_steps": 2}
    exact, bundle = (make_bundle(checkpoint, precision=precision) for precision in ("fp32", "int8"))
    operators = [node.op_type for node in onnx.load(bundle.folder / "int8/vision.onnx").graph.node]
    # Two layers: the attention of each, and what lies before, between and after.
    assert operators.count("Scan") == 5
    assert "MultiHeadAttention" not in operators
    observation, answers = lerobot_case()
    expected, found = (load(each).model.predict(observation, answers["noise"]).latents for each in (exact, bundle))
    assert 0 < np.linalg.norm(found - expected) < 0.08 * np.linalg.norm(expected)
    vision = [kernel for kernel in bundle.manifest.variants[0].kernels if kernel.stage == "vision"]
    linear, attention = 2 * 1024 * (24 * 72 + 24 * 24 + 2 * 24 * 48) + 256 * 96 * 48, 2 * 2 * 1024**2 * 24
    assert sum(kernel.operations for kernel in vision if kernel.precision == "int8") == 2 * 2 * (linear + attention)
