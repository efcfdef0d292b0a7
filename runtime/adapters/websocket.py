"""A WebSocket listener in a thread of its own, with the limits of the daemon's other addresses."""

import asyncio
import contextlib
import logging
import socket
import threading
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Any

from websockets.asyncio.server import ServerConnection, serve
from websockets.exceptions import ConnectionClosed
from websockets.http11 import Request, Response

from taktd.robots.errors import TaktdError, failure
from taktd.robots.wire import MAX_MESSAGE_BYTES
from taktd.runtime.adapters.arrays import Codec, Decoder
from taktd.runtime.adapters.names import Names, Sensed
from taktd.runtime.adapters.session import Adapter, Answer, Session
from taktd.runtime.errors import StartupError
from taktd.runtime.network.peers import PLACE_KEPT_S, Peer

_log = logging.getLogger("taktd")
# The library would log each stray connection with a traceback.
_QUIET = logging.Logger("taktd.websockets", logging.CRITICAL)

_HANDSHAKE_S, _LAST_REPLIES_S, _STARTING_POLL_S = 5.0, 1.0, 0.1


class Talk:
    """One connection. Its messages are taken one at a time, so a flood only fills the sender's own buffers."""

    def __init__(self, connection: ServerConnection, adapter: Adapter, asking: set["Talk"]) -> None:
        self.connection, self._peer, self._asking = connection, Peer(-1, time.monotonic()), asking
        self.session, self.heard_s = Session(adapter, self._peer.number), time.monotonic()

    async def await_ready(self) -> None:
        """These clients give up on an error, and wait for a greeting."""
        while not self.session.adapter.service.is_ready and self.connection.close_code is None:
            await asyncio.sleep(_STARTING_POLL_S)

    async def receive(self, codec: Codec) -> dict[Any, Any]:
        self._asking.discard(self)
        await asyncio.sleep(self._peer.wait_s(time.monotonic()))
        packed = await self.connection.recv()
        self._asking.add(self)
        self.heard_s = time.monotonic()
        self._peer.charge(0, time.monotonic())
        if isinstance(packed, str):
            raise failure("bad_message", "expected a binary frame of msgpack, got text")
        return await asyncio.to_thread(Decoder(codec).decode, packed)

    async def ask(self, names: Names, sensed: Sensed) -> Answer:
        loop, outcomes = asyncio.get_running_loop(), asyncio.Queue[Answer | TaktdError]()

        def done(outcome: Answer | TaktdError) -> None:
            with contextlib.suppress(RuntimeError):  # The listener has stopped.
                loop.call_soon_threadsafe(outcomes.put_nowait, outcome)

        self.session.ask(names, sensed, done)
        if isinstance(outcome := await outcomes.get(), TaktdError):
            raise outcome
        return outcome


class WebSocketListener:
    """Use it as a context manager."""

    def __init__(self, adapter: Adapter, converse: Callable[[Talk], Awaitable[None]], max_clients: int) -> None:
        self._adapter, self._converse, self._max_clients = adapter, converse, max_clients
        host, port = adapter.settings.host_and_port
        try:
            self._socket = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        except (OSError, UnicodeError) as cause:
            raise StartupError(f"cannot listen on {adapter.settings.bind}: {cause}. Choose another bind.") from cause
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, seconds in (("TCP_KEEPIDLE", 30), ("TCP_KEEPINTVL", 10)):  # A robot that loses power closes nothing.
            if hasattr(socket, name):
                self._socket.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), seconds)
        self.endpoint = f"{adapter.settings.bind.rpartition(':')[0]}:{self._socket.getsockname()[1]}"
        self._talks, self._asking = set[Talk](), set[Talk]()
        self._refusals: Counter[str] = Counter()
        self._loop, self._stop = asyncio.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(target=self._run, name=f"taktd-{adapter.name}", daemon=True)

    def __enter__(self) -> "WebSocketListener":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join(2 * _LAST_REPLIES_S)

    def health(self) -> dict[str, Any]:
        counts = {"connections": len(self._talks), "clients": len(self._talks), "refusals": dict(self._refusals)}
        return {"endpoint": self.endpoint, **counts}

    def _run(self) -> None:
        self._loop.run_until_complete(self._serve())

    async def _serve(self) -> None:
        server = await serve(
            self._talk,
            sock=self._socket,
            process_request=self._vet,
            origins=[None],  # Or any page in a browser on this machine could drive it.
            compression=None,
            max_size=MAX_MESSAGE_BYTES,
            max_queue=1,
            open_timeout=_HANDSHAKE_S,
            ping_interval=None,
            close_timeout=_LAST_REPLIES_S,
            logger=_QUIET,
        )
        await self._stop.wait()
        deadline_s = time.monotonic() + _LAST_REPLIES_S
        while self._asking and time.monotonic() < deadline_s:
            await asyncio.sleep(0.01)
        server.close()
        await server.wait_closed()

    def _vet(self, connection: ServerConnection, request: Request) -> Response | None:
        if request.path in ("/healthz", "/health"):
            is_ready = self._adapter.service.is_ready
            return connection.respond(
                *((HTTPStatus.OK, "OK\n") if is_ready else (HTTPStatus.SERVICE_UNAVAILABLE, "starting\n"))
            )
        tokens = [value.removeprefix("Api-Key ") for value in request.headers.get_all("Authorization")]
        if not self._adapter.accepts(tokens[0] if tokens else None):
            return self._refuse(connection, "unauthorized", HTTPStatus.UNAUTHORIZED, "it has no valid Api-Key")
        if len(self._talks) >= self._max_clients and not self._make_room():
            why = f"there are {self._max_clients} clients already"
            return self._refuse(connection, "too_many_clients", HTTPStatus.SERVICE_UNAVAILABLE, why)
        return None

    def _make_room(self) -> bool:
        quietest = min(self._talks - self._asking, key=lambda talk: talk.heard_s, default=None)
        if quietest is None or time.monotonic() - quietest.heard_s < PLACE_KEPT_S:
            return False
        self._talks.discard(quietest)
        quietest.connection.transport.abort()
        return True

    def _refuse(self, connection: ServerConnection, reason: str, status: HTTPStatus, why: str) -> Response:
        self._refusals[reason] += 1
        _log.warning("refused a client on %s: %s", self.endpoint, why)
        return connection.respond(status, f"refused: {why}\n")

    async def _talk(self, connection: ServerConnection) -> None:
        self._talks.add(talk := Talk(connection, self._adapter, self._asking))
        try:
            await self._converse(talk)
        except ConnectionClosed:
            pass
        finally:
            self._talks.discard(talk)
            self._asking.discard(talk)
