"""The robot's side of the wire. Importing it needs only numpy, pyzmq and msgpack."""

from taktd.robots.chunk import Chunk, Timing
from taktd.robots.client import Client
from taktd.robots.errors import ModelError, ProtocolError, RequestError, TaktdError, UnavailableError

__all__ = [
    "Chunk",
    "Client",
    "ModelError",
    "ProtocolError",
    "RequestError",
    "TaktdError",
    "Timing",
    "UnavailableError",
]
