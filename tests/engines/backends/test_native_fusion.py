"""The native kernels' way into a graph as it is loaded, and what happens without them."""

import json
from collections import Counter

import numpy as np
import onnx
import pytest

from support import DATA, edited_json, lerobot_case, make_bundle, statistics_of, taktd
from support.native import LIBRARIES, needs_kernels, with_each_library
from taktd.engines.backends.base import BackendOptions
from taktd.engines.backends.cpu import CpuBackend
from taktd.engines.backends.native import library as native
from taktd.engines.backends.native.fusion import fuse
from taktd.engines.backends.placement import Placement
from taktd.engines.families.blocks import layers
from taktd.engines.graph.builder import ORT_DOMAIN, Graph
from taktd.engines.kinds.registry import open_bundle
from taktd.engines.quantize.calibration import quantizable_products
from taktd.engines.quantize.cpu import quantize_graph
from taktd.engines.verify.loaded import load_bundle
from taktd.robots import Client
from taktd.runtime import doctor
from taktd.runtime.launch import launch_daemon

RNG = np.random.default_rng(0)
X = RNG.standard_normal((1, 9, 32), np.float32)
A, B = RNG.standard_normal((2, 32, 32), np.float32) / np.float32(np.sqrt(32))
BEST = LIBRARIES[0].instruction_set if LIBRARIES else "onnxruntime"


def operators_in(graph):
    bodies = (operators_in(item.g) for node in graph.node for item in node.attribute if item.name == "body")
    return sum(bodies, Counter(node.op_type for node in graph.node))


def fused_operators(path, library):
    return operators_in(onnx.load_from_string(fuse(path, library).model).graph)


def saved_in_integers(folder, build, x=X):
    graph = Graph.new("layers")
    for index, value in enumerate(build(graph, graph.input("x", x.shape))):
        graph.output(f"y{index}", value, [1, "tokens", "width"])
    quantize_graph(graph, dict.fromkeys(quantizable_products(graph), statistics_of(x[0])))
    graph.save(folder / "graph.onnx")
    return folder / "graph.onnx"


def sum_of_two_products(graph, x):
    return [graph.op("Add", layers.affine(graph, x, A.T), layers.affine(graph, x, B.T))]


def product_that_is_read_twice(graph, x):
    return [y := layers.affine(graph, x, A.T), graph.op("Relu", y)]


def product_added_to_itself(graph, x):
    return [graph.op("Add", y := layers.affine(graph, x, A.T), y)]


def gate_that_is_an_output(graph, x):
    gate, up = graph.split(layers.affine(graph, x, A.T), [16, 16])
    return [gate := layers.silu(graph, gate), graph.op("Mul", gate, up)]


def gate_in_the_second_half(graph, x):
    up, gate = graph.split(layers.affine(graph, x, A.T), [16, 16])
    return [graph.op("Mul", layers.silu(graph, gate), up)]


def norm_over_two_axes(graph, x):
    return [layers.affine(graph, graph.op("LayerNormalization", x, *np.ones((2, 9, 32), np.float32), axis=1), A.T)]


def silu(x):
    return x / (1 + np.exp(-x))


@with_each_library
@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (sum_of_two_products, [X @ A + X @ B]),
        (product_that_is_read_twice, [X @ A, np.maximum(X @ A, 0)]),
        (product_added_to_itself, [2 * X @ A]),
        (gate_that_is_an_output, [silu(X @ A[:, :16]), silu(X @ A[:, :16]) * (X @ A[:, 16:])]),
        (gate_in_the_second_half, [silu(X @ A[:, 16:]) * (X @ A[:, :16])]),
        (norm_over_two_axes, [((X - X.mean()) / X.std() + 1) @ A]),
    ],
)
def test_neighbours_that_only_look_like_a_layers_steps_keep_their_meaning(tmp_path, library, build, expected):
    path = saved_in_integers(tmp_path, build)
    assert not fused_operators(path, library).keys() & {"DynamicQuantizeMatMul", "MatMulIntegerToFloat"}
    found = CpuBackend().session(path, library=library).run({"x": X})
    for ours, theirs in zip(found.values(), expected, strict=True):
        assert np.linalg.norm(ours - theirs) < 0.03 * np.linalg.norm(theirs)


@with_each_library
def test_a_whole_feed_forward_network_is_two_kernels(tmp_path, library):
    x, gain = X * np.geomspace(1, 300, 32, dtype=np.float32), np.full(32, 2, np.float32)

    def build(graph, given):
        gate, up = graph.split(
            layers.affine(graph, layers.rms_scaled(graph, given, gain, 1e-6), np.hstack([A, B]).T), [32, 32]
        )
        return [graph.op("Add", given, layers.affine(graph, graph.op("Mul", layers.silu(graph, gate), up), B.T))]

    path = saved_in_integers(tmp_path, build, x)
    assert operators_in(onnx.load(path).graph)["MatMul"]  # A rotation.
    assert fused_operators(path, library) == {"NativeProduct": 2, "Identity": 1}
    ours, theirs = (CpuBackend().session(path, library=each).run({"x": x})["y0"] - x for each in (library, None))
    normed = 2 * x / np.sqrt(np.mean(x**2, axis=2, keepdims=True))
    expected = silu(normed @ A) * (normed @ B) @ B
    assert np.linalg.norm(ours - expected) < 1.2 * np.linalg.norm(theirs - expected) < 0.2 * np.linalg.norm(expected)


