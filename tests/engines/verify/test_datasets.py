"""LeRobot's datasets as cases. LeRobot wrote and read those in tests/data/datasets (make_test_datasets.py)."""

import hashlib
import json
import shutil
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from support import DATA, STATE, TOP, WRIST, assert_refused, edited_json, make_bundle, taktd
from support.family import JOINTS, copy_family
from support.model import colour_segmenter, converted
from taktd.engines.backends.cpu import CpuBackend
from taktd.engines.convert.options import ConvertOptions
from taktd.engines.convert.pipeline import convert
from taktd.engines.errors import CaseError, CheckpointError
from taktd.engines.kinds.registry import kind_of, open_bundle
from taktd.engines.verify.cases import case_sources, read_case, stored_cases
from taktd.engines.verify.dataset.info import DatasetInfo
from taktd.engines.verify.dataset.samples import DatasetSample, DatasetView, episodes_for
from taktd.engines.verify.loaded import load_bundle
from taktd.engines.verify.run import verify_bundle

V2, V3 = DATA / "datasets/v2", DATA / "datasets/v3"
VIDEO = f"videos/{TOP}/chunk-000/file-001.mp4"
EACH_VERSION = pytest.mark.parametrize("dataset", [V2, V3], ids=["v2.1", "v3.0"])


def lerobots_rows(dataset):
    return {
        (row["episode_index"], row["frame_index"]): row for row in json.loads((dataset / "lerobot.json").read_text())
    }


def hashed(frame):
    return hashlib.sha256(frame.tobytes()).hexdigest()[:12]


def every_case(kind, dataset):
    view = DatasetView(kind, str(dataset))
    places = ((episode, row) for episode in view.dataset.episodes for row in range(episode.length))
    return {(episode.index, row): read_case(kind, DatasetSample(view, episode, row)) for episode, row in places}


@pytest.fixture(scope="module")
def smolvla(fp32_bundle):
    return kind_of(open_bundle(fp32_bundle))


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(V3, tmp_path / "données")


@EACH_VERSION
def test_every_frame_state_and_task_equals_lerobots(smolvla, dataset):
    cases, expected = every_case(smolvla, dataset), lerobots_rows(dataset)
    assert cases.keys() == expected.keys()
    for place, case in cases.items():
        found = {name: hashed(case.inputs[name]) for name in (TOP, WRIST)}
        found |= {STATE: case.inputs[STATE].tolist(), "task": case.inputs["task"]}
        assert found == {name: expected[place][name] for name in found}
        assert not case.answers


@EACH_VERSION
def test_a_history_is_of_the_ticks_before_and_never_of_another_episode(family_bundle, dataset):
    expected = lerobots_rows(dataset)
    for (episode, row), case in every_case(kind_of(open_bundle(family_bundle("diffusion_ddim"))), dataset).items():
        ticks = [expected[episode, max(row - 1, 0)], expected[episode, row]]
        assert case.inputs[STATE].tolist() == [tick[STATE] for tick in ticks]
        for camera in (TOP, WRIST):
            assert list(map(hashed, case.inputs[camera])) == [tick[camera] for tick in ticks]


def test_rows_in_one_large_group_without_statistics_and_an_older_table_of_tasks_read_the_same(smolvla, copy):
    path = copy / "data/chunk-000/file-000.parquet"
    pq.write_table(pq.read_table(path), path, write_statistics=False)
    tasks = pq.read_table(path := copy / "meta/tasks.parquet").to_pydict()
    pq.write_table(pa.table({"task_index": tasks["task_index"], "__index_level_0__": tasks["task"]}), path)
    digests = [[case.digest for case in every_case(smolvla, dataset).values()] for dataset in (copy, V3)]
    assert digests[0] == digests[1]


@given(st.lists(st.integers(0, 40), min_size=2, max_size=120))
def test_the_episodes_that_judge_never_calibrate_and_both_cover_the_tasks(tasks):
    episodes = [SimpleNamespace(index=index, task=str(task)) for index, task in enumerate(tasks)]
    calibrating, judging = (episodes_for(purpose, episodes) for purpose in ("calibration", "judging"))
    assert calibrating and judging
    assert {each.index for each in calibrating}.isdisjoint(each.index for each in judging)
    repeated = {str(task) for task in tasks if tasks.count(task) > 1}
    assert len(repeated & {each.task for each in calibrating}) >= min(len(repeated), 31)
    assert len(repeated & {each.task for each in judging}) >= min(len(repeated), 15)


