"""Cases on disk: .npz files, pictures and recordings, and the choice of those to calibrate on and to store."""

import itertools
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from taktd.engines.arrays import Frame, Tensors
from taktd.engines.bundle.manifest import AnswerSource, Calibration, StoredCase
from taktd.engines.bundle.store import Bundle
from taktd.engines.errors import CaseError, InputError
from taktd.engines.kinds.base import Kind
from taktd.engines.kinds.cases import Case
from taktd.engines.kinds.policy.spec import PolicySpec
from taktd.engines.verify.recording.reader import (
    OnMadeUp,
    Recorded,
    made_up_note,
    natural_order,
    read_recording,
    recording_files,
)
from taktd.engines.verify.replay import recorded_case

MAX_CASE_BYTES = 512 * 2**20
STORED_CASES = 3
SYNTHETIC_CALIBRATION_CASES = 8
MAX_CALIBRATION_CASES = 64
_HOLD_OUT_ONE_IN = 4
_CALIBRATION_SEED, _STORED_SEED = 0, 1
_PICTURES = (".jpg", ".jpeg", ".png")

CaseSource = Path | Recorded


def case_sources(kind: Kind[Any], source: Path, on_made_up: OnMadeUp | None = None) -> Sequence[CaseSource]:
    """A folder's cases, a recording's requests, or both."""
    suffixes = (".npz", *_PICTURES) if kind.picture_input else (".npz",)
    if not recording_files(source)[0]:
        return case_files(source, suffixes)
    return [*(_files_in(source, suffixes) if source.is_dir() else ()), *read_recording(source, on_made_up=on_made_up)]


def case_files(folder: Path, suffixes: Sequence[str] = (".npz",)) -> list[Path]:
    """The folder's files in natural order, without the hidden companions that macOS leaves."""
    if not folder.is_dir():
        raise CaseError(f"{folder} is not a folder; give a folder of {' or '.join(suffixes)} cases, or a recording")
    if not (paths := _files_in(folder, suffixes)):
        hint = f" Did you mean {folder / 'cases'}?" if (folder / "cases").is_dir() else ""
        raise CaseError(f"{folder} holds no {' or '.join(suffixes)} cases.{hint}")
    return paths


def _files_in(folder: Path, suffixes: Sequence[str]) -> list[Path]:
    paths = (path for path in folder.iterdir() if path.suffix.lower() in suffixes and not path.name.startswith("."))
    return sorted(paths, key=natural_order)


def read_case(kind: Kind[Any], source: CaseSource, answers_from: AnswerSource = "given") -> Case:
    """One case, with the origin of any answers that it has. A recording's actions are not taken for answers."""
    if isinstance(source, Recorded):
        if isinstance(kind.spec, PolicySpec):
            case = recorded_case(kind.spec, source)
            return Case(case.name, case.inputs, arguments={k: v for k, v in case.arguments.items() if k == "noise"})
        arrays = {name: value for name, value in source.load().observation.items() if not isinstance(value, str)}
    elif kind.picture_input and source.suffix.lower() in _PICTURES:
        arrays = {kind.picture_input: _read_picture(source)}
    else:
        arrays = read_arrays(source)
    case = kind.case_from(str(source), arrays)
    return replace(case, answers_from=answers_from) if kind.is_answered(case) else case


def stored_cases(kind: Kind[Any], bundle: Bundle) -> list[Case]:
    """The cases in a bundle, as a model of that kind reads them."""
    return [read_case(kind, bundle.folder / case.file, case.answers_from) for case in bundle.manifest.cases]


def read_arrays(path: Path) -> Tensors:
    arrays = {}
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MAX_CASE_BYTES:
                raise CaseError(f"{path} unpacks to more than the limit of {MAX_CASE_BYTES // 2**20} MiB for a case")
            for name in archive.namelist():
                with archive.open(name) as entry:
                    arrays[name.removesuffix(".npy")] = np.lib.format.read_array(entry, allow_pickle=False)
    except (OSError, ValueError, EOFError, MemoryError, RuntimeError, zipfile.BadZipFile, zlib.error) as cause:
        raise CaseError(f"cannot read {path} as an .npz of numbers and text: {cause}") from cause
    return arrays


