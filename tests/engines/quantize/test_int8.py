"""INT8: real integer kernels, no saturation, and accuracy on cases that calibration has not seen."""

import os
import shutil
import subprocess
import sys
from collections import Counter

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import support
from support import LEROBOT, lerobot_case, load, make_bundle, statistics_of
from taktd.engines.backends.cpu import CpuBackend
from taktd.engines.bundle.manifest import Stage
from taktd.engines.convert.options import ConvertOptions
from taktd.engines.convert.pipeline import convert
from taktd.engines.errors import CaseError, CheckpointError
from taktd.engines.families.blocks import layers
from taktd.engines.graph.builder import Graph
from taktd.engines.kinds.registry import open_bundle
from taktd.engines.quantize.calibration import calibrate, quantizable_products
from taktd.engines.quantize.conditioning import best_for_eight_bits
from taktd.engines.quantize.cpu import quantize_graph, quantize_weight, weight_steps


def quantized_product(folder, weight, bias, calibration):
    """x ↦ x @ weight + bias, through the real rewrite and the real kernel."""
    graph = Graph.new("product")
    x = graph.input("x", [1, "tokens", len(weight)])
    graph.output("y", layers.affine(graph, x, weight.T, bias), [1, "tokens", weight.shape[1]])
    quantize_graph(graph, dict.fromkeys(quantizable_products(graph), statistics_of(calibration)))
    graph.save(folder / "product.onnx")
    session = CpuBackend().session(folder / "product.onnx")
    return lambda rows: session.run({"x": rows[None].astype(np.float32)})["y"][0]


def test_error_and_drift_against_lerobot_are_within_the_budget(int8_bundle):
    policy = load(int8_bundle).model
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
    calls, operations = Counter(), Counter()
    for kernel in (kernel for kernel in variant.kernels if kernel.precision == "int8"):
        calls[kernel.stage] += kernel.calls
        operations[kernel.stage] += kernel.operations
    # Four products a layer. Vision: 2 cameras × (2 layers + the connector). The last backbone layer has one.
    assert calls == {"vision": 2 * (2 * 4 + 1), "prefix": 3 * 4 + 1, "step": 10 * 4 * 4}
    per_layer = 64 * (24 * 72 + 24 * 24 + 2 * 24 * 48)
    assert operations["vision"] == 2 * 2 * (2 * per_layer + 16 * 96 * 48)
    assert variant.share_by_precision["int8"] > 0.5
    assert open_bundle(fp32_bundle).manifest.variants[0].share_by_precision == {"fp32": 1}


def test_attention_is_fused_and_the_observation_is_encoded_once(fp32_bundle):
    kernels = open_bundle(fp32_bundle).manifest.variants[0].kernels
    attention = {kernel.stage: kernel for kernel in kernels if "Attention" in kernel.operator}
    assert {stage: kernel.calls for stage, kernel in attention.items()} == {"vision": 4, "prefix": 3, "step": 40}
    assert attention["vision"].operations == 4 * (2 * 2 * 64 * 64 * 24)


def assert_cannot_saturate(levels):
    """VPMADDUBSW adds two neighbours' products in 16 bits, and each input is anything from 0 to 255."""
    pairs = np.pad(levels.astype(int), ((0, len(levels) % 2), (0, 0))).reshape(-1, 2, levels.shape[1])
    assert 255 * pairs.clip(min=0).sum(axis=1).max() <= np.iinfo(np.int16).max
    assert 255 * pairs.clip(max=0).sum(axis=1).min() >= np.iinfo(np.int16).min


def test_no_stored_weight_can_saturate_avx2(int8_bundle):
    graphs = [onnx.load(path).graph for path in int8_bundle.glob("int8/*.onnx")]
    weights = [tensor for graph in graphs for tensor in graph.initializer if tensor.data_type == onnx.TensorProto.INT8]
    assert len(weights) == 9 + 13 + 16
    for levels in (onnx.numpy_helper.to_array(weight).astype(int) for weight in weights):
        assert_cannot_saturate(levels)


