"""A bundle, loaded on a backend."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from taktd.engines.backends.base import Backend
from taktd.engines.background import compare as background
from taktd.engines.background.cases import Sample, read_sample
from taktd.engines.background.loading import engine_for
from taktd.engines.bundle.manifest import Tolerance, Variant
from taktd.engines.bundle.pairing import encoder_for
from taktd.engines.bundle.store import Bundle
from taktd.engines.errors import BundleError, CaseError, VerificationError
from taktd.engines.kinds.policy.pipeline import Policy
from taktd.engines.kinds.segmentation.segmenter import Segmenter
from taktd.engines.kinds.world.model import WorldModel
from taktd.engines.progress import Progress, quiet
from taktd.engines.verify.cases import Case, read_case
from taktd.engines.verify.compare import DEFAULT_TOLERANCE, Report, compare


@dataclass(frozen=True)
class Model:
    """A policy."""

    bundle: Bundle
    variant: Variant
    policy: Policy
    tolerance: Tolerance
    encoder: Bundle | None = None

    @classmethod
    def load(
        cls, bundle: Bundle, backend: Backend, progress: Progress = quiet, others: Sequence[Bundle] = ()
    ) -> "Model":
        """A policy that reads latents finds its encoder among `others`."""
        spec, encoder, world = bundle.policy, encoder_for(bundle, others), None
        bundle.check_files()
        variant = backend.variant_of(bundle)
        tolerance = variant.tolerance
        assert isinstance(tolerance, Tolerance)
        if encoder:
            world = load_encoder(encoder, backend, progress)
            # The pair is as coarse as its coarser half.
            theirs = DEFAULT_TOLERANCE[backend.suited_to(encoder).variant_of(encoder).precision]
            tolerance = Tolerance(**{name: max(limit, getattr(theirs, name)) for name, limit in tolerance})
        policy = Policy.load(spec, variant.stages, bundle.folder, backend, progress, world)
        return cls(bundle, variant, policy, tolerance, encoder)

    @property
    def cuda_graphs(self) -> str | None:
        return self.policy.runner.cuda_graphs

    def verify(self, cases: Iterable[Case]) -> Report:
        calibration = self.variant.calibration
        return compare(self.policy, cases, self.tolerance, calibration.case_digests if calibration else ())

    def self_test(self) -> Report:
        """Replay the stored cases, which also warms the model up. Raises unless they pass."""
        refusal = _refusal(self.bundle) + (f" with the encoder of {self.encoder.folder}" if self.encoder else "")
        try:
            report = self.verify(map(read_case, self.bundle.case_files))
        except CaseError as error:
            raise VerificationError(f"{refusal}: {error}") from error
        if not report.passed:
            worst = max(report.joints, key=lambda joint: joint.max_sigma)
            advice = f"`taktd verify {self.bundle.folder}` shows each joint; convert again to repair it."
            raise VerificationError(
                f"{refusal}: {'; '.join(report.failures)}. The worst is {worst.name!r}, off by {worst.max_error:.3g} "
                f"robot units. {'Serve it with a more accurate encoder.' if self.encoder else advice}"
            )
        return report


@dataclass(frozen=True)
class BackgroundModel:
    """A segmenter or a world model."""

    bundle: Bundle
    variant: Variant
    engine: Segmenter | WorldModel

    @classmethod
    def load(cls, bundle: Bundle, backend: Backend, progress: Progress = quiet) -> "BackgroundModel":
        spec = bundle.manifest.segmentation or bundle.manifest.world
        if spec is None:
            raise BundleError(f"{bundle.folder} is a policy, not a segmenter or a world model")
        bundle.check_files()
        variant = backend.variant_of(bundle)
        return cls(bundle, variant, engine_for(spec, backend.network(variant.stages, bundle.folder, progress)))

    @property
    def cuda_graphs(self) -> str | None:
        return self.engine.network.cuda_graphs

    def verify(self, cases: Iterable[Sample]) -> background.Findings:
        limits, calibration = self.variant.tolerance, self.variant.calibration
        assert isinstance(limits, dict)
        return background.compare(self.engine, cases, limits, calibration.case_digests if calibration else ())

    def self_test(self) -> background.Findings:
        """Replay the stored cases, which also shows how long each stage takes. Raises unless they pass."""
        try:
            findings = self.verify(read_sample(self.engine.spec, path) for path in self.bundle.case_files)
        except CaseError as error:
            raise VerificationError(f"{_refusal(self.bundle)}: {error}") from error
        if not findings.passed:
            raise VerificationError(
                f"{_refusal(self.bundle)}: {'; '.join(findings.failures)}. Convert again to repair it."
            )
        return findings


def load_model(
    bundle: Bundle, backend: Backend, progress: Progress = quiet, others: Sequence[Bundle] = ()
) -> Model | BackgroundModel:
    if bundle.manifest.policy:
        return Model.load(bundle, backend, progress, others)
    return BackgroundModel.load(bundle, backend, progress)


def load_encoder(bundle: Bundle, backend: Backend, progress: Progress = quiet) -> WorldModel:
    """A policy's own copy, so that it never waits for the world model's other work."""
    assert bundle.manifest.world is not None
    bundle.check_files()
    backend = backend.suited_to(bundle)
    stages = [stage for stage in backend.variant_of(bundle).stages if stage.role == "encoder"]
    return WorldModel(bundle.manifest.world, backend.network(stages, bundle.folder, progress), only_encodes=True)


def _refusal(bundle: Bundle) -> str:
    return f"{bundle.folder} fails verification on this device"
