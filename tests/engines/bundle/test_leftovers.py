"""What a killed writer leaves is removed by the next, and what a running one has is not."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest

from taktd.engines.bundle.scratch import remove_abandoned, scratch_folder
from taktd.engines.bundle.store import staged_bundle
from taktd.engines.errors import BundleError
from taktd.engines.kinds.registry import open_bundle

WRITER = """
import sys
from pathlib import Path
from taktd.engines.bundle.scratch import scratch_folder
from taktd.engines.bundle.store import staged_bundle
with staged_bundle(Path(sys.argv[1]), replace=True) if sys.argv[1:] else scratch_folder() as folder:
    (folder / "weights").write_text("theirs")
    print(flush=True)
    sys.stdin.read()
"""


@contextmanager
def writer(*destination):
    """Another process, in the middle of its work until the block ends."""
    command = [sys.executable, "-c", WRITER, *destination]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        yield process


def write(destination):
    with staged_bundle(destination, replace=False) as folder:
        (folder / "weights").write_text("ours")


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("name", ["arm[1]", "other"])
def test_a_killed_conversion_is_tidied_by_the_next(tmp_path, name):
    with writer(tmp_path / "arm[1]") as process:
        process.kill()
    assert len(names(tmp_path)) == 1
    write(tmp_path / name)
    assert (names(tmp_path), names(tmp_path / name)) == ([name], ["weights"])


def test_a_running_conversion_keeps_its_folder(tmp_path):
    with writer(tmp_path / "arm") as process:
        write(tmp_path / "other")
        with pytest.raises(KeyError), staged_bundle(tmp_path / "arm", replace=False):
            raise KeyError
    assert (process.returncode, names(tmp_path)) == (0, ["arm", "other"])
    assert (tmp_path / "arm/weights").read_text() == "theirs"


def test_a_folder_without_a_lock_goes_only_if_it_has_this_bundles_name(tmp_path):
    for name in (".arm.partial-k3_x9a0b/bundle", ".notes.partial-download", "kept"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / ".arm.partial-link").symlink_to("kept")
    write(tmp_path / "arm")
    assert names(tmp_path) == [".arm.partial-link", ".notes.partial-download", "arm", "kept"]
    assert names(tmp_path / "kept") == []


@pytest.mark.parametrize("was_swapped", [False, True])
def test_a_kill_in_the_middle_of_a_replacement_leaves_one_whole_bundle(bundle, tmp_path, was_swapped):
    (tmp_path / ".bundle.partial-abcdefgh").mkdir()
    (shutil.copytree if was_swapped else shutil.move)(bundle, tmp_path / ".bundle.partial-abcdefgh-previous")
    with pytest.raises(BundleError, match="already holds a bundle"):
        write(bundle)
    assert names(tmp_path) == ["bundle"]
    open_bundle(bundle).check_files()


def test_temporary_folders_go_the_same_way(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with writer():
        running = names(tmp_path)
        with writer() as process:
            process.kill()
        with scratch_folder(tmp_path) as own:
            assert names(tmp_path) == sorted([*running, own.name])
    assert names(tmp_path) == []


def test_a_command_that_tidies_just_as_another_ends_does_not_fail_it(tmp_path, monkeypatch):
    rmdir, rmtree = os.rmdir, shutil.rmtree

    def rmdir_after_the_other_has_locked(*arguments, **options):
        remove_abandoned(tmp_path, "own-")
        rmdir(*arguments, **options)

    def rmtree_that_holds_the_other_back(*arguments, **options):
        patch.setattr(shutil, "rmtree", lambda folder: None)
        rmtree(*arguments, **options)

    with monkeypatch.context() as patch, scratch_folder(tmp_path, "own-") as own:
        patch.setattr(os, "rmdir", rmdir_after_the_other_has_locked)
        patch.setattr(shutil, "rmtree", rmtree_that_holds_the_other_back)
    assert names(own) == [".taktd-lock"]
    remove_abandoned(tmp_path, "own-")
    assert names(tmp_path) == []
