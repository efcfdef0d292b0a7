"""The backend: taktd's own device, buffers and CUDA graphs, with PyTorch where TensorRT would be."""

import math

import numpy as np
import onnx
import torch

from stand_in.operators import torch_dtype
from stand_in.plan import Plan, check_operators
from taktd.engines.backends.base import BackendOptions
from taktd.engines.backends.cuda.backend import GpuBackend


class StandInBackend(GpuBackend):
    name = "tensorrt"
    """It takes the graphs that TensorRT would be given."""
    captures_requests = True

    def __init__(self, gpu, cuda_graphs, open_device, open_stream):
        """`open_stream` makes a `TorchStream`, or the like of one, from the device and the GPU's index."""
        super().__init__(gpu, BackendOptions(cuda_graphs=cuda_graphs))
        self._new_device, self._open_stream = open_device, open_stream

    def _open_device(self):
        return self._new_device(self.gpu.index)

    def _load_engines(self, paths, graphs, progress):
        stream = self._open_stream(self.device, self.gpu.index)
        engines = [StandInEngine(path, stream) for path in paths.values()]
        for engine in engines:
            self._owned.callback(engine.close)
        return engines


class StandInEngine:
    def __init__(self, path, stream):
        self._graph, self._stream, self._plans = onnx.load(path).graph, stream, {}
        check_operators(self._graph)
        weights = {tensor.name for tensor in self._graph.initializer}
        inputs = [value for value in self._graph.input if value.name not in weights]
        self.inputs, self.outputs = (
            {value.name: _declared_shape(value) for value in side} for side in (inputs, self._graph.output)
        )
        self._types = {value.name: value.type.tensor_type.elem_type for value in (*inputs, *self._graph.output)}
        self.dtypes = {name: np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code)) for name, code in self._types.items()}

    def launch_for(self, input_shapes):
        key = tuple(sorted(input_shapes.items()))
        if key not in self._plans:
            plan = Plan(self._graph, input_shapes)
            self._plans[key] = plan, {name: self._stream.keep(tensor) for name, tensor in plan.constants.items()}
        return _Launch(*self._plans[key], input_shapes, self._types, self._stream)

    def close(self):
        self._plans.clear()


class _Launch:
    def __init__(self, plan, constants, input_shapes, types, stream):
        self._plan, self._tensors, self._types, self._stream = plan, dict(constants), types, stream
        self._input_shapes, self.output_shapes = input_shapes, plan.output_shapes

    def bind(self, addresses):
        def view(name, shape):
            dtype = torch_dtype(self._types[name])
            return self._stream.bytes_at(addresses[name], math.prod(shape) * dtype.itemsize).view(dtype).view(shape)

        self._tensors |= {name: view(name, shape) for name, shape in self._input_shapes.items()}
        self._outputs = {name: view(name, shape) for name, shape in self.output_shapes.items()}

    def enqueue(self):
        self._stream.enqueue(self._compute)

    def close(self):
        self._tensors = self._outputs = None

    def _compute(self):
        with torch.no_grad():
            for name, result in self._plan.run(self._tensors).items():
                self._outputs[name].copy_(result)


def _declared_shape(value):
    return tuple(size.dim_value if size.HasField("dim_value") else None for size in value.type.tensor_type.shape.dim)
