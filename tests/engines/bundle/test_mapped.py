"""A served bundle's files: only a change of content counts, and every such change does."""

import os
import shutil

import pytest

from taktd.engines.bundle.mapped import MappedFiles
from taktd.engines.errors import InferenceError
from taktd.engines.kinds.registry import open_bundle

WEIGHTS = "fp32/step.weights"


def flip_a_bit(path):
    with path.open("r+b") as file:
        first = file.read(1)[0]
        file.seek(0)
        file.write(bytes([first ^ 1]))


def flip_and_keep_the_times(path):
    before = path.stat()
    flip_a_bit(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def flip_through_a_link(path):
    os.link(path, link := path.with_name("link"))
    path.unlink()
    flip_and_keep_the_times(link)


def replace_with_other_bytes(path):
    (new := path.with_name("new")).write_bytes(b"other")
    new.replace(path)


HARMLESS = {
    "touch": lambda path: path.touch(),
    "an older time": lambda path: os.utime(path, (0, 0)),
    "chmod": lambda path: path.chmod(0o400),
    "chown": lambda path: os.chown(path, os.geteuid(), os.getegid()),
    "a hard link": lambda path: os.link(path, path.with_name("link")),
    "the same bytes again": lambda path: path.write_bytes(path.read_bytes()),
    "a rename": lambda path: path.rename(path.with_name("old")),
    "a rename over it": replace_with_other_bytes,
    "deleting the folder": lambda path: shutil.rmtree(path.parent),
}
HARMFUL = {
    "one bit": flip_a_bit,
    "truncation": lambda path: path.write_bytes(b""),
    "with its times put back": flip_and_keep_the_times,
    "under another name": lambda path: flip_a_bit(path.rename(path.with_name("old"))),
    "through a hard link": flip_through_a_link,
    "and then deleted": lambda path: (flip_a_bit(path), path.unlink()),
}


@pytest.fixture
def watched(bundle):
    opened = open_bundle(bundle)
    files = MappedFiles(opened)
    opened.check_files()
    return files


@pytest.mark.parametrize("name", [WEIGHTS, "tokenizer.json", "cases/0.npz"])
@pytest.mark.parametrize("change", HARMLESS)
def test_a_harmless_change_passes_and_is_looked_into_once(bundle, watched, change, name):
    HARMLESS[change](bundle / name)
    assert watched.check_unchanged() == watched.check_unchanged()


@pytest.mark.parametrize("change", HARMFUL)
def test_a_change_of_the_weights_is_refused_for_good(bundle, watched, change):
    (bundle / WEIGHTS).touch()
    watched.check_unchanged()
    HARMFUL[change](bundle / WEIGHTS)
    for _ in range(2):
        with pytest.raises(InferenceError, match=r"step\.weights was written over.*Reload"):
            watched.check_unchanged()


def test_a_change_that_was_undone_raises_the_revision_but_a_new_mode_does_not(bundle, watched):
    (bundle / WEIGHTS).chmod(0o600)
    assert watched.check_unchanged() == 0
    flip_a_bit(bundle / WEIGHTS)
    flip_a_bit(bundle / WEIGHTS)
    assert watched.check_unchanged() == 1
