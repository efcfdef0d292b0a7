"""SIGHUP, against a real daemon."""

import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support import STATE, TOP, assert_lerobots_actions, edited_json, taktd, wait_until
from support.energy import write
from support.gpu import GPU_BACKENDS, TOY_OBSERVATION, toy_bundle
from support.model import FRAME, converted, rotation, toy_pair, toy_world
from support.service import NO_NOISE, PATIENT, SLOW, offset_of, point, reload
from taktd.robots import Client, Controller, RequestError
from taktd.runtime.launch import launch_daemon
from tools.references.echo_policy import echo_policy, observation


@pytest.fixture
def link(echo, tmp_path):
    point(tmp_path / "arm", echo(1))
    return tmp_path / "arm"


def test_every_request_is_answered_by_the_old_model_and_then_by_the_new(link, echo):
    done = threading.Event()

    def ask(endpoint):
        chunks = []
        with Client(endpoint, 60) as robot:
            while not done.is_set() or len(chunks) < 2 or chunks[-1].actions[0, 0] != 4:
                chunks.append(robot.predict(observation(), noise=NO_NOISE))
        return chunks

    with launch_daemon([str(link)]) as daemon, Client(daemon.endpoint) as client, ThreadPoolExecutor() as pool:
        robots = [pool.submit(ask, daemon.endpoint) for _ in range(2)]
        wait_until(lambda: len(client.health()["robots"]) == 2)
        for offset in (2, 3, 4):
            point(link, echo(offset))
            assert reload(daemon, client)["reload"]["error"] is None
        done.set()
        for chunks in (robot.result() for robot in robots):
            offsets = [chunk.actions[0, 0] for chunk in chunks]
            assert (offsets[0], offsets) == (1, sorted(offsets))
            assert [chunk.model_changed for chunk in chunks] == [False, *(np.diff(offsets) > 0)]
            assert len({chunk.fingerprint for chunk in chunks}) == len(set(offsets))
            assert len({chunk.instance for chunk in chunks}) == 1


def test_a_request_under_way_ends_on_the_old_model(link, echo):
    with launch_daemon([str(link)]) as daemon, Client(daemon.endpoint, 60) as client, ThreadPoolExecutor() as pool:
        with client.twin() as robot:
            pending = pool.submit(robot.predict, SLOW, noise=NO_NOISE)
            wait_until(lambda: client.health()["busy"])
            point(link, echo(2))
            reload(daemon, client)
            assert pending.result().actions[0, 1] == 1
        assert offset_of(client) == 2


def damaged_weights(bundle):
    (bundle / "fp32/prefix.weights").write_bytes(b"")


def wrong_answers(bundle):
    with edited_json(bundle / "manifest.json") as manifest:
        manifest["policy"]["solver"]["step_size"] *= 1.2


@pytest.mark.parametrize(
    ("spoil", "phrase"),
    [(damaged_weights, "is damaged"), (wrong_answers, "fails verification"), (shutil.rmtree, "is not a folder")],
)
def test_a_bundle_that_fails_leaves_the_old_one_and_health_says_why(link, bundle, fp32_bundle, spoil, phrase, request):
    with launch_daemon([str(link)]) as daemon, Client(daemon.endpoint, 60) as client:
        spoil(bundle)
        point(link, bundle)
        health = reload(daemon, client)
        assert (health["status"], health["reload"]["failed"], offset_of(client)) == ("degraded", 1, 1)
        assert phrase in health["causes"][-1]
        assert phrase in taktd("health", "--endpoint", daemon.endpoint).stdout

        point(link, fp32_bundle)
        assert reload(daemon, client)["reload"]["error"] is None
        observed, noise = map(request.getfixturevalue, ("observation", "noise"))
        assert_lerobots_actions(client.predict(observed, noise=noise).actions)


