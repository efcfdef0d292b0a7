import os
import subprocess

import numpy as np
import pytest

from support import ROOT, STATE, TOP, WRIST
from support.service import program
from taktd.robots import Client
from taktd.runtime.launch import launch_daemon


def test_the_cpp_example_builds_and_gets_the_python_clients_actions(family_bundle, tmp_path):
    flags = ["-std=c++17", "-Wall", "-Werror", "-DMSGPACK_NO_BOOST", "-lzmq", "-o", tmp_path / "client"]
    built = subprocess.run([program("g++"), ROOT / "examples/client.cpp", *flags], capture_output=True, text=True)
    if "No such file" in built.stderr and not os.environ.get("TAKTD_TESTS_NEED_PROGRAMS"):
        pytest.skip("cppzmq-dev or libmsgpack-cxx-dev is not installed")
    assert built.returncode == 0, built.stderr
    grey = np.full((48, 64, 3), 128, np.uint8)
    with launch_daemon([str(family_bundle("act"))]) as daemon, Client(daemon.endpoint) as client:
        printed = subprocess.check_output([tmp_path / "client", daemon.endpoint], text=True)
        expected = client.predict({TOP: grey, WRIST: grey, STATE: np.zeros(6)}).actions
    np.testing.assert_array_equal(np.loadtxt(printed.splitlines(), np.float32), expected)
