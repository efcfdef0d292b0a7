"""The real client against a real daemon process."""

import io
import logging
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from support import (
    INPUT_STATISTICS,
    STATE,
    TOP,
    WRIST,
    assert_lerobots_actions,
    edited_tensors,
    lerobot_case,
    make_bundle,
)
from taktd.robots import Client, ModelError, RequestError
from taktd.runtime.launch import launch_daemon

FRAME = lerobot_case()[0][TOP]


def jpeg_file(frame):
    stream = io.BytesIO()
    Image.fromarray(frame).save(stream, "JPEG")
    return stream.getvalue()


def test_the_daemon_returns_lerobots_actions(client, observation, noise):
    chunk = client.predict(observation, noise=noise)
    assert_lerobots_actions(chunk.actions)
    assert chunk.actions.flags.writeable
    assert (chunk.model, chunk.warnings) == ("arm", ())


def test_the_timings_nest(client, observation):
    timing = client.predict(observation).timing
    assert list(timing.stages_ms) == ["prepare", "resize", "vision", "prefix", "step", "finish"]
    assert 0 < sum(timing.stages_ms.values()) <= timing.engine_ms
    assert timing.queue_ms + timing.decode_ms + timing.engine_ms <= timing.daemon_ms < timing.round_trip_ms


def test_ordinary_spellings_of_an_observation_give_the_same_actions(client, observation, noise):
    respelt = {
        TOP: observation[TOP].transpose(2, 0, 1).astype(np.float32) / 255,
        WRIST: observation[WRIST][..., ::-1].copy()[..., ::-1],
        STATE: observation[STATE].tolist(),
        "task": np.array(observation["task"] + "\n"),
    }
    np.testing.assert_array_equal(*(client.predict(each, noise=noise).actions for each in (observation, respelt)))


def test_a_jpeg_gives_the_actions_of_its_decoded_frame(client, observation, noise):
    data = jpeg_file(FRAME)
    frames = (data, np.asarray(Image.open(io.BytesIO(data))))
    np.testing.assert_array_equal(*(client.predict(observation | {TOP: each}, noise=noise).actions for each in frames))


def test_the_client_can_compress_frames(daemon, client, observation, noise):
    exact = client.predict(observation, noise=noise).actions
    errors = []
    for quality in (100, 5):
        with Client(daemon.endpoint, jpeg_quality=quality) as compressing:
            errors.append(np.abs(compressing.predict(observation, noise=noise).actions - exact).mean())
    assert 0 < errors[0] < errors[1] / 4


@pytest.mark.parametrize(
    ("change", "code", "message"),
    [
        ({WRIST: ..., "wrist_top": FRAME}, "invalid_observation", f"Expected .*'{WRIST}'.*got .*'wrist_top'"),
        ({TOP: ...}, "invalid_observation", f"lacks '{TOP}'"),
        ({"task": ...}, "invalid_observation", "lacks 'task'"),
        ({STATE: np.zeros(7)}, "invalid_observation", r"shape \(6,\), got float64 of shape \(7,\)"),
        ({STATE: [np.nan] * 6}, "invalid_observation", "NaN at index 0"),
        ({STATE: [[1], [2, 3]]}, "invalid_observation", "expected an array"),
        ({STATE: np.zeros(6, object)}, "invalid_observation", "got dtype 'object'"),
        ({TOP: None}, "invalid_observation", "got None"),
        ({TOP: FRAME / 100}, "invalid_observation", "ambiguous"),
        ({TOP: np.zeros((3, 64, 3), np.uint8)}, "invalid_observation", "first or last"),
        ({TOP: jpeg_file(FRAME)[:-200]}, "invalid_observation", "expected a whole JPEG"),
        ({TOP: np.zeros((4000, 4000, 3), np.uint8)}, "too_large", r"32 MiB\), got 48000000"),
        ({"task": "open the drawer " * 30}, "invalid_observation", "at most 48 tokens"),
        ({"task": "x" * 2**21}, "too_large", "1 MiB"),
        ({"task": "\ud800"}, "invalid_observation", "UTF-8"),
        ({7: FRAME}, "invalid_observation", "text keys"),
    ],
)
def test_bad_input_is_an_error_at_the_client_and_the_next_request_works(client, noise, change, code, message):
    observation = lerobot_case()[0]
    with pytest.raises(RequestError, match=message) as caught:
        client.predict({name: value for name, value in (observation | change).items() if value is not ...})
    assert caught.value.code == code
    assert_lerobots_actions(client.predict(observation, noise=noise).actions)
    assert client.health()["models"][0]["fault"] is None


def test_f14_an_extra_camera_is_logged_once_and_on_each_chunk(client, observation, caplog):
    with caplog.at_level(logging.WARNING):
        chunks = [client.predict(observation | {"side": FRAME}) for _ in range(3)]
    assert [chunk.warnings for chunk in chunks] == [tuple(caplog.messages)] * 3
    assert "'side'" in caplog.messages[0]


def test_the_description_is_enough_to_build_a_request(client):
    (model,) = client.describe()["models"]
    assert [(entry["name"], entry["type"], entry.get("shape")) for entry in model["inputs"]] == [
        (TOP, "image", [48, 64, 3]),
        (WRIST, "image", [48, 64, 3]),
        (STATE, "vector", [6]),
        ("task", "text", None),
    ]
    assert model["noise"] == {"shape": [10, 16], "law": "normal"}
    (actions,) = model["outputs"]
    assert (actions["shape"], actions["execute_rows"], actions["fps"]) == ([10, 6], 8, None)


def test_concurrent_requests_each_get_their_own_answer(daemon, client):
    def robot(number):
        observation, answers = lerobot_case(index=number % 2)
        with Client(daemon.endpoint, 30) as own:
            for sender in [own, client] * 10:
                assert_lerobots_actions(sender.predict(observation, noise=answers["noise"]).actions, index=number % 2)
        return number

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(robot, range(4))) == [0, 1, 2, 3]


def test_a_failed_inference_degrades_health_until_the_next_good_one(checkpoint, observation):
    with edited_tensors(checkpoint / INPUT_STATISTICS) as tensors:
        tensors[f"{STATE}.std"].fill(0)
    with launch_daemon([str(make_bundle(checkpoint).folder)]) as daemon, Client(daemon.endpoint) as client:
        with pytest.raises(ModelError, match="NaN or infinite"):
            client.predict(observation | {STATE: np.full(6, 3e38)})
        health = client.health()
        assert (health["status"], health["models"][0]["errors"]) == ("degraded", {"inference_failed": 1})
        client.predict(observation)
        assert client.health()["status"] == "ok"


def test_several_models_over_ipc_are_chosen_by_name(
    fp32_bundle, int8_bundle, observation, noise, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    arguments = [f"exact={fp32_bundle}", str(int8_bundle)]
    with launch_daemon(arguments, bind="ipc://socket") as daemon, Client(daemon.endpoint) as client:
        for name in (None, "other"):
            with pytest.raises(RequestError, match="expected one of 'exact', 'bundle-int8'"):
                client.predict(observation, model=name)
        exact, quantized = (client.predict(observation, model=name, noise=noise) for name in ("exact", "bundle-int8"))
    assert_lerobots_actions(exact.actions)
    assert exact.fingerprint != quantized.fingerprint
    assert not np.array_equal(exact.actions, quantized.actions)
