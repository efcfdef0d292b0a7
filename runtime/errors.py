"""Errors of the daemon itself, as opposed to those of a model or a client."""

import logging

from taktd.robots.errors import TaktdError, failure


class StartupError(Exception):
    """The daemon cannot start as it was asked to."""


def as_failure(error: Exception) -> TaktdError:
    """What a client is told. One request's bug must not take the daemon from the other robots."""
    if isinstance(error, TaktdError):
        return error
    logging.getLogger("taktd").error("unexpected failure on a request", exc_info=error)
    return failure("internal", f"unexpected {type(error).__name__} in the daemon; its log has the details")
