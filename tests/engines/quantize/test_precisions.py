"""The GPU's number formats: how they are written, how they are emulated, and what verification catches."""

import shutil

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator

from support import copy_checkpoint, edited_json, edited_tensors, make_bundle, rehash, statistics_of
from support.family import copy_family
from support.gpu import LOWER_PRECISIONS, UNJUDGED, save_onnx
from taktd.engines.backends.cpu import EmulatingBackend
from taktd.engines.backends.registry import variant_for
from taktd.engines.builtin import SIM_CALIBRATION, SIM_POLICY
from taktd.engines.convert.options import ConvertOptions
from taktd.engines.convert.pipeline import convert
from taktd.engines.errors import BundleError, CheckpointError
from taktd.engines.families.blocks import layers
from taktd.engines.families.checkpoint.config import Hints
from taktd.engines.graph.builder import Graph
from taktd.engines.graph.inference import infer_types
from taktd.engines.kinds.policy.solver import Integrator
from taktd.engines.kinds.registry import open_bundle
from taktd.engines.quantize import formats
from taktd.engines.quantize.calibration import StageStatistics, quantizable_products
from taktd.engines.quantize.gpu import lower_precision
from taktd.engines.verify.loaded import load_bundle

FLOAT, HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def emulated(folder):
    return load_bundle(open_bundle(folder), EmulatingBackend())


def product(folder, precision, weight, x, **options):
    """x @ weight through the real rewrite, calibrated on x, and the graph that it gave."""
    graph = Graph.new("product", portable=True)
    graph.output("y", layers.affine(graph, graph.input("x", x.shape), weight.T), [*x.shape[:2], weight.shape[1]])
    seen = dict.fromkeys(quantizable_products(graph), statistics_of(x[0]))
    lower_precision(graph, precision, "step", StageStatistics(seen, {}), **options)
    graph.save(folder / "product.onnx")
    return EmulatingBackend().session(folder / "product.onnx").run({"x": x})["y"], graph


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


# Rounding to steps of s adds noise of s/√12. Halves have 11 bits and E4M3 has 4; INT8 spans ±4σ in 254 steps, and
# INT4 ±2.5σ in 15; E2M1 loses about a tenth. All but INT4 round both operands.
@pytest.mark.parametrize(
    ("precision", "noise"), [("fp16", 3.6e-4), ("int8", 0.011), ("fp8", 0.037), ("int4", 0.096), ("nvfp4", 0.135)]
)
def test_each_format_has_the_error_that_its_bits_predict(tmp_path, precision, noise):
    rng = np.random.default_rng(0)
    weight, x = rng.standard_normal((200, 96), np.float32), rng.standard_normal((1, 64, 200), np.float32)
    assert relative_error(product(tmp_path, precision, weight, x)[0], x @ weight) == pytest.approx(noise, rel=0.25)


@pytest.mark.parametrize("precision", ["fp16", "int8", "fp8", "int4"])
def test_the_emulation_agrees_with_onnxs_reference_evaluator(tmp_path, precision):
    rng = np.random.default_rng(1)
    weight, x = rng.standard_normal((70, 10), np.float32), rng.standard_normal((1, 5, 70), np.float32)
    found, _ = product(tmp_path, precision, weight, x)
    model = onnx.load(tmp_path / "product.onnx")
    onnx.checker.check_model(model, full_check=True)
    # The reference divides by the scale in float16, which moves a few values to the next level.
    assert relative_error(found, ReferenceEvaluator(model).run(None, {"x": x})[0]) < 0.5 * relative_error(
        found, x @ weight
    )


def test_nvfp4_activations_follow_nvidias_formula(tmp_path):
    x = np.random.default_rng(2).standard_normal((3, 48), np.float32) * np.repeat(np.float32([1, 50, 0]), 16)
    x[0, :16] = np.float32([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -5, -2.5, 0.2, 0.3, 0, 0, 0, 0]) / 4
    nodes = [
        helper.make_node("TRT_FP4DynamicQuantize", ["x", "g"], ["q", "s"], domain="trt", axis=-1, block_size=16),
        helper.make_node("DequantizeLinear", ["s", "g"], ["scales"]),
        helper.make_node("DequantizeLinear", ["q", "scales"], ["y"], axis=-1, block_size=16),
    ]
    ends = ({name: (TensorProto.FLOAT, [3, 48])} for name in "xy")
    path = save_onnx(tmp_path / "fp4.onnx", nodes, *ends, {"g": np.float32(1 / 16)}, opset=23)
    found = EmulatingBackend().session(path).run({"x": x})["y"]
    blocks = x.reshape(3, 3, 16)
    scales = (np.abs(blocks).max(axis=2, keepdims=True) / 6 * 16).astype(ml_dtypes.float8_e4m3fn).astype(
        np.float32
    ) / 16
    levels = (blocks / np.maximum(scales, 1e-30)).clip(-6, 6).astype(ml_dtypes.float4_e2m1fn).astype(np.float32)
    np.testing.assert_array_equal(found, (levels * scales).reshape(3, 48))
    assert (4 * found[0, :12]).tolist() == [6, 0, 1, 1, 2, 2, 4, 4, -4, -2, 0, 0.5]


