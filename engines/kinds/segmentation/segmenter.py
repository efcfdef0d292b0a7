"""What both kinds of segmenter take and give."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from taktd.engines.arrays import Array, Frame, Shape
from taktd.engines.background.engine import Engine
from taktd.engines.background.network import Network, Tensors, check_role, run_role
from taktd.engines.background.pictures import fitted
from taktd.engines.bundle.background_spec import SegmentationSpec
from taktd.engines.errors import InputError
from taktd.engines.kinds.policy.frames import as_frame
from taktd.engines.kinds.segmentation.prompts import Prompt
from taktd.engines.stepping import Step, Steps

Pixels = TypeVar("Pixels")

FRAME = "frame"


@dataclass(frozen=True)
class Found(Generic[Pixels]):
    pixels: Pixels
    score: float
    label: str | None
    prompt: int | None


class Segmenter(Engine):
    def __init__(self, spec: SegmentationSpec, network: Network, wanted: Mapping[str, Shape]) -> None:
        super().__init__(network)
        self.spec, size = spec, spec.frame.size
        self._image_outputs = check_role(network, "image", {FRAME: (size.height, size.width, 3)}, wanted)

    @abstractmethod
    def segmenting(
        self, frame: Frame, prompts: Sequence[Prompt], candidates: bool, pack: Callable[[Array], Pixels]
    ) -> Steps[list[Found[Pixels]]]:
        """Each boolean mask goes through `pack` at once, so that many large ones are never held together."""

    def _looking(self, frame: Frame) -> Steps[Tensors]:
        yield Step.sized("resize", frame.size)
        return (yield from run_role(self.network, "image", {FRAME: fitted(FRAME, frame, self.spec.frame)}))


def checked_frame(value: Array | str | None) -> Frame:
    if value is None or isinstance(value, str):
        raise InputError(f"{FRAME!r}: expected an RGB frame, got {'none' if value is None else 'text'}")
    return as_frame(FRAME, value)
