"""Checks of whole models on the stand-in engine. Each yields what it has found, a line at a time."""

import numpy as np

from stand_in import UnsupportedGraph
from stand_in.rig import ANY_CAMERAS, NotRun
from support import LEROBOT, STATE, TOP, WRIST, assert_lerobots_actions, lerobot_case, load, training_statistic
from support.family import assert_lerobots, family_case
from support.model import iou, masks_of, oracle_case, relative_error, run
from taktd.engines.backends.cuda.executor import MAX_PROGRAMS
from taktd.engines.kinds.policy.solver import Prefix
from taktd.engines.kinds.segmentation.prompts import ObjectPrompt

SIGMA = training_statistic("default", "action.std")
# The first request is the one that is captured, so the others show that a replay reads its own inputs.
_CASES = (0, 1, 0)


def _assert_within(found, limit, what):
    assert found < limit, f"{what} is {found:.3g}, and the limit {limit:g}"
    return f"{what} is {found:.1e} (limit {limit:g})."


def _error_sigma(actions, expected):
    return np.abs((actions - expected) / SIGMA).max()


def _smolvla(rig, cuda_graphs):
    with rig.loaded(rig.bundle(), cuda_graphs) as loaded, np.load(LEROBOT / "guided.npz") as guided:
        observation, answers = lerobot_case()
        errors = []
        for delay, rows in [(0, 4), (2, 6), (3, 10), (5, 3)]:
            found = loaded.model.predict(observation, answers["noise"], Prefix(guided["prefix"][:rows], delay))
            errors.append(_error_sigma(found.actions, guided[f"{delay}_of_{rows}"]))
        yield _assert_within(np.max(errors), 1e-3, "With guidance, the largest error against LeRobot, in σ,")
        for index in _CASES:
            observation, answers = lerobot_case(index=index)
            found = loaded.model.predict(observation, answers["noise"])
            np.testing.assert_allclose(found.latents, answers["value_cache"], atol=1e-4, err_msg="the latents")
            assert_lerobots_actions(found.actions, index=index)
        yield "Without guidance, the actions and latents are LeRobot's."


def plain(rig):
    """SmolVLA, without CUDA graphs"""
    yield from _smolvla(rig, cuda_graphs=False)


def graphs(rig):
    """SmolVLA, each request as one CUDA graph"""
    yield from _smolvla(rig, cuda_graphs=True)


def frames(rig):
    """Frames of many sizes, and missing cameras"""
    folder, rng = rig.bundle(ANY_CAMERAS), np.random.default_rng(0)
    reference, (observation, answers), errors = load(folder).model, lerobot_case(), []
    # More than taktd keeps graphs for. At the end come one that is still kept, and one that was dropped.
    sizes = [*rng.integers(8, 200, (MAX_PROGRAMS, 2)).tolist(), (1, 1), (480, 640), (640, 480)]
    with rig.loaded(folder) as loaded:
        for number in (*range(len(sizes)), MAX_PROGRAMS - 1, 0):
            cameras = [[TOP, WRIST], [TOP], [WRIST]][number % 3]
            sent = {camera: rng.integers(0, 256, (*sizes[number], 3), np.uint8) for camera in cameras}
            sent |= {STATE: observation[STATE], "task": "x" * number}
            found, expected = (policy.predict(sent, answers["noise"]).actions for policy in (loaded.model, reference))
            errors.append(_error_sigma(found, expected))
    yield _assert_within(np.max(errors), 1e-3, f"Over {len(sizes)} sizes, the largest error against the CPU, in σ,")


def families(rig, names=("act", "diffusion", "pi0_other", "pi05")):
    """ACT, Diffusion Policy, π0 and π0.5"""
    for name in names:
        with rig.loaded(rig.bundle(name)) as loaded:
            for index in _CASES:
                case = family_case(name, index)
                found = loaded.model.predict(case.inputs, case.arguments.get("noise"))
                np.testing.assert_allclose(
                    found.latents, case.answers["value_cache"], atol=1e-4, err_msg=f"{name}'s latents"
                )
                assert_lerobots(found.actions, name, index)
        yield f"{name}: the actions and latents are LeRobot's."


def segmenter(rig):
    """SAM 2"""
    overlaps = []
    with rig.loaded(rig.bundle("sam2")) as loaded:
        for case in (oracle_case("sam2", index) for index in _CASES):
            prompts = [ObjectPrompt([tuple(point)]) for point in case["points"].tolist()]
            prompts += [ObjectPrompt(box=tuple(box)) for box in case["boxes"].tolist()]
            masks = masks_of(loaded.model, case["frame"], prompts)
            overlaps += [iou(mask.pixels, theirs) for mask, theirs in zip(masks, case["chosen"], strict=True)]
    yield _assert_within(1 - np.min(overlaps), 0.01, "The largest share of a mask that differs from transformers'")


def worlds(rig):
    """The Wan VAE and TD-MPC"""
    with rig.loaded(rig.bundle("wan")) as loaded:
        errors = []
        for case in (oracle_case("wan", index) for index in _CASES):
            errors.append(relative_error(run(loaded.model, "encoding", {"video": case["video"]}), case["latents"]))
            errors.append(relative_error(run(loaded.model, "decoding", case["latents"], np.asarray), case["pixels"]))
    yield _assert_within(np.max(errors), 1e-5, "The Wan VAE's relative error against diffusers")
    with rig.loaded(rig.bundle("tdmpc")) as loaded:
        case = oracle_case("tdmpc")
        rollout = run(loaded.model, "imagining", case, case["actions"], False)
    found = {"future": rollout.latents, "rewards": rollout.rewards, "values": rollout.values}
    errors = [relative_error(array, case[key]) for key, array in found.items()]
    yield _assert_within(np.max(errors), 1e-5, "TD-MPC's relative error against LeRobot")


def _verified(rig, folder, name):
    with rig.loaded(folder) as loaded:
        figures = loaded.self_test().figures
    listed = ", ".join(f"{key} {value:.2g}" for key, value in figures.items() if value is not None)
    return f"{name} passes its own verification in {loaded.variant.precision}: {listed}."


def fp16(rig, names=("default", "act", "diffusion", "pi05", "sam2", "wan", "tdmpc")):
    """The fp16 graphs"""
    for name in names:
        yield _verified(rig, rig.bundle(name, "fp16"), name)


def int8(rig, names=("default", "act", "tdmpc")):
    """The int8 graphs, rounded to 8 bits and multiplied as floats"""
    for name in names:
        yield _verified(rig, rig.bundle(name, "int8"), name)


def given(rig, folder):
    """A user's own bundle, which may be in a format that the stand-in lacks."""
    try:
        yield _verified(rig, folder, folder.name)
    except UnsupportedGraph as cause:
        raise NotRun(str(cause)) from cause
