"""The `taktd` command, run as a user runs it."""

import hashlib
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import support
from support import LEROBOT, assert_refused, taktd, unused_endpoint
from taktd.runtime.launch import launch_daemon


def printed_json(*arguments, exit_code=0):
    result = taktd(*arguments, "--json")
    assert result.returncode == exit_code, result.stderr
    return json.loads(result.stdout)


@contextmanager
def local_hub(repositories):
    """Serves folders on loopback the way that the Hugging Face hub serves repositories."""
    fetched = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            name, _, rest = self.path[1:].partition("/resolve/")
            path = repositories.get(name, LEROBOT / "absent") / rest.partition("/")[2]
            content = path.read_bytes() if path.is_file() else b""
            self.send_response(200 if content else 404)
            self.send_header("X-Repo-Commit", "c" * 40)
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("Content-Length", str(len(content)))
            if not content:
                self.send_header("X-Error-Code", "EntryNotFound" if name in repositories else "RepoNotFound")
            self.end_headers()
            if self.command == "GET" and content:
                fetched.append(f"{name}/{path.name}")
                self.wfile.write(content)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", fetched
        finally:
            server.shutdown()


def test_f17_two_commands_and_the_example_give_actions_without_pytorch(checkpoint, tmp_path):
    assert importlib.util.find_spec("torch") is None, "run the tests in the environment that `make test` sets up"
    bundle = tmp_path / "my policy"
    result = taktd("convert", checkpoint, bundle, "--precision", "int8", "--fps", 30, "--joints", "a, b,c,d,e,[red]f")
    assert result.returncode == 0, result.stderr
    assert "Quantizing the vision graph" in result.stderr
    assert "No calibration data was given" in result.stdout
    assert "against taktd's own float32 graph" in result.stdout
    assert f"taktd serve '{bundle}'" in result.stdout
    with launch_daemon([str(bundle)]) as daemon:
        example = [sys.executable, support.ROOT / "examples/predict.py", daemon.endpoint]
        assert "10 rows of 6 joints" in subprocess.check_output(example, text=True)
    assert "[red]f" in taktd("verify", bundle).stdout


