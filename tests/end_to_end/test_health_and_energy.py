"""Health and energy through a real daemon, whose sensors are files that the test writes."""

import csv
import json
import os
import re
import signal
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import zmq
from prometheus_client.parser import text_string_to_metric_families

from support import DATA, ROOT, assert_refused, taktd, unused_endpoint, wait_until
from support import energy as machines
from taktd.robots import Client, Controller, RobotStatus, TaktdError
from taktd.robots.observations import made_up_observation
from taktd.robots.sim.tasks import CAMERA
from taktd.runtime.cli import health
from taktd.runtime.launch import launch_daemon
from taktd.runtime.measuring.energy import await_idle_power, settled_energy
from taktd.telemetry.metrics import DESCRIPTIONS

NAME = "=SUM(1)\n\x1b[2J[b]left"


@contextmanager
def repeating(action, pause_s):
    done = threading.Event()

    def repeat():
        while not done.wait(pause_s):
            action()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(repeat)
        try:
            yield
        finally:
            done.set()


def drawing_with_load(sysfs, pid):
    """The input rail shows 10 W, and 20 W while that process has lately used the CPU."""
    ticks, chip = [], sysfs / "class/hwmon/hwmon1"

    def follow():
        ticks.append(sum(map(int, Path(f"/proc/{pid}/stat").read_text().split()[13:15])))
        machines.write(chip, curr1_input=4000 if ticks[-1] - ticks[max(len(ticks) - 4, 0)] > 2 else 2000)

    return repeating(follow, 0.05)


def running_a_fraction_of_the_time(pid):
    def pause():
        os.kill(pid, signal.SIGSTOP)
        time.sleep(0.05)
        os.kill(pid, signal.SIGCONT)

    return repeating(pause, 0.01)


