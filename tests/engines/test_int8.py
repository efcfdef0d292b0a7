"""INT8: real integer kernels, no saturation, and accuracy on cases that calibration has not seen."""

import shutil

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import support
from support import LEROBOT, lerobot_case, load, make_bundle
from taktd.engines.backends.cpu import CpuBackend
from taktd.engines.bundle.manifest import Tolerance
from taktd.engines.bundle.store import open_bundle
from taktd.engines.convert import convert
from taktd.engines.errors import CaseError, CheckpointError
from taktd.engines.graph import layers
from taktd.engines.graph.builder import Graph
from taktd.engines.options import ConvertOptions
from taktd.engines.quantize.calibration import ChannelStatistics, quantizable_products
from taktd.engines.quantize.int8 import quantize_graph, quantize_weight


def quantized_product(folder, weight, bias, calibration):
    """x ↦ x @ weight + bias, through the real rewrite and the real kernel."""
    graph = Graph.new("product")
    x = graph.input("x", [1, "tokens", len(weight)])
    graph.output("y", layers.affine(graph, x, weight.T, bias), [1, "tokens", weight.shape[1]])
    statistics = ChannelStatistics(np.abs(calibration).max(axis=0), calibration.mean(axis=0))
    quantize_graph(graph, dict.fromkeys(quantizable_products(graph), statistics))
    graph.save(folder / "product.onnx")
    session = CpuBackend().load(folder / "product.onnx")
    return lambda rows: session.run({"x": rows[None].astype(np.float32)})["y"][0]


def test_error_and_drift_against_lerobot_are_within_the_budget(int8_bundle):
    policy = load(int8_bundle).policy
    errors = []
    for index in range(2):
        observation, answers = lerobot_case(index=index)
        prediction = policy.predict(observation, answers["noise"])
        errors.append((prediction.actions - answers["action"]) / support.training_statistic("default", "action.std"))
        drift = np.linalg.norm(prediction.latents - answers["value_cache"]) / np.linalg.norm(answers["value_cache"])
        assert 0 < drift <= 0.12
    assert np.sqrt(np.mean(np.square(errors))) <= 0.04


def test_the_kernels_that_ran_are_integer_ones(int8_bundle, fp32_bundle):
    (variant,) = open_bundle(int8_bundle).manifest.variants
    integer = {kernel.stage: kernel for kernel in variant.kernels if kernel.precision == "int8"}
    # Four products a layer. Vision: 2 cameras × (2 layers + the connector). The last backbone layer has one.
    calls = {"vision": 2 * (2 * 4 + 1), "prefix": 3 * 4 + 1, "step": 10 * 4 * 4}
    assert {stage: kernel.calls for stage, kernel in integer.items()} == calls
    per_layer = 64 * (24 * 72 + 24 * 24 + 2 * 24 * 48)
    assert integer["vision"].operations == 2 * 2 * (2 * per_layer + 16 * 96 * 48)
    assert variant.share_by_precision["int8"] > 0.5
    assert open_bundle(fp32_bundle).manifest.variants[0].share_by_precision == {"fp32": 1}


def test_attention_is_fused_and_the_observation_is_encoded_once(fp32_bundle):
    kernels = open_bundle(fp32_bundle).manifest.variants[0].kernels
    attention = {kernel.stage: kernel for kernel in kernels if "Attention" in kernel.operator}
    assert {stage: kernel.calls for stage, kernel in attention.items()} == {"vision": 4, "prefix": 3, "step": 40}
    assert attention["vision"].operations == 4 * (2 * 2 * 64 * 64 * 24)


def test_no_stored_weight_can_saturate_avx2(int8_bundle):
    graphs = [onnx.load(path).graph for path in int8_bundle.glob("int8/*.onnx")]
    weights = [tensor for graph in graphs for tensor in graph.initializer if tensor.data_type == onnx.TensorProto.INT8]
    assert len(weights) == 9 + 13 + 16
    largest = max(np.abs(onnx.numpy_helper.to_array(weight).astype(int)).max() for weight in weights)
    assert 2 * 255 * largest <= np.iinfo(np.int16).max


def test_full_scale_products_are_exact(tmp_path):
    """On AVX2 without VNNI, weights of 127 would give about half of this."""
    ones = np.ones((64, 64), np.float32)
    np.testing.assert_allclose(quantized_product(tmp_path, ones, None, ones)(ones), 64, rtol=1e-5)


