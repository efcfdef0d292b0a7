"""Keys, and what is open to whom. Everything listens on loopback or ipc."""

import json
import os
import shutil
import signal
import socket

import pytest
import zmq
import zmq.auth

from support import assert_refused, taktd, wait_until
from support.service import connected, make_keys, offset_of, outcome, point, port_of, raw_request, reload
from taktd.robots import Client, ProtocolError, TaktdError
from taktd.runtime.launch import launch_daemon


@pytest.fixture
def keys(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # Socket paths are limited to about 100 characters.
    (tmp_path / "clients").mkdir()
    make_keys(tmp_path, "daemon", "clients/left", "clients/right", "stranger")
    return tmp_path


@pytest.fixture
def guarded(keys, echo):
    arguments = [str(echo(1)), "--key=daemon.key_secret", "--allowed-clients=clients", "--bind=ipc://socket"]
    with launch_daemon(arguments) as daemon, Client("ipc://socket") as local:
        yield daemon, local


def client_with(daemon, name, server_key="daemon.key", timeout_s=30):
    return Client(daemon.endpoint, timeout_s, key=f"{name}.key_secret", server_key=server_key)


def test_only_an_allowed_key_gets_an_answer(guarded):
    daemon, local = guarded
    with client_with(daemon, "clients/left") as left, left.twin() as twin:
        assert (offset_of(left), offset_of(twin), offset_of(local)) == (1, 1, 1)
        assert left.health()["robots"][0]["name"].startswith("left (")
    refused = {
        "does not allow this client's key": client_with(daemon, "stranger"),
        "server_key is not this daemon's": client_with(daemon, "clients/left", "stranger.key"),
        "the daemon wants a key": Client(daemon.endpoint, 30),
    }
    for phrase, client in refused.items():
        with client, pytest.raises(ProtocolError, match=phrase):
            offset_of(client)
    health = local.health()
    assert [listener["access"] for listener in health["listeners"]] == ["curve", "local"]
    assert (health["models"][0]["answered"], health["warnings"]) == (3, [])
    assert "is not allowed" in daemon.log.read_text()


def test_a_client_in_plain_pyzmq_uses_the_same_files(guarded):
    public, secret = zmq.auth.load_certificate("clients/right.key_secret")
    server, _ = zmq.auth.load_certificate("daemon.key")
    with connected(guarded[0].endpoint, curve_publickey=public, curve_secretkey=secret, curve_serverkey=server) as peer:
        peer.send_multipart(raw_request(7))
        assert outcome(peer) == (7, "answered")


@pytest.mark.parametrize("greeting", [b"\x01\x00", b"\xff" + bytes(8) + b"\x7f\x01\x05\x00\x00"])
def test_the_versions_of_zeromq_that_have_no_security_are_turned_away(guarded, greeting):
    daemon, local = guarded
    with socket.create_connection(("127.0.0.1", port_of(daemon.endpoint)), timeout=30) as old:
        old.sendall(greeting + bytes(16))
        received = b""
        with pytest.raises((EOFError, ConnectionResetError)):
            while part := old.recv(4096):
                received += part
            raise EOFError
    assert (b"taktd" in received, offset_of(local)) == (False, 1)


def test_a_reload_withdraws_a_key_from_an_open_connection_and_admits_a_new_one(guarded, keys):
    daemon, local = guarded
    with client_with(daemon, "clients/left") as left, client_with(daemon, "clients/right") as right:
        assert offset_of(left) == offset_of(right) == 1
        (keys / "clients/left.key").unlink()
        (keys / "stranger.key").rename(keys / "clients/new.key")
        reload(daemon, local)
        for code in ("connection_lost", "unauthorized"):
            with pytest.raises(TaktdError) as caught:
                offset_of(left)
            assert caught.value.code == code
        with client_with(daemon, "stranger") as new:
            assert offset_of(new) == offset_of(right) == 1
        wait_until(lambda: local.health()["listeners"][0]["refusals"] == {"revoked": 1})


def test_a_key_is_withdrawn_even_if_it_was_named_and_another_is_damaged_and_the_settings_are_spoilt(keys, echo):
    (config := keys / "taktd.toml").write_text(
        'allowed_clients = ["clients", "stranger.key"]\nkey = "daemon.key_secret"'
    )
    with launch_daemon([str(echo(1)), f"--config={config}"]) as daemon, client_with(daemon, "clients/left") as left:
        (keys / "stranger.key").unlink()
        (keys / "clients/right.key").write_text("")
        config.write_text("key = ")
        warnings = reload(daemon, left)["warnings"]
        assert ["right.key holds no" in warnings[0], "stranger.key is not" in warnings[1]] == [True, True]
        for name in ("stranger", "clients/right"):
            with client_with(daemon, name) as withdrawn, pytest.raises(ProtocolError, match="does not allow"):
                offset_of(withdrawn)


def test_a_key_is_withdrawn_while_a_reload_hangs(keys, echo):
    point(link := keys / "arm", echo(1))
    hanging = shutil.copytree(echo(2), keys / "hanging")
    (hanging / "cases/0.npz").unlink()
    os.mkfifo(hanging / "cases/0.npz")
    with launch_daemon([str(link), "--key=daemon.key_secret", "--allowed-clients=clients"]) as daemon:
        with client_with(daemon, "clients/left") as left, client_with(daemon, "clients/right") as right:
            point(link, hanging)
            daemon.process.send_signal(signal.SIGHUP)
            wait_until(lambda: f"loading {hanging}" in daemon.log.read_text())
            (keys / "clients/left.key").unlink()
            daemon.process.send_signal(signal.SIGHUP)
            with pytest.raises(TaktdError):
                wait_until(lambda: not offset_of(left))
            assert (offset_of(right), right.health()["reload"]["under_way"]) == (1, True)
        daemon.process.terminate()
        assert daemon.process.wait(30) == 0


def test_the_commands_take_keys(guarded, monkeypatch):
    endpoint = guarded[0].endpoint
    assert "the daemon wants a key" in taktd("health", "--endpoint", endpoint).stdout
    keys = ["--client-key=clients/left.key_secret", "--server-key=daemon.key"]
    assert "allowed keys only" in taktd("health", "--endpoint", endpoint, *keys).stdout
    for name, value in {"ENDPOINT": endpoint, "CLIENT_KEY": keys[0][13:], "SERVER_KEY": "daemon.key"}.items():
        monkeypatch.setenv(f"TAKTD_{name}", value)
    assert json.loads(taktd("bench", "--requests=2", "--json").stdout)["requests"] == 2


def test_keygen_keeps_the_secret_to_its_owner_and_replaces_nothing(tmp_path):
    assert taktd("keygen", tmp_path / "keys/arm.v2").returncode == 0
    public, secret = tmp_path / "keys/arm.v2.key", tmp_path / "keys/arm.v2.key_secret"
    assert (secret.stat().st_mode & 0o777, "secret-key" in public.read_text()) == (0o600, False)
    before = secret.read_text()
    public.unlink()
    assert_refused(taktd("keygen", tmp_path / "keys/arm.v2"), "exists, and is left alone")
    assert (public.exists(), secret.read_text()) == (False, before)
