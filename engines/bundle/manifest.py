"""manifest.json, format version 1. docs/bundles.md describes each field."""

from collections import Counter
from typing import Final, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from taktd.engines.bundle.policy_spec import PolicySpec
from taktd.engines.bundle.schema import RelativePath, Section

FORMAT_VERSION: Final = 1

Precision = Literal["fp32", "int8"]
Role = Literal["camera", "encode", "step"]
AnswerSource = Literal["lerobot", "pytorch", "float32_graph"]


class Stage(Section):
    """One ONNX graph. Its role says when it runs: per camera, once per request, or per solver step."""

    name: str
    role: Role
    file: RelativePath


class Tolerance(Section):
    action_max_sigma: PositiveFloat
    action_rms_sigma: PositiveFloat
    latent_drift: PositiveFloat


class Calibration(Section):
    data: Literal["given", "synthetic"]
    case_digests: list[str]


class Kernel(Section):
    """Matrix arithmetic that one kind of kernel did in one stage, over one whole request."""

    stage: str
    operator: str
    precision: str
    calls: PositiveInt
    operations: PositiveInt


class Variant(Section):
    """One way to run the model. The serving device takes the first variant that lists its backend."""

    precision: Precision
    backends: list[str]
    stages: list[Stage] = Field(min_length=1)
    tolerance: Tolerance
    calibration: Calibration | None
    kernels: list[Kernel]

    @property
    def share_by_precision(self) -> dict[str, float]:
        operations: Counter[str] = Counter()
        for kernel in self.kernels:
            operations[kernel.precision] += kernel.operations
        return {precision: count / operations.total() for precision, count in operations.most_common()}


class StoredCase(Section):
    file: RelativePath
    answers_from: AnswerSource


class FileRecord(Section):
    size_bytes: NonNegativeInt
    sha256: str


class Manifest(Section):
    format_version: Literal[1]
    kind: Literal["policy"]
    family: str
    source: str
    policy: PolicySpec
    variants: list[Variant] = Field(min_length=1)
    cases: list[StoredCase] = Field(min_length=1)
    notes: list[str]
    files: dict[RelativePath, FileRecord]

    @model_validator(mode="after")
    def _every_file_has_a_hash(self) -> "Manifest":
        stages = [stage.file for variant in self.variants for stage in variant.stages]
        for name in [self.policy.instruction.tokenizer, *stages, *(case.file for case in self.cases)]:
            if name not in self.files:
                raise ValueError(f"{name!r} is used but has no entry in files")
        return self
