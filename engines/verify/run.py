"""Verifying a bundle on its own cases or on the user's."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from taktd.engines.backends.base import Backend
from taktd.engines.backends.cpu import CpuBackend
from taktd.engines.bundle.manifest import Tolerance
from taktd.engines.bundle.store import open_bundle
from taktd.engines.errors import BundleError
from taktd.engines.model import Model
from taktd.engines.progress import Progress, announced, quiet
from taktd.engines.verify.cases import Case, case_files, read_case_for
from taktd.engines.verify.compare import Report, completed_by


@dataclass(frozen=True)
class Verification:
    report: Report
    tolerance: Tolerance
    answers_from: list[str]


def verify_bundle(
    folder: Path, backend: Backend, cases: Path | None = None, reference: Path | None = None, progress: Progress = quiet
) -> Verification:
    bundle = open_bundle(folder)
    paths = case_files(cases) if cases else bundle.case_files
    progress(f"Loading {folder}")
    model = Model.load(bundle, backend, progress)
    judge = _load_reference(reference, backend) if reference else None
    sources: set[str] = set()

    def answered_cases() -> Iterator[Case]:
        for index, path in enumerate(announced(paths, "Verifying", progress)):
            case = read_case_for(bundle.manifest.policy, path)
            if case.is_answered:
                sources.add("cases" if cases else bundle.manifest.cases[index].answers_from)
            completed = completed_by(judge.policy, case) if judge else case
            if completed is not case:
                sources.add("reference")
            yield completed

    report = model.verify(answered_cases())
    return Verification(report, model.variant.tolerance, sorted(sources))


def _load_reference(folder: Path, backend: Backend) -> Model:
    bundle = open_bundle(folder)
    # A fault of the GPU's that spoilt both alike would go unseen.
    if backend.name != "cpu" or backend.emulates:
        backend = CpuBackend() if bundle.has_variant_for("cpu") else backend
    if (precision := backend.variant_of(bundle).precision) != "fp32":
        raise BundleError(f"--reference: expected an fp32 bundle, but {folder} is {precision}")
    return Model.load(bundle, backend)