def test_samples_are_spread_and_one_episode_alone_is_split_in_time(smolvla, copy):
    calibrating, judging = (case_sources(smolvla, V3, purpose=purpose) for purpose in ("calibration", "judging"))
    assert ({each.episode.index for each in calibrating}, {each.episode.index for each in judging}) == (
        {0, 1, 2, 3, 4},
        {5, 6},
    )
    assert len(judging) == 11 + 12 and len({(each.episode.index, each.row // 3) for each in judging[:3]}) == 3
    pq.write_table(pq.read_table(path := copy / "meta/episodes/chunk-000/file-000.parquet").slice(4, 1), path)
    with edited_json(copy / "meta/info.json") as info:
        info["total_episodes"] = 1
    rows = [
        {each.row for each in case_sources(smolvla, copy, purpose=purpose)} for purpose in ("calibration", "judging")
    ]
    assert rows == [set(range(8)), {8, 9}]


def test_only_the_files_that_are_needed_are_read(smolvla, copy):
    (copy / f"videos/{TOP}/chunk-000/file-000.mp4").unlink()
    (copy / "meta/stats.json").unlink()
    assert all(read_case(smolvla, sample).inputs for sample in case_sources(smolvla, copy))


def test_an_id_is_found_in_lerobots_own_folder_and_in_hugging_faces_cache(fp32_bundle, tmp_path, monkeypatch):
    shutil.copytree(V3, tmp_path / "lerobot/me/local")
    shutil.copytree(V3, (cached := tmp_path / "hub/datasets--me--cached") / "snapshots" / (commit := "a" * 40))
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)
    for name, value in {"HF_HOME": tmp_path, "HF_HUB_CACHE": tmp_path / "hub", "HF_HUB_OFFLINE": 1}.items():
        monkeypatch.setenv(name, str(value))
    local, hub = (
        json.loads(taktd("verify", fp32_bundle, "--cases", name, "--json").stdout) for name in ("me/local", "me/cached")
    )
    assert local["recorded_actions"] == hub["recorded_actions"] and hub["recorded_actions"]["episodes"] == [5, 6]
    assert_refused(taktd("verify", fp32_bundle, "--cases", "me/absent"), "me/absent is not a folder here")


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def edit_info(change):
    def damage(folder):
        with edited_json(folder / "meta/info.json") as info:
            change(info)

    return damage


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / VIDEO).unlink(), f"lacks {VIDEO}. Copy or download"),
        (lambda folder: truncate(folder / VIDEO), "file-001.mp4 is damaged or cut short.*Copy or download"),
        (lambda folder: shutil.copy(V2 / f"videos/chunk-000/{TOP}/episode_000000.mp4", folder / VIDEO), "no frame at"),
        (lambda folder: truncate(folder / "data/chunk-000/file-000.parquet"), "file-000.parquet is damaged or cut"),
        (lambda folder: truncate(folder / "meta/episodes/chunk-000/file-000.parquet"), "episodes.*is damaged"),
        (lambda folder: (folder / "meta/tasks.parquet").write_text("version https://git-lfs"), "tasks.parquet is dam"),
        (edit_info(lambda info: info.update(codebase_version="v1.6")), "format v1.6, and taktd reads v2 and v3"),
        (edit_info(lambda info: info.update(total_episodes=0)), "has no episodes"),
        (edit_info(lambda info: info.update(total_episodes=9)), "lacks meta/episodes/chunk-000/file-001"),
        (edit_info(lambda info: info.update(data_path="../{file_index}")), "no path inside the dataset"),
        (edit_info(lambda info: info.update(video_path="{video_key.__class__}")), "no path inside the dataset"),
        (edit_info(lambda info: info["features"].pop(WRIST)), f"has no '{WRIST}', only.*--rename"),
        (edit_info(lambda info: info["features"][STATE].update(shape=[14])), "14 values in.*the model has 6"),
    ],
)
def test_a_dataset_that_cannot_be_used_is_named_with_the_fix(smolvla, copy, damage, message):
    damage(copy)
    with pytest.raises(CaseError, match=message):
        every_case(smolvla, copy)


