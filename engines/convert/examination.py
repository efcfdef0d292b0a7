"""Judges one variant of a model on cases. A GPU's is held to TensorRT's rules, and emulated."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from taktd.engines.backends.cpu import CpuBackend
from taktd.engines.backends.emulation import EmulatingBackend
from taktd.engines.bundle.manifest import Precision, Stage
from taktd.engines.convert.options import Target
from taktd.engines.errors import CaseError, CheckpointError
from taktd.engines.graph.builder import Graph
from taktd.engines.graph.tensorrt_rules import FIRST_WITH_FP4, OLDEST, violations
from taktd.engines.kinds.policy.host import Session
from taktd.engines.progress import Progress, announced


class AnyVerdict(Protocol):
    @property
    def failures(self) -> list[str]: ...

    @property
    def figures(self) -> dict[str, float]: ...


Verdict = TypeVar("Verdict", bound=AnyVerdict, covariant=True)


class Subject(Protocol[Verdict]):
    """A model of any kind, with the cases that it is judged on."""

    @property
    def cases(self) -> Sequence[Any]: ...

    @property
    def calibration_cases(self) -> Sequence[Any]: ...

    def run(self, sessions: Sequence[tuple[Stage, Session]], cases: Iterable[Any]) -> None: ...

    def runs_per_request(self, role: str) -> int: ...

    def answered(self, stages: Sequence[Stage], cases: Iterable[Any]) -> Sequence[Any]:
        """With the answers of these float32 stages."""

    def judge(self, stages: Sequence[Stage], backend: CpuBackend, cases: Iterable[Any]) -> Verdict: ...


@dataclass(frozen=True)
class Examiner(Generic[Verdict]):
    subject: Subject[Verdict]
    folder: Path
    precision: Precision
    target: Target
    progress: Progress

    @property
    def refusal(self) -> str:
        return f"{self.precision} is not accurate enough for this model on a {self.target.upper()}"

    def verify(self, stages: Sequence[Stage]) -> Verdict:
        """On the cases that the bundle will store."""
        if self.target == "gpu":
            self._check_for_tensorrt(stages)
        return self.judge(
            stages, announced(self.subject.cases, f"Verifying for the {self.target.upper()}", self.progress)
        )

    def judge(self, stages: Sequence[Stage], cases: Iterable[Any]) -> Verdict:
        try:
            return self.subject.judge(stages, CpuBackend() if self.target == "cpu" else EmulatingBackend(), cases)
        except CaseError as error:  # The float32 graph has answered it, so this is an overflow.
            raise CheckpointError(
                f"{self.refusal}: {error} Calibrate on such cases, or use --precision fp32."
            ) from error

    def _check_for_tensorrt(self, stages: Sequence[Stage]) -> None:
        version = FIRST_WITH_FP4 if self.precision == "nvfp4" else OLDEST
        for stage in stages:
            if found := violations(Graph.load(self.folder / stage.file), version):
                raise CheckpointError(
                    f"TensorRT would refuse the {stage.name} graph in {self.precision}: {found[0]}. "
                    "Choose another --precision, or leave the GPU out with --for cpu."
                )
