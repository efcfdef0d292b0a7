"""The backend's own building code on the real TensorRT-RTX, which builds without a GPU and loads nothing."""

from dataclasses import replace

import pytest
from onnx import TensorProto, helper

from support import ROOT
from support.gpu import save_onnx, toy_onnx
from taktd.engines.backends.cuda import memory
from taktd.engines.backends.cuda.driver import Gpu
from taktd.engines.backends.registry import variant_for
from taktd.engines.backends.tensorrt.engine import FUSED_ATTENTION
from taktd.engines.backends.tensorrt.plan_cache import read_entry
from taktd.engines.backends.tensorrt.rtx import RtxPlans, rtx_for
from taktd.engines.convert.compiler.rtx import kernels_in
from taktd.engines.errors import BackendError, BuildError
from taktd.engines.kinds.registry import open_bundle
from taktd.engines.progress import Progress, quiet

pytest.importorskip("tensorrt_rtx")

RTX_3090 = Gpu("NVIDIA GeForce RTX 3090", (8, 6), 24 * 2**30, unified_memory=False, cuda_version=(13, 0))


@pytest.fixture
def plan_of(tmp_path, monkeypatch):
    monkeypatch.setenv("TAKTD_CACHE_DIR", str(tmp_path / "cache"))

    def built(graph, gpu=RTX_3090, progress=quiet):
        return bytes(read_entry(RtxPlans(rtx_for(gpu), gpu, must_keep=True).prepare(graph.stem, graph, progress)))

    return built


def test_the_stages_of_a_bundle_build_once(plan_of, gpu_bundle):
    bundle, steps = open_bundle(gpu_bundle("fp16")), []
    graphs = [bundle.folder / stage.file for stage in variant_for(bundle, "tensorrt-rtx").stages]
    plans = [plan_of(graph, progress=Progress(lambda event: steps.append(event.text))) for graph in graphs]
    assert sum("this happens once" in step for step in steps) == len(set(plans)) == len(graphs)
    assert [plan_of(graph, progress=Progress(lambda event: pytest.fail(event.text))) for graph in graphs] == plans


@pytest.mark.parametrize("name", ["bundle_v2", "bundle_v3/head", "bundle_v3/world", "bundle_v3/colours"])
def test_a_bundle_from_an_earlier_release_builds(plan_of, name):
    bundle = open_bundle(ROOT / "tests/data" / name)
    plans = [plan_of(bundle.folder / stage.file) for stage in variant_for(bundle, "tensorrt-rtx").stages]
    assert plans and all(plans)


@pytest.mark.parametrize("is_attention", [True, False])
def test_only_fused_attention_gets_the_name_that_is_counted(plan_of, tmp_path, monkeypatch, is_attention):
    log = []
    monkeypatch.setattr(type(rtx_for(RTX_3090).logger), "log", lambda self, severity, msg: log.append(msg))
    queries, keys = (TensorProto.FLOAT16, [1, 4, 128, 64]), (TensorProto.FLOAT16, [1, 4, 64, 128])
    nodes = [
        helper.make_node("MatMul", ["q", "k"], ["scores"]),
        helper.make_node("Softmax" if is_attention else "Relu", ["scores"], ["weights"], name="mha"),
        helper.make_node("MatMul", ["weights", "v"], ["y"]),
    ]
    plan_of(save_onnx(tmp_path / "graph.onnx", nodes, {"q": queries, "k": keys, "v": queries}, {"y": queries}))
    names = [kernel.name for kernel in kernels_in("\n".join(log))]
    assert names and sum(bool(FUSED_ATTENTION.search(name)) for name in names) == is_attention


def test_it_takes_the_limit_on_a_builds_memory(plan_of, tmp_path, monkeypatch):
    gb10, logged = replace(RTX_3090, name="NVIDIA GB10", capability=(12, 1), unified_memory=True), []
    monkeypatch.setattr(memory, "MEMINFO", tmp_path / "meminfo")
    memory.MEMINFO.write_text("MemAvailable: 3000000 kB\n")
    library = rtx_for(gb10)
    monkeypatch.setattr(library, "take_errors", lambda take=library.take_errors: logged.append(take()))
    assert plan_of(toy_onnx(tmp_path), gb10)
    assert logged and "setMemoryPoolLimit" not in "".join(logged)


def test_its_warnings_are_logged_but_for_the_one_on_every_int64_tensor(plan_of, tmp_path, caplog):
    tensor = (TensorProto.INT64, [2])
    nodes = [helper.make_node("Add", ["x", "x"], ["y"])]
    plan_of(save_onnx(tmp_path / "graph.onnx", nodes, {"x": tensor, "spare": tensor}, {"y": tensor}))
    assert "TensorRT-RTX: Unused Input: spare" in caplog.text and "Int64" not in caplog.text


def test_a_graph_that_it_cannot_read_is_refused_with_its_reason(plan_of, tmp_path):
    tensor = (TensorProto.FLOAT, [2, 2])
    graph = save_onnx(tmp_path / "graph.onnx", [helper.make_node("Det", ["x"], ["y"])], {"x": tensor}, {"y": tensor})
    with pytest.raises(BuildError, match=r"(?s)TensorRT-RTX 1\.\S+ cannot read .*graph\.onnx: .*Det"):
        plan_of(graph)


def test_its_packages_for_cuda_13_are_refused_with_a_driver_for_12():
    with pytest.raises(BackendError, match=r"built for CUDA 13.*stops at CUDA 12.*tensorrt-rtx-cu12"):
        rtx_for(replace(RTX_3090, cuda_version=(12, 9)))
