"""The plugin beside LeRobot's own policy classes, tick by tick, with a real daemon."""

import json
from contextlib import ExitStack
from unittest import mock

import numpy as np
import pytest

# This also silences what LeRobot's dependencies warn of as they are imported.
pytest.importorskip("lerobot_policy_taktd.modeling_taktd")

import torch
from lerobot.configs import PreTrainedConfig
from lerobot.envs import make_env, make_env_config, make_env_pre_post_processors
from lerobot.policies import get_policy_class, make_policy, make_pre_post_processors
from lerobot.policies.rtc import RTCConfig
from lerobot.scripts.lerobot_eval import rollout
from lerobot_policy_taktd import TaktdConfig

from support import DATA, ROOT, STATE, TOP, WRIST, copy_checkpoint, make_bundle, unused_endpoint
from support.family import copy_family, family_case
from taktd.robots import RequestError, UnavailableError
from taktd.runtime.launch import launch_daemon
from tools.references import echo_policy as echo

ENVIRONMENTS = 3
TASKS = ["open the drawer", "pick up the black bowl", "stack the cubes"]
FAMILIES = ("act", "act_other", "diffusion_ddim")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("plugin")


@pytest.fixture(scope="module")
def endpoint(folder):
    checkpoints = {name: copy_family(name, folder / name / "checkpoint") for name in FAMILIES}
    checkpoints["smolvla"] = copy_checkpoint("default", folder / "smolvla/checkpoint")
    bundles = [make_bundle(path).folder.rename(folder / name / name) for name, path in checkpoints.items()]
    bundles += [DATA / "bundle_v6", echo.echo_policy(folder / "echo", 1)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(echo, "CAMERA", "observation.image")
        bundles.append(echo.echo_policy(folder / "pusht", 5))
    with launch_daemon([*map(str, bundles), "--threads=1"]) as daemon:
        yield daemon.endpoint


def plugin(endpoint, model, **flags):
    config = TaktdConfig(endpoint=endpoint, model=model, **flags)
    return get_policy_class("taktd").from_pretrained(None, config=config), *make_pre_post_processors(config)


def lerobots(checkpoint, **changes):
    config = PreTrainedConfig.from_pretrained(checkpoint)
    vars(config).update(changes, device="cpu")
    with ExitStack() as patches:
        patches.enter_context(pytest.MonkeyPatch.context()).syspath_prepend(ROOT / "tools/references")
        from make_test_families import narrow

        narrow(patches)
        if config.type == "smolvla":  # The checkpoint has all the weights, and its own steps tokenize.
            config.load_vlm_weights = False
            processor = patches.enter_context(mock.patch("lerobot.policies.smolvla.smolvlm_with_expert.AutoProcessor"))
            tokenizer = processor.from_pretrained.return_value.tokenizer
            tokenizer.fake_image_token_id = tokenizer.global_image_token_id = 0
        policy = get_policy_class(config.type).from_pretrained(checkpoint, config=config).eval().float()
    return policy, *make_pre_post_processors(config, str(checkpoint))


def random_batch(rng, config):
    batch = {STATE: torch.tensor(rng.normal(0, 20, (ENVIRONMENTS, 6)), dtype=torch.float32), "task": TASKS}
    for name, feature in config.image_features.items():
        batch[name] = torch.tensor(rng.integers(0, 256, (ENVIRONMENTS, *feature.shape))) / 255
    return batch


def echo_batch():
    return {TOP: torch.zeros(1, 3, 8, 8), STATE: torch.tensor([[10.0, 20.0]])}


@torch.no_grad()
def act(policy, before, after, batch, seed):
    torch.manual_seed(seed)
    return after(policy.select_action(before(dict(batch)))).numpy()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        pytest.param("act", {}, id="queue"),
        pytest.param("act", {"n_action_steps": 3}, id="shorter queue"),
        pytest.param("act_other", {}, id="the checkpoint's ensembling"),
        pytest.param("act", {"temporal_ensemble_coeff": 0.5, "n_action_steps": 1}, id="ensembling by flag"),
        pytest.param("diffusion_ddim", {}, id="history"),
        pytest.param("smolvla", {}, id="text"),
    ],
)
def test_every_environment_gets_lerobots_actions_in_two_episodes(endpoint, folder, name, changes):
    theirs, ours = lerobots(folder / name / "checkpoint", **changes), plugin(endpoint, name, **changes)
    rng, sigma = np.random.default_rng(0), theirs[2].steps[0].state_dict()["action.std"].numpy()
    for ticks in (11, 3):  # The first episode ends with actions in the queue.
        theirs[0].reset()
        ours[0].reset()
        for tick in range(ticks):
            batch = random_batch(rng, theirs[0].config)
            expected, found = act(*theirs, batch, seed=tick), act(*ours, batch, seed=tick)
            assert found.shape == expected.shape
            assert (np.abs(found - expected) <= np.maximum(1e-3 * sigma, 1e-6)).all(), tick


