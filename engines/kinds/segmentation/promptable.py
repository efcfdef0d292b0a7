"""A segmenter that finds the object at a point or in a box. It encodes a frame once for any number of prompts."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from taktd.engines.arrays import Array, Floats, Frame
from taktd.engines.background.network import Network, Tensors, check_role, run_role
from taktd.engines.background.pictures import bands, bilinear
from taktd.engines.bundle.background_spec import SegmentationSpec
from taktd.engines.kinds.segmentation.prompts import Prompt, check_prompts, prompts_of_case
from taktd.engines.kinds.segmentation.segmenter import FRAME, Found, Pixels, Segmenter, checked_frame
from taktd.engines.stepping import Step, Steps

BACKGROUND, OBJECT, TOP_LEFT, BOTTOM_RIGHT, END, UNUSED = range(6)
"""What each slot of a prompt holds."""
SPARE_SLOTS = 3
"""For a box and the end."""


class PromptableSegmenter(Segmenter):
    def __init__(self, spec: SegmentationSpec, network: Network) -> None:
        assert spec.prompting is not None
        super().__init__(spec, network, {"latents": (1, None, None)})
        self._prompting, self._slots = spec.prompting, spec.prompting.max_points + SPARE_SLOTS
        given = {**self._image_outputs, "places": (1, self._slots, 2), "kinds": (1, self._slots)}
        check_role(network, "prompt", given, {"logits": (None, None, None), "scores": (None,)})
        self._last: tuple[Frame, Tensors] | None = None

    def segmenting(
        self, frame: Frame, prompts: Sequence[Prompt], candidates: bool, pack: Callable[[Array], Pixels]
    ) -> Steps[list[Found[Pixels]]]:
        """For each prompt the best mask, or all candidates with the best first. A score is a predicted IoU."""
        features = yield from self._features(frame, prompts)
        found = []
        for number, prompt in enumerate(prompts):
            logits, scores = yield from self._decoding(features, prompt, frame)
            ranked = (1 + np.argsort(-scores[1:], kind="stable")).tolist()
            for index in ranked if candidates else [0 if self._is_clear(prompt, logits[0]) else ranked[0]]:
                mask = yield from _mask_of(logits[index], frame)
                yield Step.sized("masks", frame.size)
                found.append(Found(pack(mask), float(scores[index]), prompt.label, number))
        return found

    def _answering(self, inputs: Mapping[str, Array]) -> Steps[dict[str, Array]]:
        frame, prompts, self._last = checked_frame(inputs.get(FRAME)), prompts_of_case(inputs), None
        features = yield from self._features(frame, prompts)
        masks, scores = [], []
        for prompt in prompts:
            logits, predicted = yield from self._decoding(features, prompt, frame)
            for plane in logits:
                masks.append((yield from _mask_of(plane, frame)))
            scores.append(predicted)
        latents = self._finite("latents", features["latents"])[0]
        return {
            "masks": np.reshape(masks, (len(prompts), -1, *frame.shape[:2])),
            "scores": np.array(scores),
            "latents": latents,
        }

    def _features(self, frame: Frame, prompts: Sequence[Prompt]) -> Steps[Tensors]:
        check_prompts(prompts, frame.shape[0], frame.shape[1], self._prompting.max_points)
        if self._last is None or not np.array_equal(self._last[0], frame):
            self._last = None  # On a GPU the stages are about to write over it, and may be dropped halfway.
            self._last = frame.copy(), (yield from self._looking(frame))
        return self._last[1]

    def _decoding(self, features: Tensors, prompt: Prompt, frame: Frame) -> Steps[tuple[Floats, Floats]]:
        corners = [(prompt.box[:2], TOP_LEFT), (prompt.box[2:], BOTTOM_RIGHT)] if prompt.box else []
        used = [*((point, OBJECT) for point in prompt.points), *((point, BACKGROUND) for point in prompt.background)]
        used += [*corners, ((0, 0), END)]
        places, kinds = zip(*used, *[((0, 0), UNUSED)] * (self._slots - len(used)), strict=True)
        size = self.spec.frame.size
        # The half pixel is one of the resized frame's.
        shares = np.array(places) / frame.shape[1::-1] + 0.5 / np.array([size.width, size.height])
        given = features | {"places": shares[None].astype(np.float32), "kinds": np.array([kinds], np.int32)}
        outputs = yield from run_role(self.network, "prompt", given)
        return self._finite("logits", outputs["logits"]), self._finite("scores", outputs["scores"])

    def _is_clear(self, prompt: Prompt, logits: Floats) -> bool:
        """One point could mean a part or the whole, and SAM was trained to offer candidates for it."""
        if prompt.box is None and len(prompt.points) + len(prompt.background) == 1:
            return False
        delta = self._prompting.stability_delta
        return bool((logits > delta).sum() >= self._prompting.min_stability * (logits > -delta).sum())


def _mask_of(logits: Floats, frame: Frame) -> Steps[Array]:
    height, width = frame.shape[:2]
    mask = np.empty((height, width), bool)
    for rows in bands(height, width):
        yield Step.sized("enlarge", mask[rows].size)
        mask[rows] = bilinear(logits, height, width, rows) > 0
    return mask
