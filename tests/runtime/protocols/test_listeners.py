"""The settings of the other protocols' listeners. Nothing is bound."""

import re

import msgpack
import numpy as np
import pytest
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorSet
from hypothesis import given
from hypothesis import strategies as st

from support import ROOT, STATE
from support.adapter import write_config
from support.family import JOINTS
from taktd.engines.errors import ConfigError
from taktd.engines.kinds.registry import describe, open_bundle
from taktd.robots import TaktdError
from taktd.runtime.config.settings import ListenerSettings
from taktd.runtime.config.sources import SettingsSources
from taktd.runtime.protocols.adapters.arrays import MessageDecoder
from taktd.runtime.protocols.adapters.listeners import check_names, read_tokens
from taktd.runtime.protocols.adapters.names import ClientObservation, NameMapping


@pytest.fixture(scope="module")
def description(family_bundle):
    return describe(open_bundle(family_bundle("act"))) | {"name": "arm"}


def checked(folder, description, protocol, table, **flags):
    settings, places = SettingsSources(write_config(folder, {}, {"old": (protocol, table)}), flags=flags).read()
    check_names(settings, places, [description])
    return read_tokens(settings, places)


@pytest.mark.parametrize(
    ("protocol", "table", "phrase"),
    [
        ("groot", "", "taktd.toml: listeners.old.protocol: .* the nearest is 'gr00t'"),
        ("openpi", 'bind = "tcp://127.0.0.1:1"', "taktd.toml: listeners.old: bind must be an address such as ws://"),
        ("gr00t", "camera = {}", "taktd.toml: listeners.old.camera: unknown key; the nearest is 'cameras'"),
        ("gr00t", 'cameras = {front = "side"}', "taktd.toml: listeners.old: cameras: the policy has no 'side'"),
        ("gr00t", 'cameras = {wrist = "top"}', "none stands for the policy's 'observation.images.wrist'"),
        ("gr00t", 'state = {arm = ["pan", "elbo"]}', "no joint 'elbo'"),
        ("gr00t", "actions = {arm = [0, 1, 2, 3, 4, 4]}", "exactly once"),
        ("openpi", "state = {grip = [5], arm = [0, 1, 2, 3, 4]}", "give the order of actions too"),
        ("gr00t", 'model = "other"', "expected one of 'arm'"),
        ("openpi", "rows = 11", "has only 10"),
        ("vla.cpp", "", "this policy is act"),
        ("gr00t", 'bind = "tcp://0.0.0.0:1"', "Give it a token_file, use an SSH tunnel"),
        ("vla-eval", 'bind = "ws://[::]:1"', "other machines. Use an SSH tunnel"),
        ("vla-eval", 'token_file = "token"', "has no token"),
        ("openpi", 'token_file = "token"', "16 or more characters"),
    ],
)
def test_a_mistake_is_named_with_its_place(tmp_path, description, protocol, table, phrase):
    (tmp_path / "token").write_text("short")
    with pytest.raises(ConfigError, match=phrase):
        checked(tmp_path, description, protocol, table, insecure=True)  # The daemon's own does not open a listener.


def test_a_token_or_its_own_insecure_setting_opens_it(tmp_path, description):
    (tmp_path / "token").write_text("0123456789abcdef\n")
    for setting, token in (('token_file = "token"', "0123456789abcdef"), ("insecure = true", None)):
        assert checked(tmp_path, description, "openpi", f'bind = "ws://0.0.0.0:1"\n{setting}') == {"old": token}


@given(order=st.permutations(range(6)), cut=st.integers(1, 5))
def test_joints_in_any_order_and_any_groups_go_to_their_columns_and_come_back(description, order, cut):
    groups = {"a": [JOINTS[column] for column in order[:cut]], "b": list(order[cut:])}
    names = NameMapping(ListenerSettings(protocol="gr00t", bind="ipc://x", state=groups), description)
    sent = {"b": np.array(order[cut:]), "a": np.array(order[:cut])}
    assert names.observation(ClientObservation({"top": "", "wrist": ""}, sent))[STATE].tolist() == list(range(6))
    assert names.joined(np.arange(6)[None]).tolist() == [list(order)]


@pytest.mark.parametrize("change", [{"joints": JOINTS[::-1]}, {"action_space": "velocity"}, {"fps": 10}])
def test_a_reload_may_not_change_what_a_clients_numbers_mean(tmp_path, description, change):
    settings, places = SettingsSources(write_config(tmp_path, {}, {"old": ("gr00t", "")})).read()
    check_names(settings, places, [description | {"fingerprint": "other"}], [description])
    with pytest.raises(ConfigError, match="cannot be told"):
        check_names(settings, places, [description | {"outputs": [description["outputs"][0] | change]}], [description])


def test_a_lone_vector_of_another_name_is_not_taken_for_the_state(description):
    names = NameMapping(ListenerSettings(protocol="gr00t", bind="ipc://x"), description)
    with pytest.raises(TaktdError, match="got 'joint_velocity'"):
        names.observation(ClientObservation({"top": "", "wrist": ""}, {"joint_velocity": np.zeros(6)}))


def test_only_vla_evals_pictures_are_inflated():
    message = {"top": {"__image__": True, "format": "png", "data": b"not one"}}
    assert MessageDecoder("npy").decode(msgpack.packb(message)) == message
    with pytest.raises(TaktdError, match="cannot identify image"):
        MessageDecoder("vla-eval").decode(msgpack.packb(message))


def test_the_committed_descriptor_has_the_fields_of_vla_cpps_proto():
    proto = ROOT / "runtime/protocols/adapters/vla_cpp.proto"
    (file,) = FileDescriptorSet.FromString(proto.with_suffix(".binpb").read_bytes()).file
    compiled = [
        (
            "repeated " * (field.label == field.LABEL_REPEATED),
            field.type_name.rpartition(".")[2] or FieldDescriptorProto.Type.Name(field.type)[5:].lower(),
            field.name,
            str(field.number),
        )
        for message in file.message_type
        for field in message.field
    ]
    assert compiled == re.findall(r"(repeated )?(\w+) (\w+) = (\d+);", proto.read_text()), "Run its protoc command."
