"""The lines that an error about names prints, for the requests of openpi's and GR00T's own examples."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import STATE
from support.adapter import advised_lines, write_config
from support.manual import blocks
from taktd.engines.kinds.registry import describe, open_bundle
from taktd.robots import TaktdError
from taktd.runtime.config.settings import ListenerSettings
from taktd.runtime.config.sources import SettingsSources
from taktd.runtime.protocols.adapters.advice import advice_on_names
from taktd.runtime.protocols.adapters.names import ClientObservation, NameMapping

SO100 = [f"{joint}.pos" for joint in ("shoulder_pan", "shoulder_lift", "elbow", "wrist_flex", "wrist_roll", "gripper")]
ALOHA = ["cam_high", "cam_low", "cam_left_wrist", "cam_right_wrist"]
DROID = ["observation/exterior_image_1_left", "observation/wrist_image_left"]
DROID_STATE = {"observation/joint_position": range(7), "observation/gripper_position": [7]}
POSE = {"gripper": [6, 7], "pitch": [4], "roll": [3], "x": [0], "y": [1], "yaw": [5], "z": [2]}
GR1 = {"left_arm": range(7), "right_arm": range(13, 20), "left_hand": range(7, 13), "right_hand": range(20, 26)}
GR1_JOINTS = [
    f"{part}_{column}" for part in ("left_arm", "left_hand", "right_arm", "right_hand") for column in GR1[part]
]


@pytest.fixture(scope="module")
def policy(fp32_bundle):
    """The description of a policy with those cameras, and with joints that are a list of names or a count."""
    base = describe(open_bundle(fp32_bundle))

    def described(cameras, state, actions=None):
        (image, *_, vector, text), actions = base["inputs"], actions or state
        sizes, names = zip(
            *((each, None) if isinstance(each, int) else (len(each), each) for each in (state, actions)), strict=True
        )
        images = [image | {"name": f"observation.images.{name}"} for name in cameras]
        return base | {
            "inputs": [*images, vector | {"shape": [sizes[0]], "joints": names[0]}, text],
            "outputs": [base["outputs"][0] | {"shape": [50, sizes[1]], "joints": names[1]}],
        }

    return described


def request(cameras, vectors, instruction="pick"):
    """Each frame is its own name, and each number is the column that it belongs in."""
    return ClientObservation(
        {name: name for name in cameras}, {key: np.array(each) for key, each in vectors.items()}, instruction
    )


def advice(protocol, description, received, **table):
    settings = ListenerSettings(protocol=protocol, bind="ws://lo:1" if protocol == "openpi" else "ipc://x", **table)
    names = NameMapping(settings, description)
    with pytest.raises(TaktdError):
        names.observation(received)
    return advice_on_names(settings, names, received)


def pasted(folder, protocol, description, message):
    settings, _ = SettingsSources(write_config(folder, {}, {"new": (protocol, advised_lines(message))})).read()
    return NameMapping(settings.listeners["new"], description)


@pytest.mark.parametrize(
    ("protocol", "sent", "vectors", "cameras", "joints", "reply"),
    [
        pytest.param(
            "openpi",
            ["observation/image", "observation/wrist_image"],
            {"observation/state": range(8)},
            {"image": 0, "image2": 1},
            (8, 7),
            None,
            id="openpi LIBERO",
        ),
        pytest.param("openpi", DROID, DROID_STATE, {"wrist": 1, "front": 0}, (8,), None, id="openpi DROID"),
        pytest.param(
            "openpi",
            ALOHA,
            {"state": range(14)},
            {"camera1": 0, "camera2": 2, "camera3": 3},
            (14,),
            None,
            id="openpi ALOHA",
        ),
        pytest.param(
            "openpi",
            ALOHA[::-1],
            {"state": range(14)},
            {"left_wrist": 1, "right_wrist": 0, "top": 3},
            (14,),
            None,
            id="openpi ALOHA by name",
        ),
        pytest.param("openpi", ALOHA[:1], {"state": range(14)}, {"top": 0}, (14,), None, id="openpi ALOHA simulator"),
        pytest.param(
            "gr00t",
            ["front", "wrist"],
            {"single_arm": range(5), "gripper": [5]},
            {"handeye": 1, "top": 0},
            (SO100,),
            {"single_arm": [0, 1, 2, 3, 4], "gripper": [5]},
            id="GR00T SO-100",
        ),
        pytest.param(
            "gr00t",
            ["image", "wrist_image"],
            POSE,
            {"image": 0, "image2": 1},
            (8, 7),
            POSE | {"gripper": [6]},
            id="GR00T LIBERO",
        ),
        pytest.param(
            "gr00t-n1.5",
            ["ego_view"],
            GR1,
            {"head": 0},
            (GR1_JOINTS,),
            {key: list(each) for key, each in GR1.items()},
            id="GR00T GR-1",
        ),
    ],
)
def test_pasting_the_lines_makes_an_examples_request_work(
    policy, tmp_path, protocol, sent, vectors, cameras, joints, reply
):
    description, received = policy(cameras, *joints), request(sent, vectors, None if "cam_high" in sent else "pick")
    message = advice(protocol, description, received)
    names = pasted(tmp_path, protocol, description, message)
    observation, columns = names.observation(received), np.arange(names.output["shape"][1])[None]
    assert [observation[f"observation.images.{name}"] for name in cameras] == [sent[at] for at in cameras.values()]
    assert observation[STATE].tolist() == list(range(names.state_size))
    if reply:
        assert {key: part[0].tolist() for key, part in names.grouped(columns).items()} == reply
    else:
        assert names.joined(columns).tolist() == columns.tolist()
    assert "Which camera is which is a guess" in message
    assert ("Which joints each vector holds is a guess" in message) == (len(vectors) > 1)
    assert ("sends no instruction" in message) == (received.instruction is None)


def test_the_manual_shows_what_droid_gets(policy):
    message = advice("openpi", policy(["top", "wrist"], 8), request(DROID, DROID_STATE))
    assert f"{advised_lines(message)}\n" in blocks("docs/clients.md", "text")


def test_what_is_mapped_already_stays_and_an_unread_vector_is_named(policy):
    received = request(["wrist_a", "b"], {"qpos": range(6), "force": range(3)})
    message = advice("openpi", policy(["top", "wrist"], 6), received, cameras={"wrist_a": "top", "c": "wrist"})
    assert advised_lines(message) == 'cameras = { wrist_a = "top", b = "wrist" }\nstate = { qpos = [0, 1, 2, 3, 4, 5] }'
    assert "would not read 'force'" in message


@pytest.mark.parametrize(
    ("cameras", "vectors", "expected"),
    [
        (ALOHA[:1], {"state": range(6)}, "the policy needs 2 cameras, and the client sends 1"),
        (ALOHA, {"state": range(14)}, "has 6 numbers, which the client's vectors do not make ('state' has 14)"),
        (ALOHA, {"qpos": range(6), "qvel": range(6)}, "choose among 'qpos', 'qvel'"),
    ],
)
def test_no_lines_are_printed_that_would_not_work_or_would_be_a_toss_up(policy, cameras, vectors, expected):
    message = advice("openpi", policy(["top", "wrist"], 6), request(cameras, vectors))
    assert (expected in message, advised_lines(message)) == (True, "")


@given(names=st.lists(st.text(max_size=8), min_size=4, max_size=4, unique=True), cut=st.integers(1, 5))
def test_whatever_the_names_the_lines_are_toml_and_work(policy, tmp_path_factory, names, cut):
    description = policy(["scene_camera", "wrist_camera"], SO100)
    received = request(names[:2], {names[2]: range(cut), names[3]: range(cut, 6)})
    message = advice("gr00t", description, received)
    assert bool(message) == all(name and name.isprintable() for name in names)
    if message:
        observation = pasted(tmp_path_factory.getbasetemp(), "gr00t", description, message).observation(received)
        assert sorted(observation[STATE]) == list(range(6))
