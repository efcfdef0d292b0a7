"""openpi's client, byte for byte over the real websockets library, and the real vla-eval harness."""

import asyncio
from contextlib import ExitStack
from urllib.request import urlopen

import msgpack
import numpy as np
import pytest
from vla_eval.benchmarks.base import StepBenchmark, StepResult
from vla_eval.connection import Connection
from vla_eval.runners.sync_runner import SyncEpisodeRunner
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from support import STATE, TOP, WRIST, wait_until
from support.adapter import ARM, adapted, advised_lines, listener_url
from support.family import assert_lerobots, family_case
from support.letterbox import as_openpi, scene
from taktd.engines.builtin import SIM_POLICY
from taktd.engines.verify.recording.reader import read_recording
from taktd.robots import Client
from taktd.robots.sim.tasks import TASKS
from taktd.runtime.launch import launch_daemon
from tools.references.echo_policy import LOOPS_FROM

TOKEN = "0123456789abcdef"
DROID = f"""
model = "act"
rows = 7
metadata = {{ reset_pose = [0, 1.5] }}
cameras = {{ "observation/exterior" = "top", "observation/wrist" = "wrist" }}
state = {{ "observation/joint_position" = {ARM}, "observation/gripper_position" = [5] }}
"""


def packed(value):
    if isinstance(value, np.generic):
        return {b"__npgeneric__": True, b"data": value.item(), b"dtype": value.dtype.str}
    return {b"__ndarray__": True, b"data": value.tobytes(), b"dtype": value.dtype.str, b"shape": value.shape}


def unpacked(entry):
    return np.ndarray(entry[b"shape"], entry[b"dtype"], entry[b"data"]) if b"__ndarray__" in entry else entry


def infer(connection, observation):
    connection.send(msgpack.packb(observation, default=packed))
    reply = connection.recv(30)
    return reply if isinstance(reply, str) else msgpack.unpackb(reply, object_hook=unpacked)


def droid(index=0):
    seen = family_case("act", index).inputs
    frames = {"observation/exterior": seen[TOP], "observation/wrist": seen[WRIST]}
    return frames | {"observation/joint_position": seen[STATE][:5], "observation/gripper_position": seen[STATE][5]}


@pytest.fixture(scope="module")
def served(family_bundle, tmp_path_factory):
    (folder := tmp_path_factory.mktemp("web")).joinpath("token").write_text(TOKEN)
    listeners = {
        "droid": ("openpi", DROID),
        "aloha": ("openpi", 'model = "pi0"\ntoken_file = "token"'),
        "pi0": ("openpi", 'model = "pi0"'),
        "harness": ("vla-eval", 'model = "pi0"'),
        "chunks": ("vla-eval", 'model = "act"'),
        "history": ("vla-eval", 'model = "diffusion_ddim"'),
    }
    models = {name: family_bundle(name) for name in ("act", "pi0", "diffusion_ddim")}
    with adapted(folder, models, listeners, "--max-clients=3", f"--record={folder}/ring") as daemon:
        yield daemon, folder / "ring"


def opened(served, name, **options):
    return connect(listener_url(served[0], name), compression=None, max_size=None, proxy=None, **options)


def test_openpi_is_greeted_and_gets_the_native_clients_actions(served):
    with opened(served, "droid") as connection, Client(served[0].endpoint) as native:
        assert msgpack.unpackb(connection.recv(30)) == {"reset_pose": [0, 1.5]}
        first, second = (infer(connection, droid(index) | {"prompt": "unread"}) for index in range(2))
        expected = native.predict(family_case("act", 1).inputs, model="act").actions
    np.testing.assert_array_equal(second["actions"], expected[:7])
    assert (first["server_timing"].keys(), second["server_timing"].keys()) == (
        {"infer_ms"},
        {"infer_ms", "prev_total_ms"},
    )
    assert type(first["policy_timing"]["infer_ms"]) is float
    with urlopen(listener_url(served[0], "droid").replace("ws", "http", 1) + "/healthz") as page:
        assert page.read() == b"OK\n"


