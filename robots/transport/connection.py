"""Where a client's daemons are, and one ZeroMQ connection to one of them.

After any transport failure a connection is closed, and never reused.
"""

import math
import sys
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import zmq

from taktd.robots.errors import TaktdError, failure
from taktd.robots.transport.keys import CurveKey, KeyFile, read_key
from taktd.robots.wire import DEFAULT_ENDPOINT, MAX_MESSAGE_BYTES, Buffer, Message, shown

MAX_ENDPOINTS = 32

# How long a wait can outlast `Client.close()` in another thread.
_WAIT_SLICE_S = 0.1
_WATCHED = zmq.EVENT_CONNECTED | zmq.EVENT_DISCONNECTED | zmq.EVENT_HANDSHAKE_FAILED_AUTH


@dataclass(frozen=True)
class Route:
    """The endpoint of one daemon, and the keys with which a client speaks to it."""

    endpoint: str
    keys: tuple[CurveKey, CurveKey] | None
    """The client's and the daemon's."""


def routes_to(
    endpoint: str | Sequence[str], key: KeyFile | None, server_key: KeyFile | Sequence[KeyFile] | None
) -> list[Route]:
    endpoints = list(endpoint) if isinstance(endpoint, list | tuple) else [endpoint]
    texts = [each for each in endpoints if isinstance(each, str)]
    if texts != endpoints or not 1 <= len(texts) <= MAX_ENDPOINTS:
        expected = f"text such as {DEFAULT_ENDPOINT}, or a list of up to {MAX_ENDPOINTS}"
        raise failure("invalid_argument", f"endpoint: expected {expected}, got {shown(endpoint)}")
    # A mistake in a spare address would otherwise show only on the day that it is needed.
    for text in texts:
        scheme, _, address = text.partition("://")
        host, _, port = address.rpartition(":")
        if not (address if scheme == "ipc" else scheme == "tcp" and host and port.isdecimal() and int(port) < 2**16):
            example = f"expected an endpoint such as {DEFAULT_ENDPOINT} or ipc:///run/taktd/socket"
            raise failure("invalid_argument", f"{example}, got {shown(text)}")
    if key is None and server_key is None:
        return [Route(text, None) for text in texts]
    if key is None or server_key is None:
        raise failure("invalid_argument", "give both key, the client's .key_secret, and server_key, the daemon's .key")
    files: Sequence[Any] = server_key if isinstance(server_key, list | tuple) else [server_key] * len(texts)
    if len(files) != len(texts):
        raise failure("invalid_argument", f"server_key: expected one, or one for each of the {len(texts)} endpoints")
    own = read_key(key, with_secret=True)
    # On ipc the socket file's permissions decide.
    return [
        Route(text, None if text.startswith("ipc://") else (own, read_key(file)))
        for text, file in zip(texts, files, strict=True)
    ]


