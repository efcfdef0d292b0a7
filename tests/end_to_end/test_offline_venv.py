"""tools/hardware/offline_venv.py on a small project, with this Python as the lender."""

import shlex
import subprocess
import sys
import zipfile
from importlib.util import find_spec

import numpy as np
import pytest

from support import ROOT
from tools.hardware.offline_venv import is_met, requirements

# Its own build backend, so that the test needs no particular setuptools.
_PROJECT = """
[build-system]
requires = []
build-backend = "backend"
backend-path = ["."]
[project]
name = "robot"
version = "1"
dependencies = ["numpy>=1", "carried_part>=2", "for_another_python; python_version < '3'"]
optional-dependencies = {cuda = []}
"""
_BACKEND = """
import shutil
def build_editable(wheel_directory, config_settings=None, metadata_directory=None):
    shutil.copy("robot-1-py3-none-any.whl", wheel_directory)
    return "robot-1-py3-none-any.whl"
"""


def write_wheel(folder, name, version):
    folder.mkdir(exist_ok=True)
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        info = f"{name}-{version}.dist-info"
        wheel.writestr(f"{name}.py", "")
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")


@pytest.fixture
def install(tmp_path):
    write_wheel(project := tmp_path / "project", "robot", 1)
    (project / "pyproject.toml").write_text(_PROJECT)
    (project / "backend.py").write_text(_BACKEND)
    command = [sys.executable, ROOT / "tools/hardware/offline_venv.py", "venv", "wheels", "--project", project]
    return lambda: subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)


def test_it_borrows_what_is_there_and_takes_the_rest_from_the_wheels(install, tmp_path):
    write_wheel(tmp_path / "wheels", "carried_part", 2)
    write_wheel(tmp_path / "wheels", "numpy", 99)
    result = install()
    assert result.returncode == 0, result.stderr
    probe = [tmp_path / "venv/bin/python", "-c", "import robot, carried_part, numpy; print(numpy.__file__)"]
    assert subprocess.check_output(probe, text=True).strip() == np.__file__
    assert find_spec("carried_part") is None


def test_without_a_wheel_it_gives_the_command_that_fetches_it(install):
    result = install()
    command = shlex.split(result.stderr.splitlines()[-1])
    assert (result.returncode, command[:3]) == (1, ["pip", "download", "--dest=wheels"])
    assert [word for word in command[2:] if not word.startswith("--")] == ["carried_part>=2"]


def test_taktds_own_requirements_are_met_here_but_for_its_build():
    wanted = requirements(ROOT)
    assert {"cuda-bindings", "pydantic", "setuptools"} <= {item.name for item in wanted}
    assert {item.name for item in wanted if not is_met(item, sys.path)} <= {"setuptools"}