def test_a_hugging_face_id_converts_and_then_works_offline(checkpoint, tmp_path):
    for path in checkpoint.glob("*.json"):
        path.write_text(path.read_text().replace(str(LEROBOT / "backbone"), "lab/backbone"))
    backbone = shutil.copytree(LEROBOT / "backbone", tmp_path / "backbone")
    (backbone / "model.safetensors").write_text("two gigabytes")
    with local_hub({"lab/policy": checkpoint, "lab/backbone": backbone}) as (address, fetched):
        offline = os.environ | {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path / "home")}
        online = offline | {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
        result = taktd("convert", "lab/policy", tmp_path / "first", env=online)
        assert result.returncode == 0, result.stderr
        assert_refused(taktd("convert", "lab/typo", tmp_path / "none", env=online), "lab/typo is not a folder")
    assert "lab/backbone/model.safetensors" not in fetched
    assert taktd("convert", "lab/policy", tmp_path / "second", env=offline).returncode == 0
    support.assert_matches_lerobot(tmp_path / "second")


def test_verify_exits_by_its_verdict(fp32_bundle):
    report = printed_json("verify", fp32_bundle, "--cases", LEROBOT / "default/cases")
    assert report["passed"] is True
    assert max(report[key] for key in ("action_max_sigma", "action_rms_sigma", "latent_drift")) < 1e-3
    assert len(report["joints"]) == 6
    assert printed_json("verify", fp32_bundle, "--cases", LEROBOT / "min_max/cases", exit_code=1)["passed"] is False


def test_inspect_shows_inputs_outputs_size_and_precision(int8_bundle):
    summary = printed_json("inspect", int8_bundle)
    files = [path for path in int8_bundle.rglob("*") if path.is_file() and path.name != "manifest.json"]
    assert summary["size_bytes"] == sum(path.stat().st_size for path in files)
    shares = summary["variants"][0]["arithmetic"]
    assert shares["int8"] + shares["fp32"] == pytest.approx(1)
    text = taktd("inspect", int8_bundle).stdout
    for phrase in (support.WRIST, "10 rows of 6 joints", f"{shares['int8']:.1%} in int8", "control rate: unknown"):
        assert phrase in text


def test_users_text_stays_text_on_any_terminal(bundle):
    with support.edited_json(bundle / "manifest.json") as manifest:
        manifest["policy"]["action"]["names"] = ["\x1b[2J", "[/bold]", "épaule", ":smile:", "e", "f"]
    result = taktd("verify", bundle, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert result.returncode == 0, result.stderr
    for shown in (r"\x1b[2J", "[/bold]", r"\xe9paule", ":smile:"):
        assert shown in result.stdout


def test_health_of_a_running_daemon(fp32_bundle):
    # Its own daemon: a shared one is rightly degraded if a busy machine has slowed other tests' requests.
    with launch_daemon([f"arm={fp32_bundle}"]) as daemon:
        report = printed_json("health", "--endpoint", daemon.endpoint)
        assert "cpu fp32" in taktd("health", "--endpoint", daemon.endpoint).stdout
    (model,) = report["models"]
    assert (report["status"], model["name"], model["kind"], model["backend"]) == ("ok", "arm", "policy", "cpu")
    assert model["verification"]["answers_from"] == ["lerobot"]


def test_health_without_a_daemon():
    report = printed_json("health", "--endpoint", unused_endpoint(), exit_code=2)
    assert report["status"] == "down"
    assert "taktd serve" in report["reason"]


def test_health_can_be_watched(daemon):
    command = [sys.executable, "-m", "taktd.runtime", "health", "--endpoint", daemon.endpoint, "--watch", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as watcher:
        first, second = (json.loads(watcher.stdout.readline()) for _ in range(2))
        watcher.terminate()
    assert first["uptime_s"] < second["uptime_s"]


def test_bench_starts_a_daemon_or_uses_a_running_one(int8_bundle, daemon, client):
    result = printed_json("bench", int8_bundle, "--requests", 5)
    assert (result["requests"], result["precision"], result["frames"]) == (5, "int8", [[48, 64, 3]] * 2)
    assert 0 < result["stages_ms"]["vision"]["p50"] < result["engine_ms"]["p50"] < result["round_trip_ms"]["p99"]
    assert result["peak_resident_bytes"] >= result["resident_bytes"] > 10e6

    before = client.health()["models"][0]["answered"]
    assert "round trip" in taktd("bench", "--endpoint", daemon.endpoint, "--requests", 3, "--warmup", 2).stdout
    assert client.health()["models"][0]["answered"] == before + 5


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (["serve", "BUNDLE", "--backend", "tensorrt"], "the tensorrt backend cannot be used"),
        (["serve", "BUNDLE", "BUNDLE"], "NAME=BUNDLE"),
        (["serve", "absent"], "absent is not a folder"),
        (["convert", "./absent", "new"], "neither a folder nor a Hugging Face id"),
        (["convert", "BUNDLE", "new", "--precision", "fp4"], "'fp32', 'fp16', 'int8'"),
        (["convert", "BUNDLE", "new", "--fps", "nan"], "--fps"),
        (["convert", "BUNDLE", "new", "--rename", "top"], "NAME=VALUE"),
        (["convert", "BUNDLE", "new", "--precision=int8", "--tolerance", "drift=1"], "'latent_drift'"),
        (["convert", "BUNDLE", "new", "--tolerance", "latent_drift=-1"], "greater than 0"),
        (["bench", "absent"], "absent is not a folder"),
    ],
)
def test_a_mistake_gets_a_message_and_no_traceback(fp32_bundle, tmp_path, arguments, phrase):
    assert_refused(taktd(*(fp32_bundle if word == "BUNDLE" else word for word in arguments), cwd=tmp_path), phrase)
    assert not any(tmp_path.iterdir())