def _read_picture(path: Path) -> Frame:
    try:
        with Image.open(path, formats=("JPEG", "PNG")) as image:
            if image.mode.startswith(("I", "F")):
                raise CaseError(f"{path} has more than 8 bits in a channel. Save it as 8-bit RGB.")
            return np.asarray(ImageOps.exif_transpose(image).convert("RGBA"))[..., :3].copy()
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as cause:
        raise CaseError(f"cannot read {path} as a JPEG or PNG picture: {cause}") from cause


def write_case(path: Path, case: Case) -> None:
    """Not with np.savez, which takes the keys as arguments: an input may be called `file`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for key, value in {**case.inputs, **case.arguments, **case.answers}.items():
            with archive.open(f"{key}.npy", "w") as entry:
                np.save(entry, value, allow_pickle=False)


def store_cases(folder: Path, cases: Sequence[Case]) -> list[StoredCase]:
    """Write answered cases into a bundle."""
    stored = []
    for index, case in enumerate(cases):
        assert case.answers_from is not None
        stored.append(StoredCase(file=f"cases/{index}.npz", answers_from=case.answers_from))
        write_case(folder / stored[-1].file, case)
    return stored


@dataclass(frozen=True)
class CaseSelection:
    """The cases that a conversion stores in the bundle, and those that it calibrates on."""

    stored: list[Case]
    calibration_cases: list[Case]
    calibration: Calibration | None
    notes: list[str]


def select_cases(
    kind: Kind[Any],
    cases: Path | Bundle | None,
    calibration: Path | None,
    *,
    calibrates: bool,
    answers_from: AnswerSource,
) -> CaseSelection:
    """Read and check the user's files, before any slow work. `answers_from` is for the answers that they hold."""
    notes: list[str] = []

    def sources(folder: Path, flag: str) -> Sequence[CaseSource]:
        return case_sources(kind, folder, lambda count: notes.append(made_up_note(count, f"the recording for {flag}")))

    def read(chosen: Sequence[CaseSource]) -> list[Case]:
        return [_checked(kind, read_case(kind, source, answers_from)) for source in chosen]

    def synthetic(count: int, seed: int) -> list[Case]:
        return list(itertools.islice(kind.synthetic_cases(seed), count))

    offered = sources(cases, "--cases") if isinstance(cases, Path) else []
    given = stored_cases(kind, cases) if isinstance(cases, Bundle) else read(offered[:STORED_CASES])
    stored, pool = list(given), list[Case]()
    if (count := len(offered)) > len(given):
        notes.append(f"Checked and stored {len(given)} of the {count} cases. `taktd verify --cases` checks them all.")
    if calibration and not calibrates:
        notes.append("--calibration was not used: nothing was quantized.")
    elif calibration:
        offered = sources(calibration, "--calibration")
        pool, spare = _held_out(read(_spread_over(offered)), given)
        stored += [replace(case, answers={}, answers_from=None) for case in spare]
        notes.append(f"Calibrated on {len(pool)} of the {len(offered)} cases given.")
    elif calibrates:
        pool = synthetic(SYNTHETIC_CALIBRATION_CASES, _CALIBRATION_SEED)
        notes.append(
            f"No calibration data was given, so {len(pool)} synthetic observations were used: {kind.synthetic_data}. "
            "--calibration DIR uses your robot's own."
        )
    if not given:
        stored += synthetic(STORED_CASES - len(stored), _STORED_SEED)
    if not kind.reach_every_stage(stored):
        stored = [*stored[: STORED_CASES - 1], *synthetic(1, _STORED_SEED)]
    record = Calibration(data="given" if calibration else "synthetic", case_digests=[case.digest for case in pool])
    return CaseSelection(stored, pool, record if calibrates else None, notes)


def _spread_over(paths: Sequence[CaseSource]) -> list[CaseSource]:
    count = min(len(paths), MAX_CALIBRATION_CASES)
    return [paths[index * len(paths) // count] for index in range(count)]


def _held_out(pool: list[Case], stored: list[Case]) -> tuple[list[Case], list[Case]]:
    """The cases to calibrate on, and some to store if there are none: verification says little on those it has seen."""
    digests = {case.digest for case in stored}
    pool = [case for case in pool if case.digest not in digests] or pool
    return pool, [pool.pop() for _ in range(0 if stored else min(STORED_CASES, len(pool) // _HOLD_OUT_ONE_IN))]


def _checked(kind: Kind[Any], case: Case) -> Case:
    try:
        kind.check_case(case)
    except InputError as error:
        raise CaseError(f"{case.name}: {error}") from error
    return case
