"""Backends run graphs. One that is asked for by name is never swapped for another."""

from taktd.engines.backends.base import Backend
from taktd.engines.backends.cuda.driver import probe_gpu
from taktd.engines.errors import BackendError

PLAN_BACKENDS = ("tensorrt", "tensorrt-rtx")
"""Those that build engines, and keep them."""
GPU_BACKENDS = (*PLAN_BACKENDS, "cuda")
"""The best first."""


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
        raise BackendError(f"expected the backend cpu, cuda, tensorrt or tensorrt-rtx, got {name!r}")
    gpu = probe_gpu(gpu_index)
    if name == "cuda":
        from taktd.engines.backends.cuda.ort_backend import CudaBackend

        return CudaBackend(gpu, cuda_graphs)
    if name == "tensorrt-rtx":
        from taktd.engines.backends.tensorrt.rtx import RtxBackend

        return RtxBackend(gpu, cuda_graphs, must_keep_plans=must_keep_plans)
    from taktd.engines.backends.tensorrt.trt import TensorRtBackend

    return TensorRtBackend(gpu, cuda_graphs, must_keep_plans=must_keep_plans)
