"""Segmenters and world models in a real daemon. Nothing here depends on how fast the machine is."""

import io
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import zmq
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from support import assert_lerobots_actions, assert_refused, taktd, wait_until
from support.model import MODELS, converted, iou, oracle_case, relative_error
from taktd.engines.builtin import SIM_POLICY, SIM_SEGMENTER, SIM_WORLD
from taktd.engines.families.checkpoint.config import Hints
from taktd.robots import Client, Controller, Prompt, RequestError, RobotStatus, UnavailableError
from taktd.robots.observations import made_up_observation
from taktd.robots.sim.tasks import CAMERA, LABELS, TASKS
from taktd.robots.wire import Message
from taktd.runtime.launch import launch_daemon

PATIENT = {"max_hold_s": 30, "frozen_after_s": None, "allow_infeasible": True}


@pytest.fixture(scope="module")
def endpoint(model_bundle, fp32_bundle):
    models = [f"{name}={model_bundle(name)}" for name in ("sam2", "wan", "tdmpc")]
    with launch_daemon([f"arm={fp32_bundle}", *models]) as daemon:
        yield daemon.endpoint


@pytest.fixture
def client(endpoint):
    with Client(endpoint, 60) as connected:
        yield connected


@pytest.fixture(scope="module")
def built_in():
    with launch_daemon([]) as daemon, Client(daemon.endpoint, 60) as connected:
        yield connected


def refusal_of(call, *arguments, **options):
    with pytest.raises(RequestError) as refusal:
        call(*arguments, **options)
    return refusal.value.code


def test_masks_come_with_their_labels_and_scores(client):
    case = oracle_case("sam2")
    masks = client.segment(case["frame"], [Prompt(case["points"][0], label="=cup\n"), Prompt(box=case["boxes"][0])])
    assert [(mask.label, mask.prompt, mask.size) for mask in masks] == [("=cup\n", 0, (60, 90)), (None, 1, (60, 90))]
    assert min(iou(masks[0].pixels, case["chosen"][0]), iou(masks[1].pixels, case["chosen"][2])) >= 0.99
    assert masks[0].score == pytest.approx(case["scores"][0, 1:].max(), abs=1e-4)
    Image.fromarray(case["frame"]).save(jpeg := io.BytesIO(), "JPEG")
    assert [mask.size for mask in client.segment(jpeg.getvalue(), points=(3, 4), candidates=True)] == [(60, 90)] * 3


def test_encoding_imagining_and_decoding(client):
    case, clip = oracle_case("tdmpc"), oracle_case("wan")
    encoded = client.encode(case, model="tdmpc")
    for start in (case, encoded, encoded.latent):
        imagined = client.imagine(start, case["actions"], model="tdmpc")
        assert relative_error(imagined.latents, case["future"]) < 1e-5
        assert (
            relative_error(np.stack([imagined.rewards, imagined.values]), np.stack([case["rewards"], case["values"]]))
            < 1e-5
        )
    frames = client.decode(client.encode(clip, model="wan"), model="wan").frames
    assert frames.dtype == np.uint8 and np.abs(frames - clip["pixels"]).max() < 0.501


def test_wrong_requests_get_typed_errors_and_harm_nothing(client, observation, noise):
    case, frame = oracle_case("tdmpc"), oracle_case("sam2")["frame"]
    encoded = client.encode(case, model="tdmpc")
    assert refusal_of(client.segment, frame) == refusal_of(client.segment, frame, points=(1, 2, 3)) == "invalid_prompt"
    assert refusal_of(client.segment, frame[..., 0], points=(1, 2)) == "invalid_observation"
    assert refusal_of(client.encode, {}, model="tdmpc") == "invalid_observation"
    assert refusal_of(client.encode, case) == "unknown_model"
    assert refusal_of(client.imagine, encoded, np.zeros((300, 4)), model="tdmpc") == "invalid_actions"
    assert refusal_of(client.imagine, np.zeros(3), case["actions"], model="tdmpc") == "invalid_latent"
    assert refusal_of(client.decode, encoded, model="wan") == "invalid_latent"
    assert refusal_of(client.decode, np.zeros((9000, 4, 2, 3)), model="wan") == "too_large"
    assert refusal_of(client.imagine, encoded, case["actions"], frames=True, model="tdmpc") == "incompatible_model"
    assert refusal_of(client.predict, observation, model="sam2") == "incompatible_model"
    assert refusal_of(Controller, client, model="wan") == "incompatible_model"
    assert_lerobots_actions(client.predict(observation, noise=noise).actions)
    models = {model["name"]: model for model in client.health()["models"]}
    assert [model["kind"] for model in models.values()] == ["policy", "segmentation", "world", "world"]
    assert not any(model["fault"] for model in models.values())