def test_models_come_and_go_together_or_not_at_all_and_an_unchanged_one_stays(echo, bundle, tmp_path):
    def configure(top="", **models):
        lines = (f'models.{name}.bundle = "{path}"\n' for name, path in models.items())
        (tmp_path / "taktd.toml").write_text(top + "".join(lines))

    configure(kept=echo(1), swapped=echo(2), dropped=echo(3))
    with launch_daemon([f"--config={tmp_path}/taktd.toml"]) as daemon, Client(daemon.endpoint, 60) as client:
        assert [offset_of(client, model=name) for name in ("kept", "dropped")] == [1, 3]
        damaged_weights(bundle)
        configure(kept=echo(1), swapped=echo(4), added=bundle)
        assert (reload(daemon, client)["reload"]["failed"], offset_of(client, model="swapped")) == (1, 2)
        for top, phrase in (
            ("bnid = 1\n", "taktd.toml: bnid: unknown key; the nearest is 'bind'"),
            ("", "names no model"),
        ):
            configure(top)
            assert phrase in reload(daemon, client)["reload"]["error"]

        configure("threads = 1\n", kept=echo(1), swapped=echo(4), added=echo(2))
        health = reload(daemon, client)
        assert [(model["name"], model["answered"]) for model in health["models"]] == [
            ("kept", 1),
            ("swapped", 0),
            ("added", 0),
        ]
        assert "a change of threads takes effect only after a restart" in health["warnings"]
        assert [offset_of(client, model=name) for name in ("swapped", "added")] == [4, 2]
        with pytest.raises(RequestError, match="expected one of"):
            offset_of(client, model="dropped")


def test_weights_that_were_written_over_are_loaded_again(bundle, observation, noise):
    with launch_daemon([str(bundle)]) as daemon, Client(daemon.endpoint, 60) as client:
        (weights := bundle / "fp32/step.weights").write_bytes(weights.read_bytes())
        reload(daemon, client)
        assert_lerobots_actions(client.predict(observation, noise=noise).actions)


@pytest.mark.parametrize("limit", ["machine", "control group"])
def test_a_model_that_does_not_fit_beside_the_old_one_is_not_loaded(link, fp32_bundle, tmp_path, limit):
    write(tmp_path / "proc", meminfo=f"MemAvailable:    {100_000 if limit == 'machine' else 9_000_000} kB")
    write(tmp_path / "proc/self", cgroup="0::/system.slice/taktd.service")
    (group := tmp_path / "sys/fs/cgroup/system.slice").mkdir(parents=True)
    (group / "memory.max").write_text("max\n" if limit == "machine" else "1000000000\n")
    (group / "memory.stat").write_text("anon 800000000\nfile 9000000000\nfile_mapped 100000000\n")
    with launch_daemon([str(link), f"--sysfs-root={tmp_path}/sys"]) as daemon, Client(daemon.endpoint) as client:
        point(link, fp32_bundle)
        assert "beside the old ones, and 0.10 GB is available" in reload(daemon, client)["reload"]["error"]
        assert offset_of(client) == 1


@pytest.mark.parametrize("backend", GPU_BACKENDS)
def test_on_a_gpu_the_old_model_is_freed_and_one_that_does_not_fit_is_refused(gpu_processes, tmp_path, backend):
    point(link := tmp_path / "arm", toy_bundle(tmp_path / "1"))
    with launch_daemon([str(link), f"--backend={backend}"]) as daemon, Client(daemon.endpoint, 60) as client:
        point(link, toy_bundle(tmp_path / "2", gain=2))
        assert reload(daemon, client)["models"][0]["cuda_graphs"] == "on"
        assert client.predict(TOY_OBSERVATION).actions[0, 0] == 2
        gpu_processes.set(memory_bytes=2**20)
        point(link, tmp_path / "1/bundle")
        assert "the models need at least" in reload(daemon, client)["reload"]["error"]
        assert client.predict(TOY_OBSERVATION).actions[0, 0] == 2
    assert daemon.process.returncode == 0  # The doubles fail the process on any leak or misuse.


