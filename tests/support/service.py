"""Helpers for the tests of an unattended daemon. Most serve tools/references/echo_policy.py."""

import os
import shutil
import signal
import socket
import threading
import time
from contextlib import contextmanager

import msgpack
import numpy as np
import pytest
import zmq

from support import wait_until
from taktd.robots.transport.keys import write_new_keys
from tools.references.echo_policy import CAMERA, LIMITS, LOOPS_FROM, ROWS, STATE, observation

TAG = b"taktd/1"
NO_NOISE = np.zeros((ROWS, 2), np.float32)
SLOW, HANGING = observation(LOOPS_FROM + 500), observation(1e12)
PATIENT = {"limits": LIMITS, "max_hold_s": 30, "frozen_after_s": None, "allow_infeasible": True}


def offset_of(client, **options):
    """Tells which of the echo policies answers."""
    return float(client.predict(observation(), noise=NO_NOISE, **options).actions[0, 0])


def raw_request(identifier=1, pan=0.0, **fields):
    entries = {
        CAMERA: {"dtype": "uint8", "shape": [8, 8, 3], "payload": 0},
        STATE: {"dtype": "float32", "shape": [2], "payload": 1},
    }
    header = {"id": identifier, "op": "predict", "observation": entries} | fields
    return [TAG, msgpack.packb(header), bytes(192), np.float32([pan, 0]).tobytes()]


@contextmanager
def connected(endpoint, kind=zmq.DEALER, **options):
    with zmq.Context() as context, context.socket(kind) as peer:
        peer.linger, peer.rcvtimeo = 0, 30_000
        for name, value in options.items():
            setattr(peer, name, value)
        peer.connect(endpoint)
        yield peer


def outcome(peer):
    reply = msgpack.unpackb(peer.recv_multipart()[1])
    return reply["id"], reply.get("error", {}).get("code", "answered")


def port_of(endpoint):
    return int(endpoint.rpartition(":")[2])


def point(link, target):
    (new := link.with_name("new-link")).symlink_to(target)
    new.replace(link)


def reload(daemon, client):
    """Returns the health after it."""

    def reloads():
        report = client.health()["reload"]
        return -1 if report["under_way"] else report["succeeded"] + report["failed"]

    before = reloads()
    daemon.process.send_signal(signal.SIGHUP)
    wait_until(lambda: reloads() > before, 90)
    return client.health()


def make_keys(folder, *names):
    for name in names:
        write_new_keys(folder / name)


def program(name):
    if (path := shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")) is None:
        (pytest.fail if os.environ.get("TAKTD_TESTS_NEED_PROGRAMS") else pytest.skip)(f"{name} is not installed")
    return path


class NotifySocket:
    """The other end of sd_notify(3). `heard` has each datagram's fields, with the time of its arrival."""

    def __init__(self, address):
        self.heard, self.address = [], address
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.bind(address.replace("@", "\0"))
        self._thread = threading.Thread(target=self._listen)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._socket.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._socket.close()

    def with_field(self, name):
        return [fields for fields in self.heard if name in fields]

    def _listen(self):
        while data := self._socket.recv(4096):
            self.heard.append(dict(line.split("=", 1) for line in data.decode().split("\n")) | {"s": time.monotonic()})