def test_a_robots_joules_reach_health_the_report_the_metrics_and_bench(fp32_bundle, observation, tmp_path):
    sysfs = machines.orin_nano(tmp_path)
    machines.write(sysfs / "class/thermal/cooling_device0", type="cpufreq-cpu0", cur_state=0)
    arguments = [f"arm={fp32_bundle}", f"--sysfs-root={sysfs}", "--metrics=0"]
    with (
        launch_daemon(arguments) as daemon,
        Client(daemon.endpoint, 30) as client,
        drawing_with_load(sysfs, daemon.process.pid),
    ):
        description = client.describe_model()
        await_idle_power(client, description)
        for number in range(60):
            client.predict(observation, robot=RobotStatus(NAME, 30, 60_000, 8 * number, episode=number // 30))
        with pytest.raises(TaktdError):
            client.predict({})
        (energy,) = settled_energy(client, [(description, NAME)])
        assert (energy["chunks"], energy["boundary"], energy["origin"]) == (60, "module", "integrated")
        assert energy["j_per_action"] == pytest.approx(energy["active_j"] / (59 * 8)) and energy["active_j"] > 0

        shown = taktd("health", "--endpoint", daemon.endpoint).stdout
        for phrase in (
            r"=SUM(1)\n\x1b[2J[b]left",
            "(module, integrated, from ina3221 VDD_IN)",
            "hottest gpu at 51 °C",
            "J/chunk",
        ):
            assert phrase in shown
        assert len(shown.splitlines()) <= 24

        files = {"--csv": tmp_path / "energy.csv", "--plot": tmp_path / "energy.png"}
        result = taktd(
            "energy", "report", "--endpoint", daemon.endpoint, *(item for pair in files.items() for item in pair)
        )
        assert "(idle)" in result.stdout and files["--plot"].read_bytes().startswith(b"\x89PNG")
        with files["--csv"].open(encoding="utf-8-sig", newline="") as file:
            episodes = [row for row in csv.DictReader(file) if row["episode"]]
        counts = [(row["robot"], row["chunks"], row["actions"]) for row in episodes]
        assert counts == [(f"'{NAME}", "30", "240"), (f"'{NAME}", "30", "232")]
        assert sum(float(row["joules"]) for row in episodes) == pytest.approx(energy["active_j"])

        address = re.search("metrics on (.*)", daemon.log.read_text())[1]
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address) as reply:
            samples = [
                item for family in text_string_to_metric_families(reply.read().decode()) for item in family.samples
            ]
        values = {sample.name: sample.value for sample in samples}
        assert (
            values.keys()
            == DESCRIPTIONS.keys() - {"taktd_refusals_total", "taktd_recording", "taktd_recorder_requests_total"}
            >= set(re.findall(r"taktd_\w+", (ROOT / "telemetry/grafana.json").read_text()))
        )
        assert values["taktd_chunks_total"] == 60 and NAME in {sample.labels.get("robot") for sample in samples}

        timed = json.loads(taktd("bench", "--endpoint", daemon.endpoint, "--requests", 30, "--json").stdout)["energy"]
        assert (timed["chunks"], timed["j_per_chunk"] > 0) == (30, True)


def test_f24_a_slower_power_mode_degrades_health_and_is_named(slow_bundle, observation, tmp_path):
    sysfs = machines.orin_nano(tmp_path)
    with (
        launch_daemon([f"arm={slow_bundle}", f"--sysfs-root={sysfs}"]) as daemon,
        Client(daemon.endpoint, 60) as client,
    ):
        robot = RobotStatus("left", 30, 600_000)
        took_ms = [client.predict(observation, robot=robot).timing.engine_ms for _ in range(9)]
        assert client.health()["status"] == "ok"
        machines.write(tmp_path / "var/lib/nvpmodel", status="pmode:0002")
        machines.write(sysfs / "class/devfreq/17000000.gpu", cur_freq=612_000_000, max_freq=612_000_000)
        with running_a_fraction_of_the_time(daemon.process.pid):
            took_ms += [client.predict(observation, robot=robot).timing.engine_ms for _ in range(5)]
        wait_until(lambda: client.health()["energy"]["conditions"]["power_mode"] == "MODE_30W")
        result = taktd("health", "--endpoint", daemon.endpoint)
        margin_ms = client.health()["robots"][0]["margin_ms"]
    assert (result.returncode, result.stdout.split(":")[0]) == (1, "degraded")
    for phrase in ("changed from MAXN to MODE_30W", "gpu at 612 of 612 MHz", "51 °C", f"{margin_ms:.0f}"):
        assert phrase in result.stdout
    assert margin_ms < 600_000 - max(took_ms)


def test_a_controller_reports_itself_and_late_answers_have_a_reason(fp32_bundle, observation):
    with launch_daemon([f"arm={fp32_bundle}", "--no-telemetry"]) as daemon, Client(daemon.endpoint, 30) as client:
        options = {
            "hz": 10,
            "policy_hz": 10,
            "action_space": "absolute",
            "frozen_after_s": None,
            "allow_infeasible": True,
        }
        with Controller(client, name="left", mode="sync", max_hold_s=60, **options) as controller:
            for episode in (1, 2):
                controller.reset()
                next(tick for tick in controller.ticks(30) if not controller.step(observation).holding)
                (robot,) = client.health()["robots"]
                assert (robot["name"], robot["hz"], robot["episode"], robot["margin_ms"]) == ("left", 10, episode, None)
        client.predict(observation, robot=RobotStatus("right", 30, margin_ms=0))
        report = client.health()
    assert (report["status"], report["models"][0]["deadline_misses"]) == ("degraded", {"engine": 1})
    assert "right runs out of actions. Likely cause: arm is too slow" in report["causes"][0]
    assert (
        report["models"][0]["energy"]["reason"] == report["energy"]["reason"] == "the daemon runs with --no-telemetry"
    )


@pytest.mark.parametrize(
    ("peer", "hint"), [("closed", "taktd serve"), ("foreign", "another program"), ("keyed", "wants a key")]
)
def test_f20_health_gives_a_hint_within_its_time_out(peer, hint, capsys):
    with zmq.Context() as context, context.socket(zmq.ROUTER if peer == "keyed" else zmq.PUB) as socket:
        if peer == "keyed":
            socket.curve_server, socket.curve_secretkey = True, zmq.curve_keypair()[1]
        endpoint = f"tcp://127.0.0.1:{socket.bind_to_random_port('tcp://127.0.0.1')}"
        if peer == "closed":
            endpoint = unused_endpoint()  # ZeroMQ closes a socket some time after it is told to.
        with pytest.raises(health.typer.Exit) as ended:
            health.health(endpoint)
    assert (ended.value.exit_code, hint in capsys.readouterr().out, health._TIMEOUT_S) == (2, True, 1)


def test_segmenters_and_world_models_have_accounts_of_their_own(tmp_path):
    sysfs = machines.orin_nano(tmp_path)
    with (
        launch_daemon([f"--sysfs-root={sysfs}"]) as daemon,
        Client(daemon.endpoint, 30) as client,
        drawing_with_load(sysfs, daemon.process.pid),
    ):
        _, segmenter, world = client.describe()["models"]
        await_idle_power(client, segmenter)
        observation = made_up_observation(world["inputs"])
        for _ in range(40):
            client.segment(observation[CAMERA])
            client.imagine(observation, np.zeros((16, 4)), frames=True)
        accounts = settled_energy(client, [(segmenter, None), (world, None)])
    assert [account["chunks"] for account in accounts] == [40, 40]
    assert all(account["active_j"] > 0 for account in accounts)


def test_energy_now_and_meter(tmp_path):
    found = json.loads(taktd("energy", "now", "--sysfs-root", machines.agx_orin(tmp_path), "--json").stdout)
    assert (found["total_w"], found["boundary"], len(found["domains"])) == (pytest.approx(21.5), "module", 4)
    (tmp_path / "log.csv").write_text("Timestamp(ms),Current(uA)\n0,2000000\n1000,2000000\n2000,2000000\n")
    assert_refused(taktd("energy", "meter", tmp_path / "log.csv"), "--supply-volts")
    found = json.loads(taktd("energy", "meter", tmp_path / "log.csv", "--supply-volts", 5, "--json").stdout)
    assert (found["joules"], found["seconds"]) == pytest.approx((20, 2))


def test_calibrate_records_a_run_and_a_meter_that_saw_nothing_is_refused(tmp_path):
    sysfs, run = machines.orin_nano(tmp_path), tmp_path / "run.json"
    result = taktd("energy", "calibrate", "--seconds", 15, "--run", run, "--sysfs-root", sysfs)
    assert "Step 27 of 27" in result.stderr and "--meter LOG" in result.stdout
    recorded = json.loads(run.read_text())
    assert (recorded["power_mode"], set(recorded["watts"]["VDD_IN"][:60])) == ("MAXN", {10})
    assert max(recorded["watts"]["cpu_load"][:60]) > 0.5
    (tmp_path / "log.csv").write_text("t (s),P (W)\n" + "".join(f"{second / 4},12\n" for second in range(99)))
    assert_refused(taktd("energy", "calibrate", "--run", run, "--meter", tmp_path / "log.csv"), "the fit is poor")
    assert_refused(taktd("energy", "calibrate", "--run", run), "holds a run already")


def test_calibrate_stores_a_profile_that_another_device_refuses(tmp_path, fp32_bundle, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    command, stored = (
        ["energy", "calibrate", "--run", DATA / "energy_v1/run.json", "--reference", "VIN"],
        tmp_path / "taktd/energy/default.json",
    )
    assert f"Wrote {stored}" in taktd(*command).stdout
    assert_refused(taktd(*command), "--force")
    assert_refused(taktd("serve", fp32_bundle, "--energy-profile", stored), "was made on simulated")
    assert_refused(taktd("serve", fp32_bundle, "--metrics", "0.0.0.0:0"), "--insecure")
