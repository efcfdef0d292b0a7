"""Opens a listener for each of the other protocols that the settings name. Each has an access rule of its own."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from taktd.engines.documents import read_toml_text
from taktd.engines.errors import ConfigError
from taktd.robots.errors import TaktdError
from taktd.robots.wire import Buffer
from taktd.runtime.adapters import gr00t, vla_cpp
from taktd.runtime.adapters.names import Names
from taktd.runtime.adapters.session import Adapter, Session
from taktd.runtime.config.listeners import ListenerSettings
from taktd.runtime.config.settings import Settings
from taktd.runtime.network.listener import Received
from taktd.runtime.network.peers import Peer
from taktd.runtime.serving.server import Server
from taktd.runtime.serving.service import Send, Service, only_policy

_log = logging.getLogger("taktd")

_MIN_TOKEN_CHARS = 16
_WITH_TOKENS = ("gr00t", "gr00t-n1.5", "openpi")


@dataclass(frozen=True)
class Opened:
    adapter: Adapter
    endpoint: str
    counts: Callable[[], dict[str, Any]]

    @property
    def is_open_to_all(self) -> bool:
        return not (self.adapter.token or self.adapter.settings.is_local)

    def health(self) -> dict[str, Any]:
        access = "token" if self.adapter.token else "insecure" if self.is_open_to_all else "local"
        return self.counts() | {"protocol": self.adapter.settings.protocol, "access": access}


def read_tokens(settings: Settings, places: Mapping[str, str]) -> dict[str, str | None]:
    """By listener. Raises if one would be open to the network by accident."""
    tokens: dict[str, str | None] = {}
    for name, listener in settings.listeners.items():
        place, has_tokens = places[f"listeners.{name}"], listener.protocol in _WITH_TOKENS
        if listener.token_file and not has_tokens:
            raise ConfigError(f"{place}: {listener.protocol} has no token. Keep it on loopback, and use an SSH tunnel.")
        tokens[name] = token = (
            read_toml_text(listener.token_file, ConfigError, kind="token").strip() if listener.token_file else None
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
    settings: Settings,
    places: Mapping[str, str],
    descriptions: Sequence[dict[str, Any]],
    before: Sequence[dict[str, Any]] = (),
) -> None:
    """Against the models that are about to be served, in place of those `before`."""
    for name, listener in settings.listeners.items():
        try:
            names = _checked(listener, only_policy(descriptions, listener.model))
            if before and names.meaning != Names(listener, only_policy(before, listener.model)).meaning:
                problem = "the new policy has other joints, another action space or another rate"
                raise TaktdError(f"{problem}, which this listener's clients cannot be told. Restart the daemon.")
        except TaktdError as error:
            raise ConfigError(f"{places[f'listeners.{name}']}: {error}") from error


def open_listeners(
    stack: ExitStack, settings: Settings, tokens: Mapping[str, str | None], server: Server, service: Service
) -> list[Opened]:
    opened = []
    for name, listener in settings.listeners.items():
        adapter = Adapter(name, listener, tokens[name], service)
        if listener.is_websocket:
            from taktd.runtime.adapters import openpi, vla_eval
            from taktd.runtime.adapters.websocket import WebSocketListener

            converse = openpi.converse if listener.protocol == "openpi" else vla_eval.converse
            web = stack.enter_context(WebSocketListener(adapter, converse, settings.max_clients))
            opened.append(Opened(adapter, web.endpoint, web.health))
        else:
            router = server.listen_for(listener.bind, _ZeroMqSessions(adapter).handle, settings.max_clients)
            opened.append(Opened(adapter, router.endpoint, router.health))
        _log.info("%s speaks %s on %s", name, listener.protocol, opened[-1].endpoint)
    return opened


def _checked(listener: ListenerSettings, description: dict[str, Any]) -> Names:
    names = Names(listener, description)
    if listener.protocol == "vla.cpp" and description["family"] not in vla_cpp.FAMILIES:
        raise TaktdError(f"vla.cpp's client tokenizes for SmolVLA and pi0, and this policy is {description['family']}")
    if listener.rows and listener.rows > names.output["shape"][0]:
        raise TaktdError(f"rows: the policy's chunk has only {names.output['shape'][0]}")
    return names


class _ZeroMqSessions:
    def __init__(self, adapter: Adapter) -> None:
        self._adapter, self._sessions = adapter, WeakKeyDictionary[Peer, Session]()
        self._handle = vla_cpp.handle if adapter.settings.protocol == "vla.cpp" else gr00t.handle

    def handle(self, received: Received, send: Send) -> None:
        def send_one(frame: Buffer) -> None:
            send([frame])

        session = self._sessions.setdefault(received.peer, Session(self._adapter, received.peer.number))
        self._handle(session, received.frames, received.admit, send_one)
