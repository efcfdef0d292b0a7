"""The ZeroMQ sockets, with the limits that ZeroMQ lacks.

Only the I/O thread touches them, and it sleeps until there is something to do.
"""

import contextlib
import logging
import math
import os
import signal
import socket
import struct
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

import zmq

from taktd.robots.errors import failure
from taktd.robots.wire import MAX_MESSAGE_BYTES, Buffer
from taktd.runtime.config.settings import is_local
from taktd.runtime.errors import StartupError
from taktd.runtime.protocols.access import WITH_KEYS, WITHOUT_KEYS, ZAP_ENDPOINT, Access, origin_of
from taktd.runtime.protocols.peers import MAX_UNFINISHED_BYTES, MAX_UNREAD_BYTES, REQUESTS_PER_S, Peer, Peers
from taktd.runtime.protocols.service import Send, Service

_log = logging.getLogger("taktd")

MAX_FRAMES_READ = 4096
_WATCH_PERIOD_S = 0.25
_LAST_REPLIES_MS = 500
_HANDSHAKE_MS = 5000
_READ_AT_ONCE = 16
_FRAME_OVERHEAD_BYTES = 256
_TRACKED_BYTES = 2**14
# Where Linux's struct tcp_info has tcpi_bytes_received.
_BYTES_RECEIVED = struct.Struct("128xQ")


@dataclass(frozen=True)
class ReceivedMessage:
    """A client's message, with what is needed to answer it."""

    listener: "Listener"
    peer: Peer
    sender: str
    envelope: list[Buffer]
    frames: list[Buffer]

    def admit(self) -> None:
        """Raises if there is no place for another client."""
        if not (peers := self.listener.peers).admit(self.peer, time.monotonic()):
            self.listener.note_refusal("too_many_clients", f"there are {peers.max_clients} clients already")
            raise failure("busy", f"the daemon has its {peers.max_clients} clients. Close one, or raise max_clients.")


