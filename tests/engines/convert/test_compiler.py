"""What the real TensorRT-RTX makes of each layer, and how its listing is counted. tests/compiler has whole models."""

import json
from contextlib import closing

import numpy as np
import pytest
from onnx import TensorProto, helper

from support import assert_refused, statistics_of, taktd
from support.gpu import save_onnx, toy_onnx
from support.reference import evaluated
from taktd.engines.builtin import SIM_POLICY
from taktd.engines.convert.compiler.report import cost_of, oldest_architecture
from taktd.engines.convert.compiler.rtx import Compiler
from taktd.engines.errors import BundleError
from taktd.engines.families.blocks import layers
from taktd.engines.graph.builder import Graph
from taktd.engines.quantize.calibration import StageStatistics, quantizable_products, weight_shape
from taktd.engines.quantize.gpu import lower_precision
from taktd.engines.quantize.half import sum_in_float32

pytest.importorskip("tensorrt_rtx")


@pytest.fixture(scope="module")
def compiler():
    with closing(Compiler()) as opened:
        yield opened


@pytest.fixture
def cost(compiler, tmp_path):
    def lowered_and_compiled(graph, precision, **options):
        rng, products = np.random.default_rng(0), quantizable_products(graph).items()
        seen = {
            name: statistics_of(np.float32(rng.normal(size=(32, weight_shape(node)[0])))) for name, node in products
        }
        lower_precision(graph, precision, "step", StageStatistics(seen, {}), **options)
        sum_in_float32(graph)
        graph.save(path := tmp_path / "lowered.onnx")
        return cost_of(path, compiler.kernels(path, oldest_architecture(precision)))

    return lowered_and_compiled


def test_one_product_is_one_kernel_that_moves_its_three_tensors(compiler, tmp_path):
    ends = {"x": (TensorProto.FLOAT16, [64, 128])}, {"y": (TensorProto.FLOAT16, [64, 256])}
    weight = np.random.default_rng(0).normal(size=(128, 256)).astype(np.float16)
    path = save_onnx(
        tmp_path / "a.onnx", [helper.make_node("MatMul", ["x", "w"], ["y"], "product")], *ends, {"w": weight}
    )
    found = cost_of(path, compiler.kernels(path, "sm86"))
    assert (found.kernels, found.operations) == (1, {"fp16": 2 * 64 * 128 * 256})
    assert found.traffic_bytes == pytest.approx(2 * (64 * 128 + 128 * 256 + 64 * 256), abs=16)  # And a few scalars.


