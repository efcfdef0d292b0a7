"""The commands and the daemon, as real processes whose GPU is the double."""

import json
import subprocess
import sys

import numpy as np
import pytest

from doubles.gpu import ORIN
from support import ROOT, assert_lerobots_actions, assert_refused, taktd
from support.gpu import GPU_BACKENDS, TOY_OBSERVATION, toy_onnx
from taktd.engines.backends.gpu.plan_cache import read_entry, write_entry
from taktd.robots import Client, ModelError
from taktd.runtime.launch import launch_daemon


@pytest.mark.parametrize("backend", GPU_BACKENDS)
def test_the_daemon_serves_survives_full_memory_and_gives_the_gpu_back(
    gpu_processes, gpu_bundle, observation, noise, backend
):
    gpu_processes.set(**ORIN)
    with launch_daemon([str(gpu_bundle()), "--backend", backend]) as daemon, Client(daemon.endpoint, 30) as client:
        gpu_processes.set(faults={"wait": ("CUDA_ERROR_OUT_OF_MEMORY", 0, 1)})
        with pytest.raises(ModelError, match="out of memory") as raised:
            client.predict(observation)
        assert (raised.value.code, client.health()["status"]) == ("out_of_memory", "degraded")
        chunk = client.predict(observation, noise=noise)
        assert_lerobots_actions(chunk.actions)
        assert list(chunk.timing.stages_ms) == ["prepare", "gpu", "finish"]
        health = client.health()
        shown = [health["models"][0][key] for key in ("backend", "device", "cuda_graphs", "emulated", "status")]
        assert (shown, health["warnings"]) == ([backend, "Orin (sm_87)", "on", False, "ok"], [])
        daemon.process.terminate()
        assert daemon.process.wait(30) == 0, daemon.log.read_text()


def test_a_poisoned_context_is_answered_and_then_ends_the_process(gpu_processes, gpu_bundle, observation):
    with launch_daemon([str(gpu_bundle())]) as daemon, Client(daemon.endpoint, 30) as client:
        gpu_processes.set(faults={"graph_launch": ("CUDA_ERROR_ILLEGAL_ADDRESS", 0, 1)})
        with pytest.raises(ModelError) as raised:
            client.predict(observation)
        assert raised.value.code == "device_lost"
        assert daemon.process.wait(30) == 1
        assert "error: the GPU's context is lost" in daemon.log.read_text()


def test_build_spares_the_daemon_the_work_and_health_tells_of_a_failed_capture(gpu_processes, gpu_bundle):
    built = taktd("build", gpu_bundle())
    assert built.returncode == 0, built.stderr
    assert "Building vision: Computing profile costs" in built.stderr and "CUDA graphs: on" in built.stdout
    gpu_processes.set(faults={"capture": ("CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED", 0, 1)})
    with launch_daemon([f"arm={gpu_bundle()}"]) as daemon:
        assert "Building" not in daemon.log.read_text()
        assert "tensorrt on NVIDIA GeForce RTX 5090 (sm_120) (the fastest" in daemon.log.read_text()
        shown = taktd("health", "--endpoint", daemon.endpoint).stdout
    assert "Warning: arm runs without CUDA graphs, since their capture failed: TensorRT could not run resize" in shown


def test_f5_a_daemon_whose_gpu_gives_other_answers_is_never_ready(gpu_processes, tmp_path):
    assert taktd("convert", toy_onnx(tmp_path).with_suffix(".toml"), tmp_path / "toy").returncode == 0
    with launch_daemon([str(tmp_path / "toy")]) as daemon, Client(daemon.endpoint, 30) as client:
        assert client.predict(TOY_OBSERVATION).actions.tolist() == [[1, 1]]
    for path in (tmp_path / "cache").glob("*.plan"):
        if b"MatMul" in (plan := bytes(read_entry(path))):
            write_entry(path, memoryview(plan.replace(np.float32(1).tobytes(), np.float32(1.2).tobytes())))
    result = taktd("serve", tmp_path / "toy", "--bind", "tcp://127.0.0.1:0")
    assert_refused(result, "fails verification on this device", "robot units")
    assert "ready on" not in result.stderr and "MISUSE" not in result.stderr


def test_bench_compares_graphs_on_and_off_and_gives_the_floor(gpu_processes, gpu_bundle):
    result = json.loads(taktd("bench", gpu_bundle(), "--requests", 3, "--json").stdout)
    assert result["cuda_graphs_speedup"] == result["without_cuda_graphs_ms"]["p50"] / result["engine_ms"]["p50"]
    floor = result["bandwidth_floor"]
    assert floor["share"] == pytest.approx(
        1e3 * floor["weight_bytes"] / floor["bytes_per_s"] / result["stages_ms"]["gpu"]["p50"]
    )
    # The expert's four layers of 36 by 256, read ten times, are most of it.
    expert_bytes = 10 * 4 * 4 * (3 * 36 * 256 + 2 * 36 * 48)
    assert expert_bytes < floor["weight_bytes"] < 1.25 * expert_bytes


def test_emulation_is_labelled_wherever_it_shows(gpu_bundle):
    folder = gpu_bundle("fp8")
    report = json.loads(taktd("verify", folder, "--json").stdout)
    assert (report["passed"], report["emulated"], report["precision"]) == (True, True, "fp8")
    with launch_daemon([f"arm={folder}"]) as daemon:
        assert "cpu fp8 emulated" in taktd("health", "--endpoint", daemon.endpoint).stdout
        assert "say nothing about fp8 on a GPU" in taktd("bench", "--endpoint", daemon.endpoint, "--requests", 1).stdout


def test_a_model_file_is_sent_to_draft_and_its_manifest_takes_no_other_flags(tmp_path):
    model = toy_onnx(tmp_path)
    assert_refused(taktd("convert", model, tmp_path / "bundle"), "taktd draft")
    assert "Next: taktd convert" in taktd("draft", model, "--output", tmp_path / "new.toml").stdout
    assert_refused(taktd("convert", tmp_path / "toy.toml", tmp_path / "bundle", "--fps", 30), "only --cases")


def test_the_gpu_report_fails_where_there_is_no_gpu(tmp_path):
    command = [sys.executable, ROOT / "tools/gpu_report.py", tmp_path / "report.md"]
    assert subprocess.run(command, capture_output=True).returncode == 1
    assert "no GPU backend works. Backends not tested: tensorrt, cuda" in (tmp_path / "report.md").read_text()
