"""Clients that are too many, too loud or deaf. benchmarks/neighbours.py times what they cost the others."""

import socket
import threading
import time
from collections import Counter
from contextlib import ExitStack, suppress
from urllib.request import urlopen

import msgpack
import numpy as np
import pytest
import zmq
from prometheus_client.parser import text_string_to_metric_families

from support import wait_until
from support.service import TAG, connected, offset_of, outcome, port_of, raw_request
from taktd.robots import Client, UnavailableError
from taktd.runtime.config.sources import SettingsSources
from taktd.runtime.launch import launch_daemon
from taktd.runtime.protocols.access import Access
from taktd.runtime.protocols.peers import SPARE_CONNECTIONS
from taktd.runtime.protocols.server import Server

# ZMTP 3.0 (RFC 23): the greeting with no security, and the READY of a DEALER.
_HANDSHAKE = b"\xff" + bytes(8) + b"\x7f\x03\x00NULL" + bytes(48) + b"\x04\x1c\x05READY\x0bSocket-Type\0\0\0\x06DEALER"


@pytest.fixture
def served(echo):
    with launch_daemon([str(echo(1)), "--max-clients=3"]) as daemon:  # noqa: SIM117
        with Client(daemon.endpoint, 60) as client:
            yield daemon, client


def refusals(client):
    return client.health()["listeners"][0]["refusals"]


def plain_connection(daemon):
    return socket.create_connection(("127.0.0.1", port_of(daemon.endpoint)), timeout=30)


def test_a_client_too_many_is_refused_until_one_leaves_and_may_still_ask_for_health(served):
    _, first = served
    with first.twin() as second, first.twin() as third, first.twin() as fourth:
        assert [offset_of(client) for client in (first, second, third)] == [1, 1, 1]
        with pytest.raises(UnavailableError, match="has its 3 clients"):
            offset_of(fourth)
        assert (refusals(fourth), fourth.describe()["limits"]["clients"]) == ({"too_many_clients": 1}, 3)
        second.close()
        wait_until(lambda: fourth.health()["listeners"][0]["clients"] == 2)
        assert offset_of(fourth) == 1


def test_silent_connections_are_bounded_and_keep_no_robot_out(served):
    daemon, robot = served
    assert offset_of(robot) == 1
    with ExitStack() as stack:
        for _ in range(2 * SPARE_CONNECTIONS):
            stack.enter_context(plain_connection(daemon)).sendall(_HANDSHAKE[:64])
        wait_until(lambda: refusals(robot).get("too_many_connections"))
        with robot.twin() as newcomer:
            assert (offset_of(newcomer), robot.connected) == (1, True)
        wait_until(lambda: robot.health()["listeners"][0]["connections"] <= 3 + SPARE_CONNECTIONS)


def test_a_flood_is_slowed_to_the_stated_rate_and_each_of_its_requests_gets_one_reply(served):
    daemon, robot = served
    count, began_s = 1500, time.monotonic()
    with connected(daemon.endpoint, sndhwm=0, rcvhwm=0) as flooder:
        for identifier in range(count):
            flooder.send_multipart(raw_request(identifier))
        assert offset_of(robot) == 1
        fates = dict(outcome(flooder) for _ in range(count))
    assert sorted(fates) == list(range(count))
    assert set(fates.values()) <= {"answered", "superseded"}
    # A lower bound, so it holds on any machine.
    assert time.monotonic() - began_s > (count - 100) / robot.describe()["limits"]["requests_per_s"]


def test_a_flood_that_goes_on_costs_its_sender_the_connection(served):
    daemon, robot = served
    with connected(daemon.endpoint, sndhwm=0, rcvhwm=0) as flooder:
        while not refusals(robot):
            for identifier in range(5000):
                flooder.send_multipart([TAG, msgpack.packb({"id": identifier, "op": "health"})])
    assert (refusals(robot).keys(), offset_of(robot)) == ({"flooding"}, 1)


def test_a_client_that_reads_no_replies_is_closed(served):
    daemon, robot = served
    with connected(daemon.endpoint, rcvhwm=1, rcvbuf=4096) as deaf:
        while not refusals(robot):
            deaf.send_multipart([TAG, msgpack.packb({"id": 1, "op": "health"})])
    assert (refusals(robot), offset_of(robot)) == ({"stalled": 1}, 1)


