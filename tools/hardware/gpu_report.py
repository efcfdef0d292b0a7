"""Parity and benchmarks of every backend on this machine's GPU, as one report. `make test-gpu` runs it.

    python tools/hardware/gpu_report.py REPORT.md [BUNDLE...]

Each BUNDLE is built, verified and timed too, beside the built-in policy. The checks in tests/stand_in follow. They run
taktd's device code with PyTorch as the engine, and so need no backend.
"""

import argparse
import json
import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from importlib.metadata import distributions, version
from importlib.util import find_spec
from pathlib import Path

from taktd.engines.backends.registry import GPU_BACKENDS, has_variant_for
from taktd.engines.builtin import SIM_POLICY
from taktd.engines.bundle.store import Bundle
from taktd.engines.errors import EngineError
from taktd.engines.kinds.registry import open_bundle

ROOT = Path(__file__).resolve().parents[2]
TAKTD = [sys.executable, "-m", "taktd.runtime"]
STAND_IN = [sys.executable, "-m", "stand_in"]
# Every test builds engines, which takes minutes on a small Jetson.
SUITES = ["tests/engines/backends/test_conformance.py", "tests/engines/families/test_perception.py"]
_SUITES_NEED = ("pytest", "pytest_timeout", "hypothesis", "skimage")
_NOT_RUN_STATUS = 77
_LINES_KEPT = 200


class Report:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.titles: dict[str, list[str]] = {"passed": [], "FAILED": [], "not run": []}
        machine = f"{platform.platform()}, Python {platform.python_version()}"
        machine += "".join(f", PyTorch {found.version}" for found in distributions(name="torch"))
        path.write_text(f"# taktd {version('taktd')} on a GPU\n\n{machine}\n", encoding="utf-8")

    def run(self, title: str, command: list[str]) -> bool:
        """Returns whether it passed."""
        print(f"{title} ...", file=sys.stderr, flush=True)
        result = _run(command)
        outcome = {0: "passed", _NOT_RUN_STATUS: "not run"}.get(result.returncode, "FAILED")
        self.section(title, outcome, result.stdout + (result.stderr if outcome == "FAILED" else ""))
        return outcome == "passed"

    def section(self, title: str, outcome: str, output: str) -> None:
        """Each is written as it ends, so that a crash loses no earlier one."""
        text = "\n".join(f"    {line}" for line in output.splitlines()[-_LINES_KEPT:]).replace(str(Path.home()), "~")
        self.add(f"\n## {title}: {outcome}\n\n{text}\n")
        self.titles.setdefault(outcome, []).append(title)

    def add(self, text: str) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(text)


def _run(command: list[str]) -> subprocess.CompletedProcess[str]:
    paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT / "tests")]))
    environment = os.environ | {"PYTHONPATH": paths}
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, errors="replace")


def working_backends() -> list[str]:
    output = _run([*TAKTD, "doctor", "--json"]).stdout
    working = {item["subject"] for item in json.loads(output or "{}").get("findings", []) if item["status"] == "ok"}
    return [name for name in GPU_BACKENDS if f"backend {name}" in working]


def conformance_command(backend: str) -> list[str]:
    # pytest heeds only the last -k, and matches parts of names: `[tensorrt` is in `[tensorrt-rtx` too.
    longer = [f"not [{name}" for name in GPU_BACKENDS if name.startswith(backend) and name != backend]
    selection = " and ".join(["(test_conformance or gives or encodes)", f"[{backend}", *longer])
    options = ["--real-gpu", "--timeout=3600", "-q", "-rs", "--tb=short"]
    return [sys.executable, "-m", "pytest", *SUITES, "-k", selection, *options]


def bundle_commands(bundle: Bundle, backends: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    """Each with its title."""
    for backend in (name for name in (*backends, "cpu") if has_variant_for(bundle, name)):
        builds = [["build"]] if backend.startswith("tensorrt") else []
        bench = ["bench", "--requests", "20" if backend == "cpu" else "200", "--warmup", "3"]
        for command in (*builds, ["verify"], bench):
            title = f"{command[0]} {bundle.folder.name} on {backend}"
            yield title, [*TAKTD, *command, str(bundle.folder), "--backend", backend]


def check_backends(report: Report, backends: Sequence[str], bundles: Sequence[Bundle]) -> None:
    for backend in backends:
        title = f"Conformance of {backend}"
        if missing := [name for name in _SUITES_NEED if find_spec(name) is None]:
            report.section(title, "not run", f"It needs {', '.join(missing)}, from the dev extra.")
        else:
            report.run(title, conformance_command(backend))
    for bundle in bundles:
        for title, command in bundle_commands(bundle, backends):
            report.run(title, command)


def check_device_code(report: Report, bundles: Sequence[Bundle]) -> bool:
    """Returns whether a whole request ran as a CUDA graph, and gave the right answer."""
    listing = _run([*STAND_IN, "--list"])
    if listing.returncode:
        report.section("Listing the checks of the device code", "FAILED", listing.stderr)
        return False
    checks = json.loads(listing.stdout)
    checks += [checks[0] | {"check": str(item.folder), "title": f"verify {item.folder.name}"} for item in bundles]
    report.add(
        "\n# taktd's device code, without a backend\n\nWhere a model runs below, PyTorch computes its stages in "
        "taktd's buffers and CUDA graphs. That shows nothing of TensorRT or ONNX Runtime, or of their speed.\n"
    )
    passed = set()
    with tempfile.TemporaryDirectory(prefix="taktd-") as scratch:
        for item in checks:
            command = [*STAND_IN, item["device"], item["check"], "--keep-in", scratch]
            if report.run(f"{item['title']} ({item['device']})", command):
                passed.add(item["check"])
    return "graphs" in passed


def conclude(report: Report, backends: Sequence[str], stand_in_worked: bool) -> tuple[str, bool]:
    """The verdict, and whether it is good. A machine on which no model ran has not passed."""
    failures = report.titles["FAILED"] + ["no GPU backend works"] * (not backends and not stand_in_worked)
    untested = ", ".join(name for name in GPU_BACKENDS if name not in backends) or "none"
    verdict = f"Failed: {'; '.join(failures) or 'nothing'}. Backends not tested: {untested}."
    verdict += f" Sections passed: {len(report.titles['passed'])}; not run: {len(report.titles['not run'])}."
    if stand_in_worked and not backends:
        verdict += " Models ran only on the PyTorch stand-in."
    report.add(f"\n# Verdict\n\n{verdict}\n")
    return verdict, not failures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("report", type=Path)
    parser.add_argument("bundles", type=Path, nargs="*")
    arguments = parser.parse_args()
    try:
        built_in, *given = (open_bundle(folder.resolve()) for folder in (SIM_POLICY["fp32"], *arguments.bundles))
        report = Report(arguments.report)
    except (EngineError, OSError) as cause:
        parser.error(str(cause))
    if backends := working_backends():
        report.run("Doctor", [*TAKTD, "doctor"])
        check_backends(report, backends, [built_in, *given])
    else:
        # The doctor calls the lack of a backend a problem, which here the verdict weighs.
        doctor = _run([*TAKTD, "doctor"])
        report.section("Doctor", "no GPU backend", doctor.stdout + doctor.stderr)
    verdict, is_good = conclude(report, backends, check_device_code(report, [] if backends else given))
    print(f"{verdict} The report is {arguments.report}.")
    sys.exit(not is_good)


if __name__ == "__main__":
    main()
