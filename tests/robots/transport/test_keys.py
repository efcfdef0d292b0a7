"""Key files, against pyzmq's own reader and writer."""

import pytest
import zmq.auth

from taktd.robots import Client, RequestError
from taktd.robots.transport.keys import CurveKey, read_key, write_new_keys


def test_pyzmq_reads_ours_and_we_read_pyzmqs(tmp_path):
    for number in range(30):  # Some keys hold a # or an =.
        ours = write_new_keys(tmp_path / f"ours{number}")
        for public, secret in (ours, zmq.auth.create_certificates(tmp_path, "theirs")):
            assert read_key(secret, with_secret=True) == CurveKey(*zmq.auth.load_certificate(secret))
            assert read_key(public) == CurveKey(*zmq.auth.load_certificate(public))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252"])
def test_a_key_that_has_been_through_windows_is_the_same_and_its_secret_is_never_shown(tmp_path, encoding):
    _, path = write_new_keys(tmp_path / "arm")
    key = read_key(path, with_secret=True)
    path.write_text(f"# Clé\n{path.read_text()}", encoding, newline="\r\n")
    assert read_key(path, with_secret=True) == key
    assert key.secret.decode() not in repr(key)


def test_a_damaged_or_newer_key_is_refused(tmp_path):
    _, path = write_new_keys(tmp_path / "arm")
    text, key = path.read_text(), read_key(path, with_secret=True)
    public, secret = key.public.decode(), key.secret.decode()
    for old, new, phrase in [
        (public, public[:-1], "no whole public key"),
        (public, "#" * 40, "no whole public key"),
        (secret, zmq.curve_keypair()[1].decode(), "not a pair"),
        ('format = "1"', 'format = "2"', "Upgrade"),
    ]:
        path.write_text(text.replace(old, new))
        with pytest.raises(RequestError, match=phrase):
            read_key(path, with_secret=True)


@pytest.mark.parametrize(
    ("endpoint", "options", "phrase"),
    [
        ([], {}, "or a list"),
        (["tcp://127.0.0.1:1", "127.0.0.1:2"], {}, "such as tcp://"),
        ("tcp://127.0.0.1:1", {"key": "arm.key_secret"}, "give both"),
        ("tcp://127.0.0.1:1", {"key": b"secret", "server_key": "x"}, "got bytes"),
        (["tcp://127.0.0.1:1"] * 3, {"key": "a", "server_key": ["b", "c"]}, "one for each of the 3"),
        (["tcp://127.0.0.1:1"] * 2, {"failover_s": 0}, "failover_s"),
    ],
)
def test_a_client_checks_its_endpoints_and_keys_at_once(endpoint, options, phrase):
    with pytest.raises(RequestError, match=phrase):
        Client(endpoint, **options)
