"""c12: a backbone that several cameras share is stored once."""

from collections import Counter

import onnx
import pytest
from safetensors.numpy import load_file

from support import edited_json, make_bundle
from support.family import copy_family
from support.gpu import UNJUDGED
from taktd.engines.convert import variants

HEAVY = pytest.mark.heavy


def assert_stored_once(checkpoint, bundle):
    """The networks are random, so equal kernels are copies. Returns the types of the convolutions' weights."""
    kernels = Counter(
        tensor.shape
        for name, tensor in load_file(checkpoint / "model.safetensors").items()
        if tensor.ndim == 4 and "img_feat" not in name
    )
    types = set()
    for variant in bundle.manifest.variants:
        tensors = onnx.load(bundle.folder / variant.stages[0].file).graph.initializer
        found = [tensor for tensor in tensors if len(tensor.dims) == 4]
        assert Counter(tuple(tensor.dims) for tensor in found) == kernels
        contents = [(tensor.data_type, tensor.raw_data) for tensor in tensors if len(tensor.raw_data) >= 256]
        assert len(set(contents)) == len(contents)
        types |= {tensor.data_type for tensor in found}
    return types


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        ("act", "int8"),
        *(pytest.param("act", each, marks=HEAVY) for each in ("fp32", "fp16", "fp8", "int4", "nvfp4")),
        *(pytest.param("diffusion_other", each, marks=HEAVY) for each in ("fp32", "fp16", "int8", "fp8")),
    ],
)
def test_every_variant_has_each_kernel_once(tmp_path, name, precision):
    checkpoint = copy_family(name, tmp_path / "checkpoint")
    if name != "act":
        with edited_json(checkpoint / "config.json") as config:
            config["num_inference_steps"] = 2
    tolerance = None if precision == "fp32" else UNJUDGED
    types = assert_stored_once(
        checkpoint, make_bundle(checkpoint, precision=precision, only_for=None, tolerance=tolerance)
    )
    assert (onnx.TensorProto.INT8 in types) == (precision == "int8")


def test_a_layer_that_stays_in_float_does_so_for_every_camera(tmp_path, monkeypatch):
    monkeypatch.setattr(variants.Lowering, "faster_in_float", lambda self, _: self.layers[:3])
    checkpoint = copy_family("act", tmp_path / "checkpoint")
    bundle = make_bundle(checkpoint, precision="int8", tolerance=UNJUDGED)
    assert_stored_once(checkpoint, bundle)
    nodes = onnx.load(bundle.folder / "int8/vision.onnx", load_external_data=False).graph.node
    assert sum(node.op_type == "Conv" for node in nodes) == 2 * (1 + 3)  # The first is never quantized.
