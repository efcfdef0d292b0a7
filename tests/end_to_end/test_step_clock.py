"""The controller on a simulator's steps, against real daemons. The echo policy's answers are arithmetic."""

import random
import signal
import threading
import time

import numpy as np
import pytest

from support import STATE, TOP, WRIST
from taktd.robots import Client, Controller, RequestError
from taktd.robots.control.surprise import Stretch
from taktd.robots.errors import failure
from taktd.robots.observations import made_up_observation
from taktd.robots.sim import tasks
from taktd.runtime.launch import launch_daemon
from tools.references.echo_policy import CAMERA, LIMITS, ROWS, echo_policy, observation

HZ = 50
STEPS = {"clock": "steps", "limits": LIMITS}


class Watched(Client):
    """Keeps what it sends, waits to be let through, and dawdles for a random while."""

    def __init__(self, endpoint, slowest_s=0.0, timeout_s=60):
        super().__init__(endpoint, timeout_s)
        self.gate, self.sent, self.slowest_s = threading.Event(), [], slowest_s
        self.gate.set()

    def predict(self, observation, **options):
        self.sent.append((observation, options))
        assert self.gate.wait(60)
        time.sleep(random.uniform(0, self.slowest_s))
        return super().predict(observation, **options)


@pytest.fixture(scope="module")
def endpoint(echo):
    with launch_daemon([str(echo(1.0))]) as daemon:
        yield daemon.endpoint


@pytest.fixture
def client(endpoint):
    with Watched(endpoint) as watched:
        yield watched


def play(controller, steps, pose=(0, 0)):
    """A gym loop, whose arm follows at once and whose frames are all the same."""
    commands = []
    for _ in range(steps):
        commands.append(controller.step(observation(*pose)))
        pose = commands[-1].action
    return commands


def actions_of(commands):
    return np.array([command.action for command in commands])


def test_a_gym_loop_gets_a_new_action_on_each_of_100_steps(client):
    with Controller(client, horizon=10, **STEPS) as controller:
        actions = actions_of(play(controller, 100))
        report = controller.report()
    assert len(np.unique(actions, axis=0)) == 100
    # Each chunk is its observation's state plus 1, and a thousandth of its noise.
    noise = np.concatenate([options["noise"][:10] for _, options in client.sent])
    states = np.repeat([[0, 0], *actions[9:-1:10]], 10, axis=0)
    np.testing.assert_allclose(actions, states + 1 + noise / 1000, atol=1e-5)
    assert (report.held_ticks, report.early_ticks, report.requests) == ({}, 0, {"used": 10})


@pytest.mark.parametrize("delay_ticks", [0, 1, 7])
@pytest.mark.parametrize("mode", ["sync", "async", "ensemble", "rtc"])
def test_a_slow_daemon_changes_no_command_and_each_chunk_takes_the_delay(endpoint, mode, delay_ticks):
    def run(slowest_s):
        with (
            Watched(endpoint, slowest_s) as client,
            Controller(client, mode=mode, horizon=8, delay_ticks=delay_ticks, **STEPS) as controller,
        ):
            commands = [(*each.action, each.reason, each.queued_ticks) for each in play(controller, 30)]
            return commands, controller.exchanges(), controller.verdict

    commands, exchanges, verdict = quick = run(0)
    assert quick == run(0.01)
    assert [command[2] for command in commands[: delay_ticks + 1]] == ["waiting"] * delay_ticks + [None]
    assert {round((each.ended_s - each.sent_s) * HZ, 6) for each in exchanges} == {delay_ticks}
    assert (verdict.delay_ticks, verdict.latency_ms) == (delay_ticks, pytest.approx(1e3 * delay_ticks / HZ))


@pytest.mark.parametrize("seed", range(8))
def test_any_sequence_of_calls_gives_the_same_commands_with_a_slow_daemon(endpoint, seed):
    def run(slowest_s):
        rng, commands = random.Random(seed), []
        options = {"mode": ["sync", "async", "ensemble", "rtc"][seed % 4], "delay_ticks": rng.randrange(4)}
        with Watched(endpoint, slowest_s) as client, Controller(client, horizon=3, **options, **STEPS) as controller:
            calls = [controller.reset, controller.stop, controller.halt, controller.resume, controller.resume]
            for _ in range(12):
                commands += play(controller, rng.randint(1, 8), commands[-1].action if commands else (0, 0))
                rng.choice([*calls, lambda: controller.step(None)])()
            return actions_of(commands).tolist(), [command.reason for command in commands], controller.exchanges()

    assert run(0) == run(0.01)


