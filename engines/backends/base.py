"""What a model needs from whatever runs its graphs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

from taktd.engines.background.network import Network
from taktd.engines.bundle.manifest import Stage, Variant
from taktd.engines.bundle.store import Bundle
from taktd.engines.kinds.policy.runner import Runner
from taktd.engines.kinds.policy.spec import PolicySpec
from taktd.engines.progress import Progress


class Backend(ABC):
    """Any thread may make one. The thread that loads a model must also run it, and close the backend."""

    name: str
    device_name = "CPU"
    device_id = "cpu"
    """Or gpu0, gpu1 and so on."""
    emulates = False
    """Whether it imitates a GPU's number formats, which shows their accuracy and nothing of their speed."""

    def variant_of(self, bundle: Bundle) -> Variant:
        """Raises if this backend cannot run the bundle."""
        return bundle.variant_for(self.name)

    def suited_to(self, bundle: Bundle) -> "Backend":
        """The backend on the same device that runs another bundle."""
        return self

    @abstractmethod
    def runner(self, spec: PolicySpec, stages: Sequence[Stage], folder: Path, progress: Progress) -> Runner: ...

    @abstractmethod
    def network(self, stages: Sequence[Stage], folder: Path, progress: Progress) -> Network: ...

    def discard_plans(self) -> None:  # noqa: B027  (only TensorRT keeps any)
        """Drop from the cache what it has loaded, because that gave wrong answers."""

    def close(self) -> None:  # noqa: B027  (a CPU has nothing to give back)
        """Give the device back. Its models cannot run afterwards."""
