"""GR00T's and vla.cpp's clients, byte for byte, with the libraries that they use."""

import io
import json
import pickletools
import random
import struct

import msgpack
import msgpack_numpy
import numpy as np
import pytest
import zmq
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from tokenizers import Tokenizer

from support import STATE, TOP, WRIST, assert_lerobots_actions, lerobot_case
from support.adapter import ARM, adapted, advised_lines, listener_url
from support.family import JOINTS, assert_lerobots, family_case, statistic
from support.letterbox import as_openpi, as_vla_cpp, padded
from support.service import connected, point, reload
from taktd.robots import Client, RequestError

TOKEN = "0123456789abcdef"
SO100 = f"""
cameras = {{ front = "top" }}
state = {{ gripper = ["grip"], single_arm = {ARM} }}
"""


def npy(array):
    np.save(stream := io.BytesIO(), array)
    return {"__ndarray_class__": True, "as_npy": stream.getvalue()}


def from_npy(entry):
    return np.load(io.BytesIO(entry["as_npy"])) if "__ndarray_class__" in entry else entry


CODECS = {"npy": (npy, from_npy), "msgpack-numpy": (msgpack_numpy.encode, msgpack_numpy.decode)}


def call(peer, endpoint="get_action", data=None, codec="npy", **others):
    request = {"endpoint": endpoint} | ({} if data is None else {"data": data}) | others
    peer.send(msgpack.packb(request, default=CODECS[codec][0]))
    (reply,) = peer.recv_multipart()
    return msgpack.unpackb(reply, object_hook=CODECS[codec][1])


def flat(name="act", lead=(None,)):
    seen = family_case(name).inputs
    return {
        "video.front": np.asfortranarray(seen[TOP][lead]),
        "video.wrist": seen[WRIST][lead],
        "state.single_arm": seen[STATE][lead][..., :5].astype(np.float64),
        "state.gripper": seen[STATE][lead][..., 5:],
        "annotation.human.task_description": ["open the drawer"],
    }


def nested(name="act", lead=(None, None)):
    observation = {"video": {}, "state": {}, "language": {"annotation.human.task_description": [["open the drawer"]]}}
    for key, value in flat(name, lead).items():
        kind, _, inner = key.partition(".")
        observation.get(kind, {})[inner] = value
    return {"observation": observation, "options": None}


@pytest.fixture(scope="module")
def gr00t(family_bundle, tmp_path_factory):
    (folder := tmp_path_factory.mktemp("gr00t")).joinpath("token").write_text(f"{TOKEN}\r\n", "utf-8-sig")
    listeners = {
        "new": ("gr00t", f'model = "act"{SO100}'),
        "old": ("gr00t-n1.5", f'model = "act"{SO100}'),
        "history": ("gr00t", f'model = "diffusion_ddim"{SO100}'),
        "locked": ("gr00t", 'model = "act"\ntoken_file = "token"'),
    }
    with adapted(folder, {name: family_bundle(name) for name in ("act", "diffusion_ddim")}, listeners) as daemon:
        yield daemon


def gr00t_client(daemon, name="new"):
    return connected(listener_url(daemon, name), zmq.REQ)


def test_a_ping_is_answered_byte_for_byte(gr00t):
    with gr00t_client(gr00t) as peer:
        peer.send(bytes.fromhex("81a8656e64706f696e74a470696e67"))
        assert peer.recv() == msgpack.packb({"status": "ok", "message": "Server is running"})


@pytest.mark.parametrize("lead", [(None,), (None, None)], ids=["unbatched", "batched"])
def test_n15_gets_flat_names_in_its_own_shape(gr00t, lead):
    with gr00t_client(gr00t, "old") as peer:
        reply = call(peer, data=flat(lead=lead))
    assert reply["action.single_arm"].shape == (*[1] * (len(lead) - 1), 10, 5)
    assert_lerobots(np.concatenate([reply["action.single_arm"], reply["action.gripper"]], -1).reshape(10, 6), "act")


@pytest.mark.parametrize("codec", CODECS)
def test_n16_and_n17_get_the_native_clients_actions_in_their_own_encoding(gr00t, codec):
    with Client(gr00t.endpoint) as native, gr00t_client(gr00t) as peer:
        expected = native.predict(family_case("act").inputs, model="act").actions
        actions, info = call(peer, data=nested(), codec=codec)
        simulated, _ = call(peer, data={"observation": flat(lead=(None, None)), "options": None}, codec=codec)
        assert call(peer, "reset", {"options": None}) == {}
    assert (info, actions["gripper"].dtype, simulated.keys()) == (
        {},
        np.float32,
        {"action.gripper", "action.single_arm"},
    )
    np.testing.assert_array_equal(np.concatenate([actions["single_arm"], actions["gripper"]], -1), expected[None])