def test_an_api_key_guards_it_and_alohas_nested_frames_reach_the_model_as_they_were(served):
    for headers in ({}, {"Authorization": "Api-Key wrong"}):
        with pytest.raises(InvalidStatus, match="401"):
            opened(served, "aloha", additional_headers=headers).__enter__()
    seen = family_case("pi0").inputs
    images = {"top": seen[TOP].transpose(2, 0, 1), "wrist": seen[WRIST].transpose(2, 0, 1), "cam_low": seen[TOP]}
    with opened(served, "aloha", additional_headers={"Authorization": f"Api-Key {TOKEN}"}) as connection:
        assert connection.recv(30) == b"\x80"
        actions = infer(connection, {"images": images, "state": seen[STATE], "prompt": seen["task"]})["actions"]
        assert "expected an instruction" in infer(connection, {"images": images, "state": seen[STATE]})
    with Client(served[0].endpoint) as native:
        wait_until(lambda: not native.health()["recorder"]["missed"] and recorded(served, "pi0"))
        noise = recorded(served, "pi0")[-1].load().noise
        np.testing.assert_array_equal(actions, native.predict(seen, model="pi0", noise=noise).actions)


def recorded(served, model):
    try:
        return read_recording(served[1].with_name(f"ring:{model}"))
    except Exception:  # Nothing has been written yet.
        return []


@pytest.mark.parametrize(
    ("message", "phrase"),
    [
        (b"\xc1", "expected msgpack"),
        ("hello", "a binary frame"),
        (msgpack.packb({"a": {b"__ndarray__": True, b"data": b"", b"dtype": "|O", b"shape": [0]}}), "array of numbers"),
        (msgpack.packb({"prompt": "x"}), "expected the cameras 'observation/exterior'"),
    ],
    ids=range(4),
)
def test_an_error_is_a_text_frame_and_then_the_code_1011(served, message, phrase):
    with opened(served, "droid") as connection:
        connection.recv(30)
        connection.send(message)
        assert phrase in connection.recv(30)
        with pytest.raises(ConnectionClosed) as caught:
            connection.recv(30)
    assert caught.value.rcvd.code == 1011


def test_a_browsers_page_and_a_client_too_many_are_refused(served):
    with pytest.raises(InvalidStatus, match="403"):
        opened(served, "droid", origin="http://example.test").__enter__()
    with ExitStack() as stack, Client(served[0].endpoint) as native:
        wait_until(lambda: native.health()["listeners"][1]["clients"] == 0)
        for _ in range(3):
            stack.enter_context(opened(served, "droid")).recv(30)
        with pytest.raises(InvalidStatus, match="503"):
            opened(served, "droid").__enter__()


def test_a_flag_is_enough_and_a_stopping_daemon_still_answers(echo):
    with launch_daemon([str(echo(1)), "--listen=openpi=ws://127.0.0.1:0"]) as daemon, Client(daemon.endpoint) as native:
        with opened((daemon,), "openpi") as connection:
            connection.recv(30)
            seen = {"top": np.zeros((8, 8, 3), np.uint8), "state": [LOOPS_FROM + 500, 0.0]}
            connection.send(msgpack.packb(seen, default=packed))
            wait_until(lambda: native.health()["busy"])
            daemon.process.terminate()
            assert msgpack.unpackb(connection.recv(30), object_hook=unpacked)["actions"][0, 1] == pytest.approx(
                1, abs=0.01
            )
        assert daemon.process.wait(30) == 0


def asked_once(served, name, observation):
    with opened(served, name) as connection:
        connection.recv(30)
        return infer(connection, observation)


def test_c2_alohas_letterboxed_frames_get_act_to_say_what_to_remove(served):
    frames = dict.fromkeys(("observation/exterior", "observation/wrist"), as_openpi(scene()).transpose(2, 0, 1))
    error = asked_once(served, "droid", droid() | frames)
    assert "48x64, as in training; got 224x224. Remove the client's resizing" in error
    assert "`resize_with_pad`" in error


def test_only_openpis_listener_knows_where_the_bars_around_a_black_scene_are(served):
    (frame := scene())[:20] = 0
    images = dict.fromkeys(("top", "wrist"), as_openpi(frame, 28).transpose(2, 0, 1))
    seen = {"images": images, "state": np.zeros(6), "prompt": "x", "task_description": "x"}
    assert asked_once(served, "pi0", seen)["actions"].shape == (10, 6)
    with pytest.raises(RuntimeError, match="cannot tell a client's bars from the scene"):
        with_harness(listener_url(served[0], "harness"), lambda connection: connection.act(seen))


