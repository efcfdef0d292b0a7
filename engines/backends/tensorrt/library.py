"""One of the two TensorRTs. Each reports a failure as False or None, and tells only its logger why."""

import functools
import logging
from collections import deque
from typing import Any, TypeVar

from taktd.engines.backends.cuda.driver import CudaCallError

Result = TypeVar("Result")

_log = logging.getLogger("taktd")
_ERRORS_KEPT = 4
# The parser says this of every int64 input and output. Each tensor is bound in the type that its engine reports.
_NEEDLESS_WARNING = "has Int64 binding"


class Library:
    """TensorRT or TensorRT-RTX, with its logger. Their APIs are alike, but neither takes the other's objects."""

    def __init__(self, trt: Any, title: str) -> None:
        self.trt, self.title = trt, title
        self._errors = errors = deque[str](maxlen=_ERRORS_KEPT)

        class Logger(trt.ILogger):  # type: ignore[misc]
            def log(self, severity: Any, msg: str) -> None:
                if severity in (trt.ILogger.Severity.INTERNAL_ERROR, trt.ILogger.Severity.ERROR):
                    errors.append(msg.strip())
                elif severity == trt.ILogger.Severity.WARNING and _NEEDLESS_WARNING not in msg:
                    _log.warning("%s: %s", title, msg.strip())

        self.logger = Logger()

    def __str__(self) -> str:
        return f"{self.title} {self.trt.__version__}"

    def take_errors(self) -> str:
        errors = " ".join(self._errors)
        self._errors.clear()
        return errors

    def checked(self, result: Result, doing: str) -> Result:
        errors = self.take_errors()
        if result is None or result is False:
            raise CudaCallError(f"{self.title} could not {doing}: {errors or 'it gave no reason'}")
        return result


@functools.cache
def library_of(trt: Any, title: str) -> Library:
    """One for each module, since it keeps the first logger that it is given for the life of the process."""
    return Library(trt, title)
