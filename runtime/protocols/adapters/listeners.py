"""A listener for each of the other protocols that the settings name. Each has an access rule of its own."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from taktd.engines.documents import read_text
from taktd.engines.errors import ConfigError
from taktd.robots.errors import TaktdError
from taktd.robots.wire import Buffer
from taktd.runtime.config.settings import DaemonSettings, ListenerSettings
from taktd.runtime.protocols.adapters import gr00t, vla_cpp
from taktd.runtime.protocols.adapters.names import NameMapping
from taktd.runtime.protocols.adapters.session import AdapterSession, ProtocolAdapter
from taktd.runtime.protocols.peers import Peer
from taktd.runtime.protocols.server import ReceivedMessage, Server
from taktd.runtime.protocols.service import Send, Service, only_policy

_log = logging.getLogger("taktd")

_MIN_TOKEN_CHARS = 16
_WITH_TOKENS = ("gr00t", "gr00t-n1.5", "openpi")


@dataclass(frozen=True)
class AdapterListener:
    """An open address that speaks another server's protocol."""

    adapter: ProtocolAdapter
    endpoint: str
    counts: Callable[[], dict[str, Any]]

    @property
    def is_open_to_all(self) -> bool:
        return not (self.adapter.token or self.adapter.settings.is_local)

    def health(self) -> dict[str, Any]:
        access = "token" if self.adapter.token else "insecure" if self.is_open_to_all else "local"
        return self.counts() | {"protocol": self.adapter.settings.protocol, "access": access}


def read_tokens(settings: DaemonSettings, places: Mapping[str, str]) -> dict[str, str | None]:
    """Each listener's token, by its name. Raises if one would be open to the network by accident."""
    tokens: dict[str, str | None] = {}
    for name, listener in settings.listeners.items():
        place, has_tokens = places[f"listeners.{name}"], listener.protocol in _WITH_TOKENS
        if listener.token_file and not has_tokens:
            raise ConfigError(f"{place}: {listener.protocol} has no token. Keep it on loopback, and use an SSH tunnel.")
        tokens[name] = token = (
            read_text(listener.token_file, ConfigError, kind="token").strip() if listener.token_file else None
        )
        if token is not None and not (len(token) >= _MIN_TOKEN_CHARS and token.isascii() and token.isprintable()):
            fix = f"`openssl rand -hex 16 > {listener.token_file}` makes one"
            raise ConfigError(f"{place}: the token must be one line of {_MIN_TOKEN_CHARS} or more characters; {fix}.")
        if not (listener.is_local or token or listener.insecure):
            ways = "Give it a token_file, use" if has_tokens else "Use"
            raise ConfigError(
                f"{place}: {listener.bind} can be reached from other machines. {ways} an SSH tunnel to loopback, or "
                "set insecure = true in this listener's own table."
            )
    return tokens


def check_names(
    settings: DaemonSettings,
    places: Mapping[str, str],
    descriptions: Sequence[dict[str, Any]],
    before: Sequence[dict[str, Any]] = (),
) -> None:
    """Checks each listener's names against the models that are about to be served, in place of those `before`."""
    for name, listener in settings.listeners.items():
        try:
            names = _checked(listener, only_policy(descriptions, listener.model))
            if before and names.meaning != NameMapping(listener, only_policy(before, listener.model)).meaning:
                problem = "the new policy has other joints, another action space or another rate"
                raise TaktdError(f"{problem}, which this listener's clients cannot be told. Restart the daemon.")
        except TaktdError as error:
            raise ConfigError(f"{places[f'listeners.{name}']}: {error}") from error


def open_listeners(
    stack: ExitStack, settings: DaemonSettings, tokens: Mapping[str, str | None], server: Server, service: Service
) -> list[AdapterListener]:
    opened = []
    for name, listener in settings.listeners.items():
        adapter = ProtocolAdapter(name, listener, tokens[name], service)
        if listener.is_websocket:
            from taktd.runtime.protocols.adapters.websocket import WebSocketListener

            web = stack.enter_context(WebSocketListener(adapter, settings.max_clients))
            opened.append(AdapterListener(adapter, web.endpoint, web.health))
        else:
            router = server.listen_for(listener.bind, _ZeroMqSessions(adapter).handle, settings.max_clients)
            opened.append(AdapterListener(adapter, router.endpoint, router.health))
        _log.info("%s speaks %s on %s", name, listener.protocol, opened[-1].endpoint)
    return opened


def _checked(listener: ListenerSettings, description: dict[str, Any]) -> NameMapping:
    names = NameMapping(listener, description)
    if listener.protocol == "vla.cpp" and description["family"] not in vla_cpp.FAMILIES:
        raise TaktdError(f"vla.cpp's client tokenizes for SmolVLA and pi0, and this policy is {description['family']}")
    if listener.rows and listener.rows > names.output["shape"][0]:
        raise TaktdError(f"rows: the policy's chunk has only {names.output['shape'][0]}")
    return names


class _ZeroMqSessions:
    def __init__(self, adapter: ProtocolAdapter) -> None:
        self._adapter, self._sessions = adapter, WeakKeyDictionary[Peer, AdapterSession]()
        self._handle = vla_cpp.handle if adapter.settings.protocol == "vla.cpp" else gr00t.handle

    def handle(self, received: ReceivedMessage, send: Send) -> None:
        def send_one(frame: Buffer) -> None:
            send([frame])

        session = self._sessions.setdefault(received.peer, AdapterSession(self._adapter, received.peer.number))
        self._handle(session, received.frames, received.admit, send_one)