@with_each_library
def test_a_weight_that_could_saturate_stays_with_onnx_runtime(tmp_path, library):
    graph, ones = Graph.new("product"), np.ones(4, np.float32)
    operands = graph.input("x", X.shape), np.full((32, 4), 127, np.int8), ones, None, ones
    graph.output("y", graph.op("DynamicQuantizeMatMul", *operands, domain=ORT_DOMAIN), [1, 9, 4])
    graph.save(tmp_path / "graph.onnx")
    assert (fuse(tmp_path / "graph.onnx", library) is None) == (library.instruction_set == "avx2")


@needs_kernels
def test_a_tiled_policy_is_native_throughout_and_stays_within_its_limits(checkpoint, monkeypatch):
    with edited_json(checkpoint / "config.json") as config:
        config |= {"resize_imgs_with_padding": [256, 256], "num_steps": 2}
    exact, bundle = (make_bundle(checkpoint, precision=precision) for precision in ("fp32", "int8"))
    observation, answers = lerobot_case()

    def latents(bundle, kernels):
        model = load_bundle(bundle, CpuBackend()).model
        assert model.executor.cpu_kernels == kernels
        return model.predict(observation, answers["noise"]).latents

    expected = latents(exact, "onnxruntime")
    for library in LIBRARIES:
        operators = sum(
            (fused_operators(bundle.folder / f"int8/{name}.onnx", library) for name in ("vision", "prefix", "step")),
            Counter(),
        )
        assert not operators.keys() & {
            "DynamicQuantizeMatMul",
            "MatMulIntegerToFloat",
            "Softmax",
            "Attention",
            "Gelu",
            "Split",
        }
        monkeypatch.setattr("taktd.engines.backends.cpu.best_library", lambda library=library: library)
        assert np.linalg.norm(latents(bundle, library.instruction_set) - expected) < 0.08 * np.linalg.norm(expected)


@with_each_library
@pytest.mark.parametrize("name", ["bundle_v1", "bundle_v5"])
def test_a_released_bundle_gets_them_and_passes_its_own_cases(monkeypatch, library, name):
    monkeypatch.setattr("taktd.engines.backends.cpu.best_library", lambda: library)
    loaded = load_bundle(open_bundle(DATA / name), CpuBackend())
    assert loaded.self_test().passed and loaded.model.executor.cpu_kernels == library.instruction_set


@pytest.mark.parametrize(("flags", "kernels"), [([], BEST), (["--no-native-kernels"], "onnxruntime")])
def test_health_says_which_kernels_run(int8_bundle, flags, kernels):
    with launch_daemon([str(int8_bundle), *flags]) as daemon, Client(daemon.endpoint) as client:
        assert client.health()["models"][0]["cpu_kernels"] == kernels
        assert f"CPU kernels: {kernels}" in taktd("health", "--endpoint", daemon.endpoint).stdout


@needs_kernels
def test_a_bundle_that_passes_only_with_onnx_runtimes_kernels_is_served_with_those(int8_bundle, monkeypatch):
    def proved():
        def prove(choice):
            (loaded := load_bundle(choice.bundle, choice.backend)).self_test()
            return choice, loaded.model.executor.cpu_kernels

        return Placement([open_bundle(int8_bundle)], BackendOptions("cpu")).run(prove)

    assert proved()[1] == BEST
    pack = native.KernelLibrary.pack
    monkeypatch.setattr(
        native.KernelLibrary,
        "pack",
        lambda self, shape, levels, scale, bias, packed: pack(self, shape, levels, 2 * scale, bias, packed),
    )
    choice, kernels = proved()
    assert kernels == "onnxruntime" and list(choice.failures) == ["native kernels"]
    assert "not the native kernels, since with them" in choice.reason and "fails verification" in choice.reason


def test_the_doctor_says_which_kernels_run_and_how_to_get_them(tmp_path, monkeypatch):
    findings = json.loads(taktd("doctor", "--root", tmp_path, "--json").stdout)["findings"]
    (found,) = (item for item in findings if item["subject"] == "CPU kernels")
    assert found["detail"].endswith(BEST) if LIBRARIES else "ONNX Runtime's" in found["detail"]

    def finding_for(machine, folder):
        monkeypatch.setattr(native.platform, "machine", lambda: machine)
        folder.mkdir(exist_ok=True)
        return doctor.cpu_kernels(native.best_library(folder))

    arm, uncompiled = finding_for("aarch64", tmp_path / "arm"), finding_for("x86_64", tmp_path / "none")
    assert (arm.status, arm.fix) == ("absent", None)
    assert uncompiled.status == "warning" and "not compiled" in uncompiled.detail and "GCC" in uncompiled.fix
    (tmp_path / "kernels-avx2.abi3.so").write_bytes(b"cut short")
    assert "cannot be loaded" in finding_for("x86_64", tmp_path).detail