def test_the_lines_in_an_error_about_names_make_the_same_request_work(served, family_bundle, tmp_path):
    seen = family_case("act").inputs
    request = {
        "observation/wrist_image_left": seen[WRIST],
        "observation/exterior_image_1_left": seen[TOP],
        "observation/joint_position": seen[STATE][:5],
        "observation/gripper_position": seen[STATE][5],
    }
    error = asked_once(served, "droid", request)
    assert "Which camera is which is a guess" in error
    table = f"{advised_lines(error)}\n{DROID.splitlines()[-1]}"
    with adapted(tmp_path, {"act": family_bundle("act")}, {"mended": ("openpi", table)}) as daemon:
        assert_lerobots(asked_once((daemon,), "mended", request)["actions"], "act")


def harness_view(seen):
    return {"images": {"top": seen[TOP], "wrist": seen[WRIST]}, "states": seen[STATE], "task_description": "x"}


def with_harness(url, work):
    async def run():
        async with Connection(url) as connection:
            return await work(connection)

    return asyncio.run(run())


def test_vla_eval_gets_a_chunk_row_by_row_and_a_new_one_in_a_new_episode(served):
    async def work(connection):
        views = [harness_view(family_case("act", index).inputs) for index in range(2)]
        rows = [(await connection.act(views[step > 0]))["actions"] for step in range(9)]
        await connection.start_episode({})
        rows.append((await connection.act(views[0]))["actions"])
        await connection.start_episode({})
        with pytest.raises(RuntimeError, match="expected the cameras"):
            await connection.act({"images": {}})
        return connection.server_info, np.array(rows), await connection.act(views[0])

    info, rows, after_error = with_harness(listener_url(served[0], "chunks"), work)
    first, second = (family_case("act", index).answers["action"] for index in range(2))
    np.testing.assert_allclose(rows, [*first[:8], second[0], first[0]], atol=1e-3)
    np.testing.assert_array_equal(after_error["actions"], rows[0])
    assert info["observation_params"] == {"send_state": True, "send_wrist_image": True}


def test_f16_vla_evals_history_is_of_consecutive_steps(served):
    frames = {name: family_case("diffusion_ddim").inputs[name][0] for name in (TOP, WRIST)}

    async def work(connection):
        for step in range(9):
            await connection.act(harness_view(frames | {STATE: np.full(6, step, np.float32)}))

    with_harness(listener_url(served[0], "history"), work)
    wait_until(lambda: len(recorded(served, "diffusion_ddim")) == 2)
    sent = [each.load().observation for each in recorded(served, "diffusion_ddim")]
    assert [seen[STATE][:, 0].tolist() for seen in sent] == [[0, 0], [7, 8]]
    np.testing.assert_array_equal(sent[0][TOP], [frames[TOP]] * 2)


class Simulated(StepBenchmark):
    """taktd's simulator as one of the harness's benchmarks."""

    def __init__(self, robot):
        super().__init__()
        self._robot = robot

    def get_tasks(self):
        return [{"name": task.name, "seed": seed} for seed, task in enumerate(TASKS)]

    def reset(self, task):
        self._robot.reset(TASKS[task["seed"]], task["seed"])

    def step(self, action):
        self._robot.act(action["actions"])
        return StepResult(obs=None, reward=0, done=self._robot.succeeded, info={})

    def make_obs(self, raw_obs, task):
        seen = self._robot.observe()
        frames = {name.rpartition(".")[2]: value for name, value in seen.items() if "images" in name}
        return {"images": frames, "state": seen[STATE], "task_description": seen["task"]}

    def get_step_result(self, step_result):
        return {"success": step_result.done}


def test_the_real_harness_completes_episodes(simulator):
    from taktd.robots.sim.robot import SimRobot

    async def work(connection):
        return [
            await SyncEpisodeRunner().run_episode(benchmark, task, connection, max_steps=200)
            for task in benchmark.get_tasks()
        ]

    with launch_daemon([str(SIM_POLICY["fp32"]), "--listen=vla-eval=ws://127.0.0.1:0"]) as daemon, SimRobot() as robot:
        benchmark = Simulated(robot)
        results = with_harness(listener_url(daemon, "vla-eval"), work)
    # The solver's noise is drawn anew, and about one episode in a hundred fails.
    assert sum(result["metrics"]["success"] for result in results) >= len(TASKS) - 2
