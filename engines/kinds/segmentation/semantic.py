"""A segmenter that gives every pixel one of a fixed set of labels."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from taktd.engines.arrays import Array, Floats, Frame
from taktd.engines.background.network import Network
from taktd.engines.background.pictures import bands, bilinear, bilinear_at
from taktd.engines.bundle.background_spec import SegmentationSpec
from taktd.engines.errors import PromptError
from taktd.engines.kinds.segmentation.prompts import Prompt
from taktd.engines.kinds.segmentation.segmenter import FRAME, Found, Pixels, Segmenter, checked_frame
from taktd.engines.stepping import Step, Steps

_SCORED_PIXELS = 512


class SemanticSegmenter(Segmenter):
    def __init__(self, spec: SegmentationSpec, network: Network) -> None:
        assert spec.labels is not None
        super().__init__(spec, network, {"logits": (len(spec.labels), None, None)})
        self._labels = spec.labels

    def segmenting(
        self, frame: Frame, prompts: Sequence[Prompt], candidates: bool, pack: Callable[[Array], Pixels]
    ) -> Steps[list[Found[Pixels]]]:
        """A mask for each label that some pixel has. Its score is the label's mean probability in a sample of them."""
        if prompts or candidates:
            raise PromptError("this model labels every pixel, and takes no prompts. Leave them out.")
        winners, logits = yield from self._labelling(frame)
        found: list[Found[Pixels]] = []
        for index, label in enumerate(self._labels):
            yield Step.sized("masks", winners.size)
            if (mask := winners == index).any():
                found.append(Found(pack(mask), _score(logits, index, mask), label, None))
        return found

    def _answering(self, inputs: Mapping[str, Array]) -> Steps[dict[str, Array]]:
        winners, _ = yield from self._labelling(checked_frame(inputs.get(FRAME)))
        return {"masks": winners == np.arange(len(self._labels))[:, None, None]}

    def _labelling(self, frame: Frame) -> Steps[tuple[Array, Floats]]:
        """Each pixel's label, and the logits. One label at a time, since all at once may not fit in memory."""
        logits = self._finite("logits", (yield from self._looking(frame))["logits"])
        height, width = frame.shape[:2]
        winners = np.zeros((height, width), np.min_scalar_type(len(logits)))
        for rows in bands(height, width):
            best = np.full(winners[rows].shape, -np.inf, np.float32)
            for index, plane in enumerate(logits):
                yield Step.sized("labels", best.size)
                resized = bilinear(plane, height, width, rows)
                # The labels come in rising order, so the latest to take the lead is the largest.
                np.maximum(winners[rows], (resized > best) * winners.dtype.type(index), out=winners[rows])
                np.maximum(best, resized, out=best)
        return winners, logits


def _score(logits: Floats, index: int, mask: Array) -> float:
    places = np.flatnonzero(mask)
    rows, columns = np.divmod(places[:: -(-len(places) // _SCORED_PIXELS)], mask.shape[1])
    sampled = bilinear_at(logits, mask.shape[0], mask.shape[1], rows, columns)
    return float(np.mean(1 / np.exp(sampled - sampled[index]).sum(0)))
