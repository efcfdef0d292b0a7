"""Bundles on disk: opened with every file checked, written whole or not at all."""

import glob
import hashlib
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, TypeVar

from pydantic import BaseModel

from taktd.engines.bundle.manifest import FORMAT_VERSION, FileRecord, Manifest, manifest_type
from taktd.engines.bundle.schema import Spec
from taktd.engines.bundle.scratch import remove_abandoned, scratch_folder
from taktd.engines.documents import parse, read_json
from taktd.engines.errors import BundleError, listing

MANIFEST_NAME = "manifest.json"
_SET_ASIDE = "-previous"
_REPAIR = "Copy the bundle again, or run `taktd convert` again."

SpecT = TypeVar("SpecT", bound=Spec)


@dataclass(frozen=True)
class Bundle:
    """A folder of graphs, weights and cases, with the manifest that describes them."""

    folder: Path
    manifest: Manifest

    @property
    def fingerprint(self) -> str:
        """Changes when any file or any field of the manifest does."""
        return hashlib.sha256(self.manifest.as_json().encode()).hexdigest()[:16]

    @property
    def size_bytes(self) -> int:
        return sum(record.size_bytes for record in self.manifest.files.values())

    @property
    def case_files(self) -> list[Path]:
        return [self.folder / case.file for case in self.manifest.cases]

    def spec_of(self, spec_type: type[SpecT]) -> SpecT:
        """Its spec, for a caller that works with one kind of model only."""
        if not isinstance(spec := self.manifest.spec, spec_type):
            raise BundleError(f"{self.folder} is a {self.manifest.kind} model, and this needs a {spec_type.kind}")
        return spec

    def copy_without_cases(self, folder: Path) -> None:
        self.check_files()
        for name in self.manifest.files.keys() - {case.file for case in self.manifest.cases}:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self.folder / name, folder / name)

    def check_files(self) -> None:
        """Refuse a bundle in which any file differs from what was written."""
        for name, expected in self.manifest.files.items():
            path = self.folder / name
            try:
                found = record_file(path)
            except OSError as cause:
                raise BundleError(f"cannot read {path}: {cause.strerror}. {_REPAIR}") from cause
            if found.size_bytes != expected.size_bytes:
                raise BundleError(f"{path} is damaged: {found.size_bytes} bytes, not {expected.size_bytes}. {_REPAIR}")
            if found.sha256 != expected.sha256:
                raise BundleError(f"{path} is damaged: its SHA-256 differs from the manifest's. {_REPAIR}")


class _FileList(BaseModel):
    files: dict[str, FileRecord]


def read_bundle(folder: Path, spec_types: Mapping[str, type[Spec]]) -> Bundle:
    """Read the manifest of a bundle of one of those kinds. `check_files` is separate, since it reads every byte."""
    path, document = folder / MANIFEST_NAME, _read_manifest(folder)
    if not isinstance(kind := document.get("kind"), str) or kind not in spec_types:
        raise BundleError(f"{path}: kind: expected one of {listing(spec_types)}, got {kind!r:.80}. Upgrade taktd.")
    if kind not in document:
        raise BundleError(f"{path}: a bundle of the kind {kind} needs the section {kind!r}")
    return Bundle(folder, parse(manifest_type(spec_types[kind]), document, path, BundleError))


def _read_manifest(folder: Path) -> dict[str, object]:
    path = folder / MANIFEST_NAME
    if not folder.is_dir():
        raise BundleError(f"{folder} is not a folder. Make a bundle with `taktd convert CHECKPOINT {folder}`.")
    if not path.exists() and (folder / "config.json").exists():
        raise BundleError(f"{folder} is a checkpoint, not a bundle. Run `taktd convert {folder} BUNDLE` first.")
    document = read_json(path, BundleError)
    version = document.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise BundleError(f"{path} has format version {version}; this taktd reads {FORMAT_VERSION}. Upgrade taktd.")
    return document


def record_file(path: Path) -> FileRecord:
    with path.open("rb") as file:
        return record_contents(file)


def record_contents(file: BinaryIO) -> FileRecord:
    digest = hashlib.sha256()
    file.seek(0)
    while block := file.read(2**20):
        digest.update(block)
    return FileRecord(size_bytes=file.tell(), sha256=digest.hexdigest())


def record_files(folder: Path) -> dict[str, FileRecord]:
    paths = (path for path in sorted(folder.rglob("*")) if path.is_file() and path != folder / MANIFEST_NAME)
    return {path.relative_to(folder).as_posix(): record_file(path) for path in paths}


def write_manifest(folder: Path, manifest: Manifest) -> None:
    (folder / MANIFEST_NAME).write_text(manifest.as_json(indent=2) + "\n", encoding="utf-8")


@contextmanager
def staged_bundle(destination: Path, *, replace: bool) -> Iterator[Path]:
    """Yield an empty folder that becomes `destination` if the block succeeds, and vanishes if it fails."""
    target = destination.resolve()
    prefix = f".{target.name}.partial-"
    _tidy_after_killed_writers(target, prefix)
    _check_destination(destination, replace)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with scratch_folder(target.parent, prefix) as scratch:
            folder = scratch / "bundle"
            folder.mkdir()
            yield folder
            _flush(folder)
            _check_destination(destination, replace)
            _move_into_place(folder, target)
    except OSError as cause:
        raise BundleError(f"cannot write {destination}: {cause.strerror or cause}") from cause


def _tidy_after_killed_writers(target: Path, prefix: str) -> None:
    """One that was killed between its two renames has left the old bundle aside, which may be the only one."""
    remove_abandoned(target.parent, prefix)
    with suppress(OSError):
        for previous in target.parent.glob(f"{glob.escape(prefix)}*{_SET_ASIDE}"):
            if not previous.with_name(previous.name.removesuffix(_SET_ASIDE)).exists():
                shutil.rmtree(previous) if target.exists() else previous.rename(target)


def _check_destination(destination: Path, replace: bool) -> None:
    if not destination.exists() or (destination.is_dir() and not any(destination.iterdir())):
        return
    if not (destination / MANIFEST_NAME).is_file():
        raise BundleError(f"{destination} exists and is not a bundle, so it is left alone. Choose another name.")
    if not replace:
        raise BundleError(f"{destination} already holds a bundle. Choose another name, or replace it with --force.")
    # Anything that the manifest does not list is the user's, and replacing the folder would delete it.
    try:
        listed = parse(_FileList, _read_manifest(destination), destination / MANIFEST_NAME, BundleError).files
    except BundleError as cause:
        raise BundleError(
            f"{cause}. So --force cannot tell which files are the bundle's: delete the folder."
        ) from cause
    present = (path.relative_to(destination).as_posix() for path in destination.rglob("*") if path.is_file())
    if foreign := sorted(set(present) - {MANIFEST_NAME, *listed}):
        raise BundleError(f"{destination} also holds {listing(foreign)}. Move those out, or choose another name.")


def _move_into_place(folder: Path, target: Path) -> None:
    if not target.exists():
        folder.rename(target)
        return
    previous = target.rename(folder.parent.with_name(folder.parent.name + _SET_ASIDE))
    try:
        folder.rename(target)
    except BaseException:
        previous.rename(target)
        raise
    previous.rename(folder)  # It goes with the scratch folder, so that what is set aside is always whole.


def _flush(folder: Path) -> None:
    """Robots lose power: the contents must be on disk before the rename is."""
    for path in [*folder.rglob("*"), folder]:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
