"""Timing probes and benchmarks in a recording: they are marked, and whatever reads it leaves them out."""

import json

import pytest
from mcap.reader import make_reader

from support import STATE, assert_refused, lerobot_case, taktd
from support.model import colour_segmenter
from support.service import PATIENT
from taktd.robots import Client, Controller
from taktd.runtime.launch import launch_daemon
from tools.references.echo_policy import observation

NOTE = "Left out 5 made-up requests (timing probes and benchmarks)"


def marks_in(folder):
    (path,) = folder.glob("*.mcap")
    with path.open("rb") as file:
        messages = make_reader(file).iter_messages("/arm/request", log_time_order=False)
        return [json.loads(message.data)["made_up"] for _, _, message in messages]


@pytest.fixture(scope="module")
def recording(fp32_bundle, tmp_path_factory):
    """Four requests of a robot's, then a warm-up, and a benchmark of four."""
    folder = tmp_path_factory.mktemp("ring")
    with launch_daemon([f"arm={fp32_bundle}", f"--record={folder}"]) as daemon, Client(daemon.endpoint, 60) as client:
        for pan in range(4):
            client.predict(lerobot_case()[0] | {STATE: [pan, -40, 20, -25, 30, 0]})
        client.predict(lerobot_case()[0], made_up=True)
        assert taktd("bench", "--endpoint", daemon.endpoint, "--requests=3", "--warmup=1").returncode == 0
    return folder


def test_the_recorder_marks_them(recording):
    assert marks_in(recording) == [False] * 4 + [True] * 5


def test_replay_leaves_them_out_before_it_takes_the_newest(recording, fp32_bundle):
    result = json.loads(taktd("replay", recording, fp32_bundle, "--json").stdout)
    assert (result["requests"], result["identical"], result["made_up_left_out"]) == (4, 4, 5)
    text = taktd("replay", recording, fp32_bundle, "--last=2").stdout
    assert (NOTE in text, "2 of 2 chunks" in text) == (True, True)


def test_verify_leaves_them_out(recording, fp32_bundle):
    report = json.loads(taktd("verify", fp32_bundle, "--cases", recording, "--json").stdout)
    assert (len(report["cases"]), report["made_up_left_out"]) == (4, 5)
    assert NOTE in taktd("verify", fp32_bundle, "--cases", recording).stdout


def test_calibration_leaves_them_out(recording, checkpoint, tmp_path):
    text = taktd("convert", checkpoint, tmp_path / "int8", "--precision=int8", "--for=cpu", "--calibration", recording)
    assert "of the 4 cases given" in text.stdout
    assert f"{NOTE} of the recording for --calibration" in text.stdout


def test_a_segmenter_is_not_checked_on_their_frames(recording, tmp_path):
    text = taktd("convert", colour_segmenter(tmp_path / "colours"), tmp_path / "masks", "--cases", recording).stdout
    assert ("of the 4 cases" in text, NOTE in text) == (True, True)
    report = json.loads(
        taktd("verify", tmp_path / "masks", "--cases", recording, "--reference", tmp_path / "masks", "--json").stdout
    )
    assert (len(report["cases"]), report["made_up_left_out"]) == (4, 5)


def test_a_controllers_probes_alone_are_refused_and_do_not_count_as_a_second_policy(echo, tmp_path):
    with (
        launch_daemon([f"arm={echo(1)}", f"other={echo(2)}", f"--record={tmp_path}"]) as daemon,
        Client(daemon.endpoint) as client,
    ):
        with Controller(client, model="arm", **PATIENT):
            pass
        client.predict(observation(), model="other")
    assert set(marks_in(tmp_path)) == {True}
    for command in (["replay", f"{tmp_path}:arm", echo(1)], ["verify", echo(1), "--cases", f"{tmp_path}:arm"]):
        assert_refused(taktd(*command), "holds only made-up requests", "Record while a robot runs the policy")
    assert "1 of 1 chunks are the same" in taktd("replay", tmp_path, echo(2)).stdout
