"""ONNX Runtime's CUDA provider, on taktd's own stream and buffers. Each stage is a CUDA graph of its own."""

import contextlib
import io
import itertools
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime

from taktd.engines.backends.base import BackendOptions
from taktd.engines.backends.cpu import LOG_FATAL_ONLY, shapes_of
from taktd.engines.backends.cuda.backend import GpuBackend
from taktd.engines.backends.cuda.device import Device, DriverDevice, FixedShape
from taktd.engines.backends.cuda.driver import CudaCallError, Gpu, GraphUse, abandon_capture
from taktd.engines.bundle.manifest import Stage
from taktd.engines.bundle.scratch import scratch_folder
from taktd.engines.errors import BackendError, BuildError, BundleError
from taktd.engines.graph.builder import Graph
from taktd.engines.progress import Progress

PROVIDER = "CUDAExecutionProvider"
_NO_GRAPH = -1
# ONNX Runtime keeps every graph for as long as the session lives.
_MAX_GRAPHS = 256


class CudaBackend(GpuBackend):
    """The backend for ONNX Runtime's CUDA provider."""

    name = "cuda"
    captures_requests = False

    def __init__(self, gpu: Gpu, options: BackendOptions) -> None:
        super().__init__(gpu, options)
        version = onnxruntime.__version__
        if PROVIDER not in onnxruntime.get_available_providers():
            raise BackendError(
                f"this build of ONNX Runtime {version} has no CUDA provider. Run: pip uninstall onnxruntime "
                "onnxruntime-gpu && pip install 'onnxruntime-gpu[cuda,cudnn]'. On a Jetson, use --backend tensorrt"
            )
        try:
            _try_the_provider(gpu.index)
        except CudaCallError as cause:
            raise BackendError(
                f"ONNX Runtime {version} cannot use the GPU: {cause}. "
                f"Run: {sys.executable} -m pip install 'taktd[cuda]'; "
                "`taktd doctor` compares its CUDA with the driver's"
            ) from cause

    def _open_device(self) -> Device:
        return DriverDevice(self.gpu.index)

    def _load_engines(self, paths: Mapping[Stage, Path], graphs: GraphUse, progress: Progress) -> list["_Engine"]:
        engines = []
        for stage, path in paths.items():
            progress(f"Loading the {stage.name} graph")
            engines.append(_Engine(path, self.gpu.index, self.device.stream_handle, graphs))
            self._owned.callback(engines[-1].close)
        return engines


class _Engine:
    def __init__(self, path: Path, gpu_index: int, stream_handle: int, graphs: GraphUse) -> None:
        self.name, self.stream_handle, self.graphs = path.name, stream_handle, graphs
        self.gpu_index = gpu_index
        self._graph_ids = itertools.count(1)
        self._has_graphs = graphs.wanted
        settings = {"device_id": str(gpu_index), "user_compute_stream": str(stream_handle)}
        try:
            self.session = _session(path, settings | {"enable_cuda_graph": str(int(self._has_graphs))})
        except CudaCallError as cause:  # It refuses graphs if any arithmetic would run on the CPU.
            if not self._has_graphs or cause.is_out_of_memory:
                raise
            self.session, self._has_graphs = _session(path, settings), False
            graphs.failure = str(cause)
        self.inputs, self.outputs = shapes_of(self.session.get_inputs()), shapes_of(self.session.get_outputs())
        declared = ir.load(path).graph
        used = {value.name for value in declared.inputs if value.uses()}
        for name, memory in zip(self.inputs, self.session.get_input_memory_infos(), strict=True):
            # It would copy such an input once, when it is bound, and never look at a request's values.
            if name in used and memory.name != "Cuda":
                self.close()
                raise BuildError(
                    f"ONNX Runtime {onnxruntime.__version__} has no CUDA kernel for what reads {name!r} in {path}. "
                    "Export it with opset 20, or use another --backend."
                )
        values = (*declared.inputs, *declared.outputs)
        self.dtypes = {str(value.name): value.dtype.numpy() for value in values if value.dtype is not None}

    def launch_for(self, input_shapes: Mapping[str, FixedShape]) -> "_Launch":
        graph_id = next(self._graph_ids) if self._has_graphs and self.graphs.is_on else _NO_GRAPH
        if graph_id > _MAX_GRAPHS:
            graph_id, self.graphs.failure = _NO_GRAPH, f"requests have had more than {_MAX_GRAPHS} frame sizes"
        return _Launch(self, input_shapes, graph_id)

    def close(self) -> None:
        self.session = None


