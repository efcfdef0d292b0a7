"""Checkpoints of other releases of LeRobot, against the answers that those releases gave."""

import json
import random

import numpy as np
import pytest

from support import DATA, assert_matches_lerobot, copy_checkpoint, edited_json, load, make_bundle, taktd
from support.family import assert_lerobots, copy_family, family_case
from support.gpu import loaded_on
from support.releases import RECORDS, copy_release, error_sigma
from taktd.engines.errors import CheckpointError
from taktd.engines.families import read_checkpoint
from taktd.engines.families.checkpoint.config import Hints
from taktd.engines.families.checkpoint.release import RELEASES, read_release
from taktd.engines.families.checkpoint.tokenizer import pinned_repository
from taktd.engines.kinds.policy.instruction import InstructionEncoder
from taktd.engines.repository import Repository

EXACT_SIGMA = 1e-3
QUICK = {("0.4.4", "pi0"), ("0.4.4", "pi05"), ("0.4.4", "smolvla"), ("0.5.1", "pi05_relative")}
QUICK |= {("0.5.1", "pi0_normalized_frames"), ("0.7.1", "smolvla"), ("0.7.1", "pi05"), ("0.7.1", "act_without_state")}


def recipe_of(checkpoint, **hints):
    return read_checkpoint(Repository(str(checkpoint)), Hints(**hints))


def release_notes(recipe):
    return " ".join(note for note in recipe.notes if "--lerobot-version" in note)


def refusal(checkpoint, **hints):
    with pytest.raises(CheckpointError) as caught:
        recipe_of(checkpoint, **hints)
    return str(caught.value)


@pytest.mark.parametrize(
    ("version", "name"), [pytest.param(*key, marks=() if key in QUICK else pytest.mark.heavy) for key in RECORDS]
)
def test_a_checkpoint_gives_the_actions_of_its_own_release(tmp_path, version, name):
    # That one ran with transformers 4.53, which nothing in a checkpoint shows.
    hints = {"lerobot_version": "0.3.3"} if (version, name) == ("0.4.0", "smolvla") else {}
    bundle = make_bundle(copy_release(version, name, tmp_path / "checkpoint"), **hints)
    assert error_sigma(load(bundle).model, version, name) < EXACT_SIGMA
    assert "do not tell" not in " ".join(bundle.manifest.notes)
    needs_6 = name == "act_without_state" or (name == "pi05" and version < "0.5")
    assert json.loads((bundle.folder / "manifest.json").read_text())["format_version"] == 5 + needs_6


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["pi0_normalized_frames", "pi05"])
def test_a_gpu_pads_as_the_release_did(tmp_path, gpu, name):
    bundle = make_bundle(copy_release("0.4.4", name, tmp_path / "checkpoint"), only_for="gpu")
    with loaded_on("tensorrt", bundle.folder) as loaded:
        assert error_sigma(loaded.model, "0.4.4", name) < EXACT_SIGMA


@pytest.mark.parametrize(("version", "name"), RECORDS)
@pytest.mark.parametrize("trained", [False, True])
def test_the_true_release_is_never_ruled_out(tmp_path, version, name, trained):
    source = Repository(str(copy_release(version, name, tmp_path / "checkpoint", trained=trained)))
    assert tuple(map(int, version.split("."))) in read_release(source, Hints()).candidates


@pytest.mark.heavy
def test_where_the_files_do_not_tell_the_notes_say_so_and_the_flag_decides(tmp_path):
    checkpoint = copy_release("0.4.4", "smolvla", tmp_path / "checkpoint", trained=False)
    guessed = make_bundle(checkpoint)
    assert "convert it with --lerobot-version 0.4.4" in release_notes(guessed.manifest)
    assert error_sigma(load(guessed).model, "0.4.4", "smolvla") > 0.1
    result = taktd("convert", checkpoint, tmp_path / "told", "--for=cpu", "--lerobot-version=0.4")
    assert "As in LeRobot 0.4.4" in result.stdout + result.stderr
    assert error_sigma(load(tmp_path / "told").model, "0.4.4", "smolvla") < EXACT_SIGMA


