"""manifest.json, format versions 1 to 5. Each only adds to the one before.

docs/bundles.md describes each field.
"""

from collections import Counter
from typing import Annotated, Final, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from taktd.engines.bundle.background_spec import SegmentationSpec, WorldSpec
from taktd.engines.bundle.schema import RelativePath, Section
from taktd.engines.kinds.policy.spec import PolicySpec

FORMAT_VERSION: Final = 5
EMULATION = "emulation"
"""In a variant's backends: a CPU can imitate it."""

Precision = Literal["fp32", "fp16", "int8", "fp8", "int4", "nvfp4"]
Kind = Literal["policy", "segmentation", "world"]
Role = Literal["camera", "encode", "step", "image", "prompt", "encoder", "dynamics", "decoder"]
Rate = Literal["same", "half", "double"]
AnswerSource = Literal["lerobot", "pytorch", "float32_graph", "given", "import", "reference"]
Limits = dict[str, PositiveFloat]
"""For a segmenter or a world model: the most that each figure of its verification may be."""


class Stage(Section):
    """An ONNX graph or a TensorRT plan. Its role says when it runs."""

    name: str
    role: Role
    file: RelativePath
    namespace: str = ""
    """Goes before the names of the file's tensors, which in a user's file may be those of taktd's own."""
    weight_bytes: NonNegativeInt = 0
    table_bytes: NonNegativeInt = 0
    """The part of the weights from which a request reads only a few rows."""
    rate: Rate = "same"
    """In a video model: how many results it gives for each that it is given."""

    @property
    def is_plan(self) -> bool:
        return self.file.endswith(".plan")


class PlanTarget(Section):
    """Where a plan is known to load."""

    gpu: str
    architecture: str
    machine: str
    tensorrt: str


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
    tolerance: Annotated[Tolerance | Limits, Field(union_mode="left_to_right")]
    calibration: Calibration | None
    kernels: list[Kernel]
    built_for: PlanTarget | None = None

    @property
    def share_by_precision(self) -> dict[str, float]:
        operations: Counter[str] = Counter()
        for kernel in self.kernels:
            operations[kernel.precision] += kernel.operations
        return {precision: count / operations.total() for precision, count in operations.most_common()}


class StoredCase(Section):
    file: RelativePath
    answers_from: AnswerSource


class Change(Section):
    """How far an answer moves."""

    action_rms_sigma: NonNegativeFloat
    latent_drift: NonNegativeFloat | None


class Yardsticks(Section):
    """What changes to its input do to the float32 policy, to hold an error against."""

    camera_noise: Change
    other_frames: Change
    other_observation: Change | None


class FileRecord(Section):
    size_bytes: NonNegativeInt
    sha256: str


class Manifest(Section):
    format_version: Literal[1, 2, 3, 4, 5]
    kind: Kind
    family: str
    source: str
    policy: PolicySpec | None = None
    segmentation: SegmentationSpec | None = None
    world: WorldSpec | None = None
    variants: list[Variant] = Field(min_length=1)
    cases: list[StoredCase] = Field(min_length=1)
    yardsticks: Yardsticks | None = None
    notes: list[str]
    files: dict[RelativePath, FileRecord]

    @property
    def spec(self) -> PolicySpec | SegmentationSpec | WorldSpec:
        spec = self.policy or self.segmentation or self.world
        assert spec is not None
        return spec

    @model_validator(mode="after")
    def _is_of_its_kind(self) -> "Manifest":
        sections = {"policy": self.policy, "segmentation": self.segmentation, "world": self.world}
        if [name for name, section in sections.items() if section] != [self.kind]:
            raise ValueError(f"a bundle of the kind {self.kind} needs the section {self.kind!r}, and no other kind's")
        for variant in self.variants:
            if isinstance(variant.tolerance, Tolerance) != (self.kind == "policy"):
                raise ValueError(f"a variant's tolerance lacks a limit, or is not that of a {self.kind} model")
            if len({stage.name for stage in variant.stages}) < len(variant.stages):
                raise ValueError("two stages of a variant have the same name")
        return self

    @model_validator(mode="after")
    def _every_file_has_a_hash(self) -> "Manifest":
        stages = [stage.file for variant in self.variants for stage in variant.stages]
        tokenizers = [self.policy.instruction.tokenizer] if self.policy and self.policy.instruction else []
        for name in [*tokenizers, *stages, *(case.file for case in self.cases)]:
            if name not in self.files:
                raise ValueError(f"{name!r} is used but has no entry in files")
        return self