# SmolVLA's backbone, its image encoder, the π models' two parts, and SAM 2.1's decoder.
@pytest.mark.parametrize(
    ("heads", "key_heads", "width", "batch", "is_masked"),
    [(15, 5, 64, 1, True), (12, 12, 64, 2, False), (8, 1, 256, 1, True), (16, 16, 72, 3, False), (8, 8, 16, 1, True)],
)
def test_attention_is_the_textbooks_and_is_fused(cost, tmp_path, heads, key_heads, width, batch, is_masked):
    rng, queries, keys = np.random.default_rng(1), 10, 37
    shapes = {"q": (batch, queries, heads * width)} | dict.fromkeys("kv", (batch, keys, key_heads * width))
    given = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    mask = np.float32(np.where(rng.random((queries, keys)) < 0.3, -1e30, 0) * is_masked)
    graph = Graph.new("attention", portable=True)
    given["mask"] = mask[layers.mask_rows(graph, queries, layers.group_size(heads, key_heads))]
    operands = [
        graph.input(name, array.shape) if name != "mask" or is_masked else None for name, array in given.items()
    ]
    graph.output("y", layers.portable_attention(graph, *operands, heads, key_heads, width, batch), shapes["q"])
    graph.save(tmp_path / "float.onnx")

    q, k, v = (given[name].reshape(*shapes[name][:2], -1, width) for name in "qkv")
    k, v = (np.repeat(x, heads // key_heads, axis=2) for x in (k, v))
    weights = np.exp(np.einsum("bqhd,bkhd->bhqk", q, k) / np.sqrt(width) + mask)
    expected = np.einsum("bhqk,bkhd->bqhd", weights / weights.sum(-1, keepdims=True), v).reshape(shapes["q"])
    np.testing.assert_allclose(evaluated(tmp_path / "float.onnx", given)["y"], expected, atol=1e-5)
    found = cost(graph, "fp16")
    assert (found.attentions, found.fused_attentions) == (1, 1)


def feed_forward():
    rng, graph = np.random.default_rng(2), Graph.new("feed_forward", portable=True)
    x = y = graph.input("x", [1, 128, 256])
    y = layers.rms_scaled(graph, y, np.ones(256, np.float32), 1e-6)
    y = graph.op("Gelu", layers.affine(graph, y, rng.standard_normal((1024, 256), np.float32)), approximate="tanh")
    y = layers.affine(graph, y, rng.standard_normal((256, 1024), np.float32))
    graph.output("y", graph.op("Add", x, y), [1, 128, 256])
    return graph


@pytest.mark.parametrize("precision", ["fp16", "int8", "fp8", "int4", "nvfp4"])
def test_each_formats_products_run_on_its_own_kernels(cost, precision):
    assert cost(feed_forward(), precision).operations == {precision: 2 * 2 * 128 * 256 * 1024}


@pytest.mark.parametrize("static_scales", [False, True])
def test_rounding_to_int8_takes_no_kernel_of_its_own(cost, static_scales):
    found = cost(feed_forward(), "int8", static_scales=static_scales)
    assert (found.kernels, found.share_by_format) == (len(["norm", "product", "GELU", "product", "sum"]), {"int8": 1})


def test_weights_that_are_dequantized_for_a_float_product_do_not_count_as_int8(compiler, tmp_path):
    nodes = [
        helper.make_node("DequantizeLinear", ["levels", "scale"], ["w"]),
        helper.make_node("MatMul", ["x", "w"], ["y"], "product"),
    ]
    levels = np.random.default_rng(3).integers(-127, 128, (128, 128), np.int8)
    ends = ({name: (TensorProto.FLOAT16, [64, 128])} for name in "xy")
    path = save_onnx(tmp_path / "a.onnx", nodes, *ends, {"levels": levels, "scale": np.float16(0.1)})
    assert cost_of(path, compiler.kernels(path, "sm86")).share_by_format == {"fp16": 1}


def test_a_malformed_graph_is_refused_with_the_compilers_reason(compiler, tmp_path):
    nodes = [helper.make_node("Slice", ["x", "starts", "ends", "axes"], ["y"])]
    bounds = {"starts": np.array([0, 0]), "ends": np.array([1, 1, 1]), "axes": np.array([0, 1, 2])}
    ends = {"x": (TensorProto.FLOAT, [2, 2, 2])}, {"y": (TensorProto.FLOAT, [1, 1, 1])}
    with pytest.raises(BundleError, match=r"(?s)cannot read .*a\.onnx: .*Slice"):
        compiler.kernels(save_onnx(tmp_path / "a.onnx", nodes, *ends, bounds), "sm86")


def test_build_counts_each_stage_as_often_as_a_request_runs_it(gpu_bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("TAKTD_CACHE_DIR", str(tmp_path / "cache"))
    (report,) = json.loads(taktd("build", gpu_bundle("int8"), "--target", "sm89", "--json").stdout)["bundles"]
    steps = json.loads((gpu_bundle("int8") / "manifest.json").read_text())["policy"]["solver"]["steps"]
    runs = {stage["name"]: stage["runs"] for stage in report["stages"]}
    assert runs == {"resize": 2, "vision": 1, "prefix": 1, "step": steps, "integrator": steps}
    for figure in ("kernels", "traffic_bytes", "attentions", "fused_attentions"):
        assert report["total"][figure] == sum(stage["runs"] * stage[figure] for stage in report["stages"])
    assert (report["target"], sum(report["total"]["arithmetic"].values())) == ("sm89", pytest.approx(1))
    assert not (tmp_path / "cache").exists()


def test_build_says_what_its_figures_are_and_counts_no_spatial_softmax_as_attention():
    text = taktd("build", SIM_POLICY["fp32"], "--target", "sm120").stdout
    assert "100.0% fp32" in text and "not timings" in text and "not a Jetson's" in text
    assert " of 1" not in text


def test_build_refuses_a_target_that_cannot_work(gpu_bundle, fp32_bundle):
    assert_refused(taktd("build", gpu_bundle("fp8"), "--target", "sm86"), "sm86 does not have", "--target sm89")
    assert_refused(taktd("build", gpu_bundle("fp8"), "--target", "sm87"), "sm86")
    assert_refused(taktd("build", gpu_bundle("fp8"), "--target", "sm89", "--backend", "tensorrt"), "Leave out")
    assert_refused(taktd("build", fp32_bundle, "--target", "sm86"), "no variant")


def test_convert_compiles_what_it_wrote(tmp_path):
    manifest = toy_onnx(tmp_path).with_suffix(".toml")
    assert "compiles it for sm86" in taktd("convert", manifest, tmp_path / "a").stdout
    assert "Next: " in (text := taktd("convert", manifest, tmp_path / "b", "--no-compile").stdout)
    assert "compiles it" not in text


def test_a_graph_that_the_compiler_refuses_is_kept_with_a_warning(tmp_path):
    manifest = toy_onnx(tmp_path).with_suffix(".toml")
    nodes = [helper.make_node("Resize", ["state", "", "scales"], ["actions"], antialias=1, mode="linear")]
    inputs = {"image": (TensorProto.FLOAT, [1, 3, 4, 4]), "state": (TensorProto.FLOAT, [1, 32])}
    outputs = {"actions": (TensorProto.FLOAT, [1, 32])}
    save_onnx(tmp_path / "toy.onnx", nodes, inputs, outputs, {"scales": np.float32([1, 1])})
    result = taktd("convert", manifest, tmp_path / "bundle")
    assert "Warning: the GPU's graphs did not compile" in result.stdout and "Antialiasing" in result.stdout
    assert result.returncode == taktd("verify", tmp_path / "bundle").returncode == 0


def test_without_the_extra_convert_goes_on_and_build_names_it(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['tensorrt_rtx'] = None")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    result = taktd("convert", toy_onnx(tmp_path).with_suffix(".toml"), tmp_path / "bundle")
    assert result.returncode == 0 and "No compiler has checked" in result.stdout
    assert_refused(taktd("build", tmp_path / "bundle", "--target", "sm86"), "taktd[rtx]")
