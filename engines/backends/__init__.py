"""Backends run graphs. A backend that is asked for by name is never swapped for another."""

from taktd.engines.backends.base import Backend
from taktd.engines.backends.cpu import CpuBackend
from taktd.engines.errors import BackendError


def select_backend(name: str = "auto", threads: int | None = None) -> Backend:
    if name in ("auto", CpuBackend.name):
        return CpuBackend(threads)
    raise BackendError(f"this taktd has no {name} backend, only ONNX Runtime on the CPU. Use --backend cpu.")
