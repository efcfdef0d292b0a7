"""A client written from docs/protocol.md alone, with none of taktd's own wire code."""

import json
import random
import socket
from collections import Counter
from contextlib import ExitStack, contextmanager

import msgpack
import numpy as np
import pytest
import zmq

from support import STATE, TOP, WRIST, assert_lerobots_actions, lerobot_case, wait_until
from support.service import TAG, connected, outcome
from taktd.robots import Client
from taktd.runtime.launch import launch_daemon


def request(change=lambda header, payloads: None, **fields):
    observation, answers = lerobot_case()
    arrays = [observation[TOP], observation[WRIST], observation[STATE], answers["noise"]]
    entries = [{"dtype": each.dtype.name, "shape": each.shape, "payload": index} for index, each in enumerate(arrays)]
    inputs = {TOP: entries[0], WRIST: entries[1], STATE: entries[2], "task": observation["task"]}
    header = {"id": 41, "op": "predict", "observation": inputs, "noise": entries[3]} | fields
    payloads = [each.tobytes() for each in arrays]
    change(header, payloads)
    return [TAG, msgpack.packb(header), *payloads]


def assert_good_request_works(peer):
    peer.send_multipart(request(id=2**63))
    tag, packed, payload = peer.recv_multipart()
    header = msgpack.unpackb(packed)
    assert (tag, header["id"]) == (TAG, 2**63)
    assert header["actions"] == {"dtype": "float32", "shape": [10, 6], "payload": 0}
    assert_lerobots_actions(np.frombuffer(payload, "<f4").reshape(10, 6))


def state_entry(**changes):
    return request(lambda header, payloads: header["observation"][STATE].update(changes))


def top_payload(data):
    return request(lambda header, payloads: payloads.__setitem__(0, data))


@pytest.mark.parametrize("kind", [zmq.REQ, zmq.DEALER])
def test_req_and_dealer_sockets_both_work(daemon, kind):
    with connected(daemon.endpoint, kind) as peer:
        assert_good_request_works(peer)


@pytest.mark.parametrize(
    ("make", "code", "phrase"),
    [
        (lambda: state_entry(dtype="object"), "invalid_observation", "got dtype 'object'"),
        (lambda: state_entry(shape=[7]), "bad_message", "expected 28 bytes for float32 of shape (7,), got 24"),
        (lambda: state_entry(shape=[-2, -3]), "bad_message", "expected a shape"),
        (lambda: state_entry(shape=[0, 2**62, 2**62]), "too_large", "too large"),
        (lambda: state_entry(encoding="pickle"), "bad_message", "expected encoding 'raw' or 'jpeg'"),
        (lambda: top_payload(b"\0" * 100), "bad_message", "expected 9216 bytes"),
        (lambda: top_payload(b"\0" * (2**25 + 1)), "too_large", "32 MiB"),
        (lambda: request()[:3], "bad_message", "expected payload 1, got 1 payloads"),
        (lambda: request() + [b""] * 61, "too_large", "at most 64 arrays"),
        (lambda: request(noise={"encoding": "jpeg", "payload": 3}), "invalid_observation", "'noise'"),
        (lambda: request(op="kill"), "bad_message", "got 'kill'"),
        (lambda: request(id="1"), "bad_message", "'id'"),
        (lambda: request(model="/etc/bundle"), "unknown_model", "expected one of 'arm'"),
        (lambda: request(observation=[1]), "bad_message", "'observation'"),
        (lambda: request(observation=dict.fromkeys(map(str, range(300)), "")), "too_large", "256 entries"),
        (lambda: request(budget_ms="soon"), "bad_message", "'budget_ms'"),
        (lambda: request(budget_ms=0), "expired", "waited"),
        (lambda: request(horizon=1), "bad_message", "does not know the field 'horizon'"),
        (lambda: [b"taktd/2", *request()[1:]], "unsupported_version", "taktd/2"),
        (lambda: [TAG], "bad_message", "no further frame"),
        (lambda: [TAG, request()[1][:-5]], "bad_message", "msgpack"),
        (lambda: [TAG, b"\x91" * 5000 + b"\x00"], "too_large", "nested at most 16 deep"),
        (lambda: [TAG, b"\x81\xa2id" + b"\x91" * 16 + b"\x00"], "too_large", "nested at most 16 deep"),
        (lambda: [TAG, b"\x81\xa2id" + b"\x91" * 15 + b"\x00"], "bad_message", "'id'"),
        (lambda: request(model=[[0] * 200] * 100), "too_large", "16384 values"),
        (lambda: request(model=[0] * 500_000), "too_large", "16384 values"),
        (lambda: request(op="reload"), "bad_message", "got 'reload'"),
    ],
)
def test_f21_a_malformed_request_gets_a_typed_error_and_the_next_works(daemon, make, code, phrase):
    with connected(daemon.endpoint) as peer:
        peer.send_multipart(make())
        tag, header = peer.recv_multipart()
        error = msgpack.unpackb(header)["error"]
        assert (tag, error["code"]) == (TAG, code)
        assert phrase in error["message"]
        assert_good_request_works(peer)