ARRAYS = [
    np.zeros((8, 8, 3), np.uint8),
    np.zeros(16, np.float32),
    np.zeros((2, 4)),
    np.zeros(()),
    np.zeros((0, 4, 2, 3)),
]
ENTRIES = [{"dtype": array.dtype.name, "shape": array.shape, "payload": index} for index, array in enumerate(ARRAYS)]
SCALARS = st.none() | st.booleans() | st.integers(-9, 9) | st.floats() | st.text(max_size=3) | st.sampled_from(ENTRIES)
KEYS = st.sampled_from(["points", "background", "box", "label", "video"])
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=4) | st.dictionaries(KEYS, inner, max_size=3), max_leaves=8
)
FIELDS = {
    "segment": {"model": "sam2", "frame": ENTRIES[0], "prompts": [{"points": [[1, 1]]}], "candidates": None},
    "encode": {"model": "wan", "observation": {}},
    "imagine": {"model": "tdmpc", "latent": ENTRIES[1], "latent_space": None, "actions": ENTRIES[2], "frames": None},
    "decode": {"model": "wan", "latents": None},
}


@given(st.sampled_from([(op, field) for op, fields in FIELDS.items() for field in fields]), VALUES)
def test_no_value_in_any_field_gets_past_the_checks(endpoint, place, value):
    header = {"id": 1, "op": place[0], **FIELDS[place[0]], place[1]: value}
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.rcvtimeo = 30_000
        socket.connect(endpoint)
        socket.send_multipart(Message(header, [array.tobytes() for array in ARRAYS]).encode())
        reply = Message.decode(socket.recv_multipart()).header
    assert reply.get("error", {}).get("code") not in ("internal", "inference_failed")


def test_policies_are_answered_in_the_middle_of_a_long_request_and_neither_is_changed(client, observation, noise):
    case = oracle_case("tdmpc")
    actions = np.tile(np.pad(case["actions"][:1], ((0, 0), (0, 251), (0, 0))), (1024, 1, 1))
    with client.twin() as other, ThreadPoolExecutor(1) as pool:
        long = pool.submit(client.imagine, case, actions, model="tdmpc")
        wait_until(lambda: client.health()["busy"])
        assert_lerobots_actions(client.predict(observation, noise=noise).actions)
        assert relative_error(other.imagine(case, case["actions"], model="tdmpc").latents, case["future"]) < 1e-5
        assert not long.done()
        assert relative_error(long.result().latents[-1, :5], case["future"][0]) < 1e-5


def test_a_stage_longer_than_any_gap_is_reported_and_runs_once_the_robot_has_stopped(tmp_path):
    wan = converted(MODELS / "wan", tmp_path / "wan", hints=Hints(size=(256, 256)), only_for="cpu")
    clip = {"video": np.zeros((129, 256, 256, 3), np.uint8)}
    with launch_daemon([str(SIM_POLICY["fp32"]), str(wan)]) as daemon, Client(daemon.endpoint, 60) as client:
        observation = made_up_observation(client.describe_model()["inputs"])
        with client.twin() as other, ThreadPoolExecutor(1) as pool:
            client.predict(observation, robot=RobotStatus("eager", hz=1000))
            request = pool.submit(other.encode, clip)
            while not request.done():
                client.predict(observation, robot=RobotStatus("eager", hz=1000))
        with pytest.raises(UnavailableError, match="leave gaps of at most") as refusal:
            request.result()
        health = client.health()
        assert (refusal.value.code, health["status"], health["models"][1]["drops"]) == (
            "no_room",
            "degraded",
            {"no_room": 1},
        )
        assert any("wan has no room" in cause for cause in health["causes"])
        assert client.encode({"video": clip["video"][0]}).latent.shape == (4, 32, 32)


