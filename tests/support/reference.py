"""ONNX's reference evaluator as a backend. It computes in each tensor's own type, and shares no code with taktd."""

import ml_dtypes
import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from taktd.engines.backends.cpu import EmulatingBackend


class TRT_FP4DynamicQuantize(OpRun):
    """From the formula in TensorRT's operator manual, for blocks along the last axis."""

    op_domain = "trt"

    def _run(self, x, global_scale, axis, block_size, scale_type):
        assert (axis, scale_type) == (-1, onnx.TensorProto.FLOAT8E4M3FN)
        blocks = x.astype(np.float32).reshape(*x.shape[:-1], -1, block_size)
        scales = (np.abs(blocks).max(axis=-1) / (6 * global_scale)).clip(0, 448).astype(ml_dtypes.float8_e4m3fn)
        steps = np.maximum(scales.astype(np.float32) * global_scale, 1e-30)[..., None]
        return (blocks / steps).clip(-6, 6).astype(ml_dtypes.float4_e2m1fn).reshape(x.shape), scales


def evaluated(path, inputs):
    evaluator = ReferenceEvaluator(onnx.load(path), new_ops=[TRT_FP4DynamicQuantize])
    with np.errstate(over="ignore", under="ignore"):  # In the branch of a Sigmoid or a mask that is not taken.
        results = evaluator.run(None, {name: inputs[name] for name in evaluator.input_names})
    return dict(zip(evaluator.output_names, results, strict=True))


class ReferenceBackend(EmulatingBackend):
    def session(self, path, lanes=1, library=None):
        session = super().session(path, lanes)  # Only for the names and shapes of its tensors.
        session.run = lambda tensors: evaluated(path, tensors)
        return session