def test_an_encoder_with_other_latents_is_refused_for_its_policys_sake(tmp_path):
    world, head = toy_pair(tmp_path)
    point(link := tmp_path / "encoder", world)
    with launch_daemon([str(head), str(link)]) as daemon, Client(daemon.endpoint) as client:
        before = client.predict({TOP: FRAME, STATE: [0, 0]}).actions
        point(link, converted(toy_world(tmp_path / "turned", rotation(1)), tmp_path / "other"))
        assert "gives other latents" in reload(daemon, client)["reload"]["error"]
        np.testing.assert_array_equal(client.predict({TOP: FRAME, STATE: [0, 0]}).actions, before)


def test_the_old_models_rows_never_steer_the_new_one(link, echo):
    steered = {"noise": NO_NOISE, "prefix": np.full((5, 2), 9.0), "delay_rows": 5}
    with launch_daemon([str(link)]) as daemon, Client(daemon.endpoint) as client:
        old = client.predict(observation(), model="arm", **steered)
        point(link, echo(2))
        reload(daemon, client)
        first, second = (client.predict(observation(), **steered) for _ in range(2))
        named = client.predict(observation(), prefix_from=old.fingerprint, **steered)
    assert (old.actions[0, 0], named.actions[0, 0]) == (9, 2)
    assert (first.actions[0, 0], first.model_changed, second.actions[0, 0]) == (2, True, 9)
    assert first.warnings == ("ignored the prefix, which is from another model",)


@pytest.mark.parametrize("carries_on", [False, True])
@pytest.mark.parametrize("mode", ["rtc", "ensemble"])
def test_a_controller_never_plays_a_blend_and_latches_unless_it_carries_on(link, echo, mode, carries_on):
    with (
        launch_daemon([str(link)]) as daemon,
        Client(daemon.endpoint) as client,
        Controller(client, mode=mode, horizon=5, auto_resume=carries_on, **PATIENT) as controller,
    ):
        planned, latched = set(), False
        for _ in controller.ticks(60):
            command = controller.step(observation())
            rows = set(np.round(controller.planned_actions(), 1).ravel().tolist())
            assert len(rows) <= 1
            if not planned and rows:
                point(link, echo(2))
                daemon.process.send_signal(signal.SIGHUP)
            if command.latched:
                assert (command.reason, planned) == ("model_changed", {1})
                latched = True
                controller.resume()
            if 2 in (planned := planned | rows):
                break
    assert (planned, latched) == ({1, 2}, not carries_on)


@pytest.mark.parametrize("until", ["listening", "ready"])
def test_a_reload_may_be_asked_for_at_any_time_and_does_not_hold_up_a_stop(link, slow_bundle, until):
    with launch_daemon([str(link)], until=until) as daemon, Client(daemon.endpoint, 60) as client:
        daemon.process.send_signal(signal.SIGHUP)
        wait_until(lambda: client.health()["reload"]["succeeded"] == 1)
        point(link, slow_bundle)
        daemon.process.send_signal(signal.SIGHUP)
        wait_until(lambda: client.health()["reload"]["under_way"])
        daemon.process.terminate()
        assert daemon.process.wait(30) == 0
        assert "Traceback" not in daemon.log.read_text()


def test_a_controller_does_not_carry_on_with_chunks_that_are_too_short(link, tmp_path):
    options = PATIENT | {"allow_infeasible": False, "auto_resume": True}
    with launch_daemon([str(link)]) as daemon, Client(daemon.endpoint) as client, Controller(client, **options) as arm:
        point(link, echo_policy(tmp_path / "short", rows=1))
        reload(daemon, client)
        command = next(command for _ in arm.ticks(60) if (command := arm.step(observation())).latched)
    assert (command.reason, "is not feasible" in command.detail) == ("model_changed", True)
