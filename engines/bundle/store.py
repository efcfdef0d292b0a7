"""Bundles on disk: opened with every file checked, written whole or not at all."""

import glob
import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from taktd.engines.bundle.checksum import record_file as record_file
from taktd.engines.bundle.manifest import FORMAT_VERSION, FileRecord, Manifest, Variant
from taktd.engines.bundle.scratch import remove_abandoned, scratch_folder
from taktd.engines.documents import parse, read_json
from taktd.engines.errors import BundleError, listing
from taktd.engines.kinds.policy.spec import PolicySpec

MANIFEST_NAME = "manifest.json"
_SET_ASIDE = "-previous"
_REPAIR = "Copy the bundle again, or run `taktd convert` again."
_HOW_TO_GET = {
    "cpu": "Serve it with one of those, or convert the model with --precision fp32 or int8.",
    "cuda": "Convert the model with --precision fp16 or fp32, and without --for cpu.",
    "tensorrt": "Convert the model again, without --for cpu.",
}


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest

    @property
    def fingerprint(self) -> str:
        """Changes when any file or any field of the manifest does."""
        return hashlib.sha256(self.manifest.model_dump_json(exclude_unset=True).encode()).hexdigest()[:16]

    @property
    def policy(self) -> PolicySpec:
        if self.manifest.policy is None:
            raise BundleError(f"{self.folder} is a {self.manifest.kind} model, and this needs a policy")
        return self.manifest.policy

    @property
    def size_bytes(self) -> int:
        return sum(record.size_bytes for record in self.manifest.files.values())

    @property
    def case_files(self) -> list[Path]:
        return [self.folder / case.file for case in self.manifest.cases]

    def has_variant_for(self, backend: str) -> bool:
        return any(_runs_on(variant, backend) for variant in self.manifest.variants)

    def variant_for(self, backend: str) -> Variant:
        for variant in self.manifest.variants:
            if _runs_on(variant, backend):
                return variant
        if backend == "tensorrt-rtx" and self.has_variant_for("tensorrt"):
            raise BundleError(
                f"{self.folder} holds a plan that TensorRT built, which TensorRT-RTX cannot load. "
                "Use --backend tensorrt, or convert the model's ONNX file instead."
            )
        offered = listing(name for variant in self.manifest.variants for name in variant.backends)
        fix = _HOW_TO_GET.get(backend, _HOW_TO_GET["tensorrt"])
        raise BundleError(f"{self.folder} has no variant for the {backend} backend, only for {offered}. {fix}")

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


def _runs_on(variant: Variant, backend: str) -> bool:
    """TensorRT-RTX takes TensorRT's graphs, so no manifest lists it."""
    if backend == "tensorrt-rtx":
        return "tensorrt" in variant.backends and not any(stage.is_plan for stage in variant.stages)
    return backend in variant.backends


def open_bundle(folder: Path) -> Bundle:
    """Read a bundle's manifest. `check_files` is a separate step because it reads every byte."""
    path = folder / MANIFEST_NAME
    if not folder.is_dir():
        raise BundleError(f"{folder} is not a folder. Make a bundle with `taktd convert CHECKPOINT {folder}`.")
    if not path.exists() and (folder / "config.json").exists():
        raise BundleError(f"{folder} is a checkpoint, not a bundle. Run `taktd convert {folder} BUNDLE` first.")
    document = read_json(path, BundleError)
    version = document.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise BundleError(f"{path} has format version {version}; this taktd reads {FORMAT_VERSION}. Upgrade taktd.")
    return Bundle(folder, parse(Manifest, document, path, BundleError))


def record_files(folder: Path) -> dict[str, FileRecord]:
    paths = (path for path in sorted(folder.rglob("*")) if path.is_file() and path != folder / MANIFEST_NAME)
    return {path.relative_to(folder).as_posix(): record_file(path) for path in paths}


def write_manifest(folder: Path, manifest: Manifest) -> None:
    (folder / MANIFEST_NAME).write_text(manifest.model_dump_json(indent=2, exclude_unset=True) + "\n", encoding="utf-8")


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
        listed = {MANIFEST_NAME, *open_bundle(destination).manifest.files}
    except BundleError as cause:
        raise BundleError(
            f"{cause}. So --force cannot tell which files are the bundle's: delete the folder."
        ) from cause
    present = (path.relative_to(destination).as_posix() for path in destination.rglob("*") if path.is_file())
    if foreign := sorted(set(present) - listed):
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
