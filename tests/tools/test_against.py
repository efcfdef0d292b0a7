"""`--against` with the real LeRobot, in the environment of `make test-export`."""

import json

import numpy as np
import pytest

from support import DATA, assert_refused, copy_checkpoint, edited_tensors, read_policy_case, taktd
from support.family import copy_family

DATASET = DATA / "datasets/v3"


def convert(source, bundle, *arguments):
    return taktd("convert", source, bundle, "--for", "cpu", "--no-timing", *arguments, timeout=110)


def verified(bundle, *arguments):
    return json.loads(taktd("verify", bundle, "--json", *arguments, timeout=110).stdout)


@pytest.mark.parametrize("name", ["default", "diffusion_ddpm_sample"])
def test_lerobot_gives_the_answers_and_the_bundle_stores_them(tmp_path, name):
    source = (copy_checkpoint if name == "default" else copy_family)(name, tmp_path / "checkpoint")
    result = convert(source, tmp_path / "bundle", "--against", source, "--cases", source / "cases")
    assert "Compared with LeRobot 0.6.1 on" in result.stdout and "only with itself" not in result.stdout, result.stderr
    stored, recorded = (read_policy_case(folder / "cases/0.npz") for folder in (tmp_path / "bundle", source))
    for key in ("action", "value_cache"):
        np.testing.assert_allclose(stored.answers[key], recorded.answers[key], atol=1e-3)
    assert verified(tmp_path / "bundle")["answers_from"] == ["lerobot"]


def test_a_quantized_bundle_is_held_to_lerobot_on_a_dataset_under_the_robots_own_names(tmp_path):
    source, small = copy_family("act", tmp_path / "checkpoint"), tmp_path / "small"
    wide = ["--tolerance", "action_max_sigma=1", "--tolerance", "action_rms_sigma=0.2"]
    result = convert(source, small, "--precision=int8", "--rename", "front=top", "--against", source, *wide)
    assert "Compared with LeRobot" in result.stdout, result.stderr
    found = verified(small, "--cases", DATASET, "--against", source)
    assert (found["answers_from"], found["lerobot_version"], found["not_compared"]) == (["lerobot"], "0.6.1", None)
    assert found["action_rms_sigma"] > 1e-4 and found["recorded_actions"].keys() == {"episodes", "float32", "this"}


def test_another_checkpoint_is_found_out(tmp_path):
    source, other = (copy_family("act", tmp_path / name) for name in ("checkpoint", "other"))
    with edited_tensors(other / "model.safetensors") as tensors:
        tensors["model.action_head.bias"] += 0.01
    assert_refused(convert(source, tmp_path / "bundle", "--against", other), "does not give the answers of LeRobot")
    assert not (tmp_path / "bundle").exists()
    assert_refused(convert(source, tmp_path / "bundle", "--against", DATASET), "LeRobot could not run")
