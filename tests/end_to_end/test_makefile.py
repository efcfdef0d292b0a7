"""The Makefile, run in a copy of itself with a Python that only notes what it is asked."""

import os
import shlex
import shutil
import subprocess

import pytest
from packaging.requirements import Requirement

from support import ROOT

JETPACK_6_PIP = "22.0.2"
_NOTING_PYTHON = """#!/bin/sh
printf "'%s' " "$0" "$@" >> calls; echo >> calls
for last; do :; done
case "$*" in
    "-m venv "*) mkdir -p "$last/bin"; cp "$0" "$last/bin/python" ;;
    tools/hardware/offline_venv.py*) mkdir -p "$2/bin"; cp "$0" "$2/bin/python" ;;
    *"$FAILING"*) exit 1 ;;
esac
"""


@pytest.fixture
def make(tmp_path):
    for name in ("Makefile", "pyproject.toml", "constraints.txt", "plugins/lerobot/pyproject.toml"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    (tmp_path / "python").write_text(_NOTING_PYTHON)
    (tmp_path / "python").chmod(0o755)

    def made(target, failing="nothing"):
        command = ["make", target, "PYTHON=./python", "LEROBOT_PYTHON=./python"]
        result = subprocess.run(command, cwd=tmp_path, env={"PATH": os.environ["PATH"], "FAILING": failing})
        return result.returncode, [shlex.split(line) for line in (tmp_path / "calls").read_text().splitlines()]

    return made


@pytest.mark.parametrize("target", ["install", "test-export", "test-gpu"])
def test_a_new_environment_replaces_jetpacks_pip_before_it_installs_anything(make, target):
    status, (creation, upgrade, *_) = make(target)
    assert (status, creation[1:3]) == (0, ["-m", "venv"])
    assert upgrade[:4] == [f"{creation[-1]}/bin/python", "-m", "pip", "install"]
    wanted = Requirement(upgrade[-1])
    assert wanted.name == "pip" and JETPACK_6_PIP not in wanted.specifier


@pytest.mark.parametrize(
    ("failing", "venv", "succeeds"),
    [("[tensorrt]", ".venv", True), ("pip install", ".venv-offline", True), ("gpu_report", ".venv", False)],
)
def test_the_gpu_is_tested_once_with_whatever_installs(make, failing, venv, succeeds):
    status, calls = make("test-gpu", failing)
    assert [call[0] for call in calls if "tools/hardware/gpu_report.py" in call] == [f"{venv}/bin/python"]
    assert (status == 0) == succeeds