def test_full_scale_products_are_exact(tmp_path):
    """On AVX2 without VNNI, weights of 127 would give about half of this."""
    ones = np.ones((64, 64), np.float32)
    np.testing.assert_allclose(quantized_product(tmp_path, ones, None, ones)(ones), 64, rtol=1e-5)
    # Every other weight has the full 127, so this would saturate too if the kernel paired other inputs.
    for inputs in (63, 1000):
        sparse, x = np.zeros((inputs, 40), np.float32), np.ones((7, inputs), np.float32)
        sparse[::2] = 1
        np.testing.assert_allclose(quantized_product(tmp_path, sparse, None, x)(x), x @ sparse, rtol=1e-5)


def test_a_huge_token_or_channel_does_not_drown_the_others(tmp_path):
    rng = np.random.default_rng(0)
    weight, bias = rng.normal(size=(64, 32)).astype(np.float32), rng.normal(size=32).astype(np.float32)
    weight[5] /= 100
    channels = np.where(np.arange(64) == 5, 100, 1)
    product = quantized_product(tmp_path, weight, bias, (rng.normal(size=(99, 64)) * channels).astype(np.float32))
    x = rng.normal(size=(8, 64)) * channels * np.array([1e4, 1, 1, 1, 1, 1, 1e-3, 0])[:, None]
    error = np.linalg.norm(product(x) - (x @ weight + bias), axis=1)
    assert (error <= 0.03 * np.linalg.norm(x @ weight + bias, axis=1)).all()


def awkward_product(seed, spread, dead, inputs):
    rng = np.random.default_rng(seed)
    weight = (rng.normal(size=(inputs, 7)) * np.exp(spread * rng.normal(size=(inputs, 1)))).astype(np.float32)
    x = (rng.normal(1, 1, (20, inputs)) * np.exp(spread * rng.normal(size=inputs))).astype(np.float32)
    if dead:
        weight[:3] = weight[:, 2] = x[:, 2:6] = 0
    return weight, x


AWKWARD = given(st.integers(0, 2**32), st.floats(0, 6), st.booleans(), st.sampled_from([1, 11, 32]))


@AWKWARD
def test_any_weight_is_rounded_to_half_a_step_and_the_mean_input_is_exact(seed, spread, dead, inputs):
    weight, x = awkward_product(seed, spread, dead, inputs)
    result = quantize_weight(weight, mean := x.mean(axis=0))
    restored = result.levels * result.scale.astype(np.float64)
    assert_cannot_saturate(result.levels)
    assert (np.abs(restored - weight) <= 0.5001 * result.scale).all()
    found = mean @ restored + result.correction
    assert (np.abs(found - mean @ weight) <= 1e-4 * (np.abs(mean) @ np.abs(weight)) + 1e-15).all()


@AWKWARD
def test_smoothing_and_rotation_leave_any_product_as_it_was(seed, spread, dead, inputs):
    weight, x = awkward_product(seed, spread, dead, inputs)
    chosen, noise = best_for_eight_bits(weight, statistics_of(x), weight_steps, per_token=bool(seed % 2))
    rows, columns = chosen.inputs(x).astype(np.float64), chosen.weights(weight).astype(np.float64)
    sizes = np.outer(np.linalg.norm(rows, axis=1), np.linalg.norm(columns, axis=0))
    assert (np.abs(rows @ columns - x.astype(np.float64) @ weight) <= 1e-5 * sizes).all()
    assert np.isfinite(noise)


def test_an_outlier_that_moves_from_channel_to_channel_is_rotated_away(tmp_path):
    """No smoothing helps here. Alone, 60 sets a step whose noise is 60/127/√12 in each of 256 inputs: 3.5% of the
    token's norm. Shared among 16 channels it is 15, which gives 1%, and the weights add 0.9% either way."""
    rng = np.random.default_rng(0)
    weight, x = rng.standard_normal((256, 64), np.float32), rng.standard_normal((512, 256), np.float32)
    x[np.arange(512), np.arange(512) % 256] = 60
    error = quantized_product(tmp_path, weight, None, x[:256])(x[256:]) - x[256:] @ weight
    assert np.linalg.norm(error) < 0.018 * np.linalg.norm(x[256:] @ weight)


