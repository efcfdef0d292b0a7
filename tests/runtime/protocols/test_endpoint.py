import socket

import pytest
import zmq

from taktd.runtime.config.settings import is_local
from taktd.runtime.errors import StartupError
from taktd.runtime.protocols.server import bind


@pytest.fixture
def router():
    with zmq.Context() as context, context.socket(zmq.ROUTER) as listener:
        yield listener


@pytest.mark.parametrize("endpoint", ["tcp://127.0.0.1:1", "tcp://localhost:*", "tcp://[::1]:0", "ipc://socket"])
def test_loopback_and_ipc_are_local(endpoint):
    assert is_local(endpoint)


@pytest.mark.parametrize("endpoint", ["5555", "localhost:5555", "tcp://127.0.0.1", "tcp://127.0.0.1:70000", "ipc://"])
def test_a_malformed_endpoint_gets_an_example(endpoint):
    with pytest.raises(ValueError, match="such as tcp://"):
        is_local(endpoint)


def test_a_port_in_use_is_refused(router):
    with socket.create_server(("127.0.0.1", 0)) as other, pytest.raises(StartupError, match="already in use"):
        bind(router, f"tcp://localhost:{other.getsockname()[1]}")


def test_an_ipc_path_never_replaces_a_file_or_a_live_socket(router, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # Socket paths are limited to about 100 characters.
    (tmp_path / "file").write_text("mine")
    with pytest.raises(StartupError, match="not a socket"):
        bind(router, "ipc://file")
    assert (tmp_path / "file").read_text() == "mine"

    with socket.socket(socket.AF_UNIX) as other:
        other.bind("socket")
        other.listen()
        with pytest.raises(StartupError, match="already in use"):
            bind(router, "ipc://socket")
    assert bind(router, "ipc://socket") == "ipc://socket"
