"""Backends run graphs. One that is asked for by name is never swapped for another."""

import importlib
import sys

from taktd.engines.backends.base import Backend
from taktd.engines.backends.gpu.driver import probe_gpu
from taktd.engines.errors import BackendError

GPU_BACKENDS = ("tensorrt", "cuda")
"""The best first."""

_INSTALL = {
    "tensorrt": f"Run: {sys.executable} -m pip install 'taktd[tensorrt]'. On a Jetson it comes with JetPack: make the "
    "virtual environment with --system-site-packages",
    "pycuda.driver": f"With CUDA's nvcc on the PATH, run: {sys.executable} -m pip install 'taktd[tensorrt]'",
}


def select_backend(
    name: str = "cpu",
    threads: int | None = None,
    *,
    cuda_graphs: bool = True,
    must_keep_plans: bool = False,
    gpu_index: int = 0,
) -> Backend:
    """Raises a BackendError that names the fix if it cannot be used."""
    if name == "cpu":
        from taktd.engines.backends.cpu import CpuBackend

        return CpuBackend(threads)
    if name not in GPU_BACKENDS:
        raise BackendError(f"expected the backend cpu, cuda or tensorrt, got {name!r}")
    gpu = probe_gpu(gpu_index)
    if name == "cuda":
        from taktd.engines.backends.gpu.ort_backend import CudaBackend

        return CudaBackend(gpu, cuda_graphs)
    for module, fix in _INSTALL.items():
        try:
            importlib.import_module(module)
        except (ImportError, OSError) as cause:
            raise BackendError(f"cannot import {module} ({cause}). {fix}") from cause
    from taktd.engines.backends.gpu.trt_backend import TensorRtBackend

    return TensorRtBackend(gpu, cuda_graphs, must_keep_plans=must_keep_plans)
