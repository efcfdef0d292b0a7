"""A user's own float32 policy goes through the same quantization as any other model."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
from onnx import TensorProto
from onnx.helper import make_node

from support import DATA, ROOT, STATE, TOP, assert_refused, taktd
from support.gpu import TOY_MANIFEST, UNJUDGED, loaded_on, save_onnx, toy_bundle
from support.model import FRAME, toy_pair
from taktd.engines.backends.cpu import CpuBackend
from taktd.engines.backends.registry import variant_for
from taktd.engines.convert.options import ConvertOptions
from taktd.engines.convert.pipeline import convert
from taktd.engines.errors import BundleError, CheckpointError
from taktd.engines.kinds.registry import open_bundle
from taktd.engines.verify.loaded import load_bundle

RNG = np.random.default_rng(0)
HIDDEN, OUT = (np.float32(RNG.normal(size=shape) / shape[0] ** 0.5) for shape in ((80, 128), (128, 32)))
OBSERVATION = {TOP: FRAME, STATE: np.float32([0.3, -0.8])}


@pytest.fixture
def manifest(tmp_path):
    """Two layers over the pixels and the state, exported with an open batch axis and an old opset."""
    nodes = [
        make_node("Flatten", ["image"], ["pixels"]),
        make_node("Concat", ["pixels", "state"], ["x"], axis=1),
        make_node("Gemm", ["x", "hidden"], ["h"]),
        make_node("Tanh", ["h"], ["t"]),
        make_node("MatMul", ["t", "out"], ["actions"]),
    ]
    inputs = {"image": (TensorProto.FLOAT, ["batch", 3, 4, 4]), "state": (TensorProto.FLOAT, ["batch", 32])}
    outputs = {"actions": (TensorProto.FLOAT, ["batch", 32])}
    save_onnx(tmp_path / "toy.onnx", nodes, inputs, outputs, {"hidden": HIDDEN, "out": OUT}, opset=14)
    (tmp_path / "toy.toml").write_text(TOY_MANIFEST)
    return tmp_path / "toy.toml"


def error_of(loaded):
    x = np.concatenate([FRAME.transpose(2, 0, 1).ravel() / 255, OBSERVATION[STATE], np.zeros(30)])
    return np.abs(loaded.model.predict(OBSERVATION).actions[0] - (np.tanh(x @ HIDDEN) @ OUT)[:2]).max()


def quantized(source, destination, precision="int8", **options):
    return convert(source, destination, ConvertOptions(precision, times_kernels=False, **options))[0]


def test_the_command_quantizes_it_for_the_cpu_and_a_gpu(gpu, manifest, tmp_path):
    result = taktd("convert", manifest, tmp_path / "small", "--precision", "int8", "--no-timing", "--no-compile")
    assert "imported, int8" in result.stdout and "nothing has shown that the manifest matches" in result.stdout
    bundle = open_bundle(tmp_path / "small")
    assert [variant.share_by_precision for variant in bundle.manifest.variants] == [{"int8": 1}] * 2
    assert 1e-5 < error_of(load_bundle(bundle, CpuBackend())) < 0.03
    with loaded_on("tensorrt", bundle.folder) as loaded:
        assert 1e-5 < error_of(loaded) < 0.03
    weights = sum(stage.weight_bytes for stage in variant_for(bundle, "cpu").stages)
    assert weights < 0.4 * (HIDDEN.nbytes + OUT.nbytes)


@pytest.mark.parametrize(("precision", "limit"), [("fp16", 2e-3), ("fp8", 0.1), ("int4", 0.3), ("nvfp4", 0.3)])
def test_and_to_a_gpus_other_formats(manifest, tmp_path, precision, limit):
    bundle = quantized(manifest, tmp_path / "small", precision, tolerance=UNJUDGED)
    assert precision in bundle.manifest.variants[0].share_by_precision
    assert 1e-6 < error_of(load_bundle(bundle, CpuBackend().suited_to(bundle))) < limit


def test_its_float32_bundle_gives_the_same_as_its_manifest(manifest, tmp_path):
    whole = convert(manifest, tmp_path / "whole")[0]
    first, second = (quantized(source, tmp_path / name) for source, name in ((manifest, "a"), (whole.folder, "b")))
    assert first.manifest.files == second.manifest.files


def test_wrong_answers_are_refused_before_they_are_quantized(manifest, tmp_path):
    (cases := tmp_path / "cases").mkdir()
    np.savez(cases / "0.npz", **OBSERVATION, action=np.float32([[0.01, 0.01]]))
    with pytest.raises(CheckpointError, match=r"does not give the answers in --cases.*mean, std"):
        quantized(manifest, tmp_path / "small", cases=cases)
    assert not (tmp_path / "small").exists()


def test_a_policy_that_reads_latents_is_calibrated_through_its_encoder(tmp_path):
    world, head = toy_pair(tmp_path)
    small, others = quantized(tmp_path / "policy/head.toml", tmp_path / "small"), [open_bundle(world)]
    exact, found = (
        load_bundle(bundle, CpuBackend(), others=others).model.predict(OBSERVATION).actions
        for bundle in (open_bundle(head), small)
    )
    assert 0 < np.abs(found - exact).max() < 0.03
    assert_refused(taktd("convert", head, tmp_path / "other", "--precision", "int8"), "needs an encoder", ".toml")


def test_a_policy_in_two_files_keeps_its_solver(tmp_path):
    example = shutil.copytree(ROOT / "examples/encode_and_step", tmp_path / "example")
    subprocess.run([sys.executable, "make_model.py", "."], cwd=example, check=True)
    bundle, report = convert(example / "policy.toml", tmp_path / "half", ConvertOptions("fp16"))
    assert bundle.manifest.spec.solver.steps > 1 and report.passed
    with pytest.raises(CheckpointError, match="steps are set in its manifest"):
        quantized(example / "policy.toml", tmp_path / "quick", solver_steps=1)


def test_a_bundle_of_format_version_2_leaves_no_float_graph_behind(tmp_path):
    bundle = quantized(DATA / "bundle_v2", tmp_path / "half", "fp16")
    assert {name.partition("/")[0] for name in bundle.manifest.files} == {"fp16", "cases"}


def test_a_reference_judges_the_float32_graph_too(manifest, tmp_path):
    whole, other = convert(manifest, tmp_path / "whole")[0], toy_bundle(tmp_path / "other")
    bundle = quantized(manifest, tmp_path / "small", reference=whole.folder)
    assert {case.answers_from for case in bundle.manifest.cases} == {"reference"}
    for options, phrase in [
        ({"reference": other}, "toy.onnx is too far from the reference"),
        ({"reference": whole.folder, "solver_steps": 1}, "Leave one of them out"),
    ]:
        with pytest.raises(CheckpointError, match=phrase):
            quantized(manifest, tmp_path / "wrong", **options)
    with pytest.raises(BundleError, match="gives 10 rows of 6 joints, and this gives 1 of 2"):
        quantized(manifest, tmp_path / "wrong", reference=DATA / "bundle_v5")
