"""What the daemon says to each message. It knows nothing of sockets, and never waits."""

import secrets
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import msgpack

from taktd.engines.errors import listing
from taktd.engines.kinds.registry import KINDS
from taktd.robots import wire
from taktd.robots.errors import TaktdError, failure
from taktd.robots.wire import Buffer, Message, shown
from taktd.runtime.protocols.peers import REQUESTS_PER_S
from taktd.runtime.scheduling.job import Job
from taktd.runtime.scheduling.observers import RequestObserver
from taktd.runtime.scheduling.registry import ModelRegistry
from taktd.runtime.scheduling.requests import OPERATIONS, Request, parse_request, request_id, wire_error
from taktd.runtime.scheduling.schedule import MAX_WAITING

# A message may quote what the client sent, and must still fit into a reply.
_MAX_ERROR_CHARS = 8192

Send = Callable[[list[Buffer]], None]


class HealthReports(Protocol):
    """The source of the replies that need no model."""

    version: str

    def report(self) -> dict[str, Any]: ...
    def energy(self) -> dict[str, Any]: ...


class Service:
    """taktd's own protocol, and the way to a model for the adapters of other protocols."""

    def __init__(
        self, registry: ModelRegistry, health: HealthReports, observers: Sequence[RequestObserver], max_clients: int
    ) -> None:
        self._registry, self._health, self._observers, self._max_clients = registry, health, observers, max_clients
        self._instance = secrets.token_hex(8)

    @property
    def is_ready(self) -> bool:
        return self._registry.ready

    def describe_policy(self, name: str | None) -> dict[str, Any]:
        return only_policy([model.description for model in self._registry.models], name)

    def submit(
        self, request: Request, respond: Callable[[Message | TaktdError], None], received_s: float | None = None
    ) -> None:
        """Queue a request, from any thread. It raises, or else calls `respond` exactly once."""
        with self._registry.held() as models:
            model = models[_index_of([each.description for each in models], request.model, request.operation)]
            self._registry.submit(Job(model, request, received_s or time.perf_counter(), respond, self._observers))

    def handle(self, frames: Sequence[Buffer], peer: str, admit: Callable[[], None], send: Send) -> None:
        """Calls `send` exactly once: now, or later from any thread. `admit` raises if the peer may not use a model."""
        received_s = time.perf_counter()
        identifier = None

        def respond(outcome: Message | TaktdError) -> None:
            send(self._encode(outcome, identifier))

        try:
            message = Message.decode(frames, is_request=True)
            identifier = request_id(message)
            operation = message.header.get("op")
            if isinstance(operation, str) and operation in OPERATIONS:
                admit()
                self.submit(parse_request(message, peer), respond, received_s)
            elif operation == "describe":
                respond(Message(self._describe()))
            elif operation == "health":
                respond(Message(self._health.report()))
            elif operation == "energy":
                respond(Message(self._health.energy()))
            else:
                known = listing([*OPERATIONS, "describe", "health", "energy"])
                raise failure("bad_message", f"'op': expected one of {known}, got {shown(operation)}")
        except Exception as error:
            respond(wire_error(error))

    def _encode(self, outcome: Message | TaktdError, identifier: int | None) -> list[Buffer]:
        if isinstance(outcome, TaktdError):
            if outcome.code == "wrong_protocol":
                # One frame, in the form that other policy servers' msgpack clients show to their users.
                return [msgpack.packb({"error": f"this is a taktd daemon: {outcome}"})]
            outcome = Message({"error": {"code": outcome.code, "message": str(outcome)[:_MAX_ERROR_CHARS]}})
        return Message({"id": identifier, "instance": self._instance} | outcome.header, outcome.payloads).encode()

    def _describe(self) -> dict[str, Any]:
        return {
            "version": self._health.version,
            "ready": self._registry.ready,
            "hints": wire.HINTS,
            "limits": {
                "header_bytes": wire.MAX_HEADER_BYTES,
                "payload_bytes": wire.MAX_PAYLOAD_BYTES,
                "message_bytes": wire.MAX_MESSAGE_BYTES,
                "payloads": wire.MAX_PAYLOADS,
                "nesting": wire.MAX_NESTING,
                "header_values": wire.MAX_HEADER_VALUES,
                "clients": self._max_clients,
                "requests_per_s": REQUESTS_PER_S,
                "waiting_requests": MAX_WAITING,
                **{name: limit for kind in KINDS.values() for name, limit in kind.request_limits.items()},
            },
            "models": [model.description for model in self._registry.models],
        }


def only_policy(descriptions: Sequence[dict[str, Any]], name: str | None) -> dict[str, Any]:
    return descriptions[_index_of(descriptions, name, "predict")]


def _index_of(descriptions: Sequence[dict[str, Any]], name: str | None, operation: str) -> int:
    """The name may be left out if only one model is of the kind."""
    kind = OPERATIONS[operation]
    kinds = {description["name"]: description["kind"] for description in descriptions}
    able = [each for each in kinds if kinds[each] == kind]
    if name in able or (name is None and len(able) == 1):
        return list(kinds).index(able[0] if name is None else name)
    if name in kinds:
        problem = f"{shown(name)} is a {kinds[name]} model, and {operation} needs a {kind} model"
        raise failure("incompatible_model", f"{problem}; this daemon has {listing(able)}")
    if not able:
        raise failure("unknown_model", f"{operation} needs a {kind} model, and this daemon serves none")
    came = "no name" if name is None else shown(name)
    raise failure("unknown_model", f"model: expected one of {listing(able)}, got {came}")