def test_real_time_causes_no_hold_and_ticks_do_not_pause(client):
    with Controller(client, max_hold_s=0.01, max_age_s=0.01, frozen_after_s=0.01, **STEPS) as controller:
        assert not client.sent
        for captured_s in (0.0, time.monotonic(), None):
            assert controller.step(observation(), captured_s=captured_s).reason is None
            time.sleep(0.05)
        assert sum(1 for _ in controller.ticks(seconds=3600)) == 3600 * HZ


def test_a_hold_latches_after_its_time_in_steps(client):
    with Controller(client, max_hold_s=0.21, **STEPS) as controller:
        controller.step(observation())
        assert [controller.step(None).latched for _ in range(12)] == [False] * 11 + [True]


def test_an_episode_depends_on_its_seed_and_not_on_where_the_last_one_ended(client):
    def episode(seed, steps_before):
        with Controller(client, horizon=4, delay_ticks=3, seed=9, **STEPS) as controller:
            play(controller, steps_before, pose=(40, -40))
            controller.reset(seed=seed)
            return actions_of(play(controller, 12)).tolist()

    assert episode(1, 0) == episode(1, 1) == episode(1, 5) == episode(1, 8) != episode(2, 0)
    assert episode(None, 0) == episode(9, 0)


def test_only_the_step_at_which_a_chunk_is_due_waits(client):
    client.gate.clear()
    with Controller(client, delay_ticks=3, **STEPS) as controller:
        assert [command.reason for command in play(controller, 3)] == ["waiting"] * 3
        threading.Timer(0.1, client.gate.set).start()
        assert not controller.step(observation()).holding


@pytest.mark.parametrize("delay_ticks", [0, 2])
def test_halt_and_close_end_a_wait(client, delay_ticks):
    client.gate.clear()
    with Controller(client, delay_ticks=delay_ticks, **STEPS) as controller:
        play(controller, delay_ticks)
        threading.Timer(0.05, controller.halt).start()
        assert {(each.reason, each.latched, *each.action) for each in play(controller, 9)} == {("halted", True, 0, 0)}
        assert controller.report().requests == {"abandoned": 1}
        controller.resume()
        client.gate.set()
        assert not play(controller, 4)[-1].holding
        client.gate.clear()
        threading.Timer(0.05, controller.close).start()
        with pytest.raises(RequestError, match="controller is closed"):
            play(controller, ROWS)
    client.gate.set()


def test_a_daemon_that_hangs_costs_one_time_out_and_another_model_is_taken_on_resume(echo, tmp_path):
    with launch_daemon([str(echo(1.0))]) as daemon:
        client = Watched(daemon.endpoint)
        controller = Controller(client, horizon=1, max_hold_s=0.25, **STEPS)
        first = controller.step(observation())
        client.timeout_s = 0.5
        daemon.process.send_signal(signal.SIGSTOP)
        held = play(controller, 15, first.action)
        daemon.process.kill()
    assert {(command.reason, *command.action) for command in held} == {("timeout", *first.action)}
    assert (held[-1].latched, len(client.sent)) == (True, 2)
    controller.resume()
    assert play(controller, 6, first.action)[-1].reason == "daemon_lost"
    client.timeout_s = 60
    shorter = echo_policy(tmp_path / "echo", -1.0, rows=20)  # Its noise has another shape.
    with launch_daemon([str(shorter)], bind=daemon.endpoint), client, controller:
        assert play(controller, 8, first.action)[-1].reason == "model_changed"
        controller.resume()
        assert (play(controller, 20, first.action)[-1].action < first.action - 1).all()


