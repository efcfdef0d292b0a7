"""Which cases a conversion calibrates on, and which it stores in the bundle."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, TypeVar

from taktd.engines.bundle.manifest import Calibration
from taktd.engines.errors import CaseError, InputError
from taktd.engines.kinds.policy.instruction import InstructionEncoder
from taktd.engines.kinds.policy.joints import normalize_state
from taktd.engines.kinds.policy.noise import checked_noise
from taktd.engines.kinds.policy.observation import check_observation
from taktd.engines.kinds.policy.spec import PolicySpec
from taktd.engines.verify.cases import Case, CaseSource, case_sources, noting_made_up, read_case_for
from taktd.engines.verify.synthetic import synthetic_cases

STORED_CASES = 3
SYNTHETIC_CALIBRATION_CASES = 8
MAX_CALIBRATION_CASES = 64
_HOLD_OUT_ONE_IN = 4
_CALIBRATION_SEED, _STORED_SEED = 0, 1


class _HasDigest(Protocol):
    @property
    def digest(self) -> str: ...


Digested = TypeVar("Digested", bound=_HasDigest)


@dataclass(frozen=True)
class Selection:
    answered: list[Case]
    """To be stored with the answers that they came with."""
    unanswered: list[Case]
    """To be stored with the float32 graph's answers."""
    calibration_cases: list[Case] = field(default_factory=list)
    calibration: Calibration | None = None
    notes: list[str] = field(default_factory=list)


def select_cases(
    spec: PolicySpec, folder: Path, *, cases: Path | None, calibration: Path | None, calibrates: bool
) -> Selection:
    """Reads and checks the user's files before any slow work. `folder` holds the tokenizer."""
    instructions = InstructionEncoder(spec.instruction, folder)

    def read(paths: Sequence[CaseSource]) -> list[Case]:
        return [_checked(read_case_for(spec, path), spec, instructions) for path in paths]

    def synthetic(count: int, seed: int) -> list[Case]:
        return list(itertools.islice(synthetic_cases(spec, instructions, seed), count))

    notes: list[str] = []
    offered = case_sources(cases, on_made_up=noting_made_up(notes, "--cases")) if cases else []
    given = read(offered[:STORED_CASES])
    answered = [case for case in given if case.is_answered]
    unanswered = [case for case in given if not case.is_answered]
    pool: list[Case] = []
    if (count := len(offered)) > len(given):
        notes.append(f"Checked and stored {len(given)} of the {count} cases. `taktd verify --cases` checks them all.")
    if calibration and not calibrates:
        notes.append("--calibration was not used: fp32 needs none.")
    elif calibration:
        paths = case_sources(calibration, on_made_up=noting_made_up(notes, "--calibration"))
        pool, spare = held_out(read(spread_over(paths)), given)
        unanswered += spare
        notes.append(f"Calibrated on {len(pool)} of the {len(paths)} cases given.")
    elif calibrates:
        pool = synthetic(SYNTHETIC_CALIBRATION_CASES, _CALIBRATION_SEED)
        notes.append(
            f"No calibration data was given, so {len(pool)} synthetic observations were used: generated tabletop "
            "images, generic instructions and states drawn from the training statistics. "
            "--calibration DIR uses your robot's own."
        )
    if not given:
        unanswered += synthetic(STORED_CASES - len(unanswered), _STORED_SEED)
    record = Calibration(data="given" if calibration else "synthetic", case_digests=[case.digest for case in pool])
    return Selection(answered, unanswered, pool, record if calibrates else None, notes)


def spread_over(paths: Sequence[CaseSource]) -> list[CaseSource]:
    count = min(len(paths), MAX_CALIBRATION_CASES)
    return [paths[index * len(paths) // count] for index in range(count)]


def held_out(pool: list[Digested], stored: list[Digested]) -> tuple[list[Digested], list[Digested]]:
    """The cases to calibrate on, and some to store if there are none: verification says little on those it has seen."""
    digests = {case.digest for case in stored}
    pool = [case for case in pool if case.digest not in digests] or pool
    return pool, [pool.pop() for _ in range(0 if stored else min(STORED_CASES, len(pool) // _HOLD_OUT_ONE_IN))]


def _checked(case: Case, spec: PolicySpec, instructions: InstructionEncoder) -> Case:
    try:
        observation = check_observation(case.observation, spec)
        instructions.encode(observation.instruction, normalize_state(observation.state, spec))
        if case.noise is not None:
            checked_noise(case.noise, spec)
    except InputError as error:
        raise CaseError(f"{case.name}: {error}") from error
    return case
