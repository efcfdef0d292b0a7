"""What the daemon says to each message. It knows nothing of sockets, and never waits."""

import logging
import secrets
import time
from collections.abc import Callable, Sequence
from typing import Any

import msgpack

from taktd.engines.errors import listing
from taktd.robots import wire
from taktd.robots.errors import TaktdError, failure
from taktd.robots.wire import Buffer, Message, shown
from taktd.runtime.health import Health
from taktd.runtime.requests import parse_predict, request_id
from taktd.runtime.schedule import MAX_WAITING
from taktd.runtime.served import ServedModel
from taktd.runtime.worker import Job, Worker

_log = logging.getLogger("taktd")

Send = Callable[[list[Buffer]], None]


class Service:
    def __init__(self, models: Sequence[ServedModel], worker: Worker, health: Health) -> None:
        self._models = {model.name: model for model in models}
        self._worker = worker
        self._health = health
        self._instance = secrets.token_hex(8)

    def handle(self, frames: Sequence[Buffer], peer: str, send: Send) -> None:
        """Calls `send` exactly once: now, or later from any thread."""
        received_s = time.perf_counter()
        identifier = None

        def respond(outcome: Message | TaktdError) -> None:
            send(self._encode(outcome, identifier))

        try:
            message = Message.decode(frames)
            identifier = request_id(message)
            operation = message.header.get("op")
            if operation == "predict":
                request = parse_predict(message, peer)
                self._worker.submit(Job(self._model_named(request.model), request, received_s, respond))
            elif operation == "describe":
                respond(Message(self._describe()))
            elif operation == "health":
                respond(Message(self._health.report()))
            elif operation == "energy":
                respond(Message(self._health.energy()))
            else:
                raise failure(
                    "bad_message", f"'op': expected 'predict', 'describe', 'health' or 'energy', got {shown(operation)}"
                )
        except TaktdError as error:
            respond(error)
        except Exception as error:  # One request's bug must not take the daemon from the other robots.
            _log.exception("unexpected failure on a request")
            respond(failure("internal", f"unexpected {type(error).__name__} in the daemon; its log has the details"))

    def _model_named(self, name: str | None) -> ServedModel:
        if name is None and len(self._models) == 1:
            return next(iter(self._models.values()))
        if name is None or name not in self._models:
            came = "no name" if name is None else shown(name)
            raise failure("unknown_model", f"model: expected one of {listing(self._models)}, got {came}")
        return self._models[name]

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
            "ready": self._worker.ready,
            "limits": {
                "header_bytes": wire.MAX_HEADER_BYTES,
                "payload_bytes": wire.MAX_PAYLOAD_BYTES,
                "message_bytes": wire.MAX_MESSAGE_BYTES,
                "payloads": wire.MAX_PAYLOADS,
                "waiting_requests": MAX_WAITING,
            },
            "models": [model.description for model in self._models.values()],
        }