def test_chains_of_halves_round_and_overflow_at_every_node(tmp_path):
    nodes = [helper.make_node("Mul", ["x", "c"], ["large"]), helper.make_node("Div", ["large", "c"], ["y"])]
    ends = ({name: (TensorProto.FLOAT16, [2])} for name in "xy")
    path = save_onnx(tmp_path / "half.onnx", nodes, *ends, {"c": np.float16(1000)})
    assert EmulatingBackend().session(path).run({"x": np.float16([100, 2])})["y"].tolist() == [np.inf, 2]


@given(seed=st.integers(0, 2**32), spread=st.floats(0, 4), size=st.sampled_from([0, 1e-9, 1e-3, 1, 30]))
def test_any_weight_gets_levels_in_range_and_scales_above_zero(seed, spread, size):
    rng = np.random.default_rng(seed)
    weight = (size * rng.normal(size=(64, 4)) * np.exp(spread * rng.uniform(-1, 1, (64, 1)))).astype(np.float32)
    weight[:16, 0], importance = 0, rng.random(64, np.float32)
    roundings = (
        formats.to_int8(weight),
        formats.to_fp8(weight),
        formats.to_int4(weight, importance),
        formats.to_nvfp4(weight, importance),
    )
    for rounded, worst in zip(roundings, (1 / 254, 1 / 16, 0.3, 0.25), strict=True):
        scales = rounded.scale.astype(np.float32)
        assert np.isfinite(scales).all() and (scales > 0).all()
        assert np.abs(rounded.restored - weight).max() <= 1.01 * worst * np.abs(weight).max() + 2**-24
    assert np.isin(np.abs(roundings[3].levels.astype(np.float32)), E2M1).all()


def test_one_huge_token_keeps_a_product_out_of_static_int8_and_harms_no_other_tokens_scale(tmp_path):
    rng = np.random.default_rng(3)
    weight, x = rng.standard_normal((32, 8), np.float32), rng.standard_normal((1, 400, 32), np.float32)
    x[0, 0] *= 100
    for static_scales, most_error in ((True, 1e-3), (False, 0.011)):
        found, graph = product(tmp_path, "int8", weight, x, static_scales=static_scales)
        assert ("QuantizeLinear" in {node.op_type for node in graph.ir}) != static_scales
        assert relative_error(found[0, 1:], x[0, 1:] @ weight) < most_error


@pytest.mark.parametrize("size", [0, 1e-3, 1, 300])
def test_int8_takes_tokens_of_any_size_whatever_calibration_saw(tmp_path, size):
    rng = np.random.default_rng(5)
    weight, x = rng.standard_normal((64, 32), np.float32), rng.standard_normal((1, 50, 64), np.float32)
    product(tmp_path, "int8", weight, x - x.mean(axis=1))  # With no mean, there is no bias to correct.
    found, expected = EmulatingBackend().session(tmp_path / "product.onnx").run({"x": size * x})["y"], size * x @ weight
    assert np.linalg.norm(found - expected) <= 0.011 * np.linalg.norm(expected) + 1e-6


def test_static_scales_are_float32_and_need_no_maximum_at_run_time(tmp_path):
    rng = np.random.default_rng(6)
    weight, x = rng.standard_normal((64, 32), np.float32), rng.standard_normal((1, 50, 64), np.float32)
    found, graph = product(tmp_path, "int8", weight, x, static_scales=True)
    assert {node.inputs[1].dtype for node in graph.ir if node.op_type.endswith("uantizeLinear")} == {FLOAT}
    assert "ReduceMax" not in {node.op_type for node in graph.ir}
    assert relative_error(found, x @ weight) < 0.02


@pytest.mark.parametrize(
    ("precision", "role", "growth"), [("int8", "step", 2.5), ("int8", "camera", 7), ("fp8", "camera", 7)]
)
def test_hidden_units_far_larger_than_in_calibration_are_not_clipped(tmp_path, precision, role, growth):
    rng = np.random.default_rng(4)
    weight, x = rng.standard_normal((64, 16), np.float32), rng.uniform(3, 4, (1, 50, 64)).astype(np.float32)
    graph = Graph.new("hidden", portable=True)
    hidden = graph.op("Gelu", graph.input("x", x.shape))  # From 3 up, a GELU changes its input by under 0.2%.
    graph.output("y", layers.affine(graph, hidden, weight.T), [1, 50, 16])
    seen = dict.fromkeys(quantizable_products(graph), statistics_of(x[0]))
    lower_precision(graph, precision, role, StageStatistics(seen, {}))
    graph.save(tmp_path / "hidden.onnx")
    found = EmulatingBackend().session(tmp_path / "hidden.onnx").run({"x": growth * x})["y"]
    assert relative_error(found, growth * x @ weight) < 0.05