class Listener:
    """One address's ROUTER socket, with its connections and their limits."""

    def __init__(self, context: "zmq.Context[Any]", address: str, access: Access | None, max_clients: int) -> None:
        """Without `access`, it is another protocol's, whose clients have no keys."""
        self._access, self._key = access, access.key_for(address) if access else None
        self.peers = Peers(max_clients)
        self._holding: set[Peer] = set()
        self._refusals: Counter[str] = Counter()
        self.router = router = context.socket(zmq.ROUTER)
        router.linger, router.handshake_ivl = _LAST_REPLIES_MS, _HANDSHAKE_MS
        # libzmq 4.3.5 aborts if a peer at its high-water mark vanishes with a heartbeat unread. Peers has the limit.
        router.rcvhwm = 0
        router.router_mandatory = True
        # A frame over the payload limit gets a typed error; one over this is not even read.
        router.maxmsgsize = MAX_MESSAGE_BYTES
        # A robot that loses power closes nothing.
        router.tcp_keepalive, router.tcp_keepalive_idle, router.tcp_keepalive_intvl = 1, 30, 10
        router.zap_domain = WITH_KEYS if self._key else WITHOUT_KEYS
        if self._key:
            assert self._key.secret is not None
            router.curve_secretkey, router.curve_server = self._key.secret, True
        self.events = context.socket(zmq.PAIR)
        self.events.linger = self.events.rcvhwm = 0  # A full monitor would block ZeroMQ's I/O thread.
        router.monitor(events := f"inproc://events-{id(self)}", zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED)
        self.events.connect(events)
        self.endpoint = bind(router, address)
        self.is_open_to_all = not (self._key or is_local(address))

    @property
    def due_s(self) -> float:
        return min((peer.due_s for peer in self._holding), default=math.inf)

    def receive(self, handle: Callable[[ReceivedMessage], None]) -> None:
        """Take in what has come, up to a message that is due. `dispatch` then passes it to `handle`."""
        for _ in range(_READ_AT_ONCE):
            try:
                frames = self._read()
            except zmq.Again:
                return
            if (peer := self._peer_of(frames[1])) is None:
                continue
            if len(frames) - 1 > MAX_FRAMES_READ:
                self._cut(peer, "too_many_frames", f"it sent a message of more than {MAX_FRAMES_READ} frames")
                return
            size_bytes, now_s = sum(map(len, frames)) + _FRAME_OVERHEAD_BYTES * len(frames), time.monotonic()
            if not peer.hold(partial(self._pass_on, peer, frames, handle), size_bytes, now_s):
                self._cut(peer, "flooding", f"it keeps sending more than {REQUESTS_PER_S} requests a second")
            self._holding.add(peer)
            if peer.due_s <= now_s:
                return

    def dispatch(self) -> None:
        """Handles a message of the peer whose turn it is. Those of a peer over its rate wait; no others do."""
        peer, began_s = min(self._holding, key=lambda peer: peer.due_s, default=None), time.monotonic()
        if peer is not None and peer.due_s <= began_s:
            peer.release()()
            peer.charge(time.monotonic() - began_s, began_s)
        self._holding = {peer for peer in self._holding if peer.due_s < math.inf}

    def send(self, peer: Peer, frames: list[Buffer]) -> None:
        """Sends without waiting. A client that has stopped reading is closed, so that it knows it has lost replies."""
        if peer.is_gone:
            return
        size_bytes = sum(map(len, frames))
        try:
            if size_bytes < _TRACKED_BYTES:
                self.router.send_multipart(frames, zmq.NOBLOCK)
            elif peer.unread_bytes() > MAX_UNREAD_BYTES:
                raise zmq.Again
            else:
                largest = max(range(len(frames)), key=lambda index: len(frames[index]))
                tracked = zmq.Frame(frames[largest], track=True, copy=False)
                self.router.send_multipart([*frames[:largest], tracked, *frames[largest + 1 :]], zmq.NOBLOCK)
                peer.note_reply(cast("zmq.MessageTracker", tracked.tracker), size_bytes)
        except zmq.Again:
            self._cut(peer, "stalled", "it does not read its replies")
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:
                raise

    def note_connections(self) -> None:
        self._read_events()
        while peer := self.peers.surplus():
            self._cut(peer, "too_many_connections", "there are too many, and it has been silent the longest")

    def close_endless_messages(self) -> None:
        """ZeroMQ limits a frame, but would hold a message of any number of them. Linux counts what TCP has received."""
        for peer in list(self.peers.by_descriptor.values()):
            with contextlib.suppress(OSError, struct.error), _duplicate(peer.descriptor) as connection:
                info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_RECEIVED.size)
                if peer.unfinished_bytes(*_BYTES_RECEIVED.unpack(info)) > MAX_UNFINISHED_BYTES:
                    self._cut(peer, "too_large", f"its message is over {MAX_UNFINISHED_BYTES // 2**20} MiB")

    @property
    def needs_watching(self) -> bool:
        return sys.platform == "linux" and self.endpoint.startswith("tcp://") and bool(self.peers.by_descriptor)

    def note_refusal(self, reason: str, why: str) -> None:
        self._refusals[reason] += 1
        _log.warning("refused a client on %s: %s", self.endpoint, why)

    def health(self) -> dict[str, Any]:
        """The listener's part of the health report. Any thread may ask."""
        return {
            "endpoint": self.endpoint,
            "protocol": "taktd",
            "access": "curve" if self._key else "insecure" if self.is_open_to_all else "local",
            "connections": len(self.peers.by_descriptor),
            "clients": self.peers.clients,
            "refusals": dict(self._refusals),
        }

    def _pass_on(self, peer: Peer, frames: list[zmq.Frame], handle: Callable[[ReceivedMessage], None]) -> None:
        identity, first, *rest = frames
        sender = f"client {peer.number}"
        if self._access and self._key:
            if (name := self._access.allowed.get(origin_of(first)[1])) is None:
                self._cut(peer, "revoked", "its key is no longer allowed")
                return
            sender = f"{name} ({peer.number})"
        # REQ sockets put an empty frame first, and expect it back.
        envelope: list[Buffer] = [identity.bytes] if len(first) else [identity.bytes, b""]
        body = [first, *rest] if len(first) else rest
        handle(ReceivedMessage(self, peer, sender, envelope, [frame.buffer for frame in body]))

    def _read(self) -> list[zmq.Frame]:
        """ZeroMQ gives no other message until all of this one has been taken."""
        frames = [frame := self.router.recv(zmq.NOBLOCK, copy=False)]
        while frame.more and len(frames) < MAX_FRAMES_READ + 2:
            frames.append(frame := self.router.recv(copy=False))
        while frame.more and self.router.get(zmq.RCVMORE):
            self.router.recv()
        return frames

    def _peer_of(self, frame: zmq.Frame) -> Peer | None:
        """None if the sender has gone. Its descriptor may then belong to a connection that came after its handshake."""
        try:
            peer, (handshake, _) = self.peers.by_descriptor.get(frame.get(zmq.SRCFD)), origin_of(frame)
        except zmq.ZMQError:  # A peer from before ZeroMQ 4 has no handshake.
            return None
        return peer if peer is not None and peer.number < handshake else None

    def _read_events(self) -> None:
        while self.events.get(zmq.EVENTS) & zmq.POLLIN:
            event, descriptor = struct.unpack("=HI", self.events.recv_multipart()[0])
            if event == zmq.EVENT_ACCEPTED:
                self.peers.add(descriptor, time.monotonic())
            else:
                self.peers.remove(descriptor)

    def _cut(self, peer: Peer, reason: str, why: str) -> None:
        """ZeroMQ reports a disconnection before it closes the descriptor. Without one, the copy is of this peer's."""
        with contextlib.suppress(OSError), _duplicate(peer.descriptor) as connection:
            self._read_events()
            if not peer.is_gone:
                self.note_refusal(reason, why)
                connection.shutdown(socket.SHUT_RDWR)
        if not peer.is_gone:
            self.peers.remove(peer.descriptor)


