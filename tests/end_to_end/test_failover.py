"""A client with two daemons, directly and behind HAProxy. benchmarks/failover.py counts the starved ticks."""

import re
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

from support import ROOT, unused_endpoint, wait_until
from support.service import NO_NOISE, PATIENT, SLOW, make_keys, offset_of, port_of, program
from taktd.robots import Client, Controller, ProtocolError, RequestError, UnavailableError
from taktd.runtime.launch import launch_daemon
from tools.references.echo_policy import observation


@contextmanager
def two_daemons(first, second, *arguments):
    with ExitStack() as stack:
        daemons = [stack.enter_context(launch_daemon([f"arm={each}", *arguments])) for each in (first, second)]
        yield daemons
        for daemon in daemons:
            daemon.process.kill()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "silent"])
def test_a_request_whose_daemon_goes_is_answered_by_the_other(echo, number):
    with two_daemons(echo(1), echo(2)) as (first, second), ThreadPoolExecutor() as pool:  # noqa: SIM117
        with Client([first.endpoint, second.endpoint], 60, failover_s=1) as robot, Client(first.endpoint) as engineer:
            assert offset_of(robot) == 1
            pending = pool.submit(robot.predict, SLOW, noise=NO_NOISE)
            wait_until(lambda: engineer.health()["busy"])
            first.process.send_signal(number)
            chunk = pending.result()
            assert (chunk.actions[0, 1], chunk.model_changed, robot.endpoint) == (2, True, second.endpoint)


def test_a_slow_inference_is_no_reason_to_leave_and_a_stopping_daemon_is(echo):
    with two_daemons(echo(1), echo(2)) as (first, second), Client([first.endpoint, second.endpoint], 60) as robot:
        assert robot.predict(SLOW, noise=NO_NOISE).actions[0, 1] == 1
        with pytest.raises(RequestError):
            robot.predict({})
        assert robot.endpoint == first.endpoint
        first.process.terminate()
        wait_until(lambda: offset_of(robot) == 2)


def test_absent_and_starting_daemons_are_passed_over(echo, slow_bundle):
    with (
        launch_daemon([f"arm={echo(1)}"]) as ready,
        launch_daemon([f"{name}={slow_bundle}" for name in "abcd"], until="listening") as starting,
    ):
        with Client([unused_endpoint(), starting.endpoint, ready.endpoint], 60) as robot:
            assert (robot.describe()["ready"], offset_of(robot), robot.endpoint) == (True, 1, ready.endpoint)
        with Client([unused_endpoint(), starting.endpoint], 60) as engineer:
            assert engineer.health()["status"] == "starting"


def test_when_none_answers_each_is_named_and_a_wrong_key_is_not_tried_for_ever(echo, tmp_path):
    absent = [unused_endpoint(), unused_endpoint()]
    with Client(absent, 0.3) as robot, pytest.raises(UnavailableError, match=f"{absent[0]}.*{absent[1]}") as caught:
        offset_of(robot)
    assert caught.value.code == "unreachable"

    make_keys(tmp_path, "daemon", "arm", "stranger")
    keys = {"key": tmp_path / "stranger.key_secret", "server_key": tmp_path / "daemon.key"}
    with (
        launch_daemon(
            [str(echo(1)), f"--key={tmp_path}/daemon.key_secret", f"--allowed-clients={tmp_path}/arm.key"]
        ) as one,
        Client([one.endpoint] * 2, 1000, **keys) as robot,
        pytest.raises(ProtocolError, match="does not allow"),
    ):
        offset_of(robot)


@pytest.mark.parametrize(("spare_offset", "reason"), [(1, None), (2, "model_changed")])
def test_a_controller_goes_on_with_the_same_model_and_latches_on_another(echo, spare_offset, reason):
    with (
        two_daemons(echo(1), echo(spare_offset)) as (first, second),
        Client([first.endpoint, second.endpoint], 60) as client,
        Controller(client, **PATIENT) as controller,
        Client(second.endpoint) as engineer,
    ):
        for _ in controller.ticks(60):
            if not (command := controller.step(observation())).holding:
                first.process.kill()
            assert command.reason != "daemon_lost"
            if command.latched or (not command.holding and engineer.health()["models"][0]["answered"] >= 2):
                break
    assert (command.reason, client.endpoint) == (reason, second.endpoint)


def test_two_daemons_behind_haproxy_share_a_fleet_and_either_may_die(echo, tmp_path):
    make_keys(tmp_path, "daemon", "arm")
    arguments = [f"--key={tmp_path}/daemon.key_secret", f"--allowed-clients={tmp_path}/arm.key", "--metrics=0"]
    keys, front = {"key": tmp_path / "arm.key_secret", "server_key": tmp_path / "daemon.key"}, unused_endpoint()
    haproxy = program("haproxy")
    with two_daemons(echo(1), echo(1), *arguments) as daemons, ExitStack() as stack:
        config = (ROOT / "examples/haproxy.cfg").read_text().replace("*:5555", front.removeprefix("tcp://"))
        for number, daemon in enumerate(daemons, 1):
            metrics = re.search(r":(\d+)/metrics", daemon.log.read_text())[1]
            own = f"127.0.0.1:{port_of(daemon.endpoint)} check port {metrics}"
            config = config.replace(f"192.0.2.{number}:5555 check port 9464", own)
        assert "192.0.2" not in config
        (tmp_path / "haproxy.cfg").write_text(config)
        log = stack.enter_context((tmp_path / "log").open("w"))
        balancer = stack.enter_context(subprocess.Popen([haproxy, "-db", "-f", tmp_path / "haproxy.cfg"], stderr=log))
        stack.callback(balancer.kill)

        fleet = [stack.enter_context(Client([front, front], 60, failover_s=2, **keys)) for _ in range(4)]
        before = [robot.predict(observation()).instance for robot in fleet]
        assert sorted(map(before.count, set(before))) == [2, 2]
        daemons[0].process.kill()
        daemons[0].process.wait()
        after = [robot.predict(observation()) for robot in fleet]
        assert (len({chunk.instance for chunk in after}), any(chunk.model_changed for chunk in after)) == (1, False)
        wait_until(lambda: "daemons/one is DOWN" in (tmp_path / "log").read_text())
        assert "daemons/two is DOWN" not in (tmp_path / "log").read_text()


def test_daemons_that_are_silent_at_first_are_waited_for_and_one_whose_model_fails_is_left(echo, tmp_path):
    spoilt = shutil.copytree(echo(1), tmp_path / "spoilt")
    with two_daemons(spoilt, echo(1)) as daemons, ThreadPoolExecutor() as pool:  # noqa: SIM117
        with Client([daemon.endpoint for daemon in daemons], 60, failover_s=0.1) as robot:
            (spoilt / "fp32/model.onnx").write_bytes(b"spoilt")
            for daemon in daemons:
                daemon.process.send_signal(signal.SIGSTOP)
            pending = pool.submit(offset_of, robot)
            time.sleep(1)
            for daemon in daemons:
                daemon.process.send_signal(signal.SIGCONT)
            assert (pending.result(), robot.endpoint) == (1, daemons[1].endpoint)
