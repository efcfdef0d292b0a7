"""The I/O thread: it alone touches the ROUTER socket, and it sleeps until there is something to do."""

import contextlib
import logging
import signal
import socket
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

import zmq

from taktd.engines.backends.placement import Placement
from taktd.robots.wire import MAX_MESSAGE_BYTES, Buffer
from taktd.runtime import endpoint
from taktd.runtime.health import Health
from taktd.runtime.roster import Roster
from taktd.runtime.served import ServedModel
from taktd.runtime.service import Service
from taktd.runtime.worker import Workers
from taktd.telemetry.monitor import Monitor

_log = logging.getLogger("taktd")

_DRAIN_S = 10.0
_LAST_REPLIES_MS = 500
# Per client. ZeroMQ's default would let one client park a thousand unread observations in the daemon.
_UNREAD_REQUESTS = 8


class Server:
    def __init__(
        self,
        placement: Placement,
        names: Sequence[str],
        monitor: Monitor,
        bind: str,
        *,
        insecure: bool,
        warnings: Sequence[str],
    ) -> None:
        bundles = [choice.bundle for choice in placement.choices]
        models = [ServedModel(*named, bundles, monitor) for named in zip(names, placement.choices, strict=True)]
        self._context: zmq.Context[Any] = zmq.Context()
        self._router = self._context.socket(zmq.ROUTER)
        self._router.linger = _LAST_REPLIES_MS
        self._router.rcvhwm = _UNREAD_REQUESTS
        # A frame over the payload limit gets a typed error; one over this is not even read.
        self._router.maxmsgsize = MAX_MESSAGE_BYTES
        try:
            self.endpoint = endpoint.bind(self._router, bind, insecure=insecure)
        except BaseException:
            self._context.destroy()
            raise
        if not endpoint.is_local(bind):
            warnings = [*warnings, f"{self.endpoint} is open to the network, without authentication"]
        for warning in warnings:
            _log.warning("%s", warning)
        self._woken, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        self._outbox: deque[list[Buffer]] = deque()
        self._stop_requested = False
        roster = Roster()
        self._workers = Workers(models, placement, on_change=self._wake)
        self.health = Health(models, self._workers, monitor, roster, warnings)
        self._service = Service(models, self._workers, self.health, monitor, roster)

    def run(self) -> bool:
        """Serve from the main thread until SIGINT or SIGTERM. Raises if a model cannot be loaded.

        Returns False if a worker is still inside a model, which cannot be interrupted.
        """
        # A signal may land on any thread; the descriptor wakes this one, where Python runs the handler.
        signal.set_wakeup_fd(self._waker.fileno(), warn_on_full_buffer=False)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._request_stop)
        poller = zmq.Poller()
        poller.register(self._router, zmq.POLLIN)
        poller.register(self._woken.fileno(), zmq.POLLIN)
        _log.info("listening on %s", self.endpoint)
        self._workers.start()
        try:
            self._serve(poller)
            self._drain(poller)
        finally:
            self._context.destroy()
        if self._workers.failure is not None:
            raise self._workers.failure
        return self._workers.finished

    def _serve(self, poller: zmq.Poller) -> None:
        announced = False
        while not (self._stop_requested or self._workers.failure):
            self._pump(poller, timeout_ms=None)
            if self._workers.ready and not announced:
                announced = True
                _log.info("ready on %s", self.endpoint)

    def _drain(self, poller: zmq.Poller) -> None:
        self._workers.stop()
        deadline_s = time.monotonic() + _DRAIN_S
        waits = self._workers.ready or self._workers.failure is not None
        while waits and not self._workers.finished and time.monotonic() < deadline_s:
            self._pump(poller, timeout_ms=100)
        self._flush()

    def _pump(self, poller: zmq.Poller, timeout_ms: int | None) -> None:
        ready = dict(poller.poll(timeout_ms))
        if self._woken.fileno() in ready:
            self._woken.recv(4096)
        if self._router in ready:
            self._receive()
        self._flush()

    def _receive(self) -> None:
        identity, *frames = (frame.buffer for frame in self._router.recv_multipart(copy=False))
        # REQ sockets put an empty frame first, and expect it back.
        delimited = len(frames[0]) == 0
        envelope: list[Buffer] = [bytes(identity), b""] if delimited else [bytes(identity)]

        def send(reply: list[Buffer]) -> None:
            self._outbox.append(envelope + reply)
            self._wake()

        self._service.handle(frames[1:] if delimited else frames, f"client {identity.hex()}", send)

    def _flush(self) -> None:
        while self._outbox:
            # A ROUTER drops what it cannot deliver, so a client that has gone or stalled blocks nobody.
            self._router.send_multipart(self._outbox.popleft())

    def _wake(self) -> None:
        with contextlib.suppress(BlockingIOError):  # Full means that it is being woken already.
            self._waker.send(b"\0")

    def _request_stop(self, *_: object) -> None:
        self._stop_requested = True