def test_a_huge_token_or_channel_does_not_drown_the_others(tmp_path):
    rng = np.random.default_rng(0)
    weight, bias = rng.normal(size=(64, 32)).astype(np.float32), rng.normal(size=32).astype(np.float32)
    weight[5] /= 100
    channels = np.where(np.arange(64) == 5, 100, 1)
    product = quantized_product(tmp_path, weight, bias, (rng.normal(size=(99, 64)) * channels).astype(np.float32))
    x = rng.normal(size=(8, 64)) * channels * np.array([1e4, 1, 1, 1, 1, 1, 1e-3, 0])[:, None]
    error = np.linalg.norm(product(x) - (x @ weight + bias), axis=1)
    assert (error <= 0.03 * np.linalg.norm(x @ weight + bias, axis=1)).all()


@given(seed=st.integers(0, 2**32), spread=st.floats(0, 6), dead=st.booleans())
def test_any_weight_is_rounded_to_half_a_step_and_the_mean_input_is_exact(seed, spread, dead):
    rng = np.random.default_rng(seed)
    weight = (rng.normal(size=(12, 7)) * np.exp(spread * rng.normal(size=(12, 1)))).astype(np.float32)
    peak = np.exp(spread * rng.normal(size=12)).astype(np.float32)
    if dead:
        weight[:3] = weight[:, 2] = peak[2:6] = 0
    mean = peak * rng.uniform(-1, 1, 12).astype(np.float32)
    result = quantize_weight(weight, ChannelStatistics(peak, mean))
    restored = result.levels * result.scale.astype(np.float64)
    assert np.abs(result.levels).max() <= 64
    assert (np.abs(restored - weight * result.smoothing[:, None]) <= 0.5001 * result.scale).all()
    found = mean / result.smoothing @ restored + result.correction
    assert (np.abs(found - mean @ weight) <= 1e-4 * (np.abs(mean) @ np.abs(weight)) + 1e-15).all()


def test_without_calibration_data_the_bundle_says_what_was_used(int8_bundle):
    manifest = open_bundle(int8_bundle).manifest
    assert manifest.variants[0].calibration.data == "synthetic"
    assert any("No calibration data was given" in note and "synthetic" in note for note in manifest.notes)
    assert [case.answers_from for case in manifest.cases] == ["float32_graph"] * 3
    assert not any(case.used_for_calibration for case in load(int8_bundle).prove().cases)
    assert not (int8_bundle / "fp32").exists()


def test_some_of_the_users_observations_are_kept_back_for_verification(checkpoint, tmp_path):
    (folder := tmp_path / "recorded").mkdir()
    for index in range(8):
        observation = lerobot_case(index=index % 2)[0]
        np.savez(folder / f"{index}.npz", **observation | {support.STATE: observation[support.STATE] + index})
    bundle = make_bundle(checkpoint, precision="int8", calibration=folder)
    assert "Calibrated on 6 of the 8 cases given." in bundle.manifest.notes
    assert not any(case.used_for_calibration for case in load(bundle).prove().cases)
    with np.load(bundle.case_files[0]) as stored, np.load(folder / "7.npz") as last:
        np.testing.assert_array_equal(stored[support.STATE], last[support.STATE])


def test_verifying_on_calibration_data_is_flagged(checkpoint):
    bundle = make_bundle(checkpoint, precision="int8", calibration=checkpoint / "cases", cases=checkpoint / "cases")
    assert all(case.used_for_calibration for case in load(bundle).prove().cases)


def test_a_calibration_case_for_another_robot_is_named(checkpoint):
    shutil.copy(LEROBOT / "aloha/cases/0.npz", checkpoint / "cases/other.npz")
    with pytest.raises(CaseError, match=r"other\.npz: the observation lacks"):
        make_bundle(checkpoint, precision="int8", calibration=checkpoint / "cases")


def test_a_bundle_over_its_tolerance_is_not_written(checkpoint, tmp_path):
    strict = Tolerance(action_max_sigma=1, action_rms_sigma=1, latent_drift=1e-4)
    with pytest.raises(CheckpointError, match=r"not accurate enough.*latent drift"):
        convert(str(checkpoint), tmp_path / "bundle", ConvertOptions("int8", tolerance=strict))
    assert list(tmp_path.iterdir()) == [checkpoint]