def test_the_modalities_are_the_listeners_names_and_a_history_is_asked_for_and_read(gr00t):
    with gr00t_client(gr00t, "history") as peer, gr00t_client(gr00t, "old") as old:
        modalities = call(peer, "get_modality_config")
        assert modalities["video"] == {
            "__ModalityConfig_class__": True,
            "__ModalityConfig__": True,
            "as_json": {"delta_indices": [-1, 0], "modality_keys": ["front", "wrist"]},
        }
        assert call(peer, data=nested("diffusion_ddim", (None,)))[0]["single_arm"].shape == (1, 8, 5)
        assert "the last 2 ticks" in call(peer, data=nested())["error"]
        keys = json.loads(call(old, "get_modality_config")["action"]["as_json"])["modality_keys"]
    assert keys == ["action.gripper", "action.single_arm"]


@pytest.mark.parametrize(
    ("endpoint", "change", "phrase"),
    [
        ("kill", {}, "never stopped by a request"),
        ("load_bundle", {}, "Unknown endpoint"),
        ("get_action", {"video.front": None}, "expected the cameras 'front'"),
        ("get_action", {"state.gripper": np.zeros((1, 2))}, "'gripper': expected 1 numbers"),
        ("get_action", {"state.gripper": np.full((1, 1), np.nan)}, "NaN"),
        ("get_action", {"video.wrist": np.zeros((2, 1, 48, 64, 3), np.uint8)}, "a batch of one"),
        ("get_action", {"state.gripper": np.array([{}], object)}, "pickles, which are refused"),
    ],
)
def test_a_bad_request_gets_gr00ts_own_error_and_the_next_works(gr00t, endpoint, change, phrase):
    with gr00t_client(gr00t) as peer:
        assert phrase in call(peer, endpoint, flat() | change, "msgpack-numpy")["error"]
        assert "action.gripper" in call(peer, data=flat())


def test_the_lines_in_an_error_about_names_make_the_so100_examples_request_work(gr00t, family_bundle, tmp_path):
    with gr00t_client(gr00t, "locked") as peer:
        error = call(peer, data=nested(), api_token=TOKEN)["error"]
    with (
        adapted(tmp_path, {"act": family_bundle("act")}, {"new": ("gr00t", advised_lines(error))}) as daemon,
        gr00t_client(daemon) as peer,
    ):
        actions, _ = call(peer, data=nested())
    assert_lerobots(np.concatenate([actions["single_arm"][0], actions["gripper"][0]], -1), "act")


def test_c2_a_letterboxed_history_is_refused_with_what_to_remove(gr00t):
    seen = flat("diffusion_ddim", ())
    seen["video.front"] = np.stack([as_openpi(np.ascontiguousarray(tick)) for tick in seen["video.front"]])
    with gr00t_client(gr00t, "history") as peer:
        assert "got 224x224. Remove the client's resizing" in call(peer, data=seen)["error"]


def test_the_pickle_dialect_is_refused_in_a_form_that_it_can_read(gr00t):
    with gr00t_client(gr00t) as peer:
        peer.send(b"PK\x03\x04" + bytes(60))
        stream = io.BytesIO(peer.recv())
    magic, version, _, error, _ = ([value for _, value, _ in pickletools.genops(stream)][1:-1] for _ in range(5))
    assert (magic, version, error[1]) == ([0x1950A86A20F9469CFC6C], [1001], "error")
    assert "does not read pickles" in error[2]


def test_a_token_guards_every_endpoint(gr00t):
    with gr00t_client(gr00t, "locked") as peer, Client(gr00t.endpoint) as native:
        for token in ({}, {"api_token": "wrong"}, {"api_token": 1}):
            assert call(peer, "ping", **token) == {"error": "Unauthorized: Invalid API token"}
        assert call(peer, "ping", api_token=TOKEN)["status"] == "ok"
        assert [each["access"] for each in native.health()["listeners"]] == ["local"] * 4 + ["token"]
    assert TOKEN not in gr00t.log.read_text()


