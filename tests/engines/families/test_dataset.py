"""Joint names, control rate and action space come from the dataset or from flags, and are never guessed."""

import json

import pytest

from support import STATE, TOP, WRIST, copy_checkpoint, make_bundle
from taktd.engines.errors import CheckpointError
from taktd.engines.verify.dataset.info import DatasetInfo, action_space_of

JOINTS = [f"{name}.pos" for name in ("pan", "lift", "elbow", "flex", "roll", "gripper")]


def write_dataset(folder, action=JOINTS, state=JOINTS):
    vectors = {"action": action, STATE: state}
    features = {key: {"dtype": "float32", "shape": [len(names)], "names": names} for key, names in vectors.items()}
    features[TOP] = {"dtype": "video", "shape": [720, 1280, 3], "names": ["height", "width", "channels"]}
    features[WRIST] = {"dtype": "image", "shape": [3, 480, 640], "names": ["channels", "height", "width"]}
    (folder / "meta").mkdir(parents=True)
    (folder / "meta/info.json").write_text(json.dumps({"codebase_version": "v3.0", "fps": 30, "features": features}))
    return str(folder)


def facts(bundle):
    action = bundle.manifest.spec.action
    return action.names, action.fps, action.space


def test_what_nobody_gave_is_recorded_as_unknown(checkpoint):
    bundle = make_bundle(checkpoint)
    assert facts(bundle) == (None, None, None)
    assert any("unknown: joint names" in note for note in bundle.manifest.notes)


def test_a_dataset_gives_names_rate_and_space(checkpoint, tmp_path):
    bundle = make_bundle(checkpoint, dataset=write_dataset(tmp_path / "dataset"))
    assert facts(bundle) == (JOINTS, 30, "absolute")
    assert bundle.manifest.spec.state.names == JOINTS


def test_flags_win_over_the_dataset(checkpoint, tmp_path):
    hints = {"joints": list("abcdef"), "fps": 12.5, "action_space": "velocity"}
    bundle = make_bundle(checkpoint, dataset=write_dataset(tmp_path / "dataset"), **hints)
    assert facts(bundle) == (list("abcdef"), 12.5, "velocity")


@pytest.mark.parametrize("where", ["root", "lerobot_home"])
def test_the_training_dataset_is_found_through_train_config(checkpoint, tmp_path, monkeypatch, where):
    folder = write_dataset(tmp_path / "home/lab/cubes")
    if where == "lerobot_home":
        monkeypatch.setenv("HF_LEROBOT_HOME", str(tmp_path / "home"))
    trained_on = {"repo_id": "lab/cubes", "root": folder if where == "root" else None}
    (checkpoint / "train_config.json").write_text(json.dumps({"dataset": trained_on, "steps": 1}))
    assert facts(make_bundle(checkpoint)) == (JOINTS, 30, "absolute")


def test_an_unreachable_dataset_is_a_note_unless_it_was_asked_for(checkpoint):
    (checkpoint / "train_config.json").write_text(json.dumps({"dataset": {"repo_id": "lab/cubes"}}))
    assert any("lab/cubes" in note for note in make_bundle(checkpoint).manifest.notes)
    with pytest.raises(CheckpointError, match="lab/cubes"):
        make_bundle(checkpoint, dataset="lab/cubes")


def test_camera_sizes_come_from_the_dataset_through_the_rename_map(tmp_path):
    checkpoint = copy_checkpoint("fine_tuned", tmp_path / "checkpoint")
    bundle = make_bundle(checkpoint, dataset=write_dataset(tmp_path / "dataset", list("abcdefg"), list("abcdefgh")))
    sizes = [camera.trained_size and camera.trained_size.height for camera in bundle.manifest.spec.cameras]
    assert sizes == [480, 720, None]


def test_another_robots_dataset_is_refused(checkpoint, tmp_path):
    with pytest.raises(CheckpointError, match="has 7 values but the policy's has 6"):
        make_bundle(checkpoint, dataset=write_dataset(tmp_path / "dataset", action=list("abcdefg")))


@pytest.mark.parametrize("joints", [list("abc"), list("aabcde"), [*"abcde", ""], JOINTS[::-1]])
def test_joint_names_that_cannot_be_right_are_refused(checkpoint, tmp_path, joints):
    with pytest.raises(CheckpointError, match="--joints"):
        make_bundle(checkpoint, dataset=write_dataset(tmp_path / "dataset"), joints=joints)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["x", "y"], ["x", "y"]),
        ({"motors": ["x", "y"]}, ["x", "y"]),
        ({"y": 1, "x": 0}, ["x", "y"]),
        (["actions"], None),
        (["x", "x"], None),
        (None, None),
    ],
)
def test_each_way_that_datasets_name_joints(names, expected):
    info = DatasetInfo(fps=10, features={"action": {"dtype": "float32", "shape": [2], "names": names}})
    assert info.joint_names("action") == expected


@pytest.mark.parametrize(
    ("names", "space"),
    [(["a.pos", "b.pos"], "absolute"), (["x.vel"], "velocity"), (["a.pos", "x.vel"], None), (["delta_x"], None)],
)
def test_the_action_space_is_taken_only_from_lerobots_suffixes(names, space):
    assert action_space_of(names) == space


def test_joints_in_another_order_are_refused_even_without_their_suffix(checkpoint, tmp_path):
    joints = ["gripper", "pan", "lift", "elbow", "flex", "roll"]
    with pytest.raises(CheckpointError, match="which training ordered"):
        make_bundle(checkpoint, dataset=write_dataset(tmp_path / "dataset"), joints=joints)
