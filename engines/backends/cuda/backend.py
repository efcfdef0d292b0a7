"""What the GPU backends share: a device that opens in the thread that first needs it, and the way a policy loads."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from taktd.engines.backends.base import Backend
from taktd.engines.backends.cuda.capture import GraphUse, ignore_other_threads_captures
from taktd.engines.backends.cuda.device import Device
from taktd.engines.backends.cuda.driver import CudaCallError, Gpu
from taktd.engines.backends.cuda.engine import Engine
from taktd.engines.backends.cuda.network import GpuNetwork
from taktd.engines.backends.cuda.runner import GpuRunner
from taktd.engines.bundle.manifest import Precision, Stage, Variant
from taktd.engines.bundle.scratch import scratch_folder
from taktd.engines.bundle.store import Bundle
from taktd.engines.errors import BackendError, FormatError
from taktd.engines.kinds.policy.spec import PolicySpec
from taktd.engines.progress import Progress

_FIRST_WITH: dict[Precision, tuple[tuple[int, int], str]] = {
    "int4": ((8, 0), "Ampere"),
    "fp8": ((8, 9), "Ada"),
    "nvfp4": ((10, 0), "Blackwell"),
}
_INTEGRATOR = Stage(name="integrator", role="step", file="integrator.onnx")


class GpuBackend(Backend):
    captures_requests: bool

    def __init__(self, gpu: Gpu, cuda_graphs: bool) -> None:
        self.gpu = gpu
        self.device_name = f"{gpu.name} ({gpu.architecture})"
        self.device_id = f"gpu{gpu.index}"
        self._cuda_graphs = cuda_graphs
        self._device: Device | None = None
        self._owned = ExitStack()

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

    def runner(self, spec: PolicySpec, stages: Sequence[Stage], folder: Path, progress: Progress) -> GpuRunner:
        from taktd.engines.graph.integrator import integrator_graph  # Late: a daemon on a CPU needs no onnx.

        device, graphs = self.device, GraphUse(self._cuda_graphs)
        with scratch_folder() as scratch, device.guarded():
            integrator_graph(spec).save(Path(scratch, _INTEGRATOR.file))
            paths = [(stage, folder / stage.file) for stage in stages] + [
                (_INTEGRATOR, Path(scratch, _INTEGRATOR.file))
            ]
            engines = self._load_engines(dict(paths), graphs, progress)
        loaded = list(zip([*stages, _INTEGRATOR], engines, strict=True))
        runner = GpuRunner(spec, loaded, device, graphs, captures=self.captures_requests)
        self._owned.callback(runner.close)
        return runner

    def network(self, stages: Sequence[Stage], folder: Path, progress: Progress) -> GpuNetwork:
        graphs = GraphUse(self._cuda_graphs)
        with self.device.guarded():
            engines = self._load_engines({stage: folder / stage.file for stage in stages}, graphs, progress)
            network = GpuNetwork(list(zip(stages, engines, strict=True)), self.device, graphs)
            self._owned.callback(network.close)
            network.lay_out(captures=self.captures_requests)
        return network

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