def test_large_replies_that_are_not_read_are_bounded_by_their_size():
    class Generous:
        def handle(self, frames, peer, admit, send):
            send([TAG, bytes(2**24)])

    settings, places = SettingsSources().read()
    with Server() as server:
        server.listen(["tcp://127.0.0.1:0"], Access(settings, places), 4)
        (listener,), sent = server.listeners, 0
        with connected(listener.endpoint, rcvhwm=1, rcvbuf=4096) as deaf:
            while not listener.health()["refusals"] and (sent := sent + 1) < 40:
                deaf.send(TAG)
                until_s = time.monotonic() + 0.05
                while time.monotonic() < until_s:
                    server.pump(Generous(), until_s)
    assert (listener.health()["refusals"], sent > 8) == ({"stalled": 1}, True)


def test_a_message_of_countless_frames_costs_its_sender_the_connection(served):
    daemon, robot = served
    with connected(daemon.endpoint) as peer:
        peer.send_multipart(raw_request() + [b""] * 4000)
        assert outcome(peer) == (1, "too_large")
        peer.send_multipart(raw_request() + [b""] * 5000)
        wait_until(lambda: refusals(robot) == {"too_many_frames": 1})
    assert offset_of(robot) == 1


def test_a_message_that_never_ends_is_cut_off(served):
    daemon, robot = served
    frame, sent_mib = b"\x03" + (2**23).to_bytes(8, "big") + bytes(2**23), 0
    with plain_connection(daemon) as endless, suppress(ConnectionError):
        endless.sendall(_HANDSHAKE)
        while sent_mib < 1024:
            endless.sendall(frame)
            sent_mib += 8
            time.sleep(0.5 * (sent_mib > 256))
    assert 256 <= sent_mib < 1024
    assert (refusals(robot), offset_of(robot)) == ({"too_large": 1}, 1)


def test_flooders_with_heartbeats_that_vanish_do_not_bring_the_daemon_down(served):
    daemon, robot = served
    request = b"".join(bytes([1, len(frame)]) + frame for frame in raw_request()[:-1]) + b"\x00\x08" + bytes(8)
    ping = b"\x04\x07\x04PING\x00\x00"
    for _ in range(10):
        with plain_connection(daemon) as flooder, suppress(ConnectionError):
            flooder.sendall(_HANDSHAKE)
            time.sleep(0.02)
            flooder.sendall((request + ping) * 300)
            time.sleep(0.02)
    assert (offset_of(robot), daemon.process.poll()) == (1, None)


def test_replies_never_go_to_another_client(served):
    daemon, _ = served
    wrong = Counter()

    def ask(number):
        with connected(daemon.endpoint, identity=b"robot %d" % number) as peer:
            for identifier in range(200):
                peer.send_multipart(raw_request(identifier, pan=100 * number))
                _, header, actions = peer.recv_multipart()
                pan = round(float(np.frombuffer(actions, "<f4")[0]))
                wrong[number] += (msgpack.unpackb(header)["id"], pan) != (identifier, 100 * number + 1)

    threads = [threading.Thread(target=ask, args=[number]) for number in range(3)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert dict(wrong) == {0: 0, 1: 0, 2: 0}


def test_metrics_count_refusals_and_a_clients_text_is_a_label_and_never_a_line(echo, tmp_path):
    name = 'a"} 1\ntaktd_fake 1\n\\'
    arguments = [str(echo(1)), "--metrics=0", "--max-clients=1", f"--record={tmp_path}"]
    with launch_daemon(arguments) as daemon, connected(daemon.endpoint, zmq.REQ) as peer:
        peer.send_multipart(raw_request(robot={"name": name}))
        assert outcome(peer) == (1, "answered")
        with Client(daemon.endpoint) as second, pytest.raises(UnavailableError):
            offset_of(second)
        with urlopen(daemon.log.read_text().partition("metrics on ")[2].split()[0]) as page:
            samples = [s for family in text_string_to_metric_families(page.read().decode()) for s in family.samples]
    assert {sample.labels["robot"] for sample in samples if "robot" in sample.labels} == {name}
    values = {sample.name: sample.value for sample in samples}
    assert [values.get(f"taktd_{name}") for name in ("fake", "refusals_total", "recording")] == [None, 1, 1]
