"""ONNX Runtime's CUDA provider. Sessions for the CPU stay the real ones."""

import functools
from types import SimpleNamespace

from onnxruntime import InferenceSession as RealSession

from doubles.compute import cpu_session, run_on_device, runnable_bytes
from doubles.gpu import GPU, CudaFailure, Strict

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
OPTIONS = {"device_id", "user_compute_stream", "enable_cuda_graph", "use_tf32", "arena_extend_strategy"}


def get_available_providers():
    return [CPU] if GPU["providers"] == "cpu" else [CUDA, CPU]


def open_session(path_or_bytes, sess_options=None, providers=None, **kwargs):
    if providers == [CPU]:
        return RealSession(path_or_bytes, sess_options, providers, **kwargs)
    if GPU["providers"] != "all":  # The trap: it logs, and goes on with the CPU.
        return RealSession(path_or_bytes, sess_options, [CPU])
    return InferenceSession(path_or_bytes, sess_options, providers, **kwargs)


class IOBinding(Strict):
    def __init__(self):
        self._inputs, self._outputs = {}, {}

    def bind_input(self, name, device_type, device_id, element_type, shape, buffer_ptr):
        assert (device_type, device_id) == ("cuda", GPU.current)
        self._inputs[name] = buffer_ptr, tuple(shape), element_type

    def bind_output(self, name, device_type, device_id, element_type, shape, buffer_ptr):
        assert (device_type, device_id) == ("cuda", GPU.current)
        self._outputs[name] = buffer_ptr, tuple(shape), element_type


class InferenceSession(Strict):
    def __init__(self, path_or_bytes, sess_options=None, providers=None, **kwargs):
        ((provider, self._settings),) = providers
        if provider != CUDA or self._settings.keys() - OPTIONS or kwargs != {"enable_fallback": False}:
            GPU.misuse(f"a session with {providers} and {kwargs}")
        if self._settings.get("use_tf32") != "0":
            GPU.misuse("TF32 is left on")
        self._has_graphs, self._graphs = self._settings.get("enable_cuda_graph") == "1", {}
        if self._has_graphs and GPU.fault("graph_session"):
            raise RuntimeError(
                "cannot use the graph capture feature as all compute graph nodes have not been partitioned"
            )
        self._session = cpu_session(runnable_bytes(path_or_bytes))

    def get_providers(self):
        return [CUDA, CPU]

    def get_inputs(self):
        return self._session.get_inputs()

    def get_input_memory_infos(self):
        return [SimpleNamespace(name="Cpu" if GPU.fault("placement") else "Cuda") for _ in self.get_inputs()]

    def get_outputs(self):
        return self._session.get_outputs()

    def io_binding(self):
        return IOBinding()

    def run(self, output_names, input_feed):
        if GPU.fault("trial"):
            raise RuntimeError("CUDA error cudaErrorNoKernelImageForDevice")
        return self._session.run(output_names, input_feed)

    def run_with_iobinding(self, iobinding, run_options=None):
        stream = GPU.stream(self._settings.get("user_compute_stream", 0))
        if self._settings.get("device_id", "0") != str(stream.home):
            GPU.misuse("a session on another GPU than its stream")
        if len(iobinding._inputs) + len(iobinding._outputs) != len(self.get_inputs()) + len(self.get_outputs()):
            GPU.misuse("a tensor has no address")
        places, graph_id = (
            (dict(iobinding._inputs), dict(iobinding._outputs)),
            run_options.get_run_config_entry("gpu_graph_id"),
        )
        try:
            if self._has_graphs and graph_id != "-1":
                if graph_id not in self._graphs:
                    stream.begin_capture()
                    GPU.enter("capture")
                    stream.end_capture()
                if self._graphs.setdefault(graph_id, places) != places:
                    GPU.misuse("a graph is replayed with other addresses or shapes than it was captured with")
                GPU.calls["graph_launch"] += 1
            stream.submit("execute", lambda: functools.partial(run_on_device, self._session, *places))
        except CudaFailure as failure:
            raise RuntimeError(f"Error in execution: CUDA failure {failure.code}") from None
