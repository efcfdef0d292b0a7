"""Which layers `convert` leaves in float: the fragile ones, and those that are faster so."""

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import edited_tensors, load, statistics_of
from taktd.engines.convert import lowering
from taktd.engines.convert.options import ConvertOptions
from taktd.engines.convert.pipeline import convert
from taktd.engines.graph.builder import Graph
from taktd.engines.kinds.policy.accuracy import DEFAULT_LIMITS
from taktd.engines.quantize.plan import MOST_SPLITS, QuantizableLayer, find_plan


def planned(variances):
    """For layers of equal cost whose errors add as independent noise: the indices kept, and the trials taken."""
    layers, trials = [QuantizableLayer("stage", str(index), 1, 1) for index in range(len(variances))], []
    table = np.array(variances, float).reshape(len(layers), -1)

    def errors_of(some):
        return np.sqrt(table[[int(layer.name) for layer in some]].sum(axis=0))

    def errors_with_only(some):
        trials.append(some)
        return errors_of(some)

    kept = find_plan(layers, errors_of(layers), errors_with_only, lambda kept: errors_of({*layers} - {*kept}))
    return {int(layer.name) for layer in kept}, len(trials)


@given(st.integers(4, 500), st.data())
def test_one_fragile_layer_is_found_among_many_in_few_trials(count, data):
    fragile = data.draw(st.integers(0, count - 1))
    kept, trials = planned([5 if index == fragile else 0.8 / count for index in range(count)])
    assert kept == {fragile}
    assert trials <= 2 * MOST_SPLITS


def test_no_more_is_kept_than_the_budget_needs():
    assert planned([0.01] * 5 + [3, 0.6, 2] + [0.01] * 8)[0] == {5, 7}


def test_each_figure_has_its_own_fragile_layer():
    assert planned([[0.01, 0.01]] * 9 + [[50, 0], [0.01, 0.01], [0, 2]])[0] == {9, 11}


def test_where_every_layer_errs_alike_none_is_kept():
    assert planned([0.25] * 32)[0] == set()


@given(st.lists(st.floats(0, 10), min_size=1, max_size=60))
def test_never_more_than_half_is_kept(variances):
    assert len(planned(variances)[0]) <= len(variances) / 2


def add_fragile_layer(checkpoint):
    """Two copies of each hidden unit whose large weights cancel: exact in float, and ruinous once rounded."""
    layer = "model.vlm_with_expert.vlm.model.vision_model.encoder.layers.1.mlp"
    with edited_tensors(checkpoint / "model.safetensors") as tensors:
        for name in ("fc1.weight", "fc1.bias"):
            tensors[f"{layer}.{name}"][24:] = tensors[f"{layer}.{name}"][:24]
        weight = tensors[f"{layer}.fc2.weight"].astype(np.float32)
        large = 200 * weight.std() * np.random.default_rng(0).standard_normal((24, 24), np.float32)
        tensors[f"{layer}.fc2.weight"] = weight + np.concatenate([large, -large], axis=1)


@pytest.mark.parametrize(
    ("precision", "target"), [("int8", "cpu"), pytest.param("fp8", "gpu", marks=pytest.mark.heavy)]
)
def test_convert_keeps_a_fragile_layer_in_float_and_says_so(checkpoint, tmp_path, precision, target):
    def converted(name, drift):
        limits = {"action_max_sigma": 99, "action_rms_sigma": 99, "latent_drift": drift}
        options = ConvertOptions(precision, tolerance=limits, only_for=target, times_kernels=False)
        return convert(str(checkpoint), tmp_path / name, options)

    add_fragile_layer(checkpoint)
    _, unplanned = converted("all", 99)
    bundle, report = converted("planned", DEFAULT_LIMITS[precision]["latent_drift"])
    variant = bundle.manifest.variants[0]
    assert unplanned.figures["latent_drift"] > variant.tolerance["latent_drift"] > report.figures["latent_drift"]
    (note,) = [note for note in bundle.manifest.notes if "stay in float" in note]
    assert 1 <= int(re.search(r"(\d+) of 38 layers .*in vision", note)[1]) <= 8
    assert variant.share_by_precision[precision] > 0.5
    assert not any(case.used_for_calibration for case in report.cases)


def test_a_race_is_lost_by_the_graph_that_does_a_hundred_times_the_work(tmp_path):
    for name, products in (("light", 1), ("heavy", 100)):
        graph = Graph.new(name)
        x = graph.input("x", [64, 64])
        for _ in range(products):
            x = graph.op("Softmax", graph.op("MatMul", x, x))
        graph.output("y", x, [64, 64])
        graph.save(tmp_path / f"{name}.onnx")
    assert lowering.is_clearly_slower(tmp_path / "heavy.onnx", tmp_path / "light.onnx", 2)
    assert not lowering.is_clearly_slower(tmp_path / "light.onnx", tmp_path / "heavy.onnx", 2)


def test_a_tiny_product_is_slower_in_integers():
    """One call does it in float, and rounding its input alone takes a dozen."""
    x = np.ones((1, 4), np.float32)
    assert lowering.is_slower_in_integers(np.ones((4, 4), np.float32), statistics_of(x), 1, 2)


@pytest.mark.parametrize("slower", [False, True])
def test_slow_kernels_go_back_to_float_only_as_far_as_memory_allows(
    checkpoint, tmp_path, monkeypatch, int8_bundle, slower
):
    monkeypatch.setattr("taktd.engines.convert.variants.best_library", lambda: None)
    monkeypatch.setattr(lowering, "is_slower_in_integers", lambda *_: slower)  # A CPU with other kernels than this one.
    bundle, _ = convert(str(checkpoint), tmp_path / "bundle", ConvertOptions("int8", only_for="cpu"))
    assert any("measured faster" in note for note in bundle.manifest.notes) == slower
    timed, untimed = (load(folder).variant for folder in (bundle.folder, int8_bundle))
    assert (timed.share_by_precision["int8"] < untimed.share_by_precision["int8"]) == slower
    assert sum(stage.weight_bytes for stage in timed.stages) <= 1.1 * sum(
        stage.weight_bytes for stage in untimed.stages
    )
