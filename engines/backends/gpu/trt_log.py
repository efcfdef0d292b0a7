"""TensorRT reports a failure as False or None, and tells only its logger why."""

import logging
from collections import deque
from typing import Any, TypeVar

import tensorrt as trt

from taktd.engines.backends.gpu.driver import CudaCallError

Result = TypeVar("Result")

_log = logging.getLogger("taktd")
_ERRORS_KEPT = 4


class Logger(trt.ILogger):  # type: ignore[misc]
    def __init__(self) -> None:
        trt.ILogger.__init__(self)
        self._errors: deque[str] = deque(maxlen=_ERRORS_KEPT)

    def log(self, severity: Any, msg: str) -> None:
        if severity in (trt.ILogger.Severity.INTERNAL_ERROR, trt.ILogger.Severity.ERROR):
            self._errors.append(msg.strip())
        elif severity == trt.ILogger.Severity.WARNING:
            _log.warning("TensorRT: %s", msg.strip())

    def take_errors(self) -> str:
        errors = " ".join(self._errors)
        self._errors.clear()
        return errors

    def checked(self, result: Result, doing: str) -> Result:
        errors = self.take_errors()
        if result is None or result is False:
            raise CudaCallError(f"TensorRT could not {doing}: {errors or 'it gave no reason'}")
        return result


# TensorRT keeps the first logger that it is given, for the life of the process.
LOGGER = Logger()