def test_the_built_in_models_see_and_foresee_an_unseen_episode(built_in, simulator):
    from taktd.robots.sim.robot import SimRobot

    with SimRobot(256) as robot:
        for task in TASKS[1:3]:
            robot.reset(task, seed=7)
            truth = robot.labels()
            masks = built_in.segment(robot.observe()[CAMERA])
            assert [mask.label for mask in masks] == [LABELS[index] for index in np.unique(truth)]
            assert all(iou(mask.pixels, truth == LABELS.index(mask.label)) > 0.9 / 1.1 for mask in masks)
    with SimRobot() as robot:
        robot.reset(TASKS[2], seed=7)
        before, actions = robot.observe(), np.tile([0.3, 0.3, -0.3, 1], (8, 1))
        for action in actions:
            robot.act(action)
        after = np.float32(robot.observe()[CAMERA])
    frames = [
        *built_in.imagine(before, [actions, actions * (-1, -1, -1, 1)], frames=True).frames[:, -1],
        before[CAMERA],
    ]
    right, wrong, repeated = (np.mean((frame - after) ** 2) for frame in frames)
    assert right < 0.5 * repeated and right < 0.5 * wrong


def test_the_controller_holds_when_the_object_is_moved_and_not_before(built_in, simulator):
    from taktd.robots.sim.robot import SimRobot

    with SimRobot() as robot, Controller(built_in, world="sim-world", on_surprise="hold", **PATIENT) as controller:
        robot.reset(TASKS[0], seed=3)

        def play_until(condition):
            for _ in controller.ticks(seconds=60):
                robot.act((command := controller.step(robot.observe())).action)
                if condition(command):
                    return command
            raise AssertionError("the condition never held")

        play_until(lambda _: controller.report().predictions.get("confirmed", 0) >= 3)
        assert not controller.latched
        robot.scene.move_object(np.random.default_rng(0), 0.08)
        command = play_until(lambda command: command.latched)
        assert (command.reason, command.action[:3].tolist()) == ("surprise", [0, 0, 0])
        assert command.surprise > built_in.describe_model("sim-world")["surprise"]["threshold"]
        controller.resume()
        play_until(lambda command: not command.holding)


def test_a_surprise_is_not_lost_while_the_daemon_is_too_busy_to_judge_it(built_in, monkeypatch):
    from taktd.robots.control.surprise import Stretch

    judge, observation, ticks = Stretch.surprise, made_up_observation(built_in.describe_model()["inputs"]), []

    def refuse_at_first(stretch, client, world):
        if len(ticks) < 120:
            raise UnavailableError("the queue is full", "busy")
        return judge(stretch, client, world) * (stretch.before[CAMERA] != stretch.after[CAMERA]).any()

    monkeypatch.setattr(Stretch, "surprise", refuse_at_first)
    with Controller(built_in, world="sim-world", on_surprise="hold", surprise_threshold=1e-6, **PATIENT) as controller:
        for tick in controller.ticks(20):
            ticks.append(command := controller.step(observation | {CAMERA: observation[CAMERA] // (1 + (tick > 60))}))
            if command.latched:
                break
    assert (command.reason, len(ticks) >= 120) == ("surprise", True)


def test_a_controller_that_is_to_hold_on_surprise_does_not_go_on_unwatched(built_in):
    observation = made_up_observation(built_in.describe_model()["inputs"])
    observation[CAMERA] = observation[CAMERA].repeat(2, 0).repeat(2, 1)  # The policy resizes; the world model does not.
    with Controller(built_in, world="sim-world", on_surprise="hold", **PATIENT | {"max_hold_s": 2}) as controller:
        command = next(command for _ in controller.ticks(60) if (command := controller.step(observation)).latched)
    assert command.reason == "unwatched" and "96x96" in command.detail
    assert refusal_of(Controller, built_in, on_surprise="hold") == "invalid_argument"
    assert refusal_of(Controller, built_in, world="sim-segmenter") == "incompatible_model"


@pytest.mark.parametrize(
    ("bundle", "fact"), [(SIM_SEGMENTER, "masks for background, gripper"), (SIM_WORLD, "imagine: latent")]
)
def test_the_commands_take_every_kind_of_bundle(bundle, fact):
    assert fact in taktd("inspect", bundle).stdout
    assert "Passed." in taktd("verify", bundle).stdout
    assert json.loads(taktd("bench", bundle, "--requests=3", "--json").stdout)["requests"] == 3
    assert_refused(
        taktd("convert", bundle, "unused", "--precision=int8", "--tolerance=action_max_sigma=1"),
        "for this model, expected",
    )
