"""The I/O thread: it alone touches the sockets, and it sleeps until there is something to do."""

import contextlib
import math
import signal
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import zmq

from taktd.robots.wire import Buffer
from taktd.runtime.network.access import ZAP_ENDPOINT, Access
from taktd.runtime.network.listener import Listener, Received
from taktd.runtime.network.peers import Peer
from taktd.runtime.serving.service import Send, Service

_WATCH_PERIOD_S = 0.25


class Server:
    """Use it as a context manager, from the main thread."""

    def __init__(self) -> None:
        self._context: zmq.Context[Any] = zmq.Context()
        self._woken, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        self._outbox: deque[tuple[Listener, Peer, list[Buffer]]] = deque()
        self._poller = zmq.Poller()
        self._poller.register(self._woken.fileno(), zmq.POLLIN)
        self._watch_due_s = -math.inf
        self.listeners: list[Listener] = []
        self._handlers: dict[Listener, Callable[[Received, Send], None]] = {}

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

    def listen_for(self, endpoint: str, handle: Callable[[Received, Send], None], max_clients: int) -> Listener:
        """For another protocol."""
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
        """Any thread may call it."""
        with contextlib.suppress(OSError):  # It is being woken already, or has ended.
            self._waker.send(b"\0")

    def _add(self, listener: Listener) -> Listener:
        self.listeners.append(listener)
        for events in (listener.router, listener.events):
            self._poller.register(events, zmq.POLLIN)
        return listener

    def _handle(self, service: Service, received: Received) -> None:
        listener, peer, envelope = received.listener, received.peer, received.envelope

        def send(reply: list[Buffer]) -> None:
            self._outbox.append((listener, peer, envelope + reply))
            if threading.current_thread() is not threading.main_thread():
                self.wake()

        if handle := self._handlers.get(listener):
            handle(received, send)
        else:
            service.handle(received.frames, received.sender, received.admit, send)
