"""SAM 2's memory against transformers' Sam2VideoModel. The answers are from tools/references/tracking_oracle.py."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import edited_json
from support.model import MODELS, converted, engine, engine_on, iou, masks_of, run, tracker_checkpoint
from taktd.engines.backends.base import select_backend
from taktd.engines.backends.cpu import CpuBackend
from taktd.engines.errors import CheckpointError, InputError, PromptError, UnknownTrackError
from taktd.engines.families.checkpoint.config import Hints
from taktd.engines.graph.blockwise import attend_to_each_block, join_blocks
from taktd.engines.graph.builder import Graph
from taktd.engines.graph.marks import LONG_ATTENTION
from taktd.engines.kinds.registry import open_bundle
from taktd.engines.kinds.segmentation.prompts import ObjectPrompt, runs_of
from taktd.engines.kinds.segmentation.tracks import EXPIRES_AFTER_S, MAX_TRACK_BYTES, Track, TrackCache
from taktd.engines.quantize.cpu import quantize_attention
from taktd.engines.verify.cases import read_arrays
from tools.references.photo_clip import clip_prompts, photo_clip

SIZE = (48, 64)
OWNER = "the first client's secret"


@pytest.fixture(scope="module")
def clip():
    return photo_clip(SIZE)


def track(model, frame, prompts, owner=OWNER):
    return run(model, "tracking", frame, prompts, owner, np.asarray)


def going_on(masks):
    return [ObjectPrompt(track=mask.track) for mask in masks]


def assert_transformers_tracks(model, clip, name):
    theirs, (box, point) = read_arrays(MODELS / name / "clip.npz"), clip_prompts(SIZE)
    assert 0.05 < np.mean(theirs["presence"] < 0) < 0.8
    prompts = [ObjectPrompt(box=tuple(box)), ObjectPrompt([tuple(point)]), ObjectPrompt(runs=runs_of(theirs["given"]))]
    for tick, frame in enumerate(clip):
        prompts = going_on(found := track(model, frame, prompts))
        assert [mask.visible for mask in found] == (theirs["presence"][tick] > 0).tolist()
        for number, (mask, expected) in enumerate(zip(found, theirs["masks"][tick], strict=True)):
            assert iou(mask.pixels, expected) >= 0.99 if expected.any() else not mask.pixels.any()
            if mask.visible and (tick, number) != (0, 2):
                assert mask.score == pytest.approx(theirs["scores"][tick, number], abs=2e-4)


def test_a_box_a_point_and_a_mask_are_tracked_as_transformers_does(model_bundle, clip):
    assert_transformers_tracks(engine(model_bundle("sam2_video")), clip, "sam2_video")


@pytest.mark.heavy
def test_the_same_on_a_gpu(gpu, model_bundle, clip):
    with engine_on(select_backend("tensorrt"), model_bundle("sam2_video")) as model:
        assert_transformers_tracks(model, clip, "sam2_video")


@pytest.mark.heavy
def test_the_same_for_sam_2_0_with_a_smaller_bank(tmp_path, clip):
    source = tracker_checkpoint(tmp_path, "sam2_video_other")
    bundle = converted(source, tmp_path / "bundle", hints=Hints(memory_frames=3), only_for="cpu")
    assert_transformers_tracks(engine(bundle), clip, "sam2_video_other")


def test_a_request_that_is_dropped_or_refused_changes_no_track(model_bundle, clip):
    model = engine(model_bundle("sam2_video"))
    disturbed, control = (going_on(track(model, clip[0], [ObjectPrompt(box=(3, 4, 20, 20))] * 2)) for _ in range(2))
    dropped = model.tracking(clip[9], disturbed, OWNER, np.asarray)
    for _ in range(2):
        while next(dropped).name != "remember":
            pass
    with pytest.raises(UnknownTrackError, match="has no track 'gone'"):
        track(model, clip[9], [*disturbed, ObjectPrompt(track="gone")])
    with pytest.raises(UnknownTrackError):
        track(model, clip[9], disturbed, "another client's secret")
    with pytest.raises(InputError, match="expected a frame of 48x64, as when the track began"):
        track(model, clip[9, :40], disturbed)
    first, second = (model.tracks.find(OWNER, [each[0].track], 0).popitem()[1] for each in (disturbed, control))
    assert first.frames == second.frames == 1


@pytest.mark.parametrize(
    ("prompts", "phrase"),
    [
        ([ObjectPrompt([(2, 2)])] * 17, "needs 1 to 16 prompts"),
        ([ObjectPrompt(runs=np.uint32([48 * 64]))], "its mask is empty"),
        ([ObjectPrompt(runs=np.uint32([5, 5]))], "a mask of the frame's size, 48x64"),
        ([ObjectPrompt([(2, 2)], track="a")], "a track alone"),
        ([ObjectPrompt(track="a")] * 2, "named twice"),
        ([ObjectPrompt(box=(0.2, 0.2, 0.6, 0.7))], "not in fractions of the frame"),
        ([ObjectPrompt([(0.5, 0.5)])], "not in fractions of the frame"),
        ([ObjectPrompt(box=(50, 40, 300, 200))], "most of the box .* is outside the frame"),
    ],
)
def test_bad_prompts(model_bundle, clip, prompts, phrase):
    with pytest.raises(PromptError, match=phrase):
        track(engine(model_bundle("sam2_video")), clip[0], prompts)


def test_a_box_that_overhangs_is_clipped(model_bundle, clip):
    boxes = [ObjectPrompt(box=(-3, 5, 30, 51)), ObjectPrompt(box=(0, 5, 30, 48))]
    first, second = masks_of(engine(model_bundle("sam2_video")), clip[0], boxes)
    assert first.score == second.score


def test_a_memory_that_cannot_be_converted_is_named(tmp_path):
    source = tracker_checkpoint(tmp_path)
    with pytest.raises(CheckpointError, match="at most training's 7, got 8"):
        converted(source, tmp_path / "bundle", hints=Hints(memory_frames=8))
    with edited_json(source / "config.json") as config:
        config["multimask_output_for_tracking"] = False
    with pytest.raises(CheckpointError, match=r"--memory-frames: .*multimask_output_for_tracking"):
        converted(source, tmp_path / "bundle", hints=Hints(memory_frames=2))
    manifest = open_bundle(converted(source, tmp_path / "bundle", only_for="cpu")).manifest
    assert manifest.spec.tracking is None and manifest.format_version < 8
    assert "It cannot track" in manifest.notes[0]


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(1, 3), st.floats(0, 30)), max_size=30))
def test_the_cache_stays_within_its_bytes_and_keeps_what_was_just_stored(requests):
    cache, now_s = TrackCache(MAX_TRACK_BYTES // 5), 0.0
    for number, (owner, count, waited_s) in enumerate(requests):
        tracks = {f"{number}.{index}": Track(owner, SIZE) for index in range(count)}
        cache.keep(owner, tracks, now_s := now_s + waited_s)
        assert cache.find(owner, list(tracks), now_s) == tracks
        assert cache.status(now_s)["bytes"] <= MAX_TRACK_BYTES
    assert cache.status(now_s + EXPIRES_AFTER_S + 1)["count"] == 0


def test_a_greedy_client_evicts_only_its_own_tracks():
    cache = TrackCache(MAX_TRACK_BYTES // 5)
    cache.keep("modest", dict.fromkeys("ab", Track(None, SIZE)), 0)
    for number in range(20):
        cache.keep("greedy", {str(number): Track(None, SIZE)}, 1)
    assert len(cache.find("modest", "ab", 2)) == 2
    assert cache.status(2)["evicted"] == 17


@pytest.mark.parametrize(("in_integers", "limit"), [(False, 1e-5), (True, 0.05)])
def test_attention_over_a_bank_ignores_its_empty_slots(tmp_path, in_integers, limit):
    rng, graph, shapes = np.random.default_rng(0), Graph.new("long"), ([2, 512, 32], [3, 100, 32], [3, 100, 8], [3])
    inputs = dict(zip("qkvf", (rng.standard_normal(shape, np.float32) for shape in shapes), strict=True))
    inputs |= {
        "q": inputs["q"] / 6,
        "k": inputs["k"] + np.float32([1, -1, 0])[:, None, None],
        "f": np.float32([1, 1, 0]),
    }
    queries, keys, values, filled = map(graph.input, "qkvf", shapes)
    part = attend_to_each_block(graph, graph.op("Identity", queries), keys, values)
    part.producer().metadata_props[LONG_ATTENTION] = "1024 300 32"
    graph.output("y", join_blocks(graph, [part], filled, 8), [1, 1024, 8])
    if in_integers:
        quantize_attention(graph)
    graph.save(tmp_path / "long.onnx")
    weights = np.exp(inputs["q"].reshape(-1, 32).astype(float) @ inputs["k"][:2].reshape(-1, 32).T)
    expected = weights @ inputs["v"][:2].reshape(-1, 8) / weights.sum(1, keepdims=True)
    error = np.linalg.norm(CpuBackend().session(tmp_path / "long.onnx").run(inputs)["y"][0] - expected)
    assert limit / 1000 < error / np.linalg.norm(expected) < limit
