"""What `taktd convert` is asked for."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from taktd.engines.bundle.manifest import ErrorLimits, Precision
from taktd.engines.errors import CheckpointError
from taktd.engines.families.checkpoint.config import Hints

Target = Literal["cpu", "gpu"]
CPU_PRECISIONS = ("fp32", "int8")
# ONNX Runtime's CUDA provider would run Q/DQ nodes as float arithmetic with rounding: an emulation.
CUDA_PRECISIONS = ("fp32", "fp16")


@dataclass(frozen=True)
class ConvertOptions:
    """The choices of a conversion, which are the flags of `taktd convert`."""

    precision: Precision = "fp32"
    calibration: Path | None = None
    cases: Path | None = None
    tolerance: ErrorLimits | None = None
    """Changes to the default limits of the model's kind."""
    replace: bool = False
    hints: Hints = field(default_factory=Hints)
    only_for: Target | None = None
    times_kernels: bool = True
    """Without timing, the same input gives the same bundle."""
    solver_steps: int | None = None
    reference: Path | None = None
    """A float32 bundle whose answers the model is held to."""
    policies: tuple[Path, ...] = ()
    """Those that read this world model's latents, and whose actions must hold."""
    against: str | None = None
    """A checkpoint whose answers LeRobot is to give."""
    lerobot_python: Path | None = None
    uses_training_data: bool = True
    """Whether the training dataset, if it is here, stands in for cases and calibration that are not given."""
    static_scales: bool = False
    """For a GPU's INT8: one calibrated float32 scale for each product, instead of a scale for each token."""

    @property
    def quantizes(self) -> bool:
        return self.precision != "fp32"

    @property
    def targets(self) -> list[Target]:
        possible: list[Target] = ["cpu", "gpu"] if self.precision in CPU_PRECISIONS else ["gpu"]
        if self.only_for and self.only_for not in possible:
            raise CheckpointError(f"a CPU can only emulate {self.precision}. Leave out --for cpu, or use fp32 or int8.")
        if self.static_scales and (self.precision != "int8" or self.only_for == "cpu"):
            raise CheckpointError(
                "--static-scales is for a GPU's int8. Use it with --precision int8, and no --for cpu."
            )
        return [self.only_for] if self.only_for else possible
