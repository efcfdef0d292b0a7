"""Verification's arithmetic, and the faults that it must catch."""

import shutil

import numpy as np
import onnx_ir as ir
import pytest

import support
from support import LEROBOT, edited_json, edited_tensors, lerobot_case, load, make_bundle
from taktd.engines.backends.base import select_backend
from taktd.engines.errors import BundleError, CaseError, CheckpointError
from taktd.engines.graph.builder import Graph
from taktd.engines.verify.cases import case_files
from taktd.engines.verify.run import verify_bundle

SIGMA = support.training_statistic("default", "action.std")


def write_cases(folder, **changes):
    observation, answers = lerobot_case()
    folder.mkdir(exist_ok=True)
    arrays = {key: value for key, value in (observation | answers | changes).items() if value is not None}
    np.savez(folder / "0.npz", **arrays)
    return folder


def rewrite_output(bundle, stage, name, change):
    path = bundle / f"fp32/{stage}.onnx"
    graph = Graph.load(path)
    last = next(value for value in graph.ir.outputs if value.name == name).producer()
    last.replace_input_with(0, change(graph, last.inputs[0]))
    graph.ir.sort()
    graph.save_without_weights(path)
    support.rehash(bundle)


def test_a_planted_error_is_reported_for_its_joint_in_units_and_sigma(fp32_bundle, tmp_path):
    answers = lerobot_case()[1]
    answers["action"][4, 2] += 3
    cases = write_cases(tmp_path, action=answers["action"], value_cache=answers["value_cache"] / 1.25)
    report = verify_bundle(fp32_bundle, select_backend(), cases).report

    assert not report.passed
    assert len(report.failures) == 3
    assert report.figures["action_max_sigma"] == pytest.approx(3 / SIGMA[2], rel=1e-3)
    assert report.figures["action_rms_sigma"] == pytest.approx(3 / SIGMA[2] / np.sqrt(60), rel=1e-3)
    assert report.figures["latent_drift"] == pytest.approx(0.25, rel=1e-3)
    assert [joint.max_error for joint in report.details["joints"]] == pytest.approx([0, 0, 3, 0, 0, 0], abs=1e-3)
    assert report.details["joints"][2].rms_error == pytest.approx(3 / np.sqrt(10), rel=1e-3)
    assert [joint.sigma for joint in report.details["joints"]] == pytest.approx(SIGMA)


def test_f5_an_output_that_points_the_right_way_but_is_too_large_fails(int8_bundle, tmp_path):
    """Even against INT8's wider limits."""
    bundle = shutil.copytree(int8_bundle, tmp_path / "bundle")
    with edited_json(bundle / "manifest.json") as manifest:
        scaling = manifest["policy"]["action"]["scaling"]
        scaling |= {key: [1.2 * value for value in scaling[key]] for key in ("offset", "scale")}
    with pytest.raises(BundleError, match=r"fails verification.*RMS action error.*'joint \d', off by .* robot units"):
        load(bundle).self_test()


def test_f5_an_overflow_in_half_precision_fails(bundle):
    def through_half_precision(graph, x):
        large = graph.op("Cast", graph.op("Mul", x, np.array(1e5, np.float32)), to=ir.DataType.FLOAT16)
        # Unsqueeze keeps ONNX Runtime from removing the pair of casts.
        restored = graph.op("Cast", graph.op("Unsqueeze", large, np.array([0])), to=ir.DataType.FLOAT)
        return graph.op("Div", graph.op("Squeeze", restored, np.array([0])), np.array(1e5, np.float32))

    rewrite_output(bundle, "step", "velocity", through_half_precision)
    with pytest.raises(BundleError, match=r"fails verification.*NaN or infinite"):
        load(bundle).self_test()


def test_a_ruined_encoder_fails_even_if_the_actions_do_not_show_it(checkpoint):
    with edited_tensors(checkpoint / "model.safetensors") as tensors:
        tensors["model.action_out_proj.weight"].fill(0)
    bundle = make_bundle(checkpoint).folder
    rewrite_output(bundle, "vision", "image_tokens", lambda graph, x: graph.op("Neg", x))
    report = verify_bundle(bundle, select_backend()).report
    assert report.figures["action_max_sigma"] == 0
    assert [failure.split(" is ")[0] for failure in report.failures] == ["the latent drift"]


