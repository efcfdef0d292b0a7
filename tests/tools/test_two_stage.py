"""The quantization tool. `make test-export` runs these, in an environment of their own that has PyTorch."""

import ml_dtypes
import numpy as np
import pytest

from taktd.engines.backends.cpu import EmulatingBackend
from taktd.engines.convert.imported.model_file import read_model_file
from taktd.engines.graph.builder import Graph
from taktd.engines.graph.tensorrt_rules import NEWEST, violations

torch = pytest.importorskip("torch")
nn = torch.nn

from tools.training.nvfp4 import export_nvfp4, quantized, rounded  # noqa: E402
from tools.training.two_stage import Pair, rounded_directly, two_stage  # noqa: E402


def test_rounding_is_e2m1():
    values = np.float32(np.arange(-6, 6, 1 / 32)).reshape(-1, 8)
    blocks = np.hstack([values, np.full_like(values, 6)])  # A peak of 6 makes every scale 1.
    found = rounded(torch.tensor(blocks), peak=6 * 448).numpy()
    assert (found == blocks.astype(ml_dtypes.float4_e2m1fn).astype(np.float32)).all()


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Linear(32, 6), (1, 32)),
        (lambda: nn.Conv2d(16, 6, (3, 2), (2, 1), (1, 0)), (1, 16, 7, 5)),
        (lambda: nn.Conv3d(16, 4, 3, padding=1, bias=False), (1, 16, 2, 4, 3)),
    ],
)
def test_the_exported_graph_computes_what_was_trained(tmp_path, layer, shape):
    torch.manual_seed(0)
    module, x = nn.Sequential(layer(), nn.Tanh()), torch.randn(shape)
    twin = quantized(module, [[x]])
    export_nvfp4(twin, path := tmp_path / "model.onnx", {"x": x}, ["y"])
    assert (read_model_file(path).precision, violations(Graph.load(path), NEWEST)) == ("nvfp4", [])
    found = EmulatingBackend().session(path).run({"x": x.numpy()})["y"]
    np.testing.assert_allclose(found, twin(x).detach(), atol=1e-5)
    assert np.abs(found - module(x).detach().numpy()).max() > 1e-2


def test_the_first_stage_brings_the_latents_back_and_the_float_pair_is_left_alone():
    torch.manual_seed(0)
    encoder = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 16))
    pair = Pair(encoder, nn.Sequential(nn.Linear(16, 4)), lambda: ({"x": (x := 0.3 * torch.randn(256, 4))}, x))
    x = pair.draw()[1]
    exact = encoder(x).detach()
    direct, aligned = rounded_directly(pair), two_stage(pair, steps=400, peak_rate=1e-2)
    drifts = [(each.encoder(x) - exact).norm() for each in (direct, aligned)]
    errors = [(each.decoder(each.encoder(x)) - x).norm() for each in (direct, aligned)]
    assert drifts[1] < 0.8 * drifts[0] and errors[1] < 0.5 * errors[0]
    assert torch.equal(encoder(x), exact)