def is_rotation(node):
    return node.op_type in ("Sub", "ReduceSum") and list(node.inputs[-1 if node.op_type == "Sub" else 0].shape)[
        -2:
    ] == [4, 4]


@pytest.mark.parametrize("precision", LOWER_PRECISIONS)
def test_norms_softmax_positions_rotary_and_the_integrator_stay_wide(tmp_path, precision):
    # Unjudged, so that no plan keeps further layers in float.
    options = ConvertOptions(precision, only_for="gpu", tolerance=UNJUDGED)
    bundle, _ = convert(str(copy_checkpoint("default", tmp_path / "checkpoint")), tmp_path / "bundle", options)
    variant, seen = variant_for(bundle, "tensorrt"), set()
    for graph in [
        *(Graph.load(bundle.folder / stage.file) for stage in variant.stages),
        Integrator(bundle.manifest.spec).graph(),
    ]:
        assert infer_types(graph) == []
        for value in (*graph.ir.inputs, *graph.ir.outputs):
            assert (value.dtype == HALF) == value.name.startswith(("cache_", "key_", "value_")), value.name
        for node in graph.ir:
            is_table = node.op_type == "Gather" and node.inputs[0].shape[-1] == 4 and len(node.inputs[0].shape) == 2
            wide = node.op_type in ("LayerNormalization", "Pow", "ReduceMean", "Sqrt", "Softmax", "Sub", "ReduceSum")
            wide &= not is_rotation(node)
            if wide or is_table or graph.ir.name == "integrator":
                assert HALF not in {value.dtype for value in (*node.inputs, *node.outputs)}
                seen.add(node.op_type)
    assert {"LayerNormalization", "Pow", "Softmax", "Sub", "ReduceSum", "Gather"} <= seen
    assert variant.share_by_precision[precision] > 0.6


def stage_graph(bundle, backend, name):
    (stage,) = [stage for stage in variant_for(bundle, backend).stages if stage.name == name]
    infer_types(graph := Graph.load(bundle.folder / stage.file))
    return graph


def test_tensorrt_is_asked_for_float32_sums_and_onnx_runtime_keeps_its_float16_products(gpu_bundle):
    bundle = open_bundle(gpu_bundle("fp16"))
    for_tensorrt, for_cuda = (
        [node for node in stage_graph(bundle, backend, "step").ir if node.op_type == "MatMul"]
        for backend in ("tensorrt", "cuda")
    )
    narrow = {node.name for node in for_cuda if node.outputs[0].dtype == HALF}
    assert len(narrow) > len(for_cuda) / 2
    for node in (node for node in for_tensorrt if node.name in narrow):
        assert node.outputs[0].dtype == FLOAT
        assert [operand.producer().inputs[0].dtype for operand in node.inputs] == [HALF, HALF]
        assert {user.outputs[0].dtype for user in node.successors()} == {HALF}


def test_a_resnets_pooling_is_float16_and_its_skip_branches_are_int8(tmp_path):
    source = copy_family("act", tmp_path / "act")
    options = ConvertOptions("int8", only_for="gpu", hints=Hints(fps=30, action_space="absolute"), tolerance=UNJUDGED)
    bundle, _ = convert(str(source), tmp_path / "bundle", options)
    nodes = list(stage_graph(bundle, "tensorrt", "vision").ir)
    assert {node.outputs[0].dtype for node in nodes if node.op_type == "MaxPool"} == {HALF}
    sources = [
        {term.producer().op_type for term in node.inputs if term.producer()} for node in nodes if node.op_type == "Add"
    ]
    assert {"Conv", "DequantizeLinear"} in sources
    assert all(terms <= {"Conv", "DequantizeLinear"} for terms in sources if "Conv" in terms)


def planted(source, folder, stage, change):
    """A copy of a bundle, as if its converter had made a mistake in one graph."""
    path = shutil.copytree(source, folder / "planted") / f"fp16/{stage}.gpu.onnx"
    graph = Graph.load(path)
    infer_types(graph)
    change(graph)
    graph.ir.sort()
    graph.save_without_weights(path)
    rehash(folder / "planted")
    return folder / "planted"


