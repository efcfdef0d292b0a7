"""examples/pusht.py in the real gym-pusht, with a tiny ACT that LeRobot has made and also plays itself."""

import runpy
import warnings
from pathlib import Path

import numpy as np
import pytest

from taktd.engines.convert.options import ConvertOptions
from taktd.engines.convert.pipeline import convert
from taktd.runtime.launch import launch_daemon

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # pygame and PEFT warn of their own dependencies.
    pytest.importorskip("lerobot")
    pytest.importorskip("gym_pusht")

    import gymnasium
    import torch
    from gym_pusht.envs import PushTEnv
    from lerobot.configs.types import FeatureType, PolicyFeature
    from lerobot.policies.act.configuration_act import ACTConfig
    from lerobot.policies.act.modeling_act import ACTPolicy
    from lerobot.policies.factory import make_pre_post_processors

EXAMPLE = Path(__file__).parents[2] / "examples/pusht.py"
IMAGE, STATE = "observation.image", "observation.state"
ROWS, STEPS, SIDE_PX = 20, 300, 512


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The policy with its two processors, and its bundle."""
    folder = tmp_path_factory.mktemp("pusht")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    frame = PolicyFeature(FeatureType.VISUAL, (3, 96, 96))
    config = ACTConfig(
        input_features={IMAGE: frame, STATE: PolicyFeature(FeatureType.STATE, (2,))},
        output_features={"action": PolicyFeature(FeatureType.ACTION, (2,))},
        chunk_size=ROWS, n_action_steps=ROWS, dim_model=32, dim_feedforward=32, n_heads=2, n_encoder_layers=1,
        use_vae=False, pretrained_backbone_weights=None, device="cpu",
    )  # fmt: skip
    figures = {"mean": 256.0, "std": 100.0, "min": 0.0, "max": float(SIDE_PX)}
    board = {name: torch.full((2,), value) for name, value in figures.items()}
    pixels = {"mean": torch.full((3, 1, 1), 0.5), "std": torch.full((3, 1, 1), 0.25)}
    statistics = {IMAGE: pixels, STATE: board, "action": board}
    parts = ACTPolicy(config).eval(), *make_pre_post_processors(config, dataset_stats=statistics)
    for part in parts:
        part.save_pretrained(folder / "checkpoint")
    return *parts, convert(str(folder / "checkpoint"), folder / "bundle", ConvertOptions(only_for="cpu"))[0].folder


def lerobots_actions(policy, before, after, seen):
    """Its answers to the same observations, within the default speed limit of the board's side in a second."""
    policy.reset()
    actions, step_px = [seen[0]["agent_pos"]], SIDE_PX / 10
    for each in seen:
        frame = torch.from_numpy(each["pixels"]).permute(2, 0, 1) / 255
        batch = before({IMAGE: frame, STATE: torch.from_numpy(each["agent_pos"]).float()})
        target = after(policy.select_action(batch))[0].numpy()
        actions.append(target.clip(actions[-1] - step_px, actions[-1] + step_px))
    return actions[1:]


def test_the_example_plays_lerobots_actions_and_repeats(trained, monkeypatch, capsys):
    *lerobot, bundle = trained
    seen, actions, rewards, real_step = [], [], [], PushTEnv.step

    def step(env, action):
        seen.append(env.get_obs())
        actions.append(action)
        rewards.append((result := real_step(env, action))[1])
        return result

    monkeypatch.setattr(PushTEnv, "step", step)
    with launch_daemon([str(bundle), "--backend=cpu", "--threads=1"]) as daemon:
        for _ in range(2):
            runpy.run_path(EXAMPLE)["main"](daemon.endpoint, "1")
    assert len(actions) == 2 * STEPS == 2 * gymnasium.spec("gym_pusht/PushT-v0").max_episode_steps
    np.testing.assert_array_equal(actions[:STEPS], actions[STEPS:])
    np.testing.assert_allclose(actions[:STEPS], lerobots_actions(*lerobot, seen[:STEPS]), atol=0.01)
    assert capsys.readouterr().out == 2 * f"Episode 0: best reward {max(rewards):.3f}\n0 of 1 episodes succeeded.\n"