class Server:
    """The I/O loop over all the ZeroMQ listeners. Use it as a context manager, from the main thread."""

    def __init__(self) -> None:
        self._context: zmq.Context[Any] = zmq.Context()
        self._woken, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        self._outbox: deque[tuple[Listener, Peer, list[Buffer]]] = deque()
        self._poller = zmq.Poller()
        self._poller.register(self._woken.fileno(), zmq.POLLIN)
        self._watch_due_s = -math.inf
        self.listeners: list[Listener] = []
        self._handlers: dict[Listener, Callable[[ReceivedMessage, Send], None]] = {}

    def __enter__(self) -> "Server":
        # A signal may land on any thread; the descriptor wakes this one, where Python runs the handler.
        self._usual_wakeup = signal.set_wakeup_fd(self._waker.fileno(), warn_on_full_buffer=False)
        return self

    def __exit__(self, *_: object) -> None:
        for listener in self.listeners:
            listener.router.disable_monitor()
        self._context.destroy()
        signal.set_wakeup_fd(self._usual_wakeup)
        self._woken.close()
        self._waker.close()

    def listen(self, endpoints: Sequence[str], access: Access, max_clients: int) -> None:
        # First: while nobody answers here, CURVE lets every key in.
        self._access, self._zap = access, self._context.socket(zmq.REP)
        self._zap.linger = 0
        self._zap.bind(ZAP_ENDPOINT)
        self._poller.register(self._zap, zmq.POLLIN)
        for endpoint in endpoints:
            self._add(Listener(self._context, endpoint, access, max_clients))

    def listen_for(self, endpoint: str, handle: Callable[[ReceivedMessage, Send], None], max_clients: int) -> Listener:
        """Opens an address whose messages go to `handle`, which speaks another server's protocol."""
        listener = self._add(Listener(self._context, endpoint, None, max_clients))
        self._handlers[listener] = handle
        return listener

    def pump(self, service: Service, until_s: float) -> None:
        """Wait for one thing to do, at most until that time on the monotonic clock, and do it."""
        watched = [listener for listener in self.listeners if listener.needs_watching]
        due_s = min(until_s, self._watch_due_s if watched else math.inf, *(each.due_s for each in self.listeners))
        wait_s = due_s - time.monotonic()
        ready = dict(self._poller.poll(None if wait_s == math.inf else math.ceil(1e3 * max(wait_s, 0))))
        if self._woken.fileno() in ready:
            self._woken.recv(4096)
        for listener in self.listeners:
            # Before any reply or handshake: a new connection may have an old one's name or descriptor.
            if listener.events in ready or self._zap in ready:
                listener.note_connections()
        self.flush()
        if self._zap in ready:
            self._access.answer(self._zap)
        for listener in self.listeners:
            if listener.router in ready:
                listener.receive(partial(self._handle, service))
            listener.dispatch()
        self.flush()
        if watched and time.monotonic() >= self._watch_due_s:
            self._watch_due_s = time.monotonic() + _WATCH_PERIOD_S
            for listener in watched:
                listener.close_endless_messages()

    def flush(self) -> None:
        while self._outbox:
            listener, peer, frames = self._outbox.popleft()
            listener.send(peer, frames)

    def wake(self) -> None:
        """Ends the wait in `pump`. Any thread may call it."""
        with contextlib.suppress(OSError):  # It is being woken already, or has ended.
            self._waker.send(b"\0")

    def _add(self, listener: Listener) -> Listener:
        self.listeners.append(listener)
        for events in (listener.router, listener.events):
            self._poller.register(events, zmq.POLLIN)
        return listener

    def _handle(self, service: Service, received: ReceivedMessage) -> None:
        listener, peer, envelope = received.listener, received.peer, received.envelope

        def send(reply: list[Buffer]) -> None:
            self._outbox.append((listener, peer, envelope + reply))
            if threading.current_thread() is not threading.main_thread():
                self.wake()

        if handle := self._handlers.get(listener):
            handle(received, send)
        else:
            service.handle(received.frames, received.sender, received.admit, send)