def rerouted(value, detour):
    uses, replacement = list(value.uses()), detour(value)
    for node, index in uses:
        node.replace_input_with(index, replacement)


def test_f5_an_overflow_in_float16_fails_verification(gpu_bundle, tmp_path):
    def overflow(graph):
        results = (user.outputs[0] for node in graph.ir if node.op_type == "MatMul" for user in node.successors())
        value = next(result for result in results if result.dtype == HALF)
        large = np.array(5e4, np.float16)  # The product's values pass 2, so this makes 1e5.
        rerouted(value, lambda x: graph.op("Div", graph.op("Mul", x, large), large))

    with pytest.raises(BundleError, match=r"fails verification.*NaN or infinite"):
        emulated(planted(gpu_bundle("fp16"), tmp_path, "step", overflow)).self_test()


def test_f5_actions_that_point_the_right_way_but_are_too_large_fail(gpu_bundle, tmp_path):
    def scale(graph):
        last = graph.ir.outputs[0].producer()
        last.replace_input_with(0, graph.op("Mul", last.inputs[0], np.array(1.2, np.float32)))

    with pytest.raises(BundleError, match=r"RMS action error.*robot units"):
        emulated(planted(gpu_bundle("fp16"), tmp_path, "step", scale)).self_test()


def test_half_precision_positions_fail_verification(tmp_path):
    """float16 counts exactly to 2,048 and bfloat16 to 256. This prefix has over 512 tokens."""
    source = copy_checkpoint("default", tmp_path / "checkpoint")
    with edited_json(source / "config.json") as config:
        config |= {"resize_imgs_with_padding": [256, 256], "num_steps": 2}
    folder = make_bundle(source, precision="fp16", only_for=None, calibration=source / "cases").folder

    def narrow(graph):
        for positions in [node.outputs[0] for node in graph.ir if node.op_type == "ReduceSum"]:
            rerouted(positions, lambda x: graph.op("Cast", graph.op("Cast", x, to=ir.DataType.BFLOAT16), to=FLOAT))

    assert emulated(folder).self_test().passed
    with pytest.raises(BundleError, match="fails verification"):
        emulated(planted(folder, tmp_path, "prefix", narrow)).self_test()


def test_a_layer_whose_values_pass_float16s_range_is_left_in_float32(checkpoint):
    layer = "model.vlm_with_expert.vlm.model.text_model.layers.1.mlp"
    with edited_tensors(checkpoint / "model.safetensors") as tensors:
        # Powers of two, so that the network is the same one, and LeRobot's answers still hold.
        for name, factor in (("up_proj", 2.0**17), ("down_proj", 2.0**-17)):
            tensors[f"{layer}.{name}.weight"] = tensors[f"{layer}.{name}.weight"].astype(np.float32) * np.float32(
                factor
            )
    bundle = make_bundle(checkpoint, precision="fp16", only_for=None, cases=checkpoint / "cases")
    assert emulated(bundle.folder).self_test().passed
    calls = {
        kernel.precision: kernel.calls for kernel in bundle.manifest.variants[0].kernels if kernel.stage == "prefix"
    }
    # The state's projection, two for each of two cross-attending layers, and now both of this layer's.
    assert calls["fp32"] == 1 + 4 + 2


def test_float32_variants_share_their_weights(gpu_bundle):
    files = open_bundle(gpu_bundle()).manifest.files
    own, shared = (
        sum(files[f"fp32/{stage}{kind}.weights"].size_bytes for stage in ("vision", "step")) for kind in (".gpu", "")
    )
    assert own < 0.05 * shared


def test_a_float32_bundle_gives_other_precisions(tmp_path):
    bundle, report = convert(str(SIM_POLICY["fp32"]), tmp_path / "half", ConvertOptions("fp16", SIM_CALIBRATION))
    assert 0 < report.figures["action_rms_sigma"] < 0.01
    assert {case.answers_from for case in bundle.manifest.cases} == {"pytorch"}
    assert not (bundle.folder / "fp32").exists()
    for source, options, phrase in [
        (bundle.folder, ConvertOptions("int8"), "not an fp32 bundle"),
        (SIM_POLICY["fp32"], ConvertOptions("int8", hints=Hints(fps=3)), "convert its checkpoint"),
        (SIM_POLICY["fp32"], ConvertOptions("fp8", only_for="cpu"), "can only emulate fp8"),
        (SIM_POLICY["fp32"], ConvertOptions("fp8", static_scales=True), "is for a GPU's int8"),
        (SIM_POLICY["fp32"], ConvertOptions("int8", only_for="cpu", static_scales=True), "is for a GPU's int8"),
    ]:
        with pytest.raises(CheckpointError, match=phrase):
            convert(str(source), tmp_path / "other", options)