class Connection:
    """One ZeroMQ connection to one daemon process."""

    def __init__(
        self,
        context: "zmq.Context[Any]",
        route: Route,
        cancelled: threading.Event,
        known: bool,
        failover_s: float | None,
    ) -> None:
        """`known`: a daemon has answered at this endpoint before, so silence does not mean another protocol.

        With `failover_s`, a refusal ends the wait at once, and a peer that has gone silent ends it in that time.
        """
        self._endpoint = endpoint = route.endpoint
        self._has_keys = route.keys is not None
        self._cancelled = cancelled
        self._connected = self._lost = self._denied = False
        self.answered = known
        self._socket = context.socket(zmq.DEALER)
        # Without lingering, closing drops what is unsent: a stale observation is never delivered later.
        self._socket.linger = 0
        self._socket.maxmsgsize = MAX_MESSAGE_BYTES
        self._socket.ipv6 = "[" in endpoint
        if route.keys:
            own, daemons = route.keys
            assert own.secret is not None
            self._socket.curve_publickey, self._socket.curve_secretkey = own.public, own.secret
            self._socket.curve_serverkey = daemons.public
        if failover_s:
            self._socket.reconnect_ivl = -1  # Each attempt would queue an event, which an idle client never reads.
            # ZeroMQ's own thread answers these, also during an inference.
            self._socket.heartbeat_ivl = math.ceil(1e3 * failover_s / 4)
            self._socket.heartbeat_timeout = math.ceil(1e3 * failover_s * 3 / 4)
        self._events = context.socket(zmq.PAIR)
        self._events.linger = self._events.rcvhwm = 0  # A full monitor would block ZeroMQ's I/O thread.
        address = f"inproc://events-{id(self)}-{time.monotonic_ns()}"
        self._socket.monitor(address, _WATCHED | (zmq.EVENT_CLOSED if failover_s else 0))
        self._events.connect(address)
        self._poller = zmq.Poller()
        self._poller.register(self._socket, zmq.POLLIN)
        self._poller.register(self._events, zmq.POLLIN)
        try:
            self._socket.connect(endpoint)
        except zmq.ZMQError as cause:
            self.close()
            example = "expected an endpoint such as tcp://127.0.0.1:5555 or ipc:///run/taktd/socket"
            raise failure("invalid_argument", f"{example}, got {endpoint!r}") from cause

    def is_lost(self) -> bool:
        while self._events.get(zmq.EVENTS) & zmq.POLLIN:
            event = int.from_bytes(self._events.recv_multipart()[0][:2], sys.byteorder)
            self._connected |= event == zmq.EVENT_CONNECTED
            self._denied |= event == zmq.EVENT_HANDSHAKE_FAILED_AUTH
            self._lost |= event != zmq.EVENT_CONNECTED
        return self._lost

    def exchange(self, frames: list[Buffer], request_id: int, deadline_s: float) -> Message:
        """Send a request, and wait until `deadline_s` on the monotonic clock for the reply with its id."""
        try:
            self._socket.send_multipart([b"", *frames], zmq.NOBLOCK, copy=False)
        except zmq.Again as cause:  # ZeroMQ has given this peer up, after a handshake that it could not accept.
            raise self._explain_loss() from cause
        while not self._cancelled.is_set():
            remaining_s = deadline_s - time.monotonic()
            ready = dict(self._poller.poll(math.ceil(1e3 * min(max(remaining_s, 0), _WAIT_SLICE_S))))
            if self._socket in ready:
                reply = self._receive()
                # The daemon cannot echo the id of a request that it could not read.
                if reply.header.get("id") in (request_id, None):
                    return reply
            elif self.is_lost():
                raise self._explain_loss()
            if remaining_s <= 0:
                raise self._explain_silence()
        raise failure("closed", "the client was closed during the request")

    def close(self) -> None:
        self._socket.disable_monitor()
        self._socket.close()
        self._events.close()

    def _receive(self) -> Message:
        frames = self._socket.recv_multipart()
        try:
            reply = Message.decode(frames[1:] if frames[0] == b"" else frames)
        except TaktdError as error:
            raise type(error)(f"{self._endpoint} did not answer as a taktd daemon: {error}", error.code) from error
        self.answered = True
        return reply

    def _explain_loss(self) -> TaktdError:
        self.is_lost()  # Takes in the events.
        if self._denied:
            fix = "Add its .key file to the daemon's allowed_clients, and reload the daemon."
            return failure("unauthorized", f"the daemon at {self._endpoint} does not allow this client's key. {fix}")
        if not self._connected:
            return failure("unreachable", f"nothing is listening at {self._endpoint}. Start `taktd serve BUNDLE`.")
        if self.answered:
            return failure("connection_lost", f"the daemon at {self._endpoint} went away during the request")
        return self._foreign("it closed the connection")

    def _explain_silence(self) -> TaktdError:
        self.is_lost()  # Takes in the events.
        if self.answered and self._connected:
            hint = "Allow more with timeout_s; `taktd health` shows how long the model takes."
            return failure("timeout", f"timed out waiting for the daemon at {self._endpoint}. {hint}")
        if self._connected:
            return self._foreign("it stayed silent")
        return failure(
            "unreachable", f"timed out: nothing is listening at {self._endpoint}. Start `taktd serve BUNDLE`."
        )

    def _foreign(self, behaviour: str) -> TaktdError:
        keys = "server_key is not this daemon's, or it uses no keys" if self._has_keys else "the daemon wants a key"
        return failure(
            "wrong_protocol",
            f"expected taktd's protocol at {self._endpoint}; something is listening, but {behaviour}. "
            f"Either another program has the port, or {keys}, or it is hung or stopping.",
        )
