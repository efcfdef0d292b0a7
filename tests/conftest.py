import os
import shutil

import numpy as np
import pytest
from hypothesis import settings

# No test may reach Hugging Face; the library reads this once, at import.
os.environ["HF_HUB_OFFLINE"] = "1"
pytest.register_assert_rewrite("support")

from support import copy_checkpoint, edited_json, lerobot_case, make_bundle  # noqa: E402
from taktd.robots import Client  # noqa: E402
from taktd.robots.sim.graphics import SimulatorUnavailable, require_simulator  # noqa: E402
from taktd.runtime.launch import launch_daemon  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def simulator():
    try:
        require_simulator()
    except SimulatorUnavailable as error:
        (pytest.fail if os.environ.get("TAKTD_TESTS_NEED_SIMULATOR") else pytest.skip)(str(error))


@pytest.fixture
def checkpoint(tmp_path):
    return copy_checkpoint("default", tmp_path / "checkpoint")


@pytest.fixture(scope="session")
def fp32_bundle(tmp_path_factory):
    source = copy_checkpoint("default", tmp_path_factory.mktemp("fp32") / "checkpoint")
    return make_bundle(source, cases=source / "cases").folder


@pytest.fixture(scope="session")
def int8_bundle(tmp_path_factory):
    source = copy_checkpoint("default", tmp_path_factory.mktemp("int8") / "checkpoint")
    return make_bundle(source, precision="int8").folder


@pytest.fixture(scope="session")
def slow_bundle(tmp_path_factory):
    """A real model that takes long enough for a test to act in the middle of a request."""
    source = copy_checkpoint("default", tmp_path_factory.mktemp("slow") / "checkpoint")
    with edited_json(source / "config.json") as config:
        config |= {"resize_imgs_with_padding": [512, 512], "num_steps": 100}
    cases = source / "unanswered"
    cases.mkdir()
    np.savez(cases / "0.npz", **lerobot_case()[0])
    return make_bundle(source, cases=cases).folder


@pytest.fixture
def bundle(fp32_bundle, tmp_path):
    """A copy that the test may damage."""
    return shutil.copytree(fp32_bundle, tmp_path / "bundle")


@pytest.fixture(scope="session")
def daemon(fp32_bundle):
    with launch_daemon([f"arm={fp32_bundle}"]) as running:
        yield running


@pytest.fixture
def client(daemon):
    with Client(daemon.endpoint, timeout_s=30) as connected:
        yield connected


@pytest.fixture
def observation():
    return lerobot_case()[0]


@pytest.fixture
def noise():
    return lerobot_case()[1]["noise"]
