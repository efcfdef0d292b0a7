"""sd_notify(3), on a real datagram socket."""

import os
import signal
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import edited_json, taktd, wait_until
from support.gpu import toy_bundle
from support.service import HANGING, SLOW, NotifySocket, connected, outcome, point, raw_request
from taktd.robots import Client, ModelError, UnavailableError
from taktd.runtime.launch import launch_daemon
from tools.references.echo_policy import LOOPS_FROM, observation


@pytest.fixture
def systemd():
    with NotifySocket(f"@taktd-test-{uuid.uuid4()}") as socket:
        yield socket


def supervised(systemd, *arguments, **variables):
    return launch_daemon(list(map(str, arguments)), environment={"NOTIFY_SOCKET": systemd.address} | variables)


@pytest.mark.parametrize("address", ["notify", f"@taktd-test-{os.getpid()}"], ids=["path", "abstract"])
def test_f26_ready_comes_only_after_warm_up_and_parity(fp32_bundle, address, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with NotifySocket(address) as systemd:
        with supervised(systemd, f"arm={fp32_bundle}") as daemon, Client(daemon.endpoint) as client:
            wait_until(lambda: systemd.with_field("READY"))
            assert client.health()["models"][0]["verification"]["passed"]
        wait_until(lambda: systemd.with_field("STOPPING"))
    loading, replaying, ready, stopping = systemd.heard
    assert (loading["STATUS"].startswith("arm: loading"), replaying["STATUS"]) == (
        True,
        "arm: replaying 2 reference cases",
    )
    assert int(loading["EXTEND_TIMEOUT_USEC"]) >= 60e6
    assert (ready["READY"], ready["STATUS"], stopping["STOPPING"]) == ("1", "ok; serving arm", "1")


def test_f26_a_bundle_that_fails_parity_is_never_ready_and_the_status_says_why(systemd, bundle):
    with edited_json(bundle / "manifest.json") as manifest:
        manifest["policy"]["solver"]["step_size"] *= 1.2
    result = taktd("serve", bundle, "--bind=tcp://127.0.0.1:0", env=os.environ | {"NOTIFY_SOCKET": systemd.address})
    wait_until(lambda: "fails verification" in systemd.heard[-1]["STATUS"])
    assert (result.returncode, systemd.with_field("READY")) == (1, [])


def test_f26_a_gpu_that_is_not_there_yet_is_a_failure_for_systemd_to_retry(systemd, gpu_processes, tmp_path):
    gpu_processes.set(faults={"init": ["CUDA_ERROR_NO_DEVICE", 0, 9]})
    bundle, environment = toy_bundle(tmp_path / "toy"), os.environ | {"NOTIFY_SOCKET": systemd.address}
    assert taktd("serve", bundle, "--backend=tensorrt", "--bind=tcp://127.0.0.1:0", env=environment).returncode == 1
    assert systemd.with_field("READY") == []

    gpu_processes.set(faults={})
    with supervised(systemd, bundle, "--backend=tensorrt"):
        wait_until(lambda: systemd.with_field("READY"))
    builds = [fields for fields in systemd.heard if "Building" in fields["STATUS"]]
    assert builds
    assert all(int(fields["EXTEND_TIMEOUT_USEC"]) == 3600e6 for fields in builds)


def test_f26_a_hung_engine_stops_the_pings_and_an_idle_or_slow_one_does_not(systemd, echo):
    def await_pings(count):
        before = len(systemd.with_field("WATCHDOG"))
        wait_until(lambda: len(systemd.with_field("WATCHDOG")) >= before + count)

    with supervised(systemd, echo(1), WATCHDOG_USEC="400000") as daemon, Client(daemon.endpoint, 60) as client:
        await_pings(3)
        client.predict(SLOW)
        await_pings(3)
        with pytest.raises(UnavailableError):
            client.predict(HANGING, timeout_s=1)
        assert client.health()["busy"]
        time.sleep(0.5)
        pings = len(systemd.with_field("WATCHDOG"))
        time.sleep(0.8)
        assert (len(systemd.with_field("WATCHDOG")), client.health()["busy"]) == (pings, True)
        daemon.process.kill()


def test_the_watchdog_of_another_process_is_left_alone(systemd, echo):
    with supervised(systemd, echo(1), WATCHDOG_USEC="1000", WATCHDOG_PID="1"):
        pass
    wait_until(lambda: systemd.with_field("STOPPING"))
    assert systemd.with_field("WATCHDOG") == []


def test_each_reload_ends_in_ready_be_it_a_failed_one(systemd, echo, tmp_path):
    point(link := tmp_path / "arm", echo(1))
    with supervised(systemd, link) as daemon:
        for count, target in enumerate([tmp_path / "nothing\nREADY=0", echo(2)], 2):
            began_us = time.monotonic_ns() // 1000
            point(link, target)
            daemon.process.send_signal(signal.SIGHUP)
            wait_until(lambda count=count: len(systemd.with_field("READY")) == count)
            assert began_us <= int(systemd.with_field("RELOADING")[-1]["MONOTONIC_USEC"]) <= time.monotonic() * 1e6
    _, failed, mended = (fields["STATUS"] for fields in systemd.with_field("READY"))
    assert (failed.startswith("degraded: the last reload failed"), mended) == (True, "ok; serving arm")


def test_a_robots_name_cannot_speak_to_systemd_or_in_the_log(systemd, echo):
    name = "x\nWATCHDOG=trigger\nready on \x1b[2J"
    with supervised(systemd, echo(1)) as daemon, connected(daemon.endpoint) as peer:
        peer.send_multipart(raw_request(robot={"name": name, "margin_ms": 0}))
        assert outcome(peer) == (1, "answered")
        wait_until(lambda: "trigger" in systemd.heard[-1]["STATUS"] and "trigger" in daemon.log.read_text())
        log = daemon.log.read_text()
    assert (systemd.with_field("WATCHDOG"), log.count("\nready on"), "\x1b" in log) == ([], 1, False)


def test_sigterm_answers_what_it_has_accepted_and_refuses_what_comes_after(systemd, echo):
    with (
        supervised(systemd, echo(1)) as daemon,
        Client(daemon.endpoint, 60) as client,
        connected(daemon.endpoint) as running,
        connected(daemon.endpoint) as waiting,
    ):
        running.send_multipart(raw_request(1, LOOPS_FROM + 1000))
        wait_until(lambda: client.health()["busy"])
        waiting.send_multipart(raw_request(2))
        wait_until(lambda: client.health()["waiting"])
        daemon.process.terminate()
        wait_until(lambda: systemd.with_field("STOPPING"))
        running.send_multipart(raw_request(3))
        assert [outcome(peer) for peer in (running, running, waiting)] == [
            (3, "shutting_down"),
            (1, "answered"),
            (2, "answered"),
        ]
        assert daemon.process.wait(30) == 0


def test_a_hung_engine_does_not_keep_the_daemon_from_stopping(echo):
    with launch_daemon([str(echo(1))]) as daemon, Client(daemon.endpoint, 60) as client, ThreadPoolExecutor() as pool:
        with client.twin() as robot, connected(daemon.endpoint) as waiting:
            hung = pool.submit(robot.predict, HANGING)
            wait_until(lambda: client.health()["busy"])
            time.sleep(0.2)
            waiting.send_multipart(raw_request(2))
            wait_until(lambda: client.health()["waiting"])
            daemon.process.terminate()
            assert (outcome(waiting), hung.exception().code) == ((2, "shutting_down"), "connection_lost")
        assert daemon.process.wait(30) == 0


def test_journald_gets_priorities_and_a_repeating_fault_is_logged_once(echo, tmp_path):
    endpoint = f"ipc://@taktd-test-{uuid.uuid4()}"
    with (log := tmp_path / "journal").open("w") as journal:
        stream = {"JOURNAL_STREAM": f"{log.stat().st_dev}:{log.stat().st_ino}"}
        command = [sys.executable, "-m", "taktd.runtime", "serve", f"arm={echo(3e38)}", "--bind", endpoint]
        with subprocess.Popen(command, stderr=journal, env=os.environ | stream) as daemon:
            try:
                with Client(endpoint, 60) as client:
                    for _ in range(200):
                        with pytest.raises(ModelError):
                            client.predict(observation(0, 3e38))
            finally:
                daemon.terminate()
    lines = log.read_text().splitlines()
    assert {line[:3] for line in lines} == {"<6>", "<3>"}
    assert 1 <= sum(line.startswith("<3>arm failed: the model gave NaN") for line in lines) <= 3
