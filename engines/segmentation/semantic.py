"""A segmenter that gives every pixel one of a fixed set of labels."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from taktd.engines.arrays import Array, Floats, Frame
from taktd.engines.background.network import Network
from taktd.engines.background.pictures import bands, bilinear
from taktd.engines.bundle.background_spec import SegmentationSpec
from taktd.engines.errors import PromptError
from taktd.engines.segmentation.prompts import Prompt
from taktd.engines.segmentation.segmenter import FRAME, Found, Pixels, Segmenter, checked_frame
from taktd.engines.stepping import Step, Steps

# Beyond this, exp() gives numbers that a CPU is very slow with.
_FAINTEST = np.float32(-80)


class SemanticSegmenter(Segmenter):
    def __init__(self, spec: SegmentationSpec, network: Network) -> None:
        assert spec.labels is not None
        super().__init__(spec, network, {"logits": (len(spec.labels), None, None)})
        self._labels = spec.labels

    def segmenting(
        self, frame: Frame, prompts: Sequence[Prompt], candidates: bool, pack: Callable[[Array], Pixels]
    ) -> Steps[list[Found[Pixels]]]:
        """A mask for each label that some pixel has. Its score is the label's mean probability in those pixels."""
        if prompts or candidates:
            raise PromptError("this model labels every pixel, and takes no prompts. Leave them out.")
        winners, chances = yield from self._labelling(frame)
        found: list[Found[Pixels]] = []
        for index, label in enumerate(self._labels):
            yield Step.sized("masks", winners.size)
            if (mask := winners == index).any():
                found.append(Found(pack(mask), float(chances[mask].mean()), label, None))
        return found

    def _answering(self, inputs: Mapping[str, Array]) -> Steps[dict[str, Array]]:
        winners, _ = yield from self._labelling(checked_frame(inputs.get(FRAME)))
        return {"masks": winners == np.arange(len(self._labels))[:, None, None]}

    def _labelling(self, frame: Frame) -> Steps[tuple[Array, Floats]]:
        """Each pixel's label, and its probability. One label at a time, since all at once may not fit in memory."""
        logits = self._finite("logits", (yield from self._looking(frame))["logits"])
        size = frame.shape[:2]
        winners, chances = np.zeros(size, np.uint16), np.empty(size, np.float32)
        # Resizing commutes with taking the same plane off every logit, and this one keeps exp() in range.
        logits = logits - logits.max(0)
        for rows in bands(*size):
            best, total = np.full_like(chances[rows], -np.inf), np.zeros_like(chances[rows])
            for index, plane in enumerate(logits):
                yield Step.sized("labels", best.size)
                resized = bilinear(plane, size[0], size[1], rows)
                np.copyto(winners[rows], np.uint16(index), where=resized > best)
                np.maximum(best, resized, out=best)
                total += np.exp(np.maximum(resized, _FAINTEST))
            chances[rows] = np.exp(np.maximum(best, _FAINTEST)) / total
        return winners, chances
