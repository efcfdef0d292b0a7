"""`lerobot-rollout` through the plugin, with a real daemon and an arm whose joints are in another order."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

# This also silences what LeRobot's dependencies warn of as they are imported.
pytest.importorskip("lerobot_policy_taktd.modeling_taktd")

import pyarrow.parquet
from lerobot.scripts import lerobot_rollout

from support import copy_checkpoint, make_bundle
from support.family import make_family_bundle
from taktd.robots import RequestError
from taktd.runtime.launch import launch_daemon
from tools.references.echo_policy import echo_policy

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory):
    """Each row of `echo` is the state plus 1."""
    folder = tmp_path_factory.mktemp("rollout")
    bundles = [
        echo_policy(folder / "echo", 1),
        make_family_bundle(folder, "diffusion_ddim").rename(folder / "history"),
        make_bundle(copy_checkpoint("default", folder / "smolvla")).folder.rename(folder / "text"),
    ]
    with launch_daemon([*map(str, bundles), "--threads=1"]) as daemon:
        yield daemon.endpoint


@pytest.fixture
def flags(endpoint, tmp_path):
    return [
        *("--policy.type=taktd", f"--policy.endpoint={endpoint}", "--policy.model=echo"),
        *("--robot.discover_packages_path=lerobot_robot_logged", "--robot.type=logged_arm"),
        *(f"--robot.log={tmp_path}/arm.jsonl", f"--robot.calibration_dir={tmp_path}"),
        *("--fps=50", "--duration=60", "--play_sounds=false", "--return_to_initial_position=false"),
    ]


@pytest.fixture
def commanded(flags, tmp_path):
    """Runs the command, and gives pan and lift for each tick."""

    def run(*more):
        path = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
        command = [Path(sys.executable).with_name("lerobot-rollout"), *flags, *more]
        environment = os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1"}
        result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=environment, timeout=110)
        assert result.returncode == 0, result.stderr[-3000:]
        sent = map(json.loads, (tmp_path / "arm.jsonl").read_text().splitlines())
        return np.array([[action["pan.pos"], action["lift.pos"]] for action in sent])

    return run


@pytest.fixture
def in_process(flags, monkeypatch):
    """The same command without its seconds of imports, and without its handlers of signals."""

    def run(*more):
        monkeypatch.syspath_prepend(HERE)
        monkeypatch.setattr(sys, "argv", ["lerobot-rollout", *flags, *more])
        monkeypatch.setattr(lerobot_rollout, "init_logging", lambda: None)
        monkeypatch.setattr(lerobot_rollout.ProcessSignalHandler, "_register_handlers", lambda _: None)
        lerobot_rollout.rollout()

    return run


def test_it_drives_by_name_with_a_renamed_camera_and_records(commanded, tmp_path):
    sent = commanded(
        *("--robot.camera=side", '--rename_map={"observation.images.side": "observation.images.top"}'),
        *("--strategy.type=sentry", "--dataset.repo_id=local/rollout_arm", f"--dataset.root={tmp_path}/recorded"),
        *("--dataset.fps=50", "--dataset.single_task=hold", "--dataset.push_to_hub=false"),
    )
    np.testing.assert_allclose(sent, [[11, 21]] * 20, atol=0.01)
    recorded = pyarrow.parquet.read_table(tmp_path / "recorded/data").to_pydict()
    np.testing.assert_allclose(recorded["action"], sent[:, ::-1])
    assert list(tmp_path.glob("recorded/videos/observation.images.side/*/*.mp4"))


def test_rtc_leads_from_one_chunk_into_the_next(commanded):
    """Fewer rows are queued than the horizon, so LeRobot pads each prefix with zeros."""
    sent = commanded(
        *("--inference.type=rtc", "--inference.queue_threshold=25", "--inference.rtc.execution_horizon=40"),
        *("--fps=25", "--robot.pushed_after=5", "--robot.commands=75"),
    )
    pan, lift = sent.T
    np.testing.assert_allclose(lift, pan + 10, atol=0.02)
    assert (pan[0], pan[-1]) == pytest.approx((11, 21), abs=0.02)
    assert 10.98 < pan.min() < pan.max() < 21.02
    # Without the queued rows' guidance, it would jump the whole way at once.
    assert ((pan > 11.5) & (pan < 20.5)).sum() >= 3


@pytest.mark.parametrize(
    ("more", "phrase"),
    [
        (["--robot.camera=side"], """--rename_map='{"observation.images.side": "observation.images.top"}'"""),
        (["--robot.joints=[pan.pos]"], "action has 2 values, and the robot's has 1"),
        (["--robot.joints=[pan.pos, roll.pos]"], "--policy.match_joints=false"),
        (["--robot.joints=[pan.pos, pan.vel]"], "the policy's action is"),
        (["--policy.model=history", "--inference.type=rtc"], "reads the last 2 ticks"),
        (["--policy.model=text"], "Give it with --task"),
    ],
)
def test_a_robot_that_does_not_fit_is_never_connected(in_process, tmp_path, more, phrase):
    with pytest.raises(RequestError, match=phrase):
        in_process(*more)
    assert not (tmp_path / "arm.jsonl").exists()


def test_joints_of_other_names_are_taken_in_order_on_request_and_another_rate_is_pointed_out(
    in_process, tmp_path, caplog
):
    more = ("--robot.joints=[lift.pos, roll.pos]", "--robot.commands=0", "--duration=0.3", "--fps=30")
    in_process(*more, "--policy.match_joints=false")
    first = json.loads((tmp_path / "arm.jsonl").read_text().splitlines()[0])
    assert first == pytest.approx({"lift.pos": 21, "roll.pos": 1}, abs=0.01)
    assert "trained at 50 Hz, and --fps is 30" in caplog.text
