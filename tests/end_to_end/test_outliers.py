"""A policy whose wrist barely moved in training, from its conversion to each kind of client."""

import asyncio
import json
import logging

import msgpack
import msgpack_numpy
import numpy as np
import pytest
import zmq
from vla_eval.connection import Connection
from websockets.sync.client import connect

from support import STATE, TOP, WRIST, edited_tensors, taktd
from support.adapter import adapted, listener_url
from support.family import JOINTS, copy_family, family_case, statistic
from support.service import connected
from taktd.robots import Client, RobotStatus

LOW, HIGH = 1.5686, 1.5696
WIDTHS_AT_ZERO = pytest.approx(LOW / (HIGH - LOW), rel=1e-3)


def seen(roll):
    state = statistic("pi05", f"{STATE}.mean").copy()
    state[4] = roll
    return family_case("pi05").inputs | {STATE: state}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("narrow")
    checkpoint = copy_family("pi05", folder / "checkpoint")
    for path in checkpoint.glob("policy_*.safetensors"):
        with edited_tensors(path) as figures:
            for feature in (STATE, "action"):
                figures[f"{feature}.q01"][4], figures[f"{feature}.q99"][4] = LOW, HIGH
    result = taktd("convert", checkpoint, folder / "bundle", "--for=cpu", "--joints", ",".join(JOINTS), "--fps=30")
    assert result.returncode == 0, result.stderr
    return folder / "bundle", result.stdout


@pytest.fixture(scope="module")
def served(converted):
    listeners = {protocol: (protocol, "") for protocol in ("gr00t", "openpi", "vla-eval")}
    with adapted(converted[0].parent, {"arm": converted[0]}, listeners) as daemon:
        yield daemon


def outliers_in_health(daemon, name):
    with Client(daemon.endpoint) as client:
        return [row for robot in client.health()["robots"] if name in robot["name"] for row in robot["outliers"]]


def test_convert_names_the_joint_and_what_follows(converted):
    state, action = (line for line in converted[1].splitlines() if "barely moved" in line)
    assert state.startswith("Warning: the state barely moved in training at 'roll' (1.5686 to 1.5696). Normalising")
    assert "at 'roll' (1.5686 to 1.5696). The policy will command about the same" in action


def test_the_request_is_answered_and_flagged_in_the_reply_and_in_health(served):
    with Client(served.endpoint, 60) as client:
        usual = client.predict(seen(1.57), robot=RobotStatus("calm"))
        chunk = client.predict(seen(0), robot=RobotStatus("turned"))
    assert (usual.outliers, usual.warnings, outliers_in_health(served, "calm")) == ((), (), [])
    (outlier,), (warning,) = chunk.outliers, chunk.warnings
    expected = {"joint": "roll", "index": 4, "value": 0, "low": pytest.approx(LOW), "high": pytest.approx(HIGH)}
    assert vars(outlier) == expected | {"widths": WIDTHS_AT_ZERO}
    assert np.isfinite(chunk.actions).all()
    assert "'roll' is far outside its range in training, 1.5686 to 1.5696: by over 1,000 times" in warning

    report = json.loads(taktd("health", "--endpoint", served.endpoint, "--json").stdout)
    (row,) = next(robot["outliers"] for robot in report["robots"] if robot["name"] == "turned")
    assert row.items() >= vars(outlier).items()
    shown = taktd("health", "--endpoint", served.endpoint)
    assert shown.returncode == 0
    assert "Warning: turned sends a state far outside arm's training" in shown.stdout
    assert "'roll' reads 0, which is 1,569 widths outside its range of 1.5686 to 1.5696" in shown.stdout


def test_a_joint_that_wanders_in_and_out_is_logged_once_at_each_end(served, caplog):
    with Client(served.endpoint, 60) as client, caplog.at_level(logging.WARNING):
        chunks = [client.predict(seen(roll), robot=RobotStatus("wanderer")) for roll in (0, 0.1, LOW, -0.1, LOW, 0.2)]
    assert [len(chunk.outliers) for chunk in chunks] == [1, 1, 0, 1, 0, 1]
    assert len({chunk.warnings for chunk in chunks if chunk.outliers}) == 1
    assert (len(caplog.messages), served.log.read_text().count("wanderer sends a state")) == (1, 1)


def test_a_made_up_request_raises_no_flag(served):
    with Client(served.endpoint, 60) as client:
        chunk = client.predict(seen(0), robot=RobotStatus("prober"), made_up=True)
    assert (chunk.outliers, chunk.warnings, outliers_in_health(served, "prober")) == ((), (), [])


def ask_gr00t(url, observation):
    data = {
        "video": {"top": observation[TOP][None, None], "wrist": observation[WRIST][None, None]},
        "state": {"state": observation[STATE][None, None]},
        "language": {"task": [[observation["task"]]]},
    }
    with connected(url, zmq.REQ) as peer:
        peer.send(msgpack.packb({"data": {"observation": data}}, default=msgpack_numpy.encode))
        return msgpack.unpackb(peer.recv(), object_hook=msgpack_numpy.decode)[1]


def ask_openpi(url, observation):
    def packed(array):
        return {b"__ndarray__": True, b"data": array.tobytes(), b"dtype": array.dtype.str, b"shape": array.shape}

    data = {"top": observation[TOP], "wrist": observation[WRIST], "state": observation[STATE]}
    with connect(url, proxy=None) as connection:
        connection.recv(30)
        connection.send(msgpack.packb(data | {"prompt": observation["task"]}, default=packed))
        return msgpack.unpackb(connection.recv(30))


def ask_vla_eval(url, observation):
    async def ask():
        images = {"top": observation[TOP], "wrist": observation[WRIST]}
        async with Connection(url) as connection:
            return await connection.act({"images": images, "state": observation[STATE], "task_description": "open"})

    return asyncio.run(ask())


@pytest.mark.parametrize(("name", "ask"), [("gr00t", ask_gr00t), ("openpi", ask_openpi), ("vla-eval", ask_vla_eval)])
def test_other_servers_clients_get_the_flags_only_when_there_are_some(served, name, ask):
    usual, flagged = (ask(listener_url(served, name), seen(roll)) for roll in (LOW, 0))
    assert flagged.keys() - usual.keys() == {"outliers", "warnings"}
    for (outlier,) in (flagged["outliers"], outliers_in_health(served, name)):
        assert (outlier["joint"], outlier["widths"]) == ("roll", WIDTHS_AT_ZERO)