def test_any_corrupted_request_gets_one_reply_and_none_is_a_bug(gr00t):
    rng = random.Random(0)
    small = flat() | {"video.front": np.zeros((1, 2, 2, 3), np.uint8), "video.wrist": np.zeros((1, 2, 2, 3), np.uint8)}
    with gr00t_client(gr00t) as peer:
        for _ in range(1000):
            packed = bytearray(msgpack.packb({"data": small}, default=rng.choice(list(CODECS.values()))[0]))
            for _ in range(rng.randint(1, 3)):
                packed[rng.randrange(1, len(packed))] = rng.randrange(256)
            peer.send(packed)
            assert "unexpected" not in msgpack.unpackb(peer.recv())["error"][:10]


@pytest.mark.parametrize("carries_on", [False, True])
def test_after_a_swap_a_client_gets_errors_until_it_resets_unless_it_carries_on(echo, tmp_path, carries_on):
    point(link := tmp_path / "arm", echo(1))
    seen = {"video.top": np.zeros((1, 8, 8, 3), np.uint8), "state.state": np.zeros((1, 2))}
    with (
        adapted(tmp_path, {"arm": link}, {"new": ("gr00t", f"carry_on = {json.dumps(carries_on)}")}) as daemon,
        Client(daemon.endpoint) as native,
        gr00t_client(daemon) as peer,
    ):
        assert call(peer, data=seen)["action.action"] == pytest.approx(1, abs=0.01)
        point(link, echo(2))
        reload(daemon, native)
        assert ["error" in call(peer, data=seen) for _ in range(2)] == [not carries_on] * 2
        call(peer, "reset")
        assert call(peer, data=seen)["action.action"] == pytest.approx(2, abs=0.01)


def varint(number):
    return bytes([number & 127 | 128]) + varint(number >> 7) if number > 127 else bytes([number])


def field(number, value):
    """Protocol buffers' wire format, from its specification."""
    return (
        varint(number << 3) + varint(value)
        if isinstance(value, int)
        else varint(number << 3 | 2) + varint(len(value)) + value
    )


def response(data):
    file, kinds = descriptor_pb2.FileDescriptorProto(name="r", syntax="proto3"), descriptor_pb2.FieldDescriptorProto
    message = file.message_type.add(name="Response")
    fields = {1: ("id", "UINT64"), 2: ("chunk", "FLOAT"), 3: ("rows", "UINT32"), 4: ("width", "UINT32")}
    for number, (name, kind) in (fields | {5: ("total_ms", "FLOAT"), 7: ("error", "STRING")}).items():
        label = kinds.LABEL_REPEATED if name == "chunk" else kinds.LABEL_OPTIONAL
        message.field.add(name=name, number=number, type=f"TYPE_{kind}", label=label)
    (pool := descriptor_pool.DescriptorPool()).Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Response")).FromString(data)


def vla_request(bundle, seen, noise, floats=True, cameras=(TOP, WRIST), **changes):
    tokenizer = Tokenizer.from_file(str(bundle / "tokenizer.json"))
    ids = (tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer).encode(seen["task"] + "\n").ids
    parts = {"ids": list(ids), "state": np.pad(seen[STATE], (0, 26)), "noise": noise, "more": b""} | changes
    images = b""
    for frame in map(seen.get, cameras):
        pixels = (frame / np.float32(255)).astype("<f4") if floats else frame
        images += field(
            1, field(1, 1 + floats) + field(2, len(frame)) + field(3, frame.shape[1]) + field(4, pixels.tobytes())
        )
    numbers = [field(number, np.asarray(parts[name], "<f4").tobytes()) for number, name in ((3, "state"), (4, "noise"))]
    return images + field(2, b"".join(map(varint, parts["ids"]))) + b"".join(numbers) + field(5, 2**40) + parts["more"]


@pytest.fixture(scope="module")
def vla_cpp(fp32_bundle, family_bundle, tmp_path_factory):
    listeners = {
        "smolvla": ("vla.cpp", 'model = "a"'),
        "pi0": ("vla.cpp", 'model = "b"\ncameras = {0 = "wrist", 1 = "top"}'),
    }
    with adapted(tmp_path_factory.mktemp("vla"), {"a": fp32_bundle, "b": family_bundle("pi0")}, listeners) as daemon:
        yield daemon