@pytest.mark.parametrize("message", [msgpack.packb({"endpoint": "ping"}), b"\x80\x04K\x01.", b""])
def test_another_zeromq_protocol_is_told_so_in_one_frame(daemon, message):
    with connected(daemon.endpoint, zmq.REQ) as peer:
        peer.send(message)
        (reply,) = peer.recv_multipart()
        assert "this is a taktd daemon" in msgpack.unpackb(reply)["error"]
        assert_good_request_works(peer)


def test_http_on_the_port_does_no_harm(daemon):
    with socket.create_connection(("127.0.0.1", int(daemon.endpoint.rpartition(":")[2]))) as browser:
        browser.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n" * 20)
    with connected(daemon.endpoint) as peer:
        assert_good_request_works(peer)


def test_every_corrupted_header_gets_exactly_one_reply_and_none_is_a_crash(daemon):
    rng, (_, packed, *payloads) = random.Random(0), request()
    with connected(daemon.endpoint) as peer:
        for _ in range(400):
            header = bytearray(packed)
            for _ in range(rng.randint(1, 3)):
                header[rng.randrange(len(header))] = rng.randrange(256)
            peer.send_multipart([TAG, header, *payloads])
            assert msgpack.unpackb(peer.recv_multipart()[1]).get("error", {}).get("code") != "internal"
        assert_good_request_works(peer)


@contextmanager
def held_in_a_request(daemon):
    """Yields the connection whose slow request is running, and a client."""
    with connected(daemon.endpoint) as peer, Client(daemon.endpoint) as client:
        peer.send_multipart(request(id=0))
        wait_until(lambda: client.health()["busy"])
        yield peer, client


def test_the_queue_is_bounded_and_shutdown_answers_every_request(slow_bundle):
    frames = request()
    with launch_daemon([str(slow_bundle)]) as daemon, ExitStack() as stack:
        others = [stack.enter_context(connected(daemon.endpoint)) for _ in range(19)]
        first, _ = stack.enter_context(held_in_a_request(daemon))
        poller = zmq.Poller()
        for peer in others:
            poller.register(peer, zmq.POLLIN)
            peer.send_multipart(frames)
        wait_until(lambda: len(poller.poll(0)) >= 3)
        daemon.process.terminate()
        fates = Counter(outcome(peer)[1] for peer in others)
        assert (fates["busy"], fates["answered"] + fates["shutting_down"]) == (3, 16)
        assert (outcome(first), daemon.process.wait(30)) == ((0, "answered"), 0)


def test_f19_of_a_flood_only_the_newest_runs_and_an_urgent_robot_goes_before_it(slow_bundle):
    flood, urgent = [request(id=number) for number in range(1, 101)], request(robot={"name": "arm", "margin_ms": 1})
    with (
        launch_daemon([str(slow_bundle)]) as daemon,
        connected(daemon.endpoint) as robot,
        held_in_a_request(daemon) as (peer, client),
    ):
        for message in flood:
            peer.send_multipart(message)
        assert [outcome(peer) for _ in range(99)] == [(number, "superseded") for number in range(1, 100)]
        robot.send_multipart(urgent)
        assert outcome(peer) == (0, "answered")
        urgent_reply, newest_reply = robot.recv_multipart(), peer.recv_multipart()
        assert client.health()["models"][0]["drops"] == {"superseded": 99}
    urgent_header, newest_header = (msgpack.unpackb(reply[1]) for reply in (urgent_reply, newest_reply))
    assert (newest_header["id"], newest_reply[2]) == (100, urgent_reply[2])
    assert newest_header["timing"]["queue_ms"] > urgent_header["timing"]["daemon_ms"]


