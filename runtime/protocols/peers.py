"""What each connection to one address has used, against its limits. It keeps no clock and touches no socket."""

import itertools
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from taktd.robots.wire import MAX_MESSAGE_BYTES

REQUESTS_PER_S = 1000
SPARE_CONNECTIONS = 128
"""Beyond the clients: room for those that are shaking hands, being refused, or only asking for health."""
PLACE_KEPT_S = 60.0
MAX_HELD_MESSAGES = 2048
MAX_HELD_BYTES = MAX_UNREAD_BYTES = MAX_MESSAGE_BYTES
# A message that is over the limit by less than this still gets its typed error.
MAX_UNFINISHED_BYTES = 2 * MAX_MESSAGE_BYTES
# Between two looks. An idle client's heartbeats would add up to the limit in a week.
_HEARTBEAT_BYTES = 8192
_SHARE_OF_THREAD = 0.25
_BURST_S = 0.05
next_number = itertools.count(1).__next__
"""For connections and for their handshakes, in the order in which they happen."""


class Delivery(Protocol):
    """A reply on its way, which is done once ZeroMQ has sent it."""

    @property
    def done(self) -> bool: ...


@dataclass(eq=False)
class Peer:
    """One connection, with the messages that are held back from it and its use of the limits."""

    descriptor: int
    heard_s: float
    number: int = field(default_factory=next_number)
    is_gone: bool = False
    _paid_until_s: float = 0.0
    _held: deque[tuple[Callable[[], None], int]] = field(default_factory=deque)
    _held_bytes: int = 0
    _unread: deque[tuple[Delivery, int]] = field(default_factory=deque)
    _received_bytes: int = 0
    _unfinished_bytes: int | None = 0

    @property
    def due_s(self) -> float:
        """When its next message may be handled."""
        return self._paid_until_s - _BURST_S if self._held else math.inf

    def wait_s(self, now_s: float) -> float:
        """For a connection whose messages are read only when they are due."""
        return max(self._paid_until_s - _BURST_S - now_s, 0)

    def hold(self, handling: Callable[[], None], size_bytes: int, now_s: float) -> bool:
        """Queues a message, as each one is. Returns False if too many are held back already."""
        self.heard_s, self._unfinished_bytes = now_s, None
        if len(self._held) >= MAX_HELD_MESSAGES or self._held_bytes > MAX_HELD_BYTES:
            return False
        self._held.append((handling, size_bytes))
        self._held_bytes += size_bytes
        return True

    def release(self) -> Callable[[], None]:
        handling, size_bytes = self._held.popleft()
        self._held_bytes -= size_bytes
        return handling

    def charge(self, took_s: float, now_s: float) -> None:
        """Counts one message against the peer's rate and its share of the I/O thread."""
        # Bounded, since the time may have gone to another thread, through no fault of the peer's.
        cost_s = min(max(1 / REQUESTS_PER_S, took_s / _SHARE_OF_THREAD), _BURST_S)
        self._paid_until_s = max(self._paid_until_s, now_s) + cost_s

    def leave(self) -> None:
        self.is_gone = True
        self._held.clear()

    def unread_bytes(self) -> int:
        while self._unread and self._unread[0][0].done:
            self._unread.popleft()
        return sum(size_bytes for _, size_bytes in self._unread)

    def note_reply(self, delivery: Delivery, size_bytes: int) -> None:
        self._unread.append((delivery, size_bytes))

    def unfinished_bytes(self, received_bytes: int) -> int:
        """What has come since the first look after its last whole message. ZeroMQ holds all of that in memory."""
        new_bytes, self._received_bytes = received_bytes - self._received_bytes, received_bytes
        if self._unfinished_bytes is None:
            self._unfinished_bytes = 0
        elif new_bytes > _HEARTBEAT_BYTES:
            self._unfinished_bytes += new_bytes
        return self._unfinished_bytes


class Peers:
    """The connections to one address, and which of them have a client's place."""

    def __init__(self, max_clients: int) -> None:
        self.max_clients = max_clients
        self.by_descriptor: dict[int, Peer] = {}
        self._clients: set[Peer] = set()

    @property
    def clients(self) -> int:
        return len(self._clients)

    def add(self, descriptor: int, now_s: float) -> None:
        self.remove(descriptor)
        self.by_descriptor[descriptor] = Peer(descriptor, now_s)

    def remove(self, descriptor: int) -> None:
        if peer := self.by_descriptor.pop(descriptor, None):
            peer.leave()
            self._clients.discard(peer)

    def surplus(self) -> Peer | None:
        """The connection to close if there are too many. Idle strangers must not keep a robot out."""
        if len(self.by_descriptor) <= self.max_clients + SPARE_CONNECTIONS:
            return None
        return min(set(self.by_descriptor.values()) - self._clients, key=lambda peer: (peer.heard_s, peer.number))

    def admit(self, peer: Peer, now_s: float) -> bool:
        """Whether it may use the models. A client that has long been silent gives up its place to a new one."""
        if peer not in self._clients and len(self._clients) >= self.max_clients:
            quietest = min(self._clients, key=lambda client: client.heard_s)
            if now_s - quietest.heard_s < PLACE_KEPT_S:
                return False
            self._clients.remove(quietest)
        self._clients.add(peer)
        return True