class _Launch:
    def __init__(self, owner: _Engine, input_shapes: Mapping[str, FixedShape], graph_id: int) -> None:
        self._owner, self._input_shapes = owner, input_shapes
        self.output_shapes: dict[str, FixedShape] = {}
        for name, shape in owner.outputs.items():
            self.output_shapes[name] = tuple(size for size in shape if size is not None)
            if None in shape:
                raise BundleError(f"{owner.name}: {name!r} has no fixed shape, which a GPU's graph needs")
        self._binding = owner.session.io_binding()
        self._captures_next = False
        self._use_graph(graph_id)

    def bind(self, addresses: Mapping[str, int]) -> None:
        sides = (self._binding.bind_input, self._input_shapes), (self._binding.bind_output, self.output_shapes)
        with _translated(f"binding {self._owner.name}"):
            for bind, shapes in sides:
                for name, shape in shapes.items():
                    bind(
                        name, "cuda", self._owner.gpu_index, self._owner.dtypes[name].type, list(shape), addresses[name]
                    )

    def enqueue(self) -> None:
        """The first run with a graph's id captures it."""
        capturing, self._captures_next = self._captures_next, False
        try:
            self._run()
        except CudaCallError as cause:
            if not capturing:
                raise
            abandon_capture(self._owner.stream_handle)
            self._owner.graphs.failure = str(cause)
            self._use_graph(_NO_GRAPH)
            self._run()

    def close(self) -> None:
        self._binding = None

    def _use_graph(self, graph_id: int) -> None:
        self._captures_next = graph_id != _NO_GRAPH
        self._options = onnxruntime.RunOptions()
        self._options.add_run_config_entry("gpu_graph_id", str(graph_id))
        self._options.add_run_config_entry("disable_synchronize_execution_providers", "1")

    def _run(self) -> None:
        with _translated(self._owner.name):
            self._owner.session.run_with_iobinding(self._binding, self._options)


@contextlib.contextmanager
def _translated(doing: str) -> Iterator[None]:
    try:
        yield
    except Exception as cause:  # ONNX Runtime's exceptions have no base class of their own.
        raise CudaCallError(f"{doing}: {cause}") from cause


def _session(path: Path, settings: dict[str, str]) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = LOG_FATAL_ONLY
    options.intra_op_num_threads = 1
    # TF32 would give float32 products the ten bits of float16. By default the arena doubles whenever it grows.
    provider = (PROVIDER, settings | {"use_tf32": "0", "arena_extend_strategy": "kSameAsRequested"})
    with _translated(f"loading {path.name}"):
        session = onnxruntime.InferenceSession(path, options, providers=[provider], enable_fallback=False)
    # Where the provider does not load, ONNX Runtime goes on with the CPU, whatever it was told.
    if session.get_providers()[0] != PROVIDER:
        raise CudaCallError(f"it gave {session.get_providers()[0]} in place of {PROVIDER}")
    return session


def _try_the_provider(gpu_index: int) -> None:
    """A provider may load and still lack kernels for this GPU, or cuDNN, which only a convolution asks for."""
    with contextlib.redirect_stdout(io.StringIO()):  # It prints the libraries that it misses, and raises nothing.
        onnxruntime.preload_dlls()
    graph, ones = Graph.new("trial", portable=True), np.ones((1, 1, 2, 2), np.float32)
    product = graph.op("MatMul", graph.input("x", ones.shape), ones[0, 0])
    graph.output("y", graph.op("Conv", graph.op("Relu", product), ones), [1, 1, 1, 1])
    with scratch_folder() as scratch:
        graph.save(Path(scratch, "trial.onnx"))
        session = _session(Path(scratch, "trial.onnx"), {"device_id": str(gpu_index)})
    with _translated("a trial run"):
        session.run(None, {"x": ones})
