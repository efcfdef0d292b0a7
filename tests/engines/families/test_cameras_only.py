"""c6: an ACT that reads no state, from its checkpoint to a Controller."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

from doubles.arm import Arm
from support import STATE, TOP, edited_json, make_bundle, taktd, wait_until
from support.family import JOINTS, copy_family, statistic
from support.gpu import loaded_on
from support.releases import copy_release, error_sigma, release_cases
from taktd.engines.errors import CheckpointError
from taktd.engines.kinds.registry import describe, open_bundle
from taktd.robots import Client, Controller, TaktdError
from taktd.robots.lerobot import Wiring
from taktd.runtime.cli import app
from taktd.runtime.config.settings import ListenerSettings
from taktd.runtime.launch import launch_daemon
from taktd.runtime.protocols.adapters.names import ClientObservation, NameMapping

RECORD = "0.6.1", "act_without_state"
(CASE, ACTIONS), _ = release_cases(*RECORD)
FRAMES = {name: value for name, value in CASE.inputs.items() if name != STATE}
NAMES = [f"{joint}.pos" for joint in JOINTS]


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    checkpoint = copy_release(*RECORD, tmp_path_factory.mktemp("cameras") / "checkpoint")
    return make_bundle(checkpoint, only_for=None, joints=NAMES, fps=30, action_space="absolute").folder


@pytest.fixture(scope="module")
def client(bundle):
    with (
        launch_daemon([str(bundle), f"--record={bundle.parent}/ring"]) as daemon,
        Client(daemon.endpoint, 60) as opened,
    ):
        yield opened


def test_it_is_described_and_answers_without_a_state_and_is_recorded(bundle, client):
    assert [entry["type"] for entry in describe(open_bundle(bundle))["inputs"]] == ["image", "image"]
    chunk = client.predict(FRAMES)
    np.testing.assert_allclose(chunk.actions, ACTIONS, atol=1e-3)
    assert not chunk.warnings
    assert "does not read" in client.predict(CASE.inputs).warnings[0]
    wait_until(lambda: client.health()["recorder"]["recorded"] >= 2)
    for command in (["replay", bundle.parent / "ring", bundle], ["verify", bundle], ["inspect", bundle]):
        result = taktd(*command, "--json")
        assert (result.returncode, bool(json.loads(result.stdout or "{}"))) == (0, True), result.stderr


def test_a_controller_follows_it_from_a_given_pose_and_asks_for_one_otherwise(client):
    pose = start = statistic("act", "action.mean").astype(float)
    with Controller(client, 30) as controller:
        with pytest.raises(TaktdError, match=r"reads no state .* Pass pose="):
            controller.step(FRAMES)
        for _ in controller.ticks(20):
            command = controller.step({name: frame.copy() for name, frame in FRAMES.items()}, pose=pose)
            pose = command.action
            if not command.holding:
                break
    assert not command.holding
    assert (np.sign(pose - start) == np.sign(ACTIONS[0] - start)).all()


def test_other_clients_and_lerobots_robots_need_send_no_state(bundle):
    description = describe(open_bundle(bundle))
    names = NameMapping(ListenerSettings(protocol="openpi", bind="ws://127.0.0.1:8000"), description)
    assert names.observation(ClientObservation(FRAMES, {"state": np.zeros(6)})).keys() == FRAMES.keys()

    class Arm:
        action_features = dict.fromkeys(NAMES, float)
        observation_features = dict.fromkeys(NAMES[::-1], float) | {"top": (48, 64, 3), "wrist": (48, 64, 3)}

    wiring, reading = Wiring(Arm(), description, None), dict(zip(NAMES, range(6), strict=True)) | {"top": FRAMES[TOP]}
    assert wiring.observation(reading).keys() == FRAMES.keys()
    assert wiring.pose_beside_state(wiring.measured(reading)) == list(range(6))


def test_a_gpu_gives_the_same(bundle, gpu):
    with loaded_on("tensorrt", bundle) as loaded:
        assert error_sigma(loaded.model, *RECORD) < 1e-3


@pytest.mark.parametrize(
    ("name", "phrase"), [("act", "pos_embed"), ("diffusion", "needs a feature 'observation.state'")]
)
def test_a_state_that_the_network_reads_cannot_be_left_out(tmp_path, name, phrase):
    with edited_json((checkpoint := copy_family(name, tmp_path / name)) / "config.json") as config:
        del config["input_features"][STATE]
    with pytest.raises(CheckpointError, match=phrase):
        make_bundle(checkpoint)


def test_taktd_run_gives_the_pose_itself(client, monkeypatch):
    start = statistic("act", "action.mean").astype(float)

    class SixJoints(Arm):
        def __init__(self):
            super().__init__()
            self.action_features, self.pose = dict.fromkeys(NAMES, float), dict(zip(NAMES, start, strict=True))
            self.observation_features = self.action_features | {"top": (48, 64, 3), "wrist": (48, 64, 3)}

        def get_observation(self):
            return self.pose | {name.rpartition(".")[2]: frame ^ (len(self.sent) % 2) for name, frame in FRAMES.items()}

        def send_action(self, action):
            self.sent.append(action)
            self.pose = dict(action)
            return action

    arm = SixJoints()
    monkeypatch.setattr("taktd.runtime.cli.run.make_robot", lambda _: arm)
    result = CliRunner().invoke(app, ["run", "--robot.type=double", f"--endpoint={client.endpoint}", "--seconds=1.5"])
    assert result.exit_code == 0, result.output
    sent = np.array([[action[name] for name in NAMES] for action in arm.sent])
    np.testing.assert_allclose(sent[0], start)
    assert np.abs(sent - start).max() > 1
