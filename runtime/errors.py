"""Errors of the daemon itself, as opposed to those of a model or a request."""


class StartupError(Exception):
    """The daemon cannot start as it was asked to."""