def bind(listener: "zmq.Socket[Any]", endpoint: str) -> str:
    """Binds the socket, and returns the endpoint with its real port, which matters if 0 or * was given."""
    if endpoint.startswith("ipc://"):
        _check_path_is_free(Path(endpoint.removeprefix("ipc://")))
    listener.ipv6 = "[" in endpoint
    try:
        listener.bind(endpoint.replace("tcp://localhost:", "tcp://127.0.0.1:"))
    except zmq.ZMQError as cause:
        hint = " Stop what is using it, or choose another with --bind." if cause.errno == zmq.EADDRINUSE else ""
        raise StartupError(f"cannot listen on {endpoint}: {cause}.{hint}") from cause
    return listener.getsockopt_string(zmq.LAST_ENDPOINT)


def _duplicate(descriptor: int) -> socket.socket:
    copy = os.dup(descriptor)
    try:
        return socket.socket(fileno=copy)
    except OSError:
        os.close(copy)
        raise


def _check_path_is_free(path: Path) -> None:
    """ZeroMQ deletes whatever is at the path, be it a file or another daemon's socket."""
    try:
        if not path.exists():
            return
        if not path.is_socket():
            raise StartupError(f"cannot listen on {path}: it exists and is not a socket. Choose another with --bind.")
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            if probe.connect_ex(str(path)) == 0:
                raise StartupError(f"cannot listen on {path}: already in use. Choose another with --bind.")
    except OSError as cause:
        raise StartupError(
            f"cannot listen on {path}: {cause.strerror or cause}. Choose another with --bind."
        ) from cause
