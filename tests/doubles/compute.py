"""How the doubles really compute: ONNX Runtime's CPU provider, on the simulated GPU's memory."""

import onnx_ir as ir
import onnxruntime
from onnxruntime import InferenceSession

from doubles.gpu import GPU
from taktd.engines.graph.builder import Graph
from taktd.engines.graph.emulation import emulate


def runnable_bytes(path):
    """The whole model. One in float32 is left exactly as it is."""
    graph = Graph.load(path)
    values = (*graph.ir.inputs, *graph.ir.initializers.values())
    narrowed = any(node.op_type == "Cast" and node.attributes["to"].value == ir.DataType.FLOAT16 for node in graph.ir)
    if narrowed or any(value.dtype in (ir.DataType.FLOAT16, ir.DataType.INT8) for value in values):
        emulate(graph)
        graph.tidy()
    return ir.to_proto(ir.external_data.load_to_model(graph.model)).SerializeToString()


def cpu_session(model_bytes):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return InferenceSession(model_bytes, options, providers=["CPUExecutionProvider"])


def run_on_device(session, inputs, outputs):
    """Both map names to (address, shape, dtype)."""
    results = session.run(list(outputs), {name: GPU.tensor(*place).copy() for name, place in inputs.items()})
    for place, result in zip(outputs.values(), results, strict=True):
        target = GPU.tensor(*place)
        if (result.shape, result.dtype) != (target.shape, target.dtype):
            GPU.misuse(f"a result of {result.dtype} {result.shape} goes to a buffer of {target.dtype} {target.shape}")
        target[...] = result
