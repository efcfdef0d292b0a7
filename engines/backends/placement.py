"""Which backend runs each bundle, and why. What needs the onnx package is imported late, to spare a CPU's start."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from taktd.engines.backends import GPU_BACKENDS, select_backend
from taktd.engines.backends.base import Backend
from taktd.engines.backends.gpu.driver import probe_gpu, seems_to_have_a_gpu
from taktd.engines.bundle.manifest import EMULATION
from taktd.engines.bundle.store import Bundle
from taktd.engines.errors import BackendError


@dataclass(frozen=True)
class Wishes:
    backend: str = "auto"
    threads: int | None = None
    emulate: bool = False
    """Imitate the GPU's variant even where the bundle has one for the CPU."""
    cuda_graphs: bool = True
    must_keep_plans: bool = False


@dataclass(frozen=True)
class Choice:
    bundle: Bundle
    backend: Backend
    reason: str
    leaves_a_gpu_unused: bool = False

    @property
    def summary(self) -> dict[str, Any]:
        return {
            "backend": self.backend.name,
            "device": self.backend.device_name,
            "precision": self.backend.variant_of(self.bundle).precision,
            "emulated": self.backend.emulates,
        }

    def __str__(self) -> str:
        backend = self.backend
        where = f"{backend.name} on {backend.device_name}" if backend.name in GPU_BACKENDS else backend.name
        return f"{self.summary['precision']}, {'emulated on ' if backend.emulates else ''}{where} ({self.reason})"


class Placement:
    """Chooses when it is made. Enter it in the thread that will load and run the models."""

    def __init__(self, bundles: Sequence[Bundle], wishes: Wishes) -> None:
        if wishes.emulate and wishes.backend in GPU_BACKENDS:
            raise BackendError(f"--emulate runs on the CPU. Leave out either that or --backend {wishes.backend}.")
        self._wishes = wishes
        self._opened: dict[str, Backend | BackendError] = {}
        self.choices = [self._choose(bundle) for bundle in bundles]

    def __enter__(self) -> "Placement":
        if all(choice.backend.name not in GPU_BACKENDS for choice in self.choices):
            return self
        from taktd.engines.backends.gpu.memory import check_memory

        try:
            check_memory([(choice.bundle, choice.backend) for choice in self.choices])
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        with ExitStack() as closing:
            for backend in dict.fromkeys(choice.backend for choice in self.choices):
                closing.callback(backend.close)

    def _choose(self, bundle: Bundle) -> Choice:
        name = self._wishes.backend
        if name == "cpu" or self._wishes.emulate:
            return Choice(bundle, self._cpu_for(bundle), "asked for")
        if name == "auto":
            return self._best_for(bundle)
        if isinstance(backend := self._open(name), BackendError):
            raise BackendError(f"the {name} backend cannot be used: {backend}.") from backend
        backend.variant_of(bundle)
        return Choice(bundle, backend, "asked for")

    def _best_for(self, bundle: Bundle) -> Choice:
        """A GPU that lacks the bundle's format is an error, and no reason to go on to the next backend."""
        try:
            probe_gpu()
        except BackendError as error:
            if not seems_to_have_a_gpu():
                return Choice(bundle, self._cpu_for(bundle), "this machine shows no NVIDIA GPU")
            passed_over = [str(error)]
        else:
            passed_over = []
            for name in GPU_BACKENDS:
                if not bundle.has_variant_for(name):
                    passed_over.append(f"not {name}, since the bundle has no variant for it")
                elif isinstance(backend := self._open(name), BackendError):
                    passed_over.append(f"not {name}, since {backend}")
                else:
                    backend.variant_of(bundle)
                    return Choice(bundle, backend, "; ".join(passed_over) or "the fastest that taktd has")
        if not bundle.has_variant_for("cpu"):
            raise BackendError(
                f"{bundle.folder} needs the GPU, which cannot run it: {'; '.join(passed_over)}. "
                "--emulate shows its accuracy on the CPU."
            )
        return Choice(bundle, self._cpu_for(bundle), "; ".join(passed_over), leaves_a_gpu_unused=True)

    def _cpu_for(self, bundle: Bundle) -> Backend:
        emulates = self._wishes.emulate or (bundle.has_variant_for(EMULATION) and not bundle.has_variant_for("cpu"))
        if emulates:
            from taktd.engines.backends.emulation import EmulatingBackend

            backend: Backend = EmulatingBackend(self._wishes.threads)
        else:
            backend = select_backend("cpu", self._wishes.threads)
        backend.variant_of(bundle)
        return backend

    def _open(self, name: str) -> Backend | BackendError:
        wishes = self._wishes
        if name not in self._opened:
            try:
                backend = select_backend(name, cuda_graphs=wishes.cuda_graphs, must_keep_plans=wishes.must_keep_plans)
                self._opened[name] = backend
            except BackendError as error:
                self._opened[name] = error
        return self._opened[name]
