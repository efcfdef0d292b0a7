"""The float32 pipeline against LeRobot's own answers."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

import support
from support import (
    LEROBOT,
    STATE,
    TOP,
    WRIST,
    assert_lerobots_actions,
    assert_matches_lerobot,
    copy_checkpoint,
    lerobot_case,
    load,
    make_bundle,
)
from taktd.engines.backends.base import BackendOptions, select_backend
from taktd.engines.backends.cpu import CpuBackend
from taktd.engines.errors import InputError
from taktd.engines.families.blocks import layers
from taktd.engines.families.blocks.inputs import resize_graph
from taktd.engines.graph.builder import Graph
from taktd.engines.kinds.inputs import ImageSize
from taktd.engines.kinds.policy.observation import fitted_size
from taktd.engines.kinds.policy.spec import Images
from taktd.engines.kinds.registry import kind_of, open_bundle
from taktd.engines.verify.loaded import load_bundle

VARIANTS = sorted(path.parent.name for path in LEROBOT.glob("*/cases"))


@pytest.mark.parametrize("name", VARIANTS)
def test_actions_and_latents_are_lerobots(name, tmp_path):
    hints = {"optional_cameras": ["top"]} if name == "image_markers" else {}
    assert_matches_lerobot(make_bundle(copy_checkpoint(name, tmp_path / name), **hints), name)


def test_spare_columns_change_nothing(checkpoint, monkeypatch):
    """Only layers far wider than these get them by themselves."""
    assert [layers.spare_columns(Graph.new("cpu"), width) for width in (2048, 2560, 3072)] == [16, 0, 16]
    monkeypatch.setattr(layers, "spare_columns", lambda graph, width: 16)
    assert_matches_lerobot(make_bundle(checkpoint))


def test_an_older_checkpoint_with_embedded_statistics_gives_the_same_actions(checkpoint):
    statistics = load_file(checkpoint / support.INPUT_STATISTICS)
    with support.edited_tensors(checkpoint / "model.safetensors") as tensors:
        for key in ("mean", "std"):
            tensors[f"normalize_inputs.buffer_observation_state.{key}"] = statistics[f"{STATE}.{key}"]
            tensors[f"normalize_targets.buffer_action.{key}"] = statistics[f"action.{key}"]
            tensors[f"unnormalize_outputs.buffer_action.{key}"] = statistics[f"action.{key}"]
    for path in checkpoint.glob("policy_*"):
        path.unlink()
    assert_matches_lerobot(make_bundle(checkpoint))


def test_a_compiled_model_in_float32_gives_the_same_actions(checkpoint):
    with support.edited_tensors(checkpoint / "model.safetensors") as tensors:
        for name in list(tensors):
            tensors[name.replace("model.", "model._orig_mod.", 1)] = tensors.pop(name).astype(np.float32)
    assert_matches_lerobot(make_bundle(checkpoint))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_saved_on_windows_gives_the_same_actions(checkpoint, encoding):
    for path in checkpoint.glob("*.json"):
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert_matches_lerobot(make_bundle(checkpoint))


def test_f3_pixels_match_training_and_a_circle_stays_round(tmp_path):
    images = Images(size=ImageSize(height=512, width=512), fit="pad_top_left")
    resize_graph(images.size).save(tmp_path / "resize.onnx")
    with np.load(LEROBOT / "circle.npz") as circle:
        frame, expected = circle["frame"], circle["pixels"]
    inputs = {"frame": frame, "fitted_size": np.array(fitted_size("top", frame, images))}
    inputs |= {"pixel_offset": np.zeros((3, 1, 1), np.float32), "pixel_scale": np.ones((3, 1, 1), np.float32)}
    pixels = CpuBackend().session(tmp_path / "resize.onnx").run(inputs)["pixels"]

    np.testing.assert_allclose(pixels, expected, atol=0.05 / 255)
    red = pixels[0, 0] > 0
    assert red.any(axis=0).sum() == red.any(axis=1).sum() == pytest.approx(200 * 512 / 640, abs=1)


def test_cameras_are_read_in_the_models_order(fp32_bundle, observation, noise):
    backwards = dict(reversed(observation.items()))
    support.assert_lerobots_actions(load(fp32_bundle).model.predict(backwards, noise).actions)


def test_padding_tokens_are_not_computed(fp32_bundle, observation):
    policy = load(fp32_bundle).model
    # 16 tokens for each camera, the newline that ends the instruction, and the state.
    assert policy.predict(observation | {"task": ""}).latents.shape[1] == 2 * 16 + 1 + 1


def test_a_fine_tune_needs_the_datasets_cameras_and_not_its_base_models(tmp_path):
    bundle = make_bundle(copy_checkpoint("fine_tuned", tmp_path / "checkpoint"))
    spec = bundle.manifest.spec
    assert [(spec.robot_name(camera.name), camera.required) for camera in spec.cameras] == [
        (WRIST, True),
        (TOP, True),
        ("observation.images.camera3", False),
    ]
    assert spec.state.size == 8
    assert spec.cameras[0].trained_size is None
    observation, _ = support.lerobot_case("fine_tuned")
    del observation[TOP]
    with pytest.raises(InputError, match=f"lacks '{TOP}'"):
        load(bundle).model.predict(observation)


def test_a_bundle_needs_nothing_outside_its_folder(checkpoint, tmp_path):
    backbone = shutil.copytree(LEROBOT / "backbone", tmp_path / "backbone")
    moved = make_bundle(checkpoint, backbone=str(backbone)).folder.rename(tmp_path / "elsewhere")
    shutil.rmtree(checkpoint)
    shutil.rmtree(backbone)
    assert_matches_lerobot(moved)


@pytest.mark.parametrize(("threads", "lanes"), [(1, 1), (2, 2), (3, 1)])
def test_the_cameras_keep_their_order_however_the_threads_share_them(fp32_bundle, threads, lanes):
    backend = select_backend("cpu", BackendOptions(threads=threads))
    assert backend.lanes_by_role(kind_of(open_bundle(fp32_bundle)).plan) == {"camera": lanes}
    observation, answers = lerobot_case()
    policy = load_bundle(open_bundle(fp32_bundle), backend).model
    assert_lerobots_actions(policy.predict(observation, answers["noise"]).actions)