def test_without_calibration_data_the_bundle_says_what_was_used(int8_bundle):
    manifest = open_bundle(int8_bundle).manifest
    assert manifest.variants[0].calibration.data == "synthetic"
    assert any("No calibration data was given" in note and "synthetic" in note for note in manifest.notes)
    assert [case.answers_from for case in manifest.cases] == ["float32_graph"] * 3
    assert not any(case.used_for_calibration for case in load(int8_bundle).self_test().cases)
    assert not (int8_bundle / "fp32").exists()


def test_some_of_the_users_observations_are_kept_back_for_verification(checkpoint, tmp_path):
    (folder := tmp_path / "recorded").mkdir()
    for index in range(8):
        observation = lerobot_case(index=index % 2)[0]
        np.savez(folder / f"{index}.npz", **observation | {support.STATE: observation[support.STATE] + index})
    bundle = make_bundle(checkpoint, precision="int8", calibration=folder)
    assert "Calibrated on 6 of the 8 cases given." in bundle.manifest.notes
    assert not any(case.used_for_calibration for case in load(bundle).self_test().cases)
    with np.load(bundle.case_files[0]) as stored, np.load(folder / "7.npz") as last:
        np.testing.assert_array_equal(stored[support.STATE], last[support.STATE])


def test_verifying_on_calibration_data_is_flagged(checkpoint):
    bundle = make_bundle(checkpoint, precision="int8", calibration=checkpoint / "cases", cases=checkpoint / "cases")
    assert all(case.used_for_calibration for case in load(bundle).self_test().cases)


def test_a_calibration_case_for_another_robot_is_named(checkpoint):
    shutil.copy(LEROBOT / "aloha/cases/0.npz", checkpoint / "cases/other.npz")
    with pytest.raises(CaseError, match=r"other\.npz: the observation lacks"):
        make_bundle(checkpoint, precision="int8", calibration=checkpoint / "cases")


@pytest.mark.heavy
def test_a_bundle_over_its_tolerance_is_not_written(checkpoint, tmp_path):
    strict = {"action_max_sigma": 1, "action_rms_sigma": 1, "latent_drift": 1e-4}
    with pytest.raises(CheckpointError, match=r"not accurate enough.*latent drift"):
        convert(str(checkpoint), tmp_path / "bundle", ConvertOptions("int8", tolerance=strict))
    assert list(tmp_path.iterdir()) == [checkpoint]


PRINT_SAMPLES = """
import pathlib, sys, numpy as np
from taktd.engines.bundle.manifest import Stage
from taktd.engines.quantize.calibration import calibrate

def run(sessions):
    for x in np.random.default_rng(0).standard_normal((40, 1, 8, 4), np.float32):
        sessions[0].graph.run({"x": x})

seen = calibrate([Stage(name="chain", role="step", file="chain.onnx")], pathlib.Path(sys.argv[1]), run)["chain"]
print([product.samples.tolist() for product in seen.products.values()])
"""


def test_calibration_keeps_the_same_tokens_in_every_process(tmp_path):
    graph = Graph.new("chain")
    x = graph.input("x", [1, 8, 4])
    for _ in range(6):
        x = layers.affine(graph, x, np.eye(4, dtype=np.float32))
    graph.output("y", x, [1, 8, 4])
    graph.save(tmp_path / "chain.onnx")
    command = [sys.executable, "-c", PRINT_SAMPLES, tmp_path]
    printed = {subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": seed}) for seed in "123"}
    assert len(printed) == 1


@pytest.mark.parametrize(
    ("width", "may_repeat", "pictures_seen"), [(3200, ["vision"], 4), (3200, [], 5), (32, ["vision"], 5)]
)
def test_only_a_large_encoder_stops_calibrating_after_4096_tokens(tmp_path, width, may_repeat, pictures_seen):
    graph, shape = Graph.new("vision"), [1, 1024, width]
    graph.output("y", layers.affine(graph, graph.input("x", shape), np.eye(width, dtype=np.float32)), shape)
    graph.save(tmp_path / "vision.onnx")

    def run(sessions):
        for level in range(1, 6):
            sessions[0].graph.run({"x": np.full(shape, level, np.float32)})

    seen = calibrate([Stage(name="vision", role="vision", file="vision.onnx")], tmp_path, run, may_repeat)["vision"]
    (product,) = seen.products.values()
    assert (seen.runs, product.peak.max()) == (5, pictures_seen)
