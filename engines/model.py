"""A bundle, loaded on a backend."""

from collections.abc import Iterable
from dataclasses import dataclass

from taktd.engines.backends.base import Backend
from taktd.engines.bundle.manifest import Variant
from taktd.engines.bundle.store import Bundle
from taktd.engines.errors import BundleError, CaseError
from taktd.engines.policy.pipeline import Policy
from taktd.engines.progress import Progress, quiet
from taktd.engines.verify.cases import Case, read_case
from taktd.engines.verify.compare import Report, compare


@dataclass(frozen=True)
class Model:
    bundle: Bundle
    variant: Variant
    policy: Policy

    @classmethod
    def load(cls, bundle: Bundle, backend: Backend, progress: Progress = quiet) -> "Model":
        bundle.check_files()
        variant = backend.variant_of(bundle)
        policy = Policy.load(bundle.manifest.policy, variant.stages, bundle.folder, backend, progress)
        return cls(bundle, variant, policy)

    def verify(self, cases: Iterable[Case]) -> Report:
        calibration = self.variant.calibration
        return compare(self.policy, cases, self.variant.tolerance, calibration.case_digests if calibration else ())

    def prove(self) -> Report:
        """Replay the stored cases, which also warms the model up. Raises unless they pass."""
        refusal = f"{self.bundle.folder} fails verification on this device"
        try:
            report = self.verify(map(read_case, self.bundle.case_files))
        except CaseError as error:
            raise BundleError(f"{refusal}: {error}") from error
        if not report.passed:
            worst = max(report.joints, key=lambda joint: joint.max_sigma)
            raise BundleError(
                f"{refusal}: {'; '.join(report.failures)}. The worst is {worst.name!r}, off by {worst.max_error:.3g} "
                f"robot units. `taktd verify {self.bundle.folder}` shows each joint; convert again to repair it."
            )
        return report