@pytest.mark.parametrize(("version", "width", "phrase"), [("0.4.4", 32, "As in"), ("0.5.0", None, "do not tell")])
def test_without_a_record_of_training_pis_weights_tell_0_4(tmp_path, version, width, phrase):
    recipe = recipe_of(copy_release(version, "pi05", tmp_path / "checkpoint", trained=False))
    assert (recipe.spec.instruction.state_width, phrase in release_notes(recipe)) == (width, True)


def test_a_config_that_was_written_by_hand_is_not_taken_for_an_old_one(tmp_path):
    """The ports of openpi's models are like this. openpi trained them with black padding."""
    checkpoint = copy_release("0.4.0", "pi05", tmp_path / "checkpoint", trained=False)
    with edited_json(checkpoint / "config.json") as config:
        del config["normalization_mapping"]
    recipe = recipe_of(checkpoint)
    assert (recipe.spec.instruction.state_width, "do not tell" in release_notes(recipe)) == (None, True)


def test_fields_that_were_deleted_or_added_after_training_do_not_mislead(tmp_path):
    new, old = (copy_release(version, "pi05", tmp_path / version) for version in ("0.7.1", "0.4.4"))
    newest, oldest = (RECORDS[version, "pi05"]["files"]["config.json"] for version in ("0.7.1", "0.4.0"))
    (new / "config.json").write_text(json.dumps(oldest))
    (old / "config.json").write_text(json.dumps(newest))
    assert [recipe_of(each).spec.instruction.state_width for each in (new, old)] == [None, 32]


def test_the_flag_overrules_the_files_with_a_note_and_must_be_a_release(tmp_path):
    checkpoint = copy_family("pi05", tmp_path / "checkpoint")
    assert release_notes(recipe_of(checkpoint)) == ""
    assert "look like LeRobot 0.6.0 to 0.7.1" in release_notes(recipe_of(checkpoint, lerobot_version="v0.4.1"))
    for text in ("latest", "4", "0.2.0", "0.99", "0.4.4.4", "0." + "4" * 5000):
        assert "--lerobot-version: expected a release" in refusal(checkpoint, lerobot_version=text)


@pytest.mark.parametrize(("base", "count"), [(None, 16), ("lerobot/pi05_base", 32)])
def test_c5_the_prompt_has_as_many_numbers_as_in_training(tmp_path, base, count):
    """A fine-tune loaded its base's step, which pads to 32 whatever the configuration says. Zero is in bin 128."""
    checkpoint = copy_release("0.4.0", "pi05", tmp_path / "checkpoint")
    with edited_json(checkpoint / "config.json") as config:
        config |= {"max_state_dim": 16, "pretrained_path": base}
    bundle = make_bundle(checkpoint)
    instruction = bundle.manifest.spec.instruction
    plain = InstructionEncoder(instruction.model_copy(update={"template": None}), bundle.folder)
    expected = plain.encode(f"Task: go, State: {' '.join(['0'] * 6 + ['128'] * (count - 6))};\nAction: ")
    found = InstructionEncoder(instruction, bundle.folder).encode("go", np.full(6, -1, np.float32))
    assert found.tolist() == expected.tolist()


def test_a_smolvla_of_0_4_whose_backbone_ran_in_bfloat16_keeps_its_positions(tmp_path):
    checkpoint = copy_checkpoint("default", tmp_path / "checkpoint")
    bundle = make_bundle(checkpoint, lerobot_version="0.4.4")
    assert "position" not in release_notes(bundle.manifest)
    assert error_sigma(load(bundle).model, "0.4.0", "smolvla") < EXACT_SIGMA


@pytest.mark.parametrize("name", ["pi0", "pi05"])
def test_c3_a_missing_normalization_mapping_has_its_default(tmp_path, name):
    with edited_json((checkpoint := copy_family(name, tmp_path / name)) / "config.json") as config:
        del config["normalization_mapping"]
    case = family_case(name)
    assert_lerobots(load(make_bundle(checkpoint)).model.predict(case.inputs, case.arguments.get("noise")).actions, name)


def test_c3_so_have_smolvlas_and_tdmpcs(tmp_path):
    with edited_json((checkpoint := copy_checkpoint("default", tmp_path / "smolvla")) / "config.json") as config:
        del config["normalization_mapping"]
    assert_matches_lerobot(make_bundle(checkpoint))
    (world := tmp_path / "tdmpc").mkdir()
    for path in (DATA / "models/tdmpc").glob("*.*"):
        (world / path.name).write_bytes(path.read_bytes())
    whole = recipe_of(world).spec
    with edited_json(world / "config.json") as config:
        del config["normalization_mapping"]
        config["dtype"] = None
    assert recipe_of(world).spec == whole
    with edited_json(world / "config.json") as config:
        del config["latent_dim"]
    assert recipe_of(world).spec.latent.shape == [50]


