"""What the GPU backends share: a device that opens in the thread that first needs it, and the way stages load."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from taktd.engines.backends.base import Backend, BackendOptions
from taktd.engines.backends.cuda.device import Device
from taktd.engines.backends.cuda.driver import CudaCallError, Gpu, GraphUse, ignore_other_threads_captures, probe_gpu
from taktd.engines.backends.cuda.executor import GpuExecutor
from taktd.engines.backends.cuda.memory import check_room
from taktd.engines.backends.cuda.program import Engine
from taktd.engines.backends.executor import LoadedStage
from taktd.engines.bundle.manifest import Precision, Stage, Variant
from taktd.engines.bundle.plan import ExecutionPlan
from taktd.engines.bundle.scratch import scratch_folder
from taktd.engines.bundle.store import Bundle
from taktd.engines.errors import BackendError, FormatError
from taktd.engines.progress import Progress

_FIRST_WITH: dict[Precision, tuple[tuple[int, int], str]] = {
    "int4": ((8, 0), "Ampere"),
    "fp8": ((8, 9), "Ada"),
    "nvfp4": ((10, 0), "Blackwell"),
}


class GpuBackend(Backend):
    """A backend on an NVIDIA GPU. A subclass opens the device and loads the engines."""

    captures_requests: bool
    """False where the engines replay CUDA graphs of their own."""

    def __init__(self, gpu: Gpu, options: BackendOptions) -> None:
        self.gpu = gpu
        self.device_name = f"{gpu.name} ({gpu.architecture})"
        self.device_id = f"gpu{gpu.index}"
        self._cuda_graphs = options.cuda_graphs
        self._device: Device | None = None
        self._owned = ExitStack()

    @classmethod
    def open(cls, options: BackendOptions, gpu_index: int) -> Backend:
        return cls(probe_gpu(gpu_index), options)

    @property
    def device(self) -> Device:
        if self._device is None:
            try:
                ignore_other_threads_captures()
                self._device = self._open_device()
            except CudaCallError as cause:
                raise BackendError(f"cannot open {self.gpu.name}: {cause}. `taktd doctor` may say why.") from cause
        return self._device

    def variant_of(self, bundle: Bundle) -> Variant:
        variant = super().variant_of(bundle)
        capability, generation = _FIRST_WITH.get(variant.precision, ((0, 0), ""))
        if self.gpu.capability < capability:
            raise FormatError(
                f"{bundle.folder} is {variant.precision}, which needs a GPU of the {generation} generation or later, "
                f"and this is {self.device_name}. Convert again with --precision fp16 or int8."
            )
        return variant

    def load(self, stages: Sequence[Stage], folder: Path, plan: ExecutionPlan, progress: Progress) -> GpuExecutor:
        device, graphs = self.device, GraphUse(self._cuda_graphs)
        with scratch_folder() as scratch, device.guarded():
            paths = {stage: folder / stage.file for stage in stages}
            for update in plan.updates:
                update.write_graph(scratch)
                paths[update.stage] = scratch / update.stage.file
            loaded = list(map(LoadedStage, paths, self._load_engines(paths, graphs, progress)))
            executor = GpuExecutor(loaded, plan, device, graphs, captures=self.captures_requests)
            self._owned.callback(executor.close)
            executor.bind_single_stages()
        return executor

    def check_memory(self, models: Sequence[tuple[Bundle, Backend]]) -> None:
        sizes = [
            (bundle.folder, [stage.weight_bytes for stage in backend.variant_of(bundle).stages])
            for bundle, backend in models
            if isinstance(backend, GpuBackend) or self.gpu.unified_memory
        ]
        with self.device.guarded():
            free_bytes = self.device.free_bytes()
        check_room(self.gpu, free_bytes, sizes)

    def close(self) -> None:
        """A lost context is left as it is: every call on it fails, and the process is about to end."""
        if self._device is None or self._device.lost:
            return
        device, self._device = self._device, None
        try:
            with device.guarded():
                device.wait()
                self._owned.close()
        finally:
            if not device.lost:
                device.close()

    @abstractmethod
    def _open_device(self) -> Device: ...

    @abstractmethod
    def _load_engines(self, paths: Mapping[Stage, Path], graphs: GraphUse, progress: Progress) -> Sequence[Engine]:
        """In order. What must be given back goes into `_owned`."""
