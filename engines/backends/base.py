"""The interface of a backend: it loads a variant's stages as an executor."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name

from taktd.engines.backends.executor import Executor
from taktd.engines.backends.registry import BACKENDS, variant_for
from taktd.engines.bundle.manifest import PlanTarget, Stage, Variant
from taktd.engines.bundle.plan import ExecutionPlan
from taktd.engines.bundle.store import Bundle
from taktd.engines.errors import BackendError, listing
from taktd.engines.progress import Progress


@dataclass(frozen=True)
class BackendOptions:
    """The user's choices about what runs a model."""

    backend: str = "auto"
    threads: int | None = None
    emulate: bool = False
    """Imitate the GPU's variant even where the bundle has one for the CPU."""
    cuda_graphs: bool = True
    native_kernels: bool = True
    must_keep_plans: bool = False
    """TensorRT's plans are what is wanted, so `auto` tries only the backends that build them."""


class Backend(ABC):
    """A library that runs graphs on one device.

    Any thread may make one. The thread that loads a model must also run it, and close the backend.
    """

    name: str
    """Its key in the registry."""
    device_name = "CPU"
    device_id = "cpu"
    """Or gpu0, gpu1 and so on."""
    emulates = False
    """Whether it imitates a GPU's number formats, which shows their accuracy and nothing of their speed."""
    plan_target: PlanTarget | None = None
    """What a TensorRT plan must have been built for, if the backend takes plans that others have built."""

    @classmethod
    def open(cls, options: BackendOptions, gpu_index: int) -> "Backend":
        """Make one, or raise a BackendError that names the fix."""
        return cls()

    def variant_of(self, bundle: Bundle) -> Variant:
        """The variant that it would run. Raises if it cannot run the bundle."""
        return variant_for(bundle, self.name)

    def suited_to(self, bundle: Bundle) -> "Backend":
        """The backend on the same device that runs another bundle."""
        return self

    @abstractmethod
    def load(self, stages: Sequence[Stage], folder: Path, plan: ExecutionPlan, progress: Progress) -> Executor:
        """Load the stages' files from the folder, ready for that plan and for single calls of any other role."""

    def check_memory(self, models: Sequence[tuple[Bundle, "Backend"]]) -> None:  # noqa: B027
        """Raise if the models cannot all fit, before minutes are spent on building them."""

    def discard_plans(self) -> None:  # noqa: B027  (only TensorRT keeps any)
        """Drop from the cache what it has loaded, because that gave wrong answers."""

    def close(self) -> None:  # noqa: B027  (a CPU has nothing to give back)
        """Give the device back. Its models cannot run afterwards."""


def select_backend(name: str = "cpu", options: BackendOptions | None = None, gpu_index: int = 0) -> Backend:
    """Import and open the backend of that name. Raises a BackendError that names the fix if it cannot be used."""
    if name not in BACKENDS:
        raise BackendError(f"expected one of the backends {listing(BACKENDS)}, got {name!r}")
    backend_type: type[Backend] = resolve_name(BACKENDS[name].location)
    return backend_type.open(options or BackendOptions(), gpu_index)
