"""A user's own encode-and-step policy: the worked example, whose answers are arithmetic."""

import shutil
import subprocess
import sys

import numpy as np
import pytest

from support import ROOT, STATE, TOP
from support.gpu import GPU_BACKENDS, loaded_on
from taktd.engines.convert.pipeline import convert
from taktd.engines.errors import CheckpointError
from taktd.engines.kinds.policy.solver import Prefix

SEEN = {TOP: np.full((48, 64, 3), 51, np.uint8), STATE: np.array([12, 16])}
# The state is (1, −2) once normalised, and the picture's level is 0.2.
EXPECTED = np.tile([1.2 * 10 + 1, -1.8 * 10 - 1], (8, 1))


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    folder = shutil.copytree(ROOT / "examples/encode_and_step", tmp_path_factory.mktemp("example") / "source")
    subprocess.run([sys.executable, "make_model.py", "."], cwd=folder, check=True)
    return folder


@pytest.mark.parametrize("backend", ["cpu", *GPU_BACKENDS])
def test_any_noise_flows_to_the_goal_and_a_prefix_steers_it(example, tmp_path, gpu, backend):
    bundle, _ = convert(example / "policy.toml", tmp_path / "bundle")
    assert [stage.role for stage in bundle.manifest.variants[0].stages].count("encode") == 2
    with loaded_on(backend, bundle.folder) as loaded:
        np.testing.assert_allclose(loaded.model.predict(SEEN).actions, EXPECTED, atol=1e-4)
        steered = loaded.model.predict(SEEN, prefix=Prefix(np.zeros((2, 2)), 2)).actions
    assert np.abs(steered[:2]).max() < np.abs(EXPECTED).max() / 2
    np.testing.assert_allclose(steered[2:], EXPECTED[2:], atol=1e-4)


@pytest.mark.parametrize(
    ("old", "new", "phrase"),
    [
        (', of = "goal"', "", "say which with `of`"),
        ("actions_time = 0", "actions_time = 1", "two times must differ"),
        ("steps = 4\n", "", "step.steps"),
        ('goal = { kind = "context"', 'goal = { kind = "unused"', "needs an output of encoder.onnx"),
        ('kind = "time", shape = [1]', 'kind = "time", shape = [2]', "has the shape"),
        ('kind = "noise", shape = [1, 8, 2], law = "normal"', 'kind = "time", shape = [1, 8, 2]', "of the kind noise"),
    ],
)
def test_a_contradiction_is_refused(example, tmp_path, old, new, phrase):
    (manifest := example / f"{tmp_path.name}.toml").write_text((example / "policy.toml").read_text().replace(old, new))
    with pytest.raises(CheckpointError, match=phrase):
        convert(manifest, tmp_path / "bundle")