def test_joints_go_by_name_and_another_robots_are_refused(tmp_path, copy):
    kind = kind_of(make_bundle(copy_family("act", tmp_path / "act"), dataset=str(V3), training_data=False))
    edit_info(lambda info: [info["features"][name].update(names=JOINTS[::-1]) for name in (STATE, "action")])(copy)
    view, row = DatasetView(kind, str(copy)), lerobots_rows(V3)[0, 0]
    assert view.observation(view.dataset.episodes[0], 0)[STATE].tolist() == row[STATE][::-1]
    assert view.actions(view.dataset.episodes[0])[0].tolist() == row["action"][::-1]
    edit_info(lambda info: info["features"][STATE].update(names=list("abcdef")))(copy)
    with pytest.raises(CaseError, match=r"has the joints 'a'.*not 'pan'"):
        DatasetView(kind, str(copy))


@pytest.mark.parametrize("names", [[JOINTS], [JOINTS[:4], JOINTS[4:]], {"motors": JOINTS}])
def test_c10_joint_names_may_be_nested(names):
    info = DatasetInfo(fps=30, features={"action": {"dtype": "float32", "shape": [6], "names": names}})
    assert info.joint_names("action") == JOINTS


def test_the_training_dataset_is_used_by_default_and_that_is_said(tmp_path, copy):
    source = copy_family("act", tmp_path / "act")
    (source / "train_config.json").write_text(json.dumps({"dataset": {"repo_id": "me/tiny", "root": str(copy)}}))
    bundle = make_bundle(source, precision="int8", tolerance={"action_max_sigma": 1, "action_rms_sigma": 1})
    assert "Used the training dataset. --no-training-data leaves it out." in bundle.manifest.notes
    episode_of = {case.digest: episode for (episode, _), case in every_case(kind_of(bundle), copy).items()}
    assert {episode_of[digest] for digest in bundle.manifest.variants[0].calibration.case_digests} == {0, 1, 2, 3, 4}
    assert {episode_of[case.digest] for case in stored_cases(kind_of(bundle), bundle)} == {5, 6}

    assert not any("training dataset" in note for note in make_bundle(source, training_data=False).manifest.notes)
    shutil.rmtree(copy / "videos")
    assert any("was not used: " in note and "lacks videos/" in note for note in make_bundle(source).manifest.notes)


@pytest.mark.parametrize("as_files", [False, True])
def test_c11_real_calibration_is_not_judged_on_a_bundles_made_up_cases(checkpoint, tmp_path, as_files):
    whole = make_bundle(checkpoint)
    real, calibration = every_case(kind_of(whole), V3), V3
    if as_files:
        (calibration := tmp_path / "cases").mkdir()
        for index, case in enumerate(list(real.values())[::8]):
            np.savez(calibration / f"{index}.npz", **case.inputs)
    bundle, report = convert(whole.folder, tmp_path / "small", ConvertOptions("int8", calibration, times_kernels=False))
    assert {case.digest for case in stored_cases(kind_of(bundle), bundle)} <= {case.digest for case in real.values()}
    assert not any(case.used_for_calibration for case in report.cases)


def test_the_distance_from_the_recorded_actions_is_arithmetic(family_bundle):
    bundle, rows = open_bundle(family_bundle("act")), lerobots_rows(V3)
    policy, errors = load_bundle(bundle, CpuBackend()).model, []
    for (episode, row), case in every_case(kind_of(bundle), V3).items():
        for step, action in enumerate(policy.predict(case.inputs).actions if episode >= 5 else ()):
            if later := rows.get((episode, row + step)):
                errors.append(action - np.array(later["action"]))
    result = verify_bundle(bundle.folder, CpuBackend(), V3)
    (found,) = result.demonstrations.errors().values()
    assert [joint.rms_error for joint in found.joints] == pytest.approx(
        np.sqrt(np.mean(np.square(errors), 0)), rel=1e-5
    )
    assert result.answers_from == ["lerobot"] and "limits were checked on the bundle's own cases" in result.notes[0]