def test_a_function_renders_only_the_frames_that_are_sent(client):
    rendered = []

    def render():
        rendered.append(tick)
        return np.full((8, 8, 3), tick, np.uint8)

    with Controller(client, horizon=5, **STEPS) as controller:
        for tick in controller.ticks(seconds=12 / HZ):  # noqa: B007
            controller.step(observation() | {CAMERA: render})
        assert rendered == [seen[CAMERA].max() for seen, _ in client.sent] == [0, 5, 10]
        for broken, phrase in ((lambda: 1 / 0, "ZeroDivisionError"), (lambda: None, "None"), (str, "an array")):
            controller.reset()
            commands = [controller.step(observation() | {CAMERA: broken}) for _ in range(6)]
            assert (all(each.holding for each in commands), phrase in commands[-1].detail) == (True, True)


def test_a_history_is_of_consecutive_steps_and_begins_anew_with_an_episode(family_bundle):
    with (
        launch_daemon([str(family_bundle("diffusion_ddim"))]) as daemon,
        Watched(daemon.endpoint) as client,
        Controller(client, mode="sync", horizon=3, clock="steps") as controller,
    ):
        for tick in range(12):
            if tick == 8:
                controller.reset()
            frame = np.full((48, 64, 3), tick, np.uint8)
            controller.step({TOP: frame, WRIST: frame.copy, STATE: np.zeros(6)})
    for camera in (TOP, WRIST):
        sent = [seen[camera][:, 0, 0, 0].tolist() for seen, _ in client.sent]
        assert sent == [[0, 0], [2, 3], [5, 6], [8, 8], [10, 11]]


@pytest.fixture(scope="module")
def built_in():
    with launch_daemon([]) as daemon, Client(daemon.endpoint, 60) as client:
        yield client


def test_a_surprise_comes_one_step_after_its_stretch_however_slow_the_world_model(built_in, monkeypatch):
    judge = Stretch.surprise

    def slowly(stretch, client, world):
        time.sleep(0.03)
        return judge(stretch, client, world) * (stretch.before[tasks.CAMERA] != stretch.after[tasks.CAMERA]).any()

    monkeypatch.setattr(Stretch, "surprise", slowly)
    options = {"world": "sim-world", "on_surprise": "hold", "surprise_threshold": 1e-6, "delay_ticks": 2}
    seen = made_up_observation(built_in.describe_model()["inputs"])
    steps, frame = built_in.describe_model("sim-world")["surprise"]["steps"], seen[tasks.CAMERA]
    with Controller(built_in, clock="steps", **options) as controller:
        frames = [frame] * (3 * steps) + [frame // 2] * 2
        commands = [controller.step(seen | {tasks.CAMERA: each.copy}) for each in frames]
        assert controller.report().predictions == {"confirmed": 2, "surprising": 1}
    assert [command.reason for command in commands[-2:]] == [None, "surprise"]


def test_a_world_model_that_is_away_ends_in_a_latch_and_not_in_an_endless_wait(built_in, monkeypatch):
    def away(*_):
        raise failure("timeout", "timed out")

    monkeypatch.setattr(Stretch, "surprise", away)
    seen = made_up_observation(built_in.describe_model()["inputs"])
    with Controller(built_in, clock="steps", world="sim-world", on_surprise="hold", max_hold_s=0.1) as controller:
        assert [controller.step(seen) for _ in controller.ticks(seconds=1)][-1].reason == "unwatched"


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"clock": "sim"}, "expected 'wall' or 'steps'"),
        ({"delay_ticks": 2}, "delay_ticks is for a simulator"),
        ({"seed": 0}, "seed is for a simulator"),
        *(
            ({"clock": "steps", "delay_ticks": bad}, "delay_ticks: expected a whole")
            for bad in (-1, 0.5, None, 10**400)
        ),
        *(({"clock": "steps", "seed": bad}, "seed: expected a whole") for bad in (-1, "1", [], [1, 0.5])),
        ({"clock": "steps", "delay_ticks": ROWS // 2 + 1}, f"not feasible.*delay_ticks={ROWS // 2} or less"),
    ],
)
def test_a_wrong_option_is_refused(client, options, phrase):
    with pytest.raises(RequestError, match=phrase):
        Controller(client, limits=LIMITS, **options)