def test_c3_a_missing_field_of_diffusion_policy_has_the_default_of_its_release(tmp_path):
    old, new = (copy_release(version, "diffusion", tmp_path / version) for version in ("0.4.4", "0.7.1"))
    for checkpoint in (old, new):
        with edited_json(checkpoint / "config.json") as config:
            for name in ("horizon", "n_action_steps", "use_group_norm", "use_separate_rgb_encoder_per_camera"):
                del config[name]
    assert error_sigma(load(make_bundle(old)).model, "0.4.4", "diffusion") < EXACT_SIGMA
    assert (recipe_of(new).spec.solver.rows, recipe_of(new).spec.action.rows) == (64, 32)


def test_c4_the_old_name_of_the_relative_step_is_what_0_5_1_saved():
    steps = RECORDS["0.5.1", "pi05_relative"]["files"]["policy_preprocessor.json"]["steps"]
    assert [step["config"]["enabled"] for step in steps if step["registry_name"] == "delta_actions_processor"] == [True]


@pytest.mark.parametrize(
    ("fields", "phrase"),
    [
        ({"type": "pi0", "proj_width": 1024, "resize_imgs_with_padding": [224, 224]}, "π0 of LeRobot 0.3"),
        ({"input_shapes": {"observation.state": [6]}}, "input_shapes"),
    ],
)
def test_c9_a_format_that_is_too_old_is_called_that(tmp_path, fields, phrase):
    (tmp_path / "config.json").write_text(json.dumps(fields))
    message = refusal(tmp_path)
    assert ("too old" in message, phrase in message, "upgrade taktd" in message.lower()) == (True, True, False)


@pytest.mark.parametrize("field", ["use_visual_memory", "use_proprioceptive_memory", "new_in_the_next_release"])
def test_a_newer_field_that_is_switched_on_is_refused(tmp_path, field):
    with edited_json((checkpoint := copy_release("0.7.1", "pi05", tmp_path / "checkpoint")) / "config.json") as config:
        config[field] = True
    assert field in refusal(checkpoint)


def test_a_checkpoints_own_tokenizer_comes_first_and_backbone_stands_in_for_a_lost_one(tmp_path):
    checkpoint = copy_release("0.7.1", "pi05", tmp_path / "checkpoint")
    own = recipe_of(checkpoint, backbone=str(DATA / "lerobot/backbone")).documents["tokenizer.json"]
    (checkpoint / "tokenizer/tokenizer.json").unlink()
    assert "has no tokenizer/tokenizer.json" in refusal(checkpoint)
    lent = recipe_of(checkpoint, backbone=str(DATA / "families/tokenizer")).documents["tokenizer.json"]
    assert own["model"] == lent["model"]
    assert pinned_repository("owner/name@v2").name == "owner/name"


def test_normalised_frames_of_which_lerobot_clips_only_some_are_refused(tmp_path):
    checkpoint = copy_release("0.5.1", "pi0_normalized_frames", tmp_path / "checkpoint")
    with edited_json(checkpoint / "config.json") as config:
        config["input_features"]["observation.images.top"]["shape"] = [3, 28, 28]
    assert "LeRobot clips the others" in refusal(checkpoint)


def test_any_choice_of_fields_leaves_a_run_of_releases(tmp_path):
    rng = random.Random(0)
    for _ in range(200):
        config = rng.choice(list(RECORDS.values()))["files"]["config.json"]
        kept = {key: value for key, value in config.items() if key == "type" or rng.random() < 0.7}
        training = {key: 1 for key in ("batch_size", "num_workers", "save_freq", "tolerance_s") if rng.random() < 0.8}
        (tmp_path / "config.json").write_text(json.dumps(kept))
        (tmp_path / "train_config.json").write_text(
            rng.choice(["{", "[]", json.dumps(training | {"policy": rng.choice([None, 3, config])})])
        )
        found = read_release(Repository(str(tmp_path)), Hints()).candidates
        assert found == RELEASES[RELEASES.index(found[0]) :][: len(found)]
