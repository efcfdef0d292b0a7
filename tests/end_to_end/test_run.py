"""`taktd run` against a real daemon, with real signals, terminals and files. Only the robot is a double."""

import functools
import itertools
import json
import os
import pty
import resource
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress

import numpy as np
import pytest
from typer.testing import CliRunner

from doubles.arm import START, Arm
from support import ROOT, taktd, wait_until
from support.family import JOINTS
from taktd.runtime.cli import app
from taktd.runtime.errors import StartupError
from taktd.runtime.launch import launch_daemon
from tools.references.echo_policy import echo_policy

HZ, MAX_SPEED, NAMES = 25, 100, ("pan.pos", "wheel.vel")
PROFILE = f"""format_version = 1
joints = [
    {{ name = "pan", low = -60, high = 60, max_speed = {MAX_SPEED} }},
    {{ name = "wheel", low = -inf, high = inf, max_speed = 20, max_acceleration = 1000 }},
]
"""
HOME = {"pan.pos": START, "wheel.vel": 0}
ENDINGS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A policy that always wants the joint 10 further, and turns the wheel."""
    with launch_daemon([str(echo_policy(tmp_path_factory.mktemp("run") / "echo", 10, NAMES))]) as daemon:
        yield daemon


@pytest.fixture
def flags(tmp_path):
    (tmp_path / "arm.toml").write_text(PROFILE)
    return ["run", "--robot.type=double", f"--limits={tmp_path}/arm.toml", f"--hz={HZ}"]


@pytest.fixture
def arm(monkeypatch):
    arm = Arm()
    monkeypatch.setattr("taktd.runtime.cli.run.make_robot", lambda _: arm)
    previous = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests themselves may run under nohup.
    yield arm
    signal.signal(signal.SIGHUP, previous)


@pytest.fixture
def log(tmp_path):
    return tmp_path / "commands.jsonl"


@pytest.fixture
def run(arm, flags, log, served):
    """Runs in this process. `story` is a generator that goes on by one step after each command."""

    def run(story=(), *more, endpoint=served.endpoint):
        outcome = []

        def steps():
            try:
                yield from story
                outcome.append("told to its end")
            except AssertionError as error:  # The run would take it for the robot's own.
                outcome.append(error)
                signal.raise_signal(signal.SIGINT)

        arm.after_send = functools.partial(next, steps(), None)
        own = [f"--endpoint={endpoint}", f"--command-log={log}", "--seconds=60"]
        result = CliRunner().invoke(app, [*flags, *own, *more])
        assert not story or outcome == ["told to its end"], result.output
        return result

    return run


def lines(path):
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def last(log):
    return [{}, *lines(log)][-1]


def until(condition):
    while not condition():
        yield


def moving(arm):
    return until(lambda: arm.pan > START + 5 and arm.sent[-1]["wheel.vel"] > 0)


def latched(log):
    return until(lambda: last(log).get("latched"))


def assert_came_home_slowly(arm, log, has_torque=False):
    assert (arm.sent[-1], arm.events, arm.has_torque) == (HOME, ["connect", "disconnect"], has_torque)
    way = [entry["action"] for entry in lines(log)[1:] if entry["phase"] == "return"]
    assert len(way) >= HZ
    assert np.abs(np.diff([action["pan.pos"] for action in way])).max() <= MAX_SPEED / 2 / HZ
    assert {action["wheel.vel"] for action in way} == {0}


def test_when_the_time_is_up_the_arm_returns_before_its_torque_goes_and_all_is_logged(run, arm, log):
    result = run((), "--seconds=2")
    assert result.exit_code == 0, result.exception
    assert_came_home_slowly(arm, log)
    header, *entries = lines(log)
    assert (header["format"], header["format_version"], header["joints"]) == ("taktd-commands", 1, list(NAMES))
    assert [entry["action"] for entry in entries] == arm.sent
    assert [entry["index"] for entry in entries] == list(range(len(entries)))
    assert (np.diff([entry["time_s"] for entry in entries]) > 0).all()
    assert (entries[0]["measured"], entries[0]["reason"]) == (HOME, "waiting")
    assert [entry["reason"] for entry in entries if entry["phase"] == "stop"] == ["time_up", "returned"]


@pytest.mark.parametrize(("number", "exit_code"), list(zip(ENDINGS, (0, 143, 0, 131), strict=True)))
def test_one_signal_stops_the_wheel_and_returns_the_arm(run, arm, log, number, exit_code):
    def story():
        yield from moving(arm)
        signal.raise_signal(number)
        yield
        assert arm.sent[-1] == arm.sent[-2] | {"wheel.vel": 0}

    assert run(story()).exit_code == exit_code
    assert_came_home_slowly(arm, log)


@pytest.mark.parametrize("commands_between", [0, 1, 5])
@pytest.mark.parametrize("numbers", list(itertools.pairwise([*ENDINGS, signal.SIGINT, signal.SIGINT])))
def test_a_second_signal_stops_all_motion_and_leaves_the_torque_on(run, arm, numbers, commands_between):
    before = []

    def story():
        yield from moving(arm)
        signal.raise_signal(numbers[0])
        yield from range(commands_between)
        signal.raise_signal(numbers[1])
        before.extend(arm.sent)

    result = run(story())
    after = arm.sent[len(before) :]
    assert after and all(action == before[-1] | {"wheel.vel": 0} for action in after)
    assert (arm.events[-1], arm.has_torque, "torque stays on" in result.output) == ("disconnect", True, True)


def test_without_the_return_the_arm_stops_where_it_is(run, arm):
    def story():
        yield from moving(arm)
        signal.raise_signal(signal.SIGINT)

    assert run(story(), "--no-return").exit_code == 0
    assert (arm.sent[-1], arm.has_torque) == (arm.sent[-2] | {"wheel.vel": 0}, False)


def test_a_camera_fault_holds_until_the_operator_resumes(run, arm, log):
    def story():
        yield from moving(arm)
        signal.raise_signal(signal.SIGUSR1)  # Too early to count.
        yield
        arm.camera.error = OSError("USB unplugged")
        yield from latched(log)
        held = arm.sent[-1]
        signal.raise_signal(signal.SIGUSR1)
        yield from range(3)
        arm.camera.error = None
        for _ in range(HZ // 2):
            assert (arm.sent[-1], held["wheel.vel"], arm.has_torque) == (held, 0, True)
            yield
        signal.raise_signal(signal.SIGUSR1)
        yield from moving(arm)
        signal.raise_signal(signal.SIGINT)

    result = run(story())
    assert result.exit_code == 0, result.exception
    said = [line for line in result.output.splitlines() if line.startswith(("The robot holds", "Cannot resume"))]
    assert ["USB unplugged" in line for line in said] == [True, True]
    assert "resume()" not in result.output
    assert f"kill -USR1 {os.getpid()}" in result.output
    assert_came_home_slowly(arm, log)


@pytest.mark.parametrize("fault", ["error", "is_connected"])
def test_a_camera_that_stays_dead_does_not_prevent_the_return_from_where_the_arm_is(run, arm, log, fault):
    def story():
        yield from moving(arm)
        setattr(arm.camera, fault, fault == "error" and OSError("USB unplugged"))
        yield from latched(log)
        signal.raise_signal(signal.SIGINT)
        yield
        arm.pan = 0.0
        yield
        assert abs(arm.pan) < 1

    result = run(story())
    assert isinstance(result.exception, StartupError), result.exception
    assert ("USB unplugged" if fault == "error" else "Arm is not connected") in str(result.exception)
    assert_came_home_slowly(arm, log)


def test_the_time_ends_a_latched_run_with_an_error(run, arm, log):
    def story():
        signal.raise_signal(signal.SIGTSTP)
        yield

    result = run(story(), "--seconds=1")
    assert "the robot was stopped" in str(result.exception)
    assert (lines(log)[2]["reason"], arm.events[-1]) == ("halted", "disconnect")
    assert all(action == HOME for action in arm.sent)


def test_the_time_does_not_start_an_arm_that_was_halted(run, arm, log):
    def story():
        yield from moving(arm)
        signal.raise_signal(signal.SIGTSTP)

    run(story(), "--seconds=3")
    assert (arm.pan > START + 5, arm.has_torque, last(log)["reason"]) == (True, True, "time_up")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTSTP])
def test_one_key_stops_a_return_that_the_time_began(run, arm, log, number):
    def story():
        yield from until(lambda: last(log).get("phase") == "return")
        signal.raise_signal(number)

    run(story(), "--seconds=2")
    assert (arm.pan > START + 1, arm.has_torque, last(log)["detail"]) == (True, True, number.name)


def test_a_blocked_return_does_not_open_the_gripper(arm, run, log, tmp_path):
    names = ("pan.pos", "gripper.pos")
    arm.action_features = dict.fromkeys(names, float)
    arm.observation_features = arm.action_features | {"top": (8, 8, 3)}
    arm.before_read = lambda: {"gripper.pos": arm.sent[-1]["gripper.pos"] if arm.sent else 0.0}
    (tmp_path / "arm.toml").write_text(PROFILE.replace("wheel", "gripper").replace("-inf", "0").replace("inf", "50"))

    def story():
        yield from until(lambda: arm.pan > START + 15)
        arm.is_stuck = True
        signal.raise_signal(signal.SIGINT)

    with launch_daemon([str(echo_policy(tmp_path / "echo", 10, names))]) as daemon:
        assert "did not reach its starting pose" in str(run(story(), endpoint=daemon.endpoint).exception)
    grips = [entry["action"]["gripper.pos"] for entry in lines(log)[1:] if entry["phase"] != "control"]
    assert min(grips) == max(grips) > 5


def test_a_reload_holds_and_a_model_that_does_not_fit_is_not_resumed(run, arm, log, tmp_path):
    bundle = echo_policy(tmp_path / "echo", 10, NAMES)

    def reload(daemon):
        echo_policy(bundle, 10, ("pan.pos", "elbow.pos"))
        daemon.process.send_signal(signal.SIGHUP)

    def story(reloading):
        yield from moving(arm)
        reloading.start()
        yield from latched(log)
        held = arm.sent[-1]
        signal.raise_signal(signal.SIGUSR1)
        for _ in range(5):
            yield
            assert (arm.sent[-1], arm.has_torque) == (held, True)
        signal.raise_signal(signal.SIGINT)

    with launch_daemon([str(bundle)]) as daemon:
        reloading = threading.Thread(target=reload, args=[daemon])
        result = run(story(reloading), endpoint=daemon.endpoint)
        reloading.join()
    assert isinstance(result.exception, StartupError), result.exception
    assert any("Cannot resume" in line and "elbow" in line for line in result.output.splitlines())
    assert_came_home_slowly(arm, log)


def test_a_read_that_hangs_keeps_neither_the_stop_nor_the_return_from_being_sent(run, arm, log):
    released = threading.Event()

    def story():
        yield from moving(arm)
        arm.before_read = lambda: released.wait() and None
        yield
        assert arm.sent[-1]["wheel.vel"] == 0
        signal.raise_signal(signal.SIGINT)

    result = run(story())
    released.set()
    assert "does not return from reading" in result.output
    assert_came_home_slowly(arm, log, has_torque=True)


@pytest.mark.parametrize("error", [ConnectionError("no status packet"), SystemExit(7), KeyboardInterrupt()], ids=repr)
def test_any_exception_in_a_write_ends_with_a_stop_and_the_return(run, arm, log, error):
    errors = [error] * (3 if isinstance(error, Exception) else 1)

    def fail():
        if errors:
            raise errors.pop()

    def story():
        yield from moving(arm)
        arm.before_send = fail

    result = run(story())
    assert result.exit_code != 0
    assert str(error) in str(result.exception)
    assert_came_home_slowly(arm, log)


def test_a_bus_that_stays_dead_is_reported_in_its_own_words(run, arm, log):
    def fail():
        raise ConnectionError("no status packet")

    def story():
        yield from moving(arm)
        arm.before_send = arm.before_read = fail

    assert str(run(story()).exception) == "cannot command the robot: no status packet"
    assert (last(log)["action"]["wheel.vel"], last(log)["error"]) == (0, "no status packet")
    assert arm.events[-1] == "disconnect"


def test_a_blocked_arm_stops_pushing_and_keeps_its_torque(run, arm):
    def story():
        yield from moving(arm)
        arm.is_stuck = True
        signal.raise_signal(signal.SIGINT)

    assert "did not reach its starting pose" in str(run(story()).exception)
    assert (arm.sent[-1], arm.has_torque) == ({"pan.pos": arm.pan, "wheel.vel": 0}, True)


@pytest.mark.parametrize("nth", range(5))
def test_one_wrong_reading_moves_neither_the_first_hold_nor_an_end_of_the_return(run, arm, log, nth):
    def misread_once():
        readings = iter([None] * nth + [{"pan.pos": -50.0}])
        arm.before_read = lambda: next(readings, None)

    def story():
        yield from moving(arm)
        signal.raise_signal(signal.SIGINT)
        yield
        misread_once()

    misread_once()
    assert run(story()).exit_code == 0
    assert min(action["pan.pos"] for action in arm.sent) == START
    assert_came_home_slowly(arm, log)


def test_a_camera_that_fails_from_the_start_is_reported_in_its_own_words(run, arm, log):
    arm.camera.error = OSError("USB unplugged")
    assert str(run().exception) == "cannot read the robot: USB unplugged"
    assert (arm.sent, arm.events, log.exists()) == ([], ["connect", "disconnect"], False)


def test_a_dry_run_sends_nothing_even_at_its_end(run, arm, log):
    result = run((), "--dry-run", "--seconds=1.5")
    assert (result.exit_code, arm.sent, "would send pan.pos" in result.output) == (0, [], True)
    assert lines(log)[0]["dry_run"] is True


def test_a_log_that_exists_or_cannot_be_written_is_refused_before_connecting(run, arm, log):
    log.write_text("an incident")
    assert "never overwritten" in str(run().exception)
    assert "No such file or directory" in str(run((), f"--command-log={log.parent}/missing/log").exception)
    assert (arm.events, log.read_text()) == ([], "an incident")


def test_each_run_gets_its_own_log_in_a_folder(run, tmp_path):
    for _ in range(2):
        assert run((), f"--command-log={tmp_path}", "--seconds=0.1", "--no-return").exit_code == 0
    assert len(list(tmp_path.glob("commands-*.jsonl"))) == 2


def test_a_velocity_is_not_sent_for_a_position_that_the_profile_names_otherwise(run, arm):
    arm.action_features = {"pan.pos": float, "wheel.pos": float}
    arm.observation_features = {"pan.pos": float, "wheel.vel": float, "top": (8, 8, 3)}
    assert "the policy gives a velocity for the robot's 'wheel.pos'" in str(run().exception)
    assert arm.events == []


def test_a_camera_of_a_size_that_the_policy_cannot_take_is_refused_before_connecting(arm, family_bundle):
    arm.action_features = {f"{name}.pos": float for name in JOINTS}
    arm.observation_features = arm.action_features | {"top": (48, 64, 3), "wrist": (480, 640, 3)}
    with launch_daemon([str(family_bundle("act"))]) as daemon:
        result = CliRunner().invoke(app, ["run", "--robot.type=double", f"--endpoint={daemon.endpoint}", "--mode=sync"])
    assert "wrist': expected a frame of 48x64, as in training; got 480x640" in str(result.exception)
    assert arm.events == []


def test_inspect_promises_any_size_only_of_a_policy_that_resizes(family_bundle, echo):
    fixed = taktd("inspect", family_bundle("act")).stdout
    assert ("uint8 RGB, 48x64" in fixed, "any size" in fixed) == (True, False)
    assert "any size" in taktd("inspect", echo(0)).stdout


@pytest.fixture
def sent(tmp_path):
    return tmp_path / "sent.jsonl"


@pytest.fixture
def process(flags, sent, served):
    """A process of its own, from when its wheel turns."""

    @contextmanager
    def started(*more, before=(), **streams):
        command = [*before, sys.executable, ROOT / "tests/doubles/arm.py", sent, *flags]
        command += [f"--endpoint={served.endpoint}", "--seconds=60", *more]
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL} | streams
        with subprocess.Popen(["env", "--default-signal", *command], **streams) as child:
            try:
                wait_until(lambda: last(sent).get("wheel.vel") and last(sent)["pan.pos"] > START + 5, 60)
                yield child
            finally:
                child.kill()

    return started


def test_a_hail_of_signals_still_ends_with_a_stop(process, sent):
    with process() as child:
        for number in itertools.cycle(ENDINGS):
            if child.poll() is not None:
                break
            child.send_signal(number)
            time.sleep(0.001)
    assert last(sent)["wheel.vel"] == 0


def test_enter_resumes_and_a_closed_terminal_ends_with_a_stop(process, sent, log):
    keyboard, terminal = pty.openpty()
    with process(
        f"--command-log={log}", before=["setsid", "--ctty"], stdin=terminal, stdout=terminal, stderr=terminal
    ) as child:
        os.close(terminal)
        os.write(keyboard, b"\x1a")  # Ctrl-Z
        wait_until(lambda: last(log).get("reason") == "halted")
        os.write(keyboard, b"\n")
        wait_until(lambda: last(sent)["wheel.vel"])
        os.close(keyboard)
        assert child.wait(60) == 0
    assert last(sent) == HOME


def test_a_closed_pipe_ends_the_run_with_the_return(process, sent):
    with process(stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as child:
        child.stdout.close()
        child.send_signal(signal.SIGTSTP)  # So that it has something to say.
        assert child.wait(30) == 1
    assert last(sent) == HOME


def test_a_full_pipe_does_not_hold_up_the_robot(process, sent):
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    with suppress(BlockingIOError):
        while True:
            os.write(writer, b"x")
    os.set_blocking(writer, True)
    with process(stdout=writer, stderr=writer) as child:
        child.send_signal(signal.SIGINT)
        wait_until(lambda: last(sent) == HOME)
        os.close(reader)
        os.close(writer)
        child.wait(30)
    assert last(sent) == HOME


def test_the_log_survives_a_kill(process, sent, log):
    with process(f"--command-log={log}") as child:
        seen = lines(sent)
        wait_until(lambda: len(lines(log)) > len(seen))
        child.kill()
    assert [entry["action"] for entry in lines(log)[1:]][: len(seen)] == seen


def test_a_log_that_cannot_grow_neither_ends_the_run_nor_holds_half_a_line(process, sent, log):
    with process(f"--command-log={log}", stderr=subprocess.PIPE, text=True) as child:
        resource.prlimit(child.pid, resource.RLIMIT_FSIZE, (log.stat().st_size + 10_000,) * 2)
        assert any("The run goes on" in line for line in child.stderr)
        child.send_signal(signal.SIGINT)
        assert ("lacks" in child.stderr.read(), child.wait(30)) == (True, 0)
    assert (last(sent), log.read_text()[-1]) == (HOME, "\n")
    assert 1 < len(lines(log)) < len(lines(sent))
