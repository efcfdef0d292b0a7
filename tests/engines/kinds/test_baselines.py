"""`verify` holds an error against camera noise and another observation, and notices a policy that does not look."""

import json

import numpy as np
import pytest

from support import (
    LEROBOT,
    TOP,
    WRIST,
    edited_tensors,
    lerobot_case,
    load,
    make_bundle,
    taktd,
    training_statistic,
)
from taktd.engines.builtin import SIM_POLICY


def verified(*arguments):
    return json.loads(taktd("verify", *arguments, "--json").stdout)


def rms_sigma(differences):
    return np.sqrt(np.mean(np.square(np.array(differences) / training_statistic("default", "action.std"))))


def test_the_yardsticks_are_what_those_changes_do_to_the_float32_policy(fp32_bundle):
    policy, rng, cases = load(fp32_bundle).model, np.random.default_rng(7), [lerobot_case(index=n) for n in (0, 1)]
    moved = {"camera_noise": [], "other_frames": [], "other_observation": []}
    for (own, answers), (other, _) in zip(cases, cases[::-1], strict=True):
        changes = [
            ("other_frames", {name: other[name] for name in (TOP, WRIST)}),
            ("other_observation", other | {"task": own["task"]}),
        ]
        for _ in range(8):
            noisy = {
                name: (own[name] + rng.normal(0, 2, own[name].shape)).round().clip(0, 255) for name in (TOP, WRIST)
            }
            changes.append(("camera_noise", {name: frame.astype(np.uint8) for name, frame in noisy.items()}))
        for what, change in changes:
            moved[what].append(policy.predict(own | change, answers["noise"]).actions - answers["action"])
    found = {what: figures["action_rms_sigma"] for what, figures in verified(fp32_bundle)["yardsticks"].items()}
    for what in ("other_frames", "other_observation"):
        assert found[what] == pytest.approx(rms_sigma(moved[what]), rel=1e-3)
    assert 0.4 < found["camera_noise"] / rms_sigma(moved["camera_noise"]) < 2.5  # One draw of the noise.


def test_a_quantized_bundle_shows_float32s_yardsticks(int8_bundle, fp32_bundle):
    cases = ["--cases", LEROBOT / "default/cases"]
    with_reference = verified(int8_bundle, *cases, "--reference", fp32_bundle)["yardsticks"]
    assert with_reference == verified(fp32_bundle, *cases)["yardsticks"]
    assert all(figures["latent_drift"] > 0 for figures in with_reference.values())
    text = taktd("verify", int8_bundle).stdout
    assert "camera noise of 2 grey levels" in text and "another observation" in text


def test_a_policy_that_ignores_its_cameras_is_warned_of_and_one_that_looks_is_not(checkpoint):
    with edited_tensors(checkpoint / "model.safetensors") as tensors:
        tensors["model.vlm_with_expert.vlm.model.connector.modality_projection.proj.weight"][:] = 0
    blind = taktd("verify", make_bundle(checkpoint).folder)
    assert blind.returncode == 0 and "barely reacts to its cameras" in blind.stdout
    trained = verified(SIM_POLICY["fp32"])
    assert trained["warnings"] == []
    assert trained["yardsticks"]["other_frames"]["action_rms_sigma"] > 0.1


def test_an_older_quantized_bundle_says_how_to_get_them():
    assert "give a float32 bundle with --reference" in taktd("verify", SIM_POLICY["int8"]).stdout
