"""A build from a checkout that has lost its symlinks. `make wheel-check` builds and runs a sound one."""

import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
LINKS = [path for path in (ROOT / ".pkg/taktd").iterdir() if path.is_symlink()]

pytestmark = pytest.mark.skipif(find_spec("setuptools") is None, reason="needs setuptools")


@pytest.fixture
def checkout(tmp_path):
    """As git writes it with core.symlinks=false: each link is a file that holds its target."""
    shutil.copy(ROOT / "setup.py", tmp_path)
    (package := tmp_path / ".pkg/taktd").mkdir(parents=True)
    for link in LINKS:
        (tmp_path / link.name).mkdir()
        (package / link.name).write_text(str(link.readlink()))
    return tmp_path


def build(checkout, hook):
    # The checkout has no pyproject.toml, so that any release of setuptools will do.
    command = [sys.executable, "-c", f"from setuptools import build_meta; build_meta.{hook}('dist')"]
    return subprocess.run(command, cwd=checkout, capture_output=True, text=True)


@pytest.mark.parametrize("hook", ["build_wheel", "build_editable", "build_sdist"])
def test_it_fails_and_names_the_cause_and_every_link(checkout, hook):
    result = build(checkout, hook)
    assert result.returncode != 0
    assert "core.symlinks" in result.stderr
    assert all(str(link.readlink()) in result.stderr for link in LINKS)
    assert not list(checkout.glob("dist/*"))


def test_the_command_that_it_gives_mends_the_checkout(checkout):
    fix = build(checkout, "build_wheel").stderr.splitlines()[-1]
    subprocess.run(fix.split(), cwd=checkout, check=True)
    assert all((checkout / ".pkg/taktd" / link.name).readlink() == link.readlink() for link in LINKS)
    assert "cannot be built" not in build(checkout, "build_sdist").stderr
