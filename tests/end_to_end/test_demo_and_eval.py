"""The built-in policy: served, evaluated in closed loop, and shown."""

import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress

import pytest
from PIL import Image

from support import assert_refused, load, taktd
from taktd.engines.builtin import SIM_POLICY
from taktd.robots import Client
from taktd.runtime.launch import launch_daemon

NO_GRAPHICS = os.environ | {"MUJOCO_GL": "disable"}


def evaluate(*arguments):
    result = taktd("eval", "--json", *arguments)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize("precision", SIM_POLICY)
def test_the_built_in_bundles_give_the_training_scripts_answers(precision):
    model = load(SIM_POLICY[precision])
    assert model.self_test().passed
    assert model.variant.precision == precision
    assert {case.answers_from for case in model.bundle.manifest.cases} == {"pytorch"}


def test_all_built_in_models_together_stay_under_10_mb():
    assert sum(path.stat().st_size for path in SIM_POLICY["fp32"].parent.rglob("*") if path.is_file()) < 10e6


def test_serve_without_a_bundle_serves_a_policy_that_sees_no_object_state():
    with launch_daemon([]) as daemon, Client(daemon.endpoint) as client:
        model = client.describe_model()
    assert [entry["type"] for entry in model["inputs"]] == ["image", "vector", "text"]
    assert model["inputs"][1]["joints"] == ["x", "y", "z", "gripper", "x_velocity", "y_velocity", "z_velocity"]
    assert [model["outputs"][0][key] for key in ("shape", "fps", "action_space")] == [[32, 4], 80, "velocity"]


def test_the_policy_needs_its_camera_and_its_instruction(simulator, tmp_path):
    result = evaluate(
        "--episodes", 8, "--control", "all", "--mode", "rtc", "--delay-ticks", 8, "--plot", tmp_path / "sweep.png"
    )
    whole, blind, misled = (cell["successes"] for cell in result["cells"])
    assert whole >= 7
    assert max(blind, misled) <= 1
    assert (result["episodes"], result["successes"]) == (24, whole + blind + misled)
    with Image.open(tmp_path / "sweep.png") as plot:
        assert plot.width > 500


def test_a_sweep_repeats_exactly_and_guidance_smooths_the_seams(simulator):
    sweep = ["--episodes", 4, "--seed", 100, "--mode", "async, rtc", "--delay-ticks", 8, "--precision", "int8"]
    result = evaluate(*sweep, "--jobs", 1)
    assert result == evaluate(*sweep, "--jobs", 2)
    plain, guided = result["cells"]
    assert (guided["mode"], guided["precision"], guided["horizon"], guided["starved_ticks"]) == ("rtc", "int8", 8, 0)
    assert guided["seam_jump_sigma"] < plain["seam_jump_sigma"] / 2


def test_a_sweep_over_solver_steps_has_a_cell_for_each_count(simulator):
    one, ten = evaluate("--episodes", 4, "--solver-steps", "10,1")["cells"]
    assert (one["solver_steps"], ten["solver_steps"]) == (1, 10)
    assert one["step_sigma"] != ten["step_sigma"]
    assert ten["step_sigma"] == evaluate("--episodes", 4)["cells"][0]["step_sigma"]


def test_ctrl_c_ends_a_sweep_and_all_its_processes(simulator):
    command = [sys.executable, "-m", "taktd.runtime", "eval", "--episodes", "100000", "--jobs", "1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        next(line for line in process.stderr if ": 25 of" in line)
        os.killpg(process.pid, signal.SIGINT)
        assert "Traceback" not in process.stderr.read()  # It ends only when the workers, which share it, have too.
    assert process.returncode != 0


def test_eval_refuses_a_policy_for_another_robot(simulator, fp32_bundle):
    assert_refused(taktd("eval", fp32_bundle), "not a policy for the simulator")


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (["eval"], "libosmesa6"),
        (["eval", "--mode", "rtc,fast"], "got 'fast'"),
        (["eval", "--delay-ticks", "1.5"], "whole numbers"),
        (["eval", "--plot", "absent/plot.png"], "writable folder"),
        (["eval", "policy", "--precision", "int8"], "a bundle has its own"),
        (["demo", "--mode", "fast"], "sync, async, ensemble, rtc"),
    ],
)
def test_a_mistake_gets_a_message(tmp_path, arguments, phrase):
    assert_refused(taktd(*arguments, cwd=tmp_path, env=NO_GRAPHICS), phrase)
    assert not any(tmp_path.iterdir())


def assert_pictures(folder):
    with Image.open(folder / "demo.gif") as video, Image.open(folder / "timeline.png") as timeline:
        assert video.n_frames > 5
        assert (255, 140, 0) in [colour for _, colour in timeline.crop((0, 55, 1200, 75)).getcolors(10**5)]  # Requests.


def test_without_graphics_the_demo_replays_and_says_how_to_get_more(tmp_path):
    result = taktd("demo", cwd=tmp_path, env=NO_GRAPHICS)
    assert result.returncode == 0, result.stderr
    for phrase in ("(recorded): replayed", "This was a replay", "apt install libosmesa6"):
        assert phrase in result.stdout
    assert "\x1b" not in result.stdout
    assert_pictures(tmp_path / "taktd-demo")


def test_the_demo_shows_the_simulator_live_in_a_terminal(simulator, tmp_path):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "taktd.runtime", "demo", "--episodes", "1", "--output", tmp_path]
    terminal = {"TERM": "xterm-256color", "COLUMNS": "100", "LINES": "30", "PYTHONUTF8": "1"}
    with (
        subprocess.Popen(command, stdout=theirs, env=os.environ | terminal) as process,
        os.fdopen(ours, "rb", 0) as screen,
    ):
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # How Linux says that the other end has closed.
            while more := screen.read(2**16):
                shown += more
    assert process.returncode == 0
    for phrase in ("▀", "moving", "open the faucet: ", "tick jitter"):
        assert phrase in shown.decode()
    assert_pictures(tmp_path)
