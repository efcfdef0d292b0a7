"""The thread that waits for the daemon, so that no tick has to."""

import queue
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from taktd.robots.client import Client
from taktd.robots.control.loop import ChunkRequest
from taktd.robots.errors import TaktdError, failure
from taktd.robots.results import Chunk
from taktd.robots.status import RobotStatus

_CLOSING_WAIT_S = 0.2
_CONTACT_S = 0.25

_Job = tuple[ChunkRequest, Mapping[str, object], str, RobotStatus]


@dataclass(frozen=True)
class Arrival:
    """The outcome of one request, with the time at which it came."""

    request_id: int
    outcome: Chunk | TaktdError
    arrived_s: float
    new_model: dict[str, Any] | None
    """The description of the model that answered, if it is not the expected one."""


class Link:
    """The thread that sends a controller's requests and waits for their replies."""

    def __init__(self, client: Client, model: str | None, latency_s: float) -> None:
        # A handshake is a few trips over the network, and each is shorter than a request.
        self._contact_s = min(_CONTACT_S + 4 * latency_s + client.failover_s * len(client.endpoints), client.timeout_s)
        self._client, self._model = client, model
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._arrivals: deque[Arrival] = deque()
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="taktd-link", daemon=True)
        self._thread.start()

    def send(
        self, request: ChunkRequest, observation: Mapping[str, object], fingerprint: str, status: RobotStatus
    ) -> None:
        self._jobs.put((request, observation, fingerprint, status))

    def arrivals(self) -> Iterator[Arrival]:
        while self._arrivals:
            yield self._arrivals.popleft()

    def close(self) -> None:
        """A request under way is left to end by itself, or with the client."""
        self._closed = True
        self._jobs.put(None)
        self._thread.join(_CLOSING_WAIT_S)

    def _run(self) -> None:
        while (job := self._jobs.get()) is not None and not self._closed:
            if self._jobs.empty():  # Otherwise the loop has given this one up, and sent a newer one.
                self._arrivals.append(self._exchange(*job))

    def _exchange(
        self, request: ChunkRequest, observation: Mapping[str, object], fingerprint: str, status: RobotStatus
    ) -> Arrival:
        outcome: Chunk | TaktdError
        new_model = None
        try:
            # A prediction would wait its whole time-out for the daemon, and the hold could not say why.
            if not self._client.connected and not self._client.describe(timeout_s=self._contact_s)["ready"]:
                raise failure("not_ready", "the daemon is still loading and verifying its models")
            outcome = self._client.predict(
                observation,
                model=self._model,
                prefix=request.prefix,
                delay_rows=request.delay_rows,
                prefix_from=fingerprint,
                robot=status,
            )
            if outcome.fingerprint != fingerprint:
                new_model = self._client.describe_model(outcome.model)
        except TaktdError as error:
            outcome = error
            if error.code == "invalid_observation" and (new_model := self._model_other_than(fingerprint)):
                outcome = failure("incompatible_model", "the daemon now serves another model, with other inputs")
        except Exception as error:  # A bug must end in a hold with a reason, not in a silent thread.
            outcome = failure("internal", f"unexpected {error!r} in the client")
        return Arrival(request.id, outcome, time.monotonic(), new_model)

    def _model_other_than(self, fingerprint: str) -> dict[str, Any] | None:
        """One that reads another history refuses each request, so no chunk would ever show the change."""
        try:
            description = self._client.describe_model(self._model)
        except TaktdError:
            return None
        return None if description["fingerprint"] == fingerprint else description
