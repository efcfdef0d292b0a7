"""tools/hardware/gpu_report.py, on the doubles."""

import re
import subprocess
import sys

import pytest

from support import ROOT
from taktd.engines.backends.registry import GPU_BACKENDS
from taktd.engines.kinds.registry import open_bundle
from tools.hardware import gpu_report

pytestmark = pytest.mark.heavy


@pytest.fixture
def report(tmp_path):
    return gpu_report.Report(tmp_path / "report.md")


@pytest.mark.parametrize("backend", GPU_BACKENDS)
def test_conformance_selects_one_backends_tests_of_answers(backend):
    command = [*gpu_report.conformance_command(backend), "--collect-only"]
    tests = re.findall(r"(\w+)\.py::(\w+)\[(.*)\]", subprocess.check_output(command, cwd=ROOT, text=True))
    longest_first = "|".join(sorted(GPU_BACKENDS, key=len, reverse=True))
    assert {re.match(longest_first, parameters)[0] for *_, parameters in tests} == {backend}
    assert {file for file, *_ in tests} == {"test_conformance", "test_perception"}
    assert all(re.search("gives|encodes", name) for file, name, _ in tests if file != "test_conformance")


@pytest.mark.parametrize("backend", GPU_BACKENDS)
def test_a_bundle_is_built_and_verified_on_each_backend(backend, gpu_processes, gpu_bundle, report):
    commands = dict(gpu_report.bundle_commands(open_bundle(gpu_bundle()), [backend]))
    verbs = ["verify", "bench"] if backend == "cuda" else ["build", "verify", "bench"]
    titles = [title for title in commands if title.endswith(f" on {backend}")]
    assert titles == [f"{verb} bundle on {backend}" for verb in verbs]
    for title in titles[:-1]:
        assert report.run(title, commands[title]), report.path.read_text()


def test_without_pytorch_the_device_is_checked_and_the_models_are_said_not_to_have_run(
    gpu_processes, report, monkeypatch
):
    def run_a_few(title, command):
        return {"copies", "graphs"} & {*command} and gpu_report.Report.run(report, title, command)

    monkeypatch.setattr(report, "run", run_a_few)
    assert not gpu_report.check_device_code(report, [])
    assert report.titles == {
        "passed": [f"Buffers and pinned copies ({name})" for name in ("DriverDevice", "PyCudaDevice")],
        "not run": [f"SmolVLA, each request as one CUDA graph ({name})" for name in ("DriverDevice", "PyCudaDevice")],
        "FAILED": [],
    }
    assert re.search("PyTorch.* cannot (be imported|use this GPU)", report.path.read_text())


@pytest.mark.parametrize(
    ("status", "backends", "stand_in_worked", "is_good", "words"),
    [
        (0, [], True, True, "Models ran only on the PyTorch stand-in"),
        (0, [], False, False, "Failed: no GPU backend works."),
        (77, ["cuda"], False, True, "Sections passed: 0; not run: 1."),
        (1, [], True, False, "Failed: A check."),
    ],
)
def test_the_verdict_says_what_ran(report, status, backends, stand_in_worked, is_good, words):
    report.run("A check", [sys.executable, "-c", f"raise SystemExit({status})"])
    assert gpu_report.conclude(report, backends, stand_in_worked)[1] == is_good
    assert words in report.path.read_text()


def test_a_folder_that_is_no_bundle_is_refused_before_anything_runs(tmp_path):
    command = [sys.executable, ROOT / "tools/hardware/gpu_report.py", tmp_path / "report.md", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, "Traceback" in result.stderr) == (2, False)
    assert str(tmp_path) in result.stderr and not (tmp_path / "report.md").exists()