def test_the_bundle_says_whose_answers_it_stores(fp32_bundle, int8_bundle):
    assert verify_bundle(fp32_bundle, select_backend()).answers_from == ["lerobot"]
    assert verify_bundle(int8_bundle, select_backend()).answers_from == ["float32_graph"]


def test_conversion_refuses_answers_from_another_checkpoint(checkpoint):
    with pytest.raises(CheckpointError, match="does not give the answers in --cases"):
        make_bundle(checkpoint, cases=LEROBOT / "min_max/cases")


def test_a_reference_bundle_answers_cases_that_have_none(fp32_bundle, int8_bundle, tmp_path):
    expected = verify_bundle(int8_bundle, select_backend(), write_cases(tmp_path / "answered")).report
    bare = write_cases(tmp_path / "bare", action=None, value_cache=None)
    with pytest.raises(CaseError, match="--reference"):
        verify_bundle(int8_bundle, select_backend(), bare)
    with pytest.raises(BundleError, match="expected an fp32 bundle"):
        verify_bundle(int8_bundle, select_backend(), bare, int8_bundle)
    result = verify_bundle(int8_bundle, select_backend(), bare, fp32_bundle)
    assert result.answers_from == ["reference"]
    assert result.report.figures["action_rms_sigma"] == pytest.approx(expected.figures["action_rms_sigma"], rel=1e-3)
    assert result.report.figures["latent_drift"] == pytest.approx(expected.figures["latent_drift"], rel=1e-3)


def test_drift_is_unknown_and_not_zero_without_latents(fp32_bundle, tmp_path):
    report = verify_bundle(fp32_bundle, select_backend(), write_cases(tmp_path, value_cache=None)).report
    assert report.passed
    assert "latent_drift" not in report.figures


def test_a_case_in_other_dtypes_gives_the_same_result(fp32_bundle, tmp_path):
    observation, answers = lerobot_case()
    changes = {"task": observation["task"].encode(), "noise": answers["noise"].astype(">f8")}
    changes[support.TOP] = np.asfortranarray(observation[support.TOP])
    assert verify_bundle(fp32_bundle, select_backend(), write_cases(tmp_path, **changes)).report.passed


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"action": np.zeros((10, 7))}, r"'action' has shape \(10, 7\)"),
        ({"action": np.full((10, 6), np.nan)}, "finite"),
        ({"value_cache": np.zeros((4, 3, 16))}, "another checkpoint"),
        ({"noise": None}, "holds no 'noise'"),
        ({support.STATE: np.zeros(2)}, "expected numbers of shape"),
    ],
)
def test_an_unusable_case_is_named(fp32_bundle, tmp_path, changes, message):
    with pytest.raises(CaseError, match=rf"0\.npz.*{message}"):
        verify_bundle(fp32_bundle, select_backend(), write_cases(tmp_path, **changes))


def test_f21_a_pickle_in_a_case_is_never_loaded(fp32_bundle, tmp_path):
    marker = tmp_path / "unpickled"

    class Marks:
        def __reduce__(self):
            return marker.touch, ()

    with pytest.raises(CaseError, match=r"0\.npz"):
        verify_bundle(fp32_bundle, select_backend(), write_cases(tmp_path, task=np.array(Marks(), object)))
    assert not marker.exists()


def test_case_files_are_in_natural_order_without_hidden_ones(tmp_path):
    with pytest.raises(CaseError, match=r"no \.npz"):
        case_files(tmp_path)
    for name in ("10.npz", "2.NPZ", "._2.npz", "notes.txt"):
        (tmp_path / name).touch()
    assert [path.name for path in case_files(tmp_path)] == ["2.NPZ", "10.npz"]


def test_cases_without_latents_still_get_their_drift_checked(checkpoint, fp32_bundle, tmp_path):
    observation, answers = lerobot_case()
    (cases := tmp_path / "cases").mkdir()
    for index in range(4):
        np.savez(cases / f"{index}.npz", **observation, noise=answers["noise"], action=answers["action"])
    bundle = make_bundle(checkpoint, precision="int8", cases=cases)
    assert any("3 of the 4 cases" in note for note in bundle.manifest.notes)
    drift = load(bundle).self_test().figures["latent_drift"]
    assert drift > 0
    assert verify_bundle(bundle.folder, select_backend(), cases, fp32_bundle).report.figures[
        "latent_drift"
    ] == pytest.approx(drift)
