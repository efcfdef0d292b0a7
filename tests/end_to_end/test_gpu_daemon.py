"""The commands and the daemon, as real processes whose GPU is the double."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest

from doubles.gpu import ADA, ORIN
from support import LEROBOT, ROOT, assert_lerobots_actions, assert_refused, lerobot_case, taktd
from support.gpu import GPU_BACKENDS, TOY_OBSERVATION, toy_bundle, toy_onnx
from support.service import point, reload
from taktd.engines.backends.tensorrt.plan_cache import read_entry, write_entry
from taktd.engines.progress import Activity, Progress
from taktd.robots import Client, ModelError
from taktd.runtime.launch import launch_daemon

pytestmark = pytest.mark.heavy

ALWAYS = ("CUDA_ERROR_INVALID_VALUE", 0, 999)
# A miscompiled plan multiplies its results by the fault's code.
TOO_LARGE = (1.2, 0, 999)


@pytest.mark.parametrize("backend", GPU_BACKENDS)
def test_the_daemon_serves_survives_full_memory_and_gives_the_gpu_back(
    gpu_processes, gpu_bundle, observation, noise, backend
):
    device, device_name = (ADA, f"{ADA['name']} (sm_89)") if backend == "tensorrt-rtx" else (ORIN, "Orin (sm_87)")
    gpu_processes.set(**device)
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
        assert (shown, health["warnings"]) == ([backend, device_name, "on", False, "ok"], [])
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


def test_whoever_launches_a_daemon_is_told_of_its_builds_and_of_nothing_else(gpu_processes, tmp_path):
    events, bundle = [], toy_bundle(tmp_path / "toy")
    with launch_daemon([f"arm={bundle}", "--backend=tensorrt"], progress=Progress(events.append)) as daemon:
        logged = daemon.log.read_text().splitlines()
    assert {event.activity for event in events} == {Activity.BUILDING_ENGINE}
    assert [event.text for event in events] == [line for line in logged if line.startswith("arm: Building")]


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
    with launch_daemon([str(toy_bundle(tmp_path / "toy"))]) as daemon, Client(daemon.endpoint, 30) as client:
        assert client.predict(TOY_OBSERVATION).actions.tolist() == [[1, 1]]
    for path in (tmp_path / "cache").glob("*.plan"):
        if b"MatMul" in (plan := bytes(read_entry(path))):
            write_entry(path, memoryview(plan.replace(np.float32(1).tobytes(), np.float32(1.2).tobytes())))
    result = taktd("serve", tmp_path / "toy/bundle", "--backend", "tensorrt", "--bind", "tcp://127.0.0.1:0")
    assert_refused(result, "fails verification on this device", "robot units")
    assert "ready on" not in result.stderr and "MISUSE" not in result.stderr


def test_auto_goes_on_after_wrong_answers_at_the_start_and_a_failed_build_in_a_reload(gpu_processes, tmp_path):
    gpu_processes.set(faults={"tensorrt miscompile": TOO_LARGE})
    point(link := tmp_path / "arm", toy_bundle(tmp_path / "1"))
    with launch_daemon([f"arm={link}"]) as daemon, Client(daemon.endpoint, 60) as client:
        assert client.predict(TOY_OBSERVATION).actions.tolist() == [[1, 1]]
        assert client.describe()["models"][0]["backend"] == "tensorrt-rtx"
        (warning,) = client.health()["warnings"]
        assert "arm runs on tensorrt-rtx, as a second choice: not tensorrt" in warning and "verification" in warning
        assert "tensorrt failed, so tensorrt-rtx is tried" in daemon.log.read_text()
        assert not any(b'"gain": 1.2' in path.read_bytes() for path in (tmp_path / "cache").iterdir())

        gpu_processes.set(faults={"build": ALWAYS})
        point(link, toy_bundle(tmp_path / "2", gain=2))
        health = reload(daemon, client)
        assert (health["reload"]["error"], health["models"][0]["backend"]) == (None, "cuda")
        assert "TensorRT-RTX could not build" in health["warnings"][0]
        assert client.predict(TOY_OBSERVATION).actions.tolist() == [[2, 2]]

        gpu_processes.set(faults={})
        point(link, toy_bundle(tmp_path / "3", gain=3))
        health = reload(daemon, client)
        assert (health["models"][0]["backend"], health["warnings"]) == ("tensorrt", [])
    assert daemon.process.returncode == 0  # The doubles fail the process on any leak or misuse.


def test_a_model_that_falls_back_to_the_cpu_leaves_the_next_one_on_the_gpu(gpu_processes, gpu_bundle, tmp_path):
    gpu_processes.set(faults={"build": ("CUDA_ERROR_INVALID_VALUE", 0, 2)})
    models = [f"arm={gpu_bundle('int8')}", f"toy={toy_bundle(tmp_path / 'toy')}"]
    with launch_daemon(models) as daemon, Client(daemon.endpoint, 60) as client:
        health = client.health()
        assert [(model["backend"], model["status"]) for model in health["models"]] == [
            ("cpu", "ok"),
            ("tensorrt", "ok"),
        ]
        assert "arm runs on the CPU, though this machine has a GPU" in health["warnings"][0]
        assert client.predict(lerobot_case()[0], model="arm").actions.any()
    assert daemon.process.returncode == 0


def test_a_reload_with_a_named_backend_that_fails_keeps_the_old_model(gpu_processes, tmp_path):
    point(link := tmp_path / "arm", toy_bundle(tmp_path / "1"))
    with launch_daemon([str(link), "--backend=tensorrt"]) as daemon, Client(daemon.endpoint, 60) as client:
        gpu_processes.set(faults={"tensorrt miscompile": TOO_LARGE})
        point(link, toy_bundle(tmp_path / "2", gain=2))
        assert "fails verification" in reload(daemon, client)["reload"]["error"]
        assert client.predict(TOY_OBSERVATION).actions.tolist() == [[1, 1]]


@pytest.mark.parametrize(("backend", "unfused"), [("tensorrt", 0), ("tensorrt-rtx", 1)])
def test_build_counts_the_fused_attention(gpu_processes, gpu_bundle, backend, unfused):
    gpu_processes.set(faults={"fusion": ("any", 0, unfused)})
    (built,) = json.loads(taktd("build", gpu_bundle(), "--backend", backend, "--json").stdout)["bundles"]
    counts = {stage["name"]: (stage["softmax_nodes"], stage["fused_attention_kernels"]) for stage in built["stages"]}
    layers = json.loads((LEROBOT / "backbone/config.json").read_text())["vision_config"]["num_hidden_layers"]
    assert (built["backend"], counts["resize"], counts["vision"]) == (backend, (0, 0), (layers, layers - unfused))
    shown = taktd("build", gpu_bundle(), "--backend", backend).stdout
    assert re.search(rf"^vision +{layers} +{layers - unfused}$", shown, re.MULTILINE)
    assert ("Not every Softmax of vision is in a fused kernel" in shown) == bool(unfused)


def test_build_goes_on_as_the_daemon_would_and_says_how_to_get_a_gpu_variant(gpu_processes, tmp_path, int8_bundle):
    gpu_processes.set(faults={"tensorrt miscompile": TOO_LARGE})
    assert "Built with TensorRT-RTX 1.7.1.116 (not tensorrt" in taktd("build", toy_bundle(tmp_path / "toy")).stdout
    assert_refused(taktd("build", int8_bundle), "without --for cpu")


def test_a_setting_names_tensorrt_rtx_and_so_do_verify_replay_and_bench(gpu_processes, tmp_path):
    folder, named = toy_bundle(tmp_path / "toy"), ("--backend", "tensorrt-rtx", "--json")
    (tmp_path / "taktd.toml").write_text('format_version = 1\nbackend = "tensorrt-rtx"\nrecord = "flights"\n')
    arguments = [str(folder), f"--config={tmp_path / 'taktd.toml'}"]
    with launch_daemon(arguments) as daemon, Client(daemon.endpoint, 60) as client:
        client.predict(TOY_OBSERVATION)
        assert client.health()["models"][0]["backend"] == "tensorrt-rtx"
    for command in (["verify", folder], ["replay", tmp_path / "flights", folder], ["bench", folder, "--requests", 2]):
        result = taktd(*command, *named)
        assert result.returncode == 0, result.stderr
        assert json.loads(result.stdout)["backend"] == "tensorrt-rtx"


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
    assert_refused(
        taktd("convert", tmp_path / "toy.toml", tmp_path / "bundle", "--fps", 30), "--fps does not apply to a manifest"
    )


def test_the_gpu_report_fails_where_there_is_no_gpu(tmp_path):
    command = [sys.executable, ROOT / "tools/hardware/gpu_report.py", tmp_path / "report.md"]
    assert subprocess.run(command, capture_output=True).returncode == 1
    assert (
        "no GPU backend works. Backends not tested: tensorrt, tensorrt-rtx, cuda"
        in (tmp_path / "report.md").read_text()
    )
