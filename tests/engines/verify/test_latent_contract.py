"""An encoder is judged by its latents and by the policy that reads them, never by its reconstruction."""

import json
from contextlib import closing

import numpy as np
import pytest

from support import STATE, TOP, assert_refused, edited_json, taktd
from support.gpu import GPU_BACKENDS
from support.model import FRAME, HEAD_MANIFEST, converted, engine, rotation, run, toy_latent, toy_pair, toy_world
from taktd.engines.backends.base import select_backend
from taktd.engines.backends.cpu import CpuBackend
from taktd.engines.errors import BundleError, CaseError, CheckpointError
from taktd.engines.kinds.registry import open_bundle
from taktd.engines.verify.loaded import load_bundle
from taktd.engines.verify.run import verify_bundle
from taktd.robots import Client
from taktd.runtime.launch import launch_daemon

OBSERVATION = {TOP: FRAME, STATE: np.float32([10, 20])}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return toy_pair(tmp_path_factory.mktemp("pair"))


@pytest.mark.parametrize("name", ["cpu", *GPU_BACKENDS])
def test_a_policy_acts_on_the_latents_of_the_encoder_that_it_names(gpu, pair, name):
    world, head = map(open_bundle, pair)
    with closing(select_backend(name)) as backend:
        loaded = load_bundle(head, backend, others=[head, world])
        assert loaded.self_test().passed
        np.testing.assert_allclose(
            loaded.model.predict(OBSERVATION).actions[0], toy_latent()[:2] + OBSERVATION[STATE], atol=1e-5
        )


def test_a_pair_whose_latents_moved_while_its_reconstruction_did_not_is_refused(pair, tmp_path):
    manifest = toy_world(tmp_path, rotation(1))
    with pytest.raises(CheckpointError, match=r"latent_drift is 1\.\d+.*Its frames are right") as refusal:
        converted(manifest, tmp_path / "bundle", reference=pair[0])
    assert "frame_error" not in str(refusal.value)

    alone = converted(manifest, tmp_path / "bundle")
    assert (run(engine(alone), "decoding", run(engine(alone), "encoding", OBSERVATION)) == FRAME).all()
    result = taktd("verify", alone, "--reference", pair[0], "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["passed"]) == (1, False)
    assert report["frame_error"] < 1e-5 and report["latent_drift"] > 1
    assert_refused(taktd("serve", pair[1], alone), "reads the latents of the world model 'world'", "other latents")
    assert_refused(taktd("serve", pair[1]), "none was given")


def test_reconstruction_alone_is_no_verification(pair, tmp_path):
    np.savez(tmp_path / "0.npz", **OBSERVATION, pixels=np.float32(FRAME))
    with pytest.raises(CaseError, match="holds no 'latents'"):
        verify_bundle(pair[0], CpuBackend(), tmp_path)


def test_an_encoder_that_only_claims_the_space_fails_the_policys_own_cases(pair, tmp_path):
    impostor = converted(toy_world(tmp_path, rotation(1)), tmp_path / "bundle")
    with edited_json(impostor / "manifest.json") as manifest:
        manifest["world"]["latent"]["space"] = open_bundle(pair[0]).manifest.spec.latent.space
    with pytest.raises(BundleError, match=r"with the encoder of .*action error"):
        load_bundle(open_bundle(pair[1]), CpuBackend(), others=[open_bundle(impostor)]).self_test()


def test_a_drift_within_its_limit_is_still_refused_if_it_changes_the_policys_actions(pair, tmp_path):
    world, touchy = toy_pair(tmp_path, gain=100)
    small = converted(world, tmp_path / "small", "int8", policies=(pair[1],))
    assert verify_bundle(small, CpuBackend()).report.passed
    with pytest.raises(CheckpointError, match="would change a policy's actions"):
        converted(world, tmp_path / "refused", "int8", policies=(touchy,))
    assert not (tmp_path / "refused").exists()
    result = taktd("verify", small, "--policy", touchy, "--json")
    assert result.returncode == 1 and json.loads(result.stdout)["action_rms_sigma"] > 0.04
    assert taktd("verify", touchy, "--encoder", small).returncode == 1
    assert taktd("verify", touchy, "--encoder", world).returncode == 0
    assert_refused(taktd("serve", touchy, small, "--bind=tcp://127.0.0.1:0"), "a more accurate encoder")


def test_a_change_of_encoder_is_a_change_of_the_policy(pair, tmp_path):
    fingerprints = set()
    for world in (pair[0], converted(pair[0], tmp_path / "half", "fp16")):
        with launch_daemon([str(pair[1]), str(world)]) as daemon, Client(daemon.endpoint) as client:
            chunk, warnings = client.predict(OBSERVATION), client.health()["warnings"]
        np.testing.assert_allclose(chunk.actions[0], toy_latent()[:2] + OBSERVATION[STATE], atol=0.01)
        fingerprints.add(chunk.fingerprint)
    assert len(fingerprints) == 2
    assert any("head's encoder is emulated" in warning for warning in warnings)


@pytest.mark.parametrize(
    ("old", "new", "phrase"),
    [("../world", "../float", "manifest.json"), ("shape = [1, 48]", "shape = [1, 47]", "has the shape")],
)
def test_a_manifest_with_the_wrong_encoder_is_refused(tmp_path, old, new, phrase):
    with pytest.raises((BundleError, CheckpointError), match=phrase):
        toy_pair(tmp_path, manifest=HEAD_MANIFEST.replace(old, new))