def test_cameras_that_are_swapped_by_name_are_put_right(endpoint, folder):
    theirs = lerobots(folder / "act/checkpoint")
    batch = random_batch(np.random.default_rng(0), theirs[0].config)
    ours = plugin(endpoint, "act", rename_map={TOP: WRIST, WRIST: TOP})
    found = act(*ours, batch | {TOP: batch[WRIST], WRIST: batch[TOP]}, seed=0)
    np.testing.assert_allclose(found, act(*theirs, batch, seed=0), atol=1e-3)


@pytest.mark.filterwarnings("ignore")  # pygame's and gymnasium's.
def test_pusht_with_its_one_unnamed_camera(endpoint):
    task, config = make_env_config("pusht", episode_length=4), TaktdConfig(endpoint=endpoint, model="pusht")
    config.n_action_steps = 1
    policy, envs = make_policy(config, env_cfg=task), make_env(task, n_envs=2)["pusht"][0]
    steps = (*make_env_pre_post_processors(task, config), *make_pre_post_processors(config))
    with pytest.warns(UserWarning, match="task_description"):
        played = rollout(envs, policy, *steps, seeds=[0, 1], return_observations=True)
    envs.close()
    np.testing.assert_allclose(played["action"], played["observation"][STATE][:, :-1] + 5, atol=0.01)


def test_queued_rows_steer_a_chunk_and_their_padding_does_not(endpoint):
    policy = plugin(endpoint, "echo")[0]
    queued = torch.cat([torch.tensor([[15.0, 25.0]] * 3), torch.zeros(7, 2)])
    chunk = policy.predict_action_chunk(echo_batch(), inference_delay=2, prev_chunk_left_over=queued)[0].numpy()
    np.testing.assert_allclose(chunk[:2], [[15, 25]] * 2, atol=0.01)
    assert 11.1 < chunk[2, 0] < 14.9
    np.testing.assert_allclose(chunk[3:], [[11, 21]] * 47, atol=0.01)

    empty = policy.predict_action_chunk(echo_batch(), inference_delay=2, prev_chunk_left_over=torch.zeros(10, 2))
    policy.config.rtc_config = RTCConfig(enabled=False)
    appended = policy.predict_action_chunk(echo_batch(), inference_delay=2, prev_chunk_left_over=queued)
    np.testing.assert_allclose(torch.cat([empty, appended]), [[[11, 21]] * 50] * 2, atol=0.01)


def test_a_policy_that_reads_no_state_needs_none(endpoint):
    expected = json.loads((DATA / "releases/0.6.1.json").read_text())["act_without_state"]["actions"]
    cases = [family_case("act", index).inputs for index in range(2)]
    frames = {name: torch.tensor(np.stack([case[name] for case in cases])).movedim(-1, 1) for name in (TOP, WRIST)}
    np.testing.assert_allclose(plugin(endpoint, "bundle_v6")[0].predict_action_chunk(frames), expected, atol=1e-3)


def test_no_daemon():
    with pytest.raises(UnavailableError, match=r"no daemon answers at tcp://127.*taktd serve.*--policy\.endpoint"):
        plugin(unused_endpoint(), None, timeout_s=0.2)


@pytest.mark.parametrize(
    ("model", "flags", "phrase"),
    [
        (None, {}, "expected one of .*'echo'"),
        ("echo", {"n_action_steps": 51}, "n_action_steps: expected 1 to the chunk's 50 rows"),
    ],
)
def test_flags_that_do_not_fit(endpoint, model, flags, phrase):
    with pytest.raises(RequestError, match=phrase):
        plugin(endpoint, model, **flags)


def test_an_environment_with_other_actions(endpoint):
    with pytest.raises(RequestError, match="gives actions of 6 values, and the environment takes 2"):
        make_policy(TaktdConfig(endpoint=endpoint, model="act"), env_cfg=make_env_config("pusht"))


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        (
            {TOP: None, "observation.image": torch.zeros(1, 3, 8, 8)},
            f"""--rename_map='{{"observation.image": "{TOP}"}}'""",
        ),
        ({STATE: None}, f"reads \\['{STATE}'\\]"),
        ({STATE: torch.zeros(1, 3)}, r"\(2,\)"),
        ({TOP: torch.full((1, 3, 8, 8), -1.0)}, "expected levels from 0 to 1"),
    ],
)
def test_observations_that_do_not_fit(endpoint, changes, phrase):
    with pytest.raises(RequestError, match=phrase):
        plugin(endpoint, "echo")[0].select_action(echo_batch() | changes)


def test_a_camera_that_is_not_read_is_named_once(endpoint, caplog):
    policy = plugin(endpoint, "echo", n_action_steps=1)[0]
    for _ in range(2):
        policy.select_action(echo_batch() | {WRIST: torch.zeros(1, 3, 8, 8)})
    assert [WRIST in message for message in caplog.messages] == [True]


def test_a_run_does_not_go_on_with_another_bundle(tmp_path):
    with launch_daemon([str(echo.echo_policy(tmp_path / "echo"))]) as first:
        policy = plugin(first.endpoint, None)[0]
    swapped = echo.echo_policy(tmp_path / "echo", joints=("lift", "pan"))
    with launch_daemon([str(swapped)], bind=first.endpoint), pytest.raises(RequestError, match="another bundle"):
        policy.select_action(echo_batch())
