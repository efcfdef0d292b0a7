"""What every backend must do. The GPU's run on the doubles, or with --real-gpu on this machine's GPU."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import numpy as np
import pytest

from support import (
    LEROBOT,
    STATE,
    TOP,
    WRIST,
    assert_lerobots_actions,
    copy_checkpoint,
    lerobot_case,
    load,
    make_bundle,
    training_statistic,
)
from support.gpu import GPU_BACKENDS, LOWER_PRECISIONS, TOY_OBSERVATION, toy_bundle
from taktd.engines.backends.base import BackendOptions, select_backend
from taktd.engines.backends.cpu import EmulatingBackend
from taktd.engines.backends.cuda.executor import MAX_PROGRAMS
from taktd.engines.backends.registry import has_variant_for
from taktd.engines.builtin import SIM_POLICY
from taktd.engines.errors import BackendError, FormatError, InferenceError, InputError
from taktd.engines.kinds.policy.solver import Prefix
from taktd.engines.kinds.registry import open_bundle
from taktd.engines.verify.loaded import load_bundle

SIGMA = training_statistic("default", "action.std")


@pytest.fixture(params=["cpu", "emulation", *GPU_BACKENDS])
def name(request):
    if request.param in GPU_BACKENDS and not request.config.getoption("--real-gpu"):
        request.getfixturevalue("gpu")
    return request.param


@pytest.fixture
def running(name, request):
    @contextmanager
    def loaded(*folders, **options):
        try:
            backend = EmulatingBackend() if name == "emulation" else select_backend(name, BackendOptions(**options))
            bundles = [open_bundle(folder) for folder in folders]
            if not all(has_variant_for(bundle, name) for bundle in bundles):
                pytest.skip(f"no variant for {name}")
            for bundle in bundles:
                backend.variant_of(bundle)
        except (BackendError, FormatError) as error:
            if not request.config.getoption("--real-gpu"):
                raise
            pytest.skip(str(error))
        with closing(backend):
            models = [load_bundle(bundle, backend) for bundle in bundles]
            yield models[0] if len(models) == 1 else models

    return loaded


def assert_answers(policy, checkpoint="default", index=0):
    observation, answers = lerobot_case(checkpoint, index)
    prediction = policy.predict(observation, answers["noise"])
    assert_lerobots_actions(prediction.actions, checkpoint, index)
    np.testing.assert_allclose(prediction.latents, answers["value_cache"], atol=1e-4)


@pytest.mark.parametrize(
    "checkpoint",
    ["default", "empty_cameras", "fine_tuned", "image_markers", "odd_frames", "self_attention", "solver", "wide_input"],
)
def test_actions_and_latents_are_lerobots(running, gpu_bundle, checkpoint):
    with running(gpu_bundle("fp32", checkpoint)) as loaded:
        for index in (0, 1, 0):
            assert_answers(loaded.model, checkpoint, index)


@pytest.mark.parametrize("cuda_graphs", [True, False])
def test_guidance_is_lerobots_and_leaves_nothing_behind(running, gpu_bundle, observation, noise, cuda_graphs):
    with np.load(LEROBOT / "guided.npz") as answers, running(gpu_bundle(), cuda_graphs=cuda_graphs) as loaded:
        for delay, rows in [(0, 4), (2, 6), (3, 10), (5, 3)]:
            guided = loaded.model.predict(observation, noise, Prefix(answers["prefix"][:rows], delay)).actions
            assert np.abs((guided - answers[f"{delay}_of_{rows}"]) / SIGMA).max() < 1e-3
        assert_answers(loaded.model)


@pytest.mark.heavy
@pytest.mark.parametrize("precision", LOWER_PRECISIONS)
def test_each_precision_passes_its_own_verification(running, gpu_bundle, precision):
    with running(gpu_bundle(precision)) as model:
        assert model.variant.precision == precision
        assert model.self_test().figures["action_rms_sigma"] > 1e-5, "it ran in float32"


def test_an_answer_is_repeatable_and_is_not_overwritten_by_the_next(running, gpu_bundle, observation, noise):
    with running(gpu_bundle()) as loaded:
        first = loaded.model.predict(observation, noise)
        kept = first.actions.copy(), first.latents.copy()
        assert np.abs(loaded.model.predict(observation).actions - first.actions).max() > 0
        np.testing.assert_array_equal(loaded.model.predict(observation, noise).actions, kept[0])
    np.testing.assert_array_equal(first.actions, kept[0])
    np.testing.assert_array_equal(first.latents, kept[1])


def test_any_frames_and_words_give_what_the_cpu_gives(running, tmp_path, observation, noise):
    source = copy_checkpoint("default", tmp_path / "checkpoint")
    folder = make_bundle(source, only_for=None, optional_cameras=[TOP, WRIST]).folder
    reference, rng = load(folder).model, np.random.default_rng(0)
    # More sizes than a GPU keeps programs for; the last two have the same number of pixels.
    sizes = [*rng.integers(8, 200, (MAX_PROGRAMS, 2)).tolist(), (1, 1), (30, 40), (40, 30)]
    with running(folder) as loaded:
        for number, size in enumerate([*sizes, sizes[0]]):
            cameras = [[TOP, WRIST], [TOP], [WRIST]][min(number % 4, 2)]
            sent = {camera: rng.integers(0, 256, (*size, 3), np.uint8) for camera in cameras}
            sent |= {STATE: observation[STATE], "task": "x" * int(rng.integers(0, 48))}
            found, expected = (policy.predict(sent, noise) for policy in (loaded.model, reference))
            assert np.abs((found.actions - expected.actions) / SIGMA).max() < 1e-3
            np.testing.assert_allclose(found.latents, expected.latents, atol=1e-4)


def test_a_refused_or_failed_request_does_not_spoil_the_next(running, gpu_bundle, observation):
    with running(gpu_bundle()) as loaded:
        with pytest.raises(InputError, match="at most 48 tokens"):
            loaded.model.predict(observation | {"task": "x" * 99})
        with pytest.raises(InferenceError, match="NaN or infinite"):
            loaded.model.predict(observation, np.full((10, 16), 3e38, np.float32))
        assert_answers(loaded.model)


def test_two_models_take_turns_in_a_worker_thread(running, gpu_bundle):
    def work():
        with running(gpu_bundle(), SIM_POLICY["fp32"]) as (arm, built_in):
            for _ in range(2):
                assert_answers(arm.model)
                assert built_in.self_test().passed

    with ThreadPoolExecutor(1) as worker:
        worker.submit(work).result()


def test_f6_a_retrained_model_gives_its_own_results(running, tmp_path):
    first = shutil.copytree(toy_bundle(tmp_path), tmp_path / "first")
    with running(tmp_path / "bundle") as loaded:
        assert loaded.model.predict(TOY_OBSERVATION).actions.tolist() == [[1, 1]]
    with running(toy_bundle(tmp_path, gain=2)) as loaded:
        assert loaded.model.predict(TOY_OBSERVATION).actions.tolist() == [[2, 2]]
    before, after = (json.loads((path / "manifest.json").read_text())["files"] for path in (first, tmp_path / "bundle"))
    assert [file for file in before if before[file] != after[file] and "cases" not in file] == ["fp32/model.weights"]
