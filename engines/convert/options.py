"""What `taktd convert` is asked for."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from taktd.engines.bundle.manifest import Limits, Precision, Tolerance
from taktd.engines.bundle.store import MANIFEST_NAME
from taktd.engines.errors import CheckpointError
from taktd.engines.families.checkpoint.interface import Hints

Target = Literal["cpu", "gpu"]
CPU_PRECISIONS = ("fp32", "int8")
# ONNX Runtime's CUDA provider would run Q/DQ nodes as float arithmetic with rounding: an emulation.
CUDA_PRECISIONS = ("fp32", "fp16")


@dataclass(frozen=True)
class ConvertOptions:
    precision: Precision = "fp32"
    calibration: Path | None = None
    cases: Path | None = None
    tolerance: Tolerance | None = None
    """A policy's."""
    replace: bool = False
    hints: Hints = field(default_factory=Hints)
    only_for: Target | None = None
    times_kernels: bool = True
    """Without timing, the same input gives the same bundle."""
    solver_steps: int | None = None
    limits: Limits = field(default_factory=dict)
    """Changes to a segmenter's or a world model's. The rest is for those too."""
    reference: Path | None = None
    policies: tuple[Path, ...] = ()
    static_scales: bool = False
    """For a GPU's INT8: one calibrated float32 scale for each product, instead of a scale for each token."""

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


def is_bundle(source: str) -> bool:
    return Path(source, MANIFEST_NAME).is_file() and not Path(source, "config.json").exists()


def is_manifest(source: str) -> bool:
    return Path(source).suffix.lower() == ".toml" and not Path(source).is_dir()
