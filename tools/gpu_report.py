"""Parity and benchmarks of every backend on this machine's GPU, as one report. `make test-gpu` runs it.

    python tools/gpu_report.py REPORT.md [BUNDLE...]

Each BUNDLE is verified and timed too, beside the built-in policy.
"""

import argparse
import json
import platform
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from taktd.engines.backends import GPU_BACKENDS
from taktd.engines.builtin import SIM_POLICY
from taktd.engines.bundle.store import open_bundle

ROOT = Path(__file__).resolve().parents[1]
TAKTD = [sys.executable, "-m", "taktd.runtime"]
# Every test builds engines, which takes minutes on a small Jetson.
SUITES = ["tests/engines/gpu/test_conformance.py", "tests/engines/test_background_families.py"]
CONFORMANCE = [
    *SUITES,
    "-k",
    "test_conformance or gives or encodes",
    "--real-gpu",
    "--timeout=3600",
    "-q",
    "-rs",
    "--tb=short",
]
_LINES_KEPT = 200


class Report:
    def __init__(self, path: Path) -> None:
        self.path, self.failures = path, []
        machine = f"{platform.platform()}, Python {platform.python_version()}"
        path.write_text(f"# taktd {version('taktd')} on a GPU\n\n{machine}\n", encoding="utf-8")

    def run(self, title: str, command: list[str]) -> None:
        """Each section is written as it ends, so that a crash loses no earlier one."""
        print(f"{title} ...", file=sys.stderr, flush=True)
        result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, errors="replace")
        lines = (result.stdout + (result.stderr if result.returncode else "")).splitlines()[-_LINES_KEPT:]
        text = "\n".join(f"    {line}" for line in lines).replace(str(Path.home()), "~")
        self.add(f"\n## {title}: {'FAILED' if result.returncode else 'passed'}\n\n{text}\n")
        self.failures += [title] * bool(result.returncode)

    def add(self, text: str) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(text)


def working_backends() -> list[str]:
    output = subprocess.run([*TAKTD, "doctor", "--json"], capture_output=True, text=True).stdout
    working = {item["subject"] for item in json.loads(output or "{}").get("findings", []) if item["status"] == "ok"}
    return [name for name in GPU_BACKENDS if f"backend {name}" in working]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("report", type=Path)
    parser.add_argument("bundles", type=Path, nargs="*")
    arguments = parser.parse_args()
    bundles = [open_bundle(folder.resolve()) for folder in (SIM_POLICY["fp32"], *arguments.bundles)]
    report = Report(arguments.report)
    report.run("Doctor", [*TAKTD, "doctor"])
    backends = working_backends()
    if not backends:
        report.failures.append("no GPU backend works")
    for backend in backends:
        report.run(f"Conformance of {backend}", [sys.executable, "-m", "pytest", *CONFORMANCE, "-k", f"[{backend}"])
    for bundle in bundles if backends else ():
        for backend in filter(bundle.has_variant_for, [*backends, "cpu"]):
            for command in (["verify"], ["bench", "--requests", "20" if backend == "cpu" else "200", "--warmup", "3"]):
                title = f"{command[0]} {bundle.folder.name} on {backend}"
                report.run(title, [*TAKTD, *command, str(bundle.folder), "--backend", backend])
    untested = ", ".join(name for name in GPU_BACKENDS if name not in backends) or "none"
    verdict = f"Failed: {'; '.join(report.failures) or 'nothing'}. Backends not tested: {untested}."
    report.add(f"\n{verdict}\n")
    print(f"{verdict} The report is {arguments.report}.")
    sys.exit(bool(report.failures))


if __name__ == "__main__":
    main()
