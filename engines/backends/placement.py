"""Which backend runs each bundle, and why."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from taktd.engines.backends.base import Backend, BackendOptions, select_backend
from taktd.engines.backends.cpu import CpuBackend, EmulatingBackend
from taktd.engines.backends.cuda.driver import probe_gpu, seems_to_have_a_gpu
from taktd.engines.backends.registry import GPU_BACKENDS, PLAN_BACKENDS, has_variant_for, variant_for
from taktd.engines.bundle.manifest import EMULATION
from taktd.engines.bundle.store import Bundle
from taktd.engines.errors import (
    BackendError,
    BuildError,
    CacheError,
    DeviceError,
    DeviceLostError,
    EngineError,
    FormatError,
    OutOfMemoryError,
    VerificationError,
)

Result = TypeVar("Result")

_log = logging.getLogger("taktd")

_FAULTS_OF_A_BACKEND = (BackendError, BuildError, DeviceError, VerificationError)
# The next backend would meet these too. And a lack of memory may pass, which a slower backend would outlast.
_FAULTS_OF_THE_MACHINE = (CacheError, DeviceLostError, FormatError, OutOfMemoryError)


@dataclass(frozen=True)
class Choice:
    """A bundle with the backend that was chosen for it, and the reason."""

    bundle: Bundle
    backend: Backend
    reason: str
    leaves_a_gpu_unused: bool = False
    failures: dict[str, str] = field(default_factory=dict)
    """The better backends that failed to build or to verify it, and how."""

    @property
    def summary(self) -> dict[str, Any]:
        return {
            "backend": self.backend.name,
            "device": self.backend.device_name,
            "device_id": self.backend.device_id,
            "precision": self.backend.variant_of(self.bundle).precision,
            "emulated": self.backend.emulates,
        }

    def __str__(self) -> str:
        backend = self.backend
        where = f"{backend.name} on {backend.device_name}" if backend.name in GPU_BACKENDS else backend.name
        return f"{self.summary['precision']}, {'emulated on ' if backend.emulates else ''}{where} ({self.reason})"


class Placement:
    """The choice of a backend for each of several bundles.

    Enter it, or each choice through `using`, in the thread that will run the models. Each bundle has a backend of
    its own, so that it can be unloaded alone.
    """

    def __init__(
        self, bundles: Sequence[Bundle], options: BackendOptions, devices: Sequence[str | None] | None = None
    ) -> None:
        """`devices` has "cpu", "gpu0", "gpu1"… or None for each bundle."""
        if options.emulate and options.backend in GPU_BACKENDS:
            raise BackendError(f"--emulate runs on the CPU. Leave out either that or --backend {options.backend}.")
        self._options = options
        self._unusable: dict[tuple[str, int], BackendError] = {}
        self._devices = devices or [None] * len(bundles)
        self.choices = [self._choose(*pair) for pair in zip(bundles, self._devices, strict=True)]

    def __enter__(self) -> "Placement":
        with ExitStack() as entered:
            for choice in self.choices:
                entered.enter_context(self.using(choice))
            self._entered = entered.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._entered.close()

    @contextmanager
    def using(self, choice: Choice) -> Iterator[None]:
        """Around the life of one model. Load them in order: the first on a GPU checks that the rest will fit too."""
        device_id = choice.backend.device_id
        with closing(choice.backend):
            first = next(index for index, other in enumerate(self.choices) if other.backend.device_id == device_id)
            if self.choices[first] is choice:
                # A Jetson's GPU shares its memory with the CPU's models.
                near = (other for other in self.choices[first:] if other.backend.device_id in (device_id, "cpu"))
                choice.backend.check_memory([(other.bundle, other.backend) for other in near])
            try:
                yield
            except VerificationError:
                choice.backend.discard_plans()
                raise

    def instead_of(self, choice: Choice, error: EngineError) -> Choice:
        """The next choice, after that one has failed to load. Raises unless there is another that may do better."""
        place = next(index for index, other in enumerate(self.choices) if other is choice)
        if isinstance(backend := choice.backend, CpuBackend) and backend.has_loaded_native_kernels:
            if not isinstance(error, VerificationError):
                raise error
            # They round differently from those that the bundle was judged with, so one near its limits may fail.
            _log.warning("the native kernels failed, so ONNX Runtime's are tried: %s", error)
            how = str(error).partition(". ")[0]
            self.choices[place] = following = replace(
                choice,
                backend=CpuBackend(self._options.threads, native_kernels=False),
                reason=f"{choice.reason}; not the native kernels, since with them {how}",
                failures=choice.failures | {"native kernels": how},
            )
            return following
        is_its_fault = isinstance(error, _FAULTS_OF_A_BACKEND) and not isinstance(error, _FAULTS_OF_THE_MACHINE)
        if self._options.backend != "auto" or choice.backend.name not in GPU_BACKENDS or not is_its_fault:
            raise error
        failures = choice.failures | {choice.backend.name: str(error).rstrip(".")}
        self.choices[place] = following = self._best_for(choice.bundle, _gpu_index(self._devices[place]), failures)
        _log.warning("%s failed, so %s is tried: %s", choice.backend.name, following.backend.name, error)
        return following

    def run(self, work: Callable[[Choice], Result]) -> Result:
        """For one bundle. `work` loads it, and is called again with the next choice if that fails."""
        (choice,) = self.choices
        while True:
            try:
                with self.using(choice):
                    return work(choice)
            except EngineError as error:
                choice = self.instead_of(choice, error)

    def _choose(self, bundle: Bundle, device: str | None) -> Choice:
        name, index = self._options.backend, _gpu_index(device)
        stays_on_cpu = self._options.emulate or name not in ("auto", *GPU_BACKENDS)
        if index is not None and stays_on_cpu:
            raise BackendError(f"{bundle.folder} is assigned to {device}, which --backend cpu and --emulate rule out.")
        if name == "cpu" or self._options.emulate or (device == "cpu" and not stays_on_cpu):
            return Choice(bundle, self._cpu_for(bundle), "asked for")
        if name == "auto":
            return self._best_for(bundle, index, {})
        if isinstance(backend := self._open(name, index or 0), BackendError):
            raise BackendError(f"the {name} backend cannot be used: {backend}.") from backend
        backend.variant_of(bundle)
        return Choice(bundle, backend, "asked for")

    def _best_for(self, bundle: Bundle, assigned: int | None, failures: dict[str, str]) -> Choice:
        """A GPU that lacks the bundle's format is an error, and no reason to go on to the next backend."""
        if needs_plans := self._options.must_keep_plans:
            variant_for(bundle, "tensorrt")  # Its refusal says how to get one.
        try:
            probe_gpu(assigned or 0)
        except BackendError as error:
            if assigned is None and not (needs_plans or failures or seems_to_have_a_gpu()):
                return Choice(bundle, self._cpu_for(bundle), "this machine shows no NVIDIA GPU")
            passed_over = [*(f"not {name}, since it failed: {how}" for name, how in failures.items()), str(error)]
        else:
            passed_over = []
            for name in PLAN_BACKENDS if needs_plans else GPU_BACKENDS:
                if name in failures:
                    passed_over.append(f"not {name}, since it failed: {failures[name]}")
                elif not has_variant_for(bundle, name):
                    passed_over.append(f"not {name}, since the bundle has no variant for it")
                elif isinstance(backend := self._open(name, assigned or 0), BackendError):
                    passed_over.append(f"not {name}, since {backend}")
                else:
                    backend.variant_of(bundle)
                    reason = "; ".join(passed_over) or "the fastest that taktd has"
                    return Choice(bundle, backend, reason, failures=failures)
        if needs_plans:
            raise BackendError(f"no engines can be built for {bundle.folder}: {'; '.join(passed_over)}.")
        if assigned is not None:
            raise BackendError(
                f"{bundle.folder} is assigned to gpu{assigned}, which cannot run it: {'; '.join(passed_over)}."
            )
        if not has_variant_for(bundle, "cpu"):
            raise BackendError(
                f"{bundle.folder} needs the GPU, which cannot run it: {'; '.join(passed_over)}. "
                "--emulate shows its accuracy on the CPU."
            )
        return Choice(
            bundle, self._cpu_for(bundle), "; ".join(passed_over), leaves_a_gpu_unused=True, failures=failures
        )

    def _cpu_for(self, bundle: Bundle) -> Backend:
        emulates = self._options.emulate or (has_variant_for(bundle, EMULATION) and not has_variant_for(bundle, "cpu"))
        backend = (EmulatingBackend if emulates else CpuBackend)(
            self._options.threads, native_kernels=self._options.native_kernels
        )
        backend.variant_of(bundle)
        return backend

    def _open(self, name: str, index: int) -> Backend | BackendError:
        if (name, index) not in self._unusable:
            try:
                return select_backend(name, self._options, index)
            except BackendError as error:
                self._unusable[name, index] = error
        return self._unusable[name, index]


def _gpu_index(device: str | None) -> int | None:
    return int(device.removeprefix("gpu")) if device and device != "cpu" else None
