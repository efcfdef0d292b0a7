"""The backends that taktd has, and the variant of a bundle that each one runs. It loads none of them."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from taktd.engines.errors import BundleError, listing

if TYPE_CHECKING:  # The command line reads the names at each start.
    from taktd.engines.bundle.manifest import Variant
    from taktd.engines.bundle.store import Bundle


@dataclass(frozen=True)
class BackendEntry:
    """What is known of a backend without importing it."""

    location: str
    """Its subclass of `Backend`, as module:class."""
    graphs_for: str
    """The name in a variant's `backends` whose graphs it runs. So a new backend can run old bundles."""
    on_gpu: bool = False
    builds_engines: bool = False


# Among those for a GPU, `auto` tries the first one first.
BACKENDS = {
    "tensorrt": BackendEntry(
        "taktd.engines.backends.tensorrt.trt:TensorRtBackend", "tensorrt", on_gpu=True, builds_engines=True
    ),
    "tensorrt-rtx": BackendEntry(
        "taktd.engines.backends.tensorrt.rtx:RtxBackend", "tensorrt", on_gpu=True, builds_engines=True
    ),
    "cuda": BackendEntry("taktd.engines.backends.cuda.ort_backend:CudaBackend", "cuda", on_gpu=True),
    "cpu": BackendEntry("taktd.engines.backends.cpu:CpuBackend", "cpu"),
}
GPU_BACKENDS = tuple(name for name, entry in BACKENDS.items() if entry.on_gpu)
PLAN_BACKENDS = tuple(name for name, entry in BACKENDS.items() if entry.builds_engines)
BACKEND_CHOICES = ("auto", *sorted(BACKENDS))

_HOW_TO_GET = {
    "cpu": "Serve it with one of those, or convert the model with --precision fp32 or int8.",
    "cuda": "Convert the model with --precision fp16 or fp32, and without --for cpu.",
}


def has_variant_for(bundle: "Bundle", backend: str) -> bool:
    return any(_runs_on(variant, backend) for variant in bundle.manifest.variants)


def variant_for(bundle: "Bundle", backend: str) -> "Variant":
    """The first variant that the backend can run. The refusal says how to get one."""
    for variant in bundle.manifest.variants:
        if _runs_on(variant, backend):
            return variant
    if has_variant_for(bundle, listed := _listed_as(backend)):
        raise BundleError(
            f"{bundle.folder} holds a plan that TensorRT built, which the {backend} backend cannot load. "
            f"Use --backend {listed}, or convert the model's ONNX file instead."
        )
    offered = listing(name for variant in bundle.manifest.variants for name in variant.backends)
    fix = _HOW_TO_GET.get(listed, "Convert the model again, without --for cpu.")
    raise BundleError(f"{bundle.folder} has no variant for the {backend} backend, only for {offered}. {fix}")


def _listed_as(backend: str) -> str:
    return BACKENDS[backend].graphs_for if backend in BACKENDS else backend


def _runs_on(variant: "Variant", backend: str) -> bool:
    """A compiled stage runs only on a backend that the variant names."""
    is_portable = not any(stage.is_plan for stage in variant.stages)
    return backend in variant.backends or (is_portable and _listed_as(backend) in variant.backends)