@pytest.mark.parametrize("floats", [True, False])
def test_vla_cpp_gets_smolvlas_and_pi0s_actions_from_its_token_ids(vla_cpp, fp32_bundle, family_bundle, floats):
    (seen, answers), case = lerobot_case(), family_case("pi0")
    requests = {
        "smolvla": vla_request(fp32_bundle, seen, answers["noise"], floats),
        "pi0": vla_request(family_bundle("pi0"), case.inputs, case.arguments["noise"], floats, (WRIST, TOP)),
    }
    chunks = {}
    for name, request in requests.items():
        with connected(listener_url(vla_cpp, name), zmq.REQ) as peer:
            peer.send(request)
            reply = response(peer.recv())
        assert (reply.id, reply.error, reply.rows, reply.width, reply.total_ms > 0) == (2**40, "", 10, 16, True)
        chunks[name] = np.float32(reply.chunk).reshape(10, 16)
        assert not chunks[name][:, len(JOINTS) :].any()
    assert_lerobots_actions(chunks["smolvla"][:, :6])
    assert_lerobots(chunks["pi0"][:, :6], "pi0")


def test_c1_vla_cpps_own_padding_is_moved_for_pi0(vla_cpp, family_bundle):
    case = family_case("pi0")
    seen = case.inputs | {name: as_vla_cpp(case.inputs[name], 28) for name in (TOP, WRIST)}
    with connected(listener_url(vla_cpp, "pi0"), zmq.REQ) as peer:
        peer.send(vla_request(family_bundle("pi0"), seen, case.arguments["noise"], cameras=(WRIST, TOP)))
        actions = np.float32(response(peer.recv()).chunk).reshape(10, 16)[:, :6]
    assert (np.abs(actions - case.answers["action"]) <= 0.04 * statistic("pi0", "action.std")).all()


def test_vla_cpps_bars_around_a_black_scene_give_smolvla_the_cameras_own_actions(vla_cpp, fp32_bundle):
    seen, answers = lerobot_case()
    seen[TOP][:12], seen[TOP][-12:] = 0, 0
    with connected(listener_url(vla_cpp, "smolvla"), zmq.REQ) as peer:
        replies = []
        for frame in (seen[TOP], as_vla_cpp(seen[TOP], 64)):
            peer.send(vla_request(fp32_bundle, seen | {TOP: frame}, answers["noise"]))
            replies.append(response(peer.recv()))
    assert (replies[1].error, list(replies[1].chunk)) == ("", list(replies[0].chunk))


def test_c1_taktds_own_client_is_held_to_the_same_rules(vla_cpp):
    seen, answers = lerobot_case()
    with Client(vla_cpp.endpoint) as native, Client(vla_cpp.endpoint, jpeg_quality=90) as compressing:
        centred = seen | {name: padded(seen[name], 64, 0.5) for name in (TOP, WRIST)}
        assert_lerobots_actions(native.predict(centred, model="a", noise=answers["noise"]).actions)
        for client in (native, compressing):
            with pytest.raises(RequestError, match=r"black bars on both sides.*Remove the client's resizing"):
                client.predict(seen | {TOP: as_openpi(seen[TOP])}, model="a")


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        ({"ids": [10**6]}, "token ids below"),
        ({"ids": []}, "token ids below"),
        ({"state": np.ones(32)}, "only zeros after"),
        ({"noise": np.ones(3)}, "10 x 16 values"),
        ({"cameras": (TOP,)}, "expected the cameras 'wrist'"),
        ({"cameras": (TOP,) * 3}, "at most 2 images"),
        ({"more": field(6, struct.pack("<f", 1))}, "precomputed_img_emb"),
        ({"cameras": (TOP,), "more": field(1, field(1, 1) + field(2, 9) + field(3, 9) + field(4, b"x"))}, "do not fit"),
        ({"more": b"\x0a\xff"}, "does not parse"),
    ],
)
def test_a_bad_request_gets_vla_cpps_own_error(vla_cpp, fp32_bundle, change, phrase):
    with connected(listener_url(vla_cpp, "smolvla"), zmq.REQ) as peer:
        peer.send(vla_request(fp32_bundle, lerobot_case()[0], **{"noise": []} | change))
        reply = response(peer.recv())
    assert (phrase in reply.error, reply.id, len(reply.chunk)) == (True, 0 if "parse" in phrase else 2**40, 0)


def test_a_reload_that_would_take_a_listeners_model_away_fails(echo, family_bundle, tmp_path):
    point(link := tmp_path / "arm", echo(1))
    with adapted(tmp_path, {"arm": link}, {"new": ("gr00t", "")}) as daemon, Client(daemon.endpoint) as native:
        before = native.describe_model()["fingerprint"]
        point(link, family_bundle("act"))
        reload(daemon, native)
        assert "cannot be told" in native.health()["reload"]["error"]
        assert native.describe_model()["fingerprint"] == before