_ODD_VALUES = [
    *(None, True, -1, 0, 2**64 - 1, float("nan"), float("inf"), 1e-300, "", "jpeg", "\0\n", b"\xff", [], [[]], {}),
    *([0, 0], [1e308, -1e308], {"payload": 0}, {"payload": 0, "encoding": "jpeg"}, msgpack.Timestamp(0), {b"": 1}),
    {"payload": 2, "dtype": "uint8", "shape": []},
    {"payload": 2, "dtype": "float64", "shape": [0, 4]},
    {"payload": 1, "dtype": "float16", "shape": [1, 2, 4]},
]


def _places(node):
    for key, child in list(node.items() if isinstance(node, dict) else enumerate(node)):
        yield node, key
        if isinstance(child, dict | list):
            yield from _places(child)


def test_any_field_of_any_operation_spoilt_gets_one_reply_and_none_is_a_bug(tmp_path):
    frame, state = (
        {"dtype": "uint8", "shape": [96, 96, 3], "payload": 0},
        {"dtype": "float32", "shape": [4], "payload": 1},
    )
    rows, latent = {**state, "shape": [1, 4]}, {"dtype": "float32", "shape": [32], "payload": 3}
    payloads, rng, fates = [bytes(96 * 96 * 3), bytes(16), b"", bytes(128)], random.Random(0), Counter()
    robot = {"name": "arm", "hz": 30, "margin_ms": 9, "executed": 1, "starved": 0, "episode": 1}
    with launch_daemon([f"--record={tmp_path}"]) as daemon, connected(daemon.endpoint) as peer:
        with Client(daemon.endpoint) as client:
            camera = client.describe_model()["inputs"][0]["name"]
        seen = {camera: frame, STATE: state, "task": "push"}
        operations = [
            {
                "op": "predict",
                "observation": seen,
                "prefix": rows,
                "delay_rows": 1,
                "prefix_from": None,
                "robot": robot,
            },
            {"op": "segment", "frame": frame, "prompts": [{"points": [[1, 2]], "box": [0, 0, 9, 9], "label": "a"}]},
            {"op": "segment", "frame": frame, "candidates": False},
            {"op": "encode", "observation": seen},
            {"op": "imagine", "latent": latent, "actions": rows, "frames": True, "latent_space": None},
            {"op": "decode", "latents": latent},
        ]
        for _ in range(1500):
            header = json.loads(json.dumps({"id": 1, "model": None, "budget_ms": 9e3} | rng.choice(operations)))
            for parent, key in rng.sample(list(_places(header)), rng.randint(0, 2)):
                parent[key] = rng.choice(_ODD_VALUES)
            peer.send_multipart([TAG, msgpack.packb(header), *payloads])
            fates[outcome(peer)[1]] += 1
        assert peer.poll(100) == 0
        with Client(daemon.endpoint) as client:
            assert client.health()["recorder"]["missed"] == 0
        assert "unexpected" not in daemon.log.read_text()
    assert (fates["internal"], fates["answered"] > 100, len(fates) > 5) == (0, True, True)


@pytest.mark.parametrize("key_chars", [300_000, 1_048_500])
def test_an_error_never_echoes_so_much_that_it_does_not_fit_into_a_reply(daemon, key_chars):
    header = {"id": 1, "op": "segment", "frame": "x", "prompts": [{"k" * key_chars: 1}]}
    with connected(daemon.endpoint, zmq.DEALER) as peer:
        peer.send_multipart([TAG, msgpack.packb(header)])
        error = msgpack.unpackb(peer.recv_multipart()[1])["error"]
        assert_good_request_works(peer)
    assert error["code"] == "invalid_prompt" and len(error["message"]) < 400
