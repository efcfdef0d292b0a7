"""Cases: an observation and its noise in an .npz file or a recording, with the right answer if one is known."""

import hashlib
import logging
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from taktd.engines.arrays import Array
from taktd.engines.bundle.manifest import AnswerSource, StoredCase
from taktd.engines.errors import CaseError
from taktd.engines.kinds.policy.guidance import Prefix
from taktd.engines.kinds.policy.spec import PolicySpec
from taktd.engines.verify.recording.fitting import fitted_to
from taktd.engines.verify.recording.reader import (
    OnMadeUp,
    Recorded,
    made_up_note,
    natural_order,
    read_recording,
    recording_files,
)

_log = logging.getLogger("taktd")

MAX_CASE_BYTES = 512 * 2**20
RESERVED_KEYS = ("noise", "action", "value_cache", "action_with_all_steps")

CaseSource = Path | Recorded


@dataclass(frozen=True)
class Case:
    name: str
    observation: dict[str, Array | str]
    noise: Array | None
    actions: Array | None = None
    latents: Array | None = None
    prefix: Prefix | None = None
    """Only a recording has one, and only while its own actions are the answer."""
    actions_with_all_steps: Array | None = None
    """In a bundle that takes fewer solver steps than its checkpoint."""

    @property
    def is_answered(self) -> bool:
        """An answer means nothing without the noise that it came from."""
        return self.actions is not None and self.noise is not None

    @property
    def digest(self) -> str:
        """Identifies the observation, to tell later whether calibration has seen it."""
        return digest_of(self.observation)


def digest_of(values: Mapping[str, Array | str]) -> str:
    digest = hashlib.sha256()
    for _, value in sorted(values.items()):
        digest.update(value.encode(errors="replace") if isinstance(value, str) else value.tobytes())
    return digest.hexdigest()[:16]


def case_sources(
    source: Path, suffixes: Sequence[str] = (".npz",), on_made_up: OnMadeUp | None = None
) -> Sequence[CaseSource]:
    """A folder's cases, a recording's requests, or both."""
    if not recording_files(source)[0]:
        return case_files(source, suffixes)
    return [*(_files_in(source, suffixes) if source.is_dir() else ()), *read_recording(source, on_made_up=on_made_up)]


def noting_made_up(notes: list[str], flag: str) -> OnMadeUp:
    """For a conversion, which may read a recording for each of two flags."""
    return lambda count: notes.append(made_up_note(count, f"the recording for {flag}"))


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


def read_case(path: Path) -> Case:
    arrays = read_arrays(path)
    noise, actions, latents, with_all_steps = (arrays.pop(key, None) for key in RESERVED_KEYS)
    for key, answer in zip(RESERVED_KEYS[1:], (actions, latents, with_all_steps), strict=True):
        if answer is not None and not (answer.dtype.kind == "f" and np.isfinite(answer).all()):
            raise CaseError(f"{path}: {key!r} must hold finite floating-point numbers")
    observation = {key: _text_or_array(value) for key, value in arrays.items()}
    return Case(str(path), observation, noise, actions, latents, actions_with_all_steps=with_all_steps)


def read_case_for(spec: PolicySpec, source: CaseSource) -> Case:
    """A model that takes no noise has answers without any. A recording's actions are not taken for answers."""
    if isinstance(source, Recorded):
        fitted = fitted_to(spec, source)
        return Case(str(source), fitted.observation, fitted.noise)
    case = read_case(source)
    if case.noise is None and spec.solver.noise_law == "none":
        return replace(case, noise=np.zeros(spec.noise_shape, np.float32))
    return case


def with_true_answers(sources: Sequence[CaseSource]) -> list[CaseSource]:
    """Of a recording, only what the last float32 bundle answered: a quantized one's actions would prove nothing."""
    recorded = [source for source in sources if isinstance(source, Recorded)]
    judges = [request.fingerprint for request in recorded if request.precision == "fp32"]
    if recorded and not judges:
        raise CaseError(
            f"{recorded[-1]} was answered in {recorded[-1].precision}, which is no reference. Give a float32 bundle "
            "with --reference, or see how far the two differ with `taktd replay`."
        )
    kept = [
        source
        for source in sources
        if not isinstance(source, Recorded) or (source.fingerprint, source.precision) == (judges[-1], "fp32")
    ]
    if len(kept) < len(sources):
        _log.warning("left out %d requests that another bundle than %s answered", len(sources) - len(kept), judges[-1])
    return kept


def recorded_case(spec: PolicySpec, recorded: Recorded) -> Case:
    """With the recorded actions as its answer."""
    fitted = fitted_to(spec, recorded)
    return Case(str(recorded), fitted.observation, fitted.noise, fitted.actions, prefix=fitted.prefix)


def write_case(path: Path, case: Case) -> None:
    reserved = case.noise, case.actions, case.latents, case.actions_with_all_steps
    entries = case.observation | dict(zip(RESERVED_KEYS, reserved, strict=True))
    write_arrays(path, {key: value for key, value in entries.items() if value is not None})


def write_arrays(path: Path, arrays: Mapping[str, Array | str]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for key, value in arrays.items():
            with archive.open(f"{key}.npy", "w") as entry:
                np.save(entry, value, allow_pickle=False)


def store_cases(
    folder: Path, cases: Sequence[Case], first_from: Sequence[AnswerSource], others_from: AnswerSource
) -> list[StoredCase]:
    """Write them into a bundle. The last two arguments say where their answers came from."""
    stored = []
    for index, case in enumerate(cases):
        source = first_from[index] if index < len(first_from) else others_from
        stored.append(StoredCase(file=f"cases/{index}.npz", answers_from=source))
        write_case(folder / stored[-1].file, case)
    return stored


def read_arrays(path: Path) -> dict[str, Array]:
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


def _text_or_array(value: Array) -> Array | str:
    if value.size != 1 or value.dtype.kind not in "US":
        return value
    text = value.item()
    return text.decode(errors="replace") if isinstance(text, bytes) else str(text)
