"""A user's whole way, with the real commands: record, `lerobot-train`, convert with proof, serve, `lerobot-eval`."""

import json

import numpy as np
import pytest

pytest.importorskip("lerobot_policy_taktd")
reach = pytest.importorskip("benchmarks.reach")

from benchmarks.trained_policy import evaluate, run, train  # noqa: E402
from taktd.runtime.launch import launch_daemon  # noqa: E402

EPISODES, ENVIRONMENTS = 6, 3


@pytest.mark.timeout(600)
@pytest.mark.filterwarnings("ignore")  # LeRobot's, as it records.
def test_lerobot_eval_gives_the_checkpoints_own_rewards_through_the_daemon(tmp_path):
    reach.record(tmp_path / "recorded", range(4), video=True)
    flags = "--steps=5", "--batch_size=4", "--num_workers=0", "--dataset.video_backend=pyav"
    checkpoint = train(tmp_path / "recorded", tmp_path / "training", *flags) / "last/pretrained_model"

    run("taktd", "convert", checkpoint, bundle := tmp_path / "bundle", "--against", checkpoint, "--for", "cpu")
    proof = json.loads(run("taktd", "verify", bundle, "--json"))
    assert (proof["passed"], proof["answers_from"]) == (True, ["lerobot"])

    theirs = evaluate(tmp_path / "lerobot", EPISODES, f"--policy.path={checkpoint}", environments=ENVIRONMENTS)
    with launch_daemon([str(bundle), "--threads=1"]) as daemon:
        policy = "--policy.type=taktd", f"--policy.endpoint={daemon.endpoint}"
        ours = evaluate(tmp_path / "taktd", EPISODES, *policy, environments=ENVIRONMENTS)

    # The reward is a distance on every tick, so each action counts, and no two episodes are alike.
    assert len(set(theirs.rewards.round(2))) == EPISODES
    np.testing.assert_allclose(ours.rewards, theirs.rewards, atol=1e-3)
    assert ours.successes.tolist() == theirs.successes.tolist()
