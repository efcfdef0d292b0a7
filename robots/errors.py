"""Every failure of a request is a TaktdError. Its class says what to do; its `code` says what happened."""

from typing import Literal

ErrorCode = Literal[
    "invalid_observation",
    "invalid_prompt",
    "invalid_latent",
    "invalid_actions",
    "unknown_model",
    "too_large",
    "invalid_argument",
    "bad_message",
    "unsupported_version",
    "wrong_protocol",
    "unauthorized",
    "not_ready",
    "busy",
    "expired",
    "superseded",
    "no_room",
    "shutting_down",
    "unreachable",
    "timeout",
    "connection_lost",
    "closed",
    "incompatible_model",
    "infeasible",
    "inference_failed",
    "device_error",
    "out_of_memory",
    "device_lost",
    "internal",
]


class TaktdError(Exception):
    """The base of all errors of a client or a controller. Its `code` says what happened."""

    def __init__(self, message: str, code: str = "internal") -> None:
        super().__init__(message)
        self.code = code


class RequestError(TaktdError):
    """An error in the request itself. Sending it again will not help."""


class ProtocolError(TaktdError):
    """An error between two ends that do not speak the same protocol, or do not accept each other's keys."""


class UnavailableError(TaktdError):
    """A failure to get an answer this time. A later request may get one."""


class ModelError(TaktdError):
    """A failure of the daemon after it had accepted the request."""


_CLASSES: dict[type[TaktdError], tuple[ErrorCode, ...]] = {
    RequestError: (
        "invalid_observation",
        "invalid_prompt",
        "invalid_latent",
        "invalid_actions",
        "unknown_model",
        "too_large",
        "invalid_argument",
        "closed",
        "incompatible_model",
        "infeasible",
    ),
    ProtocolError: ("bad_message", "unsupported_version", "wrong_protocol", "unauthorized"),
    UnavailableError: (
        "not_ready",
        "busy",
        "expired",
        "superseded",
        "no_room",
        "shutting_down",
        "unreachable",
        "timeout",
        "connection_lost",
    ),
    ModelError: ("inference_failed", "device_error", "out_of_memory", "device_lost", "internal"),
}


def failure(code: ErrorCode, message: str) -> TaktdError:
    """The error for a code. A code from a newer daemon gives a plain TaktdError."""
    return next((kind for kind, codes in _CLASSES.items() if code in codes), TaktdError)(message, code)
