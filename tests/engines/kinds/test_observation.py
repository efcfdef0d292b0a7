"""Which observations a policy accepts, and what it says about the others."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from support import (
    STATE,
    TOP,
    WRIST,
    assert_lerobots_actions,
    edited_json,
    edited_tensors,
    lerobot_case,
    load,
    make_bundle,
)
from taktd.engines.errors import CheckpointError, InputError
from taktd.engines.kinds.inputs import as_frame
from taktd.engines.kinds.policy.solver import draw_noise

FRAME = lerobot_case()[0][TOP]


@pytest.fixture(scope="module")
def policy(fp32_bundle):
    return load(fp32_bundle).model


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        (STATE, np.zeros(5), r"expected numbers of shape \(6,\), got float64 of shape \(5,\)"),
        (STATE, np.zeros((1, 6)), r"got float64 of shape \(1, 6\)"),
        (STATE, np.array([0, 0, np.nan, 0, 0, 0]), "got NaN at index 2"),
        (STATE, np.full(6, 1e300), "finite float32"),
        (STATE, np.zeros(6, bool), "got bool"),
        (STATE, "1,2,3", "expected an array, got text"),
        (TOP, FRAME[..., 0], r"got uint8 of shape \(48, 64\)"),
        (TOP, FRAME[None], "no batch axis"),
        (TOP, np.zeros((48, 64, 4), np.uint8), r"got uint8 of shape \(48, 64, 4\)"),
        (TOP, np.zeros((0, 64, 3), np.uint8), "expected an RGB frame"),
        (TOP, np.zeros((3, 64, 3), np.uint8), "first or last"),
        (TOP, np.zeros((1, 640, 3), np.uint8), "too narrow"),
        (TOP, FRAME.astype(np.uint16), "got uint16"),
        (TOP, FRAME / 127.5 - 1, "ambiguous"),
        (TOP, FRAME / 256, "ambiguous"),
        (TOP, np.ones((48, 64, 3), np.float32), "from 1 to 1, whose scale is ambiguous"),
        (TOP, np.full((48, 64, 3), np.nan), "ambiguous"),
        ("task", np.zeros(3), "expected text"),
        ("task", "open the drawer " * 30, r"expected at most 48 tokens, got \d+"),
        ("task", "x" * 100_000, "got 100000 characters"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_bad_input_names_the_key_and_what_came(policy, observation, name, value, message):
    with pytest.raises(InputError, match=f"'{name}': .*{message}"):
        policy.predict(observation | {name: value})


def test_noise_must_have_the_padded_width(policy, observation):
    with pytest.raises(InputError, match=r"'noise': expected numbers of shape \(10, 16\)"):
        policy.predict(observation, np.zeros((10, 6)))


def test_f15_the_longest_instruction_is_accepted_and_one_token_more_is_refused(policy, observation):
    # No merge joins these letters, and a newline is added.
    assert policy.predict(observation | {"task": "z" * 47}).latents.shape[1] == 32 + 48 + 1
    with pytest.raises(InputError, match="got 49"):
        policy.predict(observation | {"task": "z" * 48})


@given(
    frame=arrays.arrays(np.uint8, st.tuples(st.integers(4, 9), st.integers(5, 9), st.just(3))),
    channels_first=st.booleans(),
    dtype=st.sampled_from([np.uint8, np.float16, np.float32, np.float64]),
    divided=st.booleans(),
)
def test_another_spelling_of_a_frame_is_the_same_frame(frame, channels_first, dtype, divided):
    frame[0, 0, 0] = 77  # A frame of only 0 and 1 is ambiguous.
    image = (frame / 255 if divided and dtype is not np.uint8 else frame).astype(dtype)
    np.testing.assert_array_equal(as_frame("top", image.transpose(2, 0, 1) if channels_first else image), frame)


@given(height=st.integers(4, 300), width=st.integers(5, 300), task=st.text(max_size=10))
def test_any_frame_size_and_any_short_text_give_finite_actions(policy, height, width, task):
    frame = np.full((height, width, 3), 90, np.uint8)
    observation = {TOP: frame, WRIST: FRAME, STATE: np.zeros(6), "task": task}
    assume(max(height, width) < 64 * min(height, width))
    assert np.isfinite(policy.predict(observation).actions).all()


def test_f14_a_wrong_camera_name_gets_the_expected_and_the_received_ones(policy, observation):
    observation["wrist_top"] = observation.pop(WRIST)
    with pytest.raises(InputError, match=f"lacks '{WRIST}'. Expected '{TOP}', '{WRIST}'.*; got .*'wrist_top'"):
        policy.predict(observation)


def test_f14_a_renamed_camera_works(checkpoint, observation, noise):
    policy = load(make_bundle(checkpoint, rename={"wrist_top": "wrist"})).model
    with pytest.raises(InputError, match="both stand for"):
        policy.predict(observation | {"wrist_top": FRAME})
    observation["wrist_top"] = observation.pop(WRIST)
    assert_lerobots_actions(policy.predict(observation, noise).actions)
    with pytest.raises(CheckpointError, match="--rename: the model has no input 'image4'"):
        make_bundle(checkpoint, rename={"wrist_top": "image4"})


def test_f14_an_extra_camera_is_reported_and_not_fatal(policy, observation, noise):
    prediction = policy.predict(observation | {"observation.images.side": FRAME}, noise)
    assert_lerobots_actions(prediction.actions)
    assert prediction.warnings == ["ignored 'observation.images.side', which the model does not read"]


def test_another_aspect_ratio_is_reported(policy, observation):
    assert policy.predict(observation | {TOP: np.zeros((480, 640, 3), np.uint8)}).warnings == []
    (warning,) = policy.predict(observation | {TOP: np.zeros((360, 640, 3), np.uint8)}).warnings
    assert "360x640 but was 48x64" in warning


def test_even_with_only_optional_cameras_one_is_needed(checkpoint, observation):
    policy = load(make_bundle(checkpoint, optional_cameras=["top", "wrist"])).model
    with pytest.raises(InputError, match="at least one of"):
        policy.predict({STATE: observation[STATE], "task": ""})


@pytest.mark.parametrize(("law", "deviation"), [("normal", 1), ("uniform", 3**-0.5)])
def test_f4_noise_follows_the_manifests_law(bundle, law, deviation):
    with edited_json(bundle / "manifest.json") as manifest:
        manifest["policy"]["solver"]["noise_law"] = law
    spec, rng = load(bundle).model.spec, np.random.default_rng(0)
    draws = np.concatenate([draw_noise(spec, rng).ravel() for _ in range(63)])
    assert len(draws) >= 10_000
    assert draws.mean() == pytest.approx(0, abs=0.03)
    assert draws.std() == pytest.approx(deviation, abs=0.02)
    assert (draws.min() >= -1 and draws.max() < 1) == (law == "uniform")


@pytest.mark.parametrize(("law", "bounded"), [("normal", False), ("uniform", True)])
def test_f4_a_request_without_noise_uses_that_law(checkpoint, observation, law, bounded):
    """With no velocity, the actions are the noise itself."""
    with edited_tensors(checkpoint / "model.safetensors") as tensors:
        tensors["model.action_out_proj.weight"].fill(0)
        tensors["model.action_out_proj.bias"].fill(0)
    folder = make_bundle(checkpoint, unnormalized=["action"]).folder
    with edited_json(folder / "manifest.json") as manifest:
        manifest["policy"]["solver"]["noise_law"] = law
    policy = load(folder).model
    first, second = (policy.predict(observation).actions for _ in range(2))
    assert not np.array_equal(first, second)
    assert (np.abs([first, second]).max() <= 1) == bounded


def test_two_cameras_can_be_swapped_by_their_short_names(checkpoint, observation, noise):
    policy = load(make_bundle(checkpoint, rename={"top": "wrist", "wrist": "top"})).model
    swapped = observation | {TOP: observation[WRIST], WRIST: observation[TOP]}
    assert_lerobots_actions(policy.predict(swapped, noise).actions)
    with pytest.raises(CheckpointError, match=f"--rename leaves no name for the model's '{TOP}'"):
        make_bundle(checkpoint, rename={"top": "wrist"})
