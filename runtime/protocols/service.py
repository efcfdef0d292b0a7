"""What the daemon says to each message. It knows nothing of sockets, and never waits."""

import secrets
import time
from collections.abc import Callable, Sequence
from typing import Any

import msgpack

from taktd.engines.errors import listing
from taktd.engines.kinds.segmentation.prompts import MAX_PROMPTS
from taktd.engines.kinds.world.inputs import MAX_CLIP_FRAMES, MAX_HORIZON, MAX_SEQUENCES
from taktd.robots import wire
from taktd.robots.errors import TaktdError, failure
from taktd.robots.wire import Buffer, Message, shown
from taktd.runtime.errors import as_failure
from taktd.runtime.network.peers import REQUESTS_PER_S
from taktd.runtime.recorder.recorder import Recorder
from taktd.runtime.scheduling.job import Job
from taktd.runtime.scheduling.registry import ModelRegistry
from taktd.runtime.scheduling.requests import OPERATIONS, Request, parse_request, request_id
from taktd.runtime.scheduling.schedule import MAX_WAITING
from taktd.runtime.scheduling.tracker import RobotTracker
from taktd.runtime.serving.health import Health
from taktd.telemetry.monitor import Monitor

Send = Callable[[list[Buffer]], None]


class Service:
    def __init__(
        self,
        registry: ModelRegistry,
        health: Health,
        monitor: Monitor,
        tracker: RobotTracker,
        recorder: Recorder | None,
        max_clients: int,
    ) -> None:
        self._registry, self._health, self._max_clients = registry, health, max_clients
        self._books = monitor, tracker, recorder
        self._instance = secrets.token_hex(8)

    @property
    def is_ready(self) -> bool:
        return self._registry.ready

    def describe_policy(self, name: str | None) -> dict[str, Any]:
        return only_policy([model.description for model in self._registry.models], name)

    def submit(
        self,
        request: Request,
        respond: Callable[[Message | TaktdError], None],
        operation: str = "predict",
        received_s: float | None = None,
    ) -> None:
        """From any thread. It raises, or else calls `respond` exactly once."""
        with self._registry.held() as models:
            index = _index_of([model.description for model in models], request.model, request.kind, operation)
            self._registry.submit(Job(models[index], request, received_s or time.perf_counter(), respond, *self._books))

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
                self.submit(parse_request(message, peer), respond, operation, received_s)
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
            respond(as_failure(error))

    def _encode(self, outcome: Message | TaktdError, identifier: int | None) -> list[Buffer]:
        if isinstance(outcome, TaktdError):
            if outcome.code == "wrong_protocol":
                # One frame, in the form that other policy servers' msgpack clients show to their users.
                return [msgpack.packb({"error": f"this is a taktd daemon: {outcome}"})]
            outcome = Message({"error": {"code": outcome.code, "message": str(outcome)}})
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
                "prompts": MAX_PROMPTS,
                "horizon_steps": MAX_HORIZON,
                "action_sequences": MAX_SEQUENCES,
                "clip_frames": MAX_CLIP_FRAMES,
            },
            "models": [model.description for model in self._registry.models],
        }


def only_policy(descriptions: Sequence[dict[str, Any]], name: str | None) -> dict[str, Any]:
    return descriptions[_index_of(descriptions, name, "policy", "predict")]


def _index_of(descriptions: Sequence[dict[str, Any]], name: str | None, kind: str, operation: str) -> int:
    """The name may be left out if only one model is of the kind."""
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