def test_verify_shows_float_and_quantized_side_by_side_and_draws_them(fp32_bundle, int8_bundle, tmp_path):
    arguments = ["verify", int8_bundle, "--cases", V3, "--reference", fp32_bundle]
    text = taktd(*arguments, "--plot", tmp_path / "joints.png").stdout
    assert "float32, the reference" in text and "int8, this bundle" in text and "actions of 2 episodes" in text
    colours = {colour for _, colour in Image.open(tmp_path / "joints.png").convert("RGB").getcolors(2**24)}
    assert {(31, 119, 180), (255, 127, 14)} <= colours  # Matplotlib's first two.
    found = json.loads(taktd(*arguments, "--json").stdout)
    exact, quantized = (found["recorded_actions"][name]["action_rms_sigma"] for name in ("float32", "this"))
    assert 0 < abs(quantized - exact) < 2 * found["action_rms_sigma"] and len(found["cases"]) == 23
    assert_refused(taktd("verify", int8_bundle, "--plot", tmp_path / "x.png"), "needs --cases DATASET")


def test_a_segmenter_takes_a_datasets_first_camera(tmp_path):
    bundle = open_bundle(converted(colour_segmenter(tmp_path), tmp_path / "bundle", cases=V2))
    frames = {hashed(case.inputs["frame"]) for case in stored_cases(kind_of(bundle), bundle)}
    assert len(frames) == 3 and frames <= {row[TOP] for row in lerobots_rows(V2).values()}


def test_without_the_extra_the_error_says_how_to_install_it(fp32_bundle, tmp_path, monkeypatch):
    (tmp_path / "av.py").write_text("raise ImportError('no av')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    assert_refused(taktd("verify", fp32_bundle, "--cases", V3), "pip install 'taktd[dataset]'")


def trained_on(tmp_path, **dataset):
    source = copy_family("act", tmp_path / "act")
    (source / "train_config.json").write_text(json.dumps({"dataset": {"repo_id": "me/tiny", **dataset}}))
    return source


def test_a_dataset_that_lerobot_downloaded_is_found_and_only_trainings_episodes_are_used(tmp_path, monkeypatch):
    shutil.copytree(V3, (cached := tmp_path / "hub/datasets--me--tiny") / "snapshots" / (commit := "b" * 40))
    (cached / "refs").mkdir()
    (cached / "refs/v3.0").write_text(commit)
    monkeypatch.setenv("HF_LEROBOT_HOME", str(tmp_path))
    bundle = make_bundle(trained_on(tmp_path, episodes=[0, 2]))
    episode_of = {case.digest: episode for (episode, _), case in every_case(kind_of(bundle), "me/tiny").items()}
    assert {episode_of[case.digest] for case in stored_cases(kind_of(bundle), bundle)} == {2}
    assert bundle.manifest.spec.action.names == JOINTS


def test_the_training_dataset_is_left_out_where_it_would_not_fit_the_users_names_or_files(tmp_path):
    source, wide = trained_on(tmp_path, root=str(V3)), {"action_max_sigma": 1, "action_rms_sigma": 1}
    swapped = make_bundle(source, rename={"top": "wrist", "wrist": "top"})
    assert any("was not used: --rename" in note for note in swapped.manifest.notes)
    own = make_bundle(source, training_data=False).folder / "cases"
    small = make_bundle(source, precision="int8", cases=own, tolerance=wide).manifest
    assert small.variants[0].calibration.data == "synthetic"
    assert {case.answers_from for case in small.cases} == {"float32_graph"}
    with pytest.raises(CheckpointError, match=r"not accurate enough.*--no-training-data"):
        make_bundle(source, precision="int8", tolerance={"action_max_sigma": 1e-9})


def test_recorded_actions_of_another_rate_or_with_a_nan_are_refused(family_bundle, copy):
    table = pq.read_table(path := copy / "data/chunk-000/file-000.parquet")
    actions = table["action"].to_pylist()
    actions[-2][0] = float("nan")
    column = pa.array(actions, table["action"].type)
    pq.write_table(table.set_column(table.schema.get_field_index("action"), "action", column), path)
    with pytest.raises(CaseError, match="episode 6, frame 10: the action is NaN"):
        verify_bundle(family_bundle("act"), CpuBackend(), copy)
    edit_info(lambda info: info.update(fps=10))(copy)
    with pytest.raises(CaseError, match="recorded at 10 Hz, and the policy runs at 30"):
        verify_bundle(family_bundle("act"), CpuBackend(), copy)
