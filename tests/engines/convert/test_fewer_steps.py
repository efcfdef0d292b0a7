"""`--solver-steps`: the same actions as a checkpoint that was set to that count, and the cost in plain sight."""

import json

import numpy as np
import pytest

from support import (
    assert_refused,
    copy_checkpoint,
    edited_json,
    lerobot_case,
    load,
    make_bundle,
    taktd,
    training_statistic,
)
from support.family import copy_family
from taktd.engines.backends.cpu import EmulatingBackend
from taktd.engines.builtin import SIM_POLICY
from taktd.engines.convert.options import ConvertOptions
from taktd.engines.convert.pipeline import convert
from taktd.engines.errors import CheckpointError
from taktd.engines.verify.loaded import load_bundle


def test_two_steps_give_the_actions_of_a_config_with_two_and_verify_shows_the_cost(checkpoint, tmp_path):
    folder = tmp_path / "quick"
    written = taktd("convert", checkpoint, folder, "--solver-steps=2", "--cases", checkpoint / "cases")
    assert "Taking 2 of 10 solver steps" in written.stdout
    with edited_json(copy_checkpoint("default", tmp_path / "edited") / "config.json") as config:
        config["num_steps"] = 2
    configured, quick = load(make_bundle(tmp_path / "edited")).model, load(folder)
    emulated, errors = load_bundle(quick.bundle, EmulatingBackend()), []
    for observation, answers in (lerobot_case(index=index) for index in range(2)):
        expected = configured.predict(observation, answers["noise"]).actions
        for loaded in (quick, emulated):
            np.testing.assert_allclose(loaded.model.predict(observation, answers["noise"]).actions, expected, atol=1e-3)
        errors.append((expected - answers["action"]) / training_statistic("default", "action.std"))
    report = json.loads(taktd("verify", folder, "--json").stdout)
    assert report["passed"] and report["action_max_sigma"] < 1e-3
    assert report["fewer_steps"]["action_rms_sigma"] == pytest.approx(np.sqrt(np.mean(np.square(errors))), rel=1e-3)
    against_all = taktd("verify", folder, "--cases", checkpoint / "cases")
    assert against_all.returncode == 1 and "the error includes the cost" in against_all.stdout


def test_a_bundle_for_a_gpu_alone_keeps_the_weights_that_it_shared_and_its_cost_survives_quantizing(tmp_path):
    quick, exact = convert(str(SIM_POLICY["fp32"]), tmp_path / "quick", ConvertOptions(only_for="gpu", solver_steps=5))
    assert load_bundle(quick, EmulatingBackend()).self_test().passed
    _, halved = convert(str(quick.folder), tmp_path / "half", ConvertOptions("fp16"))
    assert halved.details["fewer_steps"].action_rms_sigma == pytest.approx(
        exact.details["fewer_steps"].action_rms_sigma, rel=0.1
    )
    with pytest.raises(CheckpointError, match="fewer steps already"):
        convert(str(quick.folder), tmp_path / "again", ConvertOptions(only_for="gpu", solver_steps=1))


def test_other_counts_and_diffusion_are_refused_with_the_way_out(checkpoint, tmp_path):
    for count in (3, 20):
        assert_refused(taktd("convert", checkpoint, tmp_path / "no", "--solver-steps", count), "(1, 2, 5, 10)")
    diffusion = copy_family("diffusion", tmp_path / "diffusion")
    assert_refused(taktd("convert", diffusion, tmp_path / "no", "--solver-steps=1"), "num_inference_steps")
    assert not (tmp_path / "no").exists()
