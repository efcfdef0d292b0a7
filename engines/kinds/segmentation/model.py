"""Segmenters at run time: those with fixed labels, and those that take prompts."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from taktd.engines.arrays import Array, Floats, Frame, Shape, Tensors
from taktd.engines.backends.executor import Executor, StageTensors
from taktd.engines.errors import InputError, PromptError
from taktd.engines.kinds.base import Model
from taktd.engines.kinds.cases import Case
from taktd.engines.kinds.images import bands, bilinear, bilinear_at, fitted
from taktd.engines.kinds.inputs import as_frame
from taktd.engines.kinds.segmentation.prompts import ObjectPrompt, check_prompts, prompts_of_case
from taktd.engines.kinds.segmentation.spec import SegmentationSpec
from taktd.engines.stepping import Step, Steps

PackedMask = TypeVar("PackedMask")

FRAME = "frame"
BACKGROUND, OBJECT, TOP_LEFT, BOTTOM_RIGHT, END, UNUSED = range(6)
"""What each slot of a prompt holds."""
SPARE_SLOTS = 3
"""For a box and the end."""
_SCORED_PIXELS = 512


@dataclass(frozen=True)
class FoundMask(Generic[PackedMask]):
    """One mask, with its score and with its label or the number of its prompt."""

    pixels: PackedMask
    score: float
    label: str | None
    prompt: int | None


class Segmenter(Model):
    """A model that turns a frame into masks."""

    def __init__(self, spec: SegmentationSpec, executor: Executor, wanted: Mapping[str, Shape]) -> None:
        super().__init__(executor)
        self.spec, size = spec, spec.frame.size
        self._image_outputs = self._check_role("image", {FRAME: (size.height, size.width, 3)}, wanted)

    @abstractmethod
    def segmenting(
        self, frame: Frame, prompts: Sequence[ObjectPrompt], candidates: bool, pack: Callable[[Array], PackedMask]
    ) -> Steps[list[FoundMask[PackedMask]]]:
        """Each boolean mask goes through `pack` at once, so that many large ones are never held together."""

    def _looking(self, frame: Frame) -> Steps[StageTensors]:
        yield Step.sized("resize", frame.size)
        return (yield from self._call("image", {FRAME: fitted(FRAME, frame, self.spec.frame)}))


class SemanticSegmenter(Segmenter):
    """A segmenter that gives every pixel one of a fixed set of labels."""

    def __init__(self, spec: SegmentationSpec, executor: Executor) -> None:
        assert spec.labels is not None
        super().__init__(spec, executor, {"logits": (len(spec.labels), None, None)})
        self._labels = spec.labels

    def segmenting(
        self, frame: Frame, prompts: Sequence[ObjectPrompt], candidates: bool, pack: Callable[[Array], PackedMask]
    ) -> Steps[list[FoundMask[PackedMask]]]:
        """A mask for each label that some pixel has. Its score is the label's mean probability in a sample of them."""
        if prompts or candidates:
            raise PromptError("this model labels every pixel, and takes no prompts. Leave them out.")
        winners, logits = yield from self._labelling(frame)
        found: list[FoundMask[PackedMask]] = []
        for index, label in enumerate(self._labels):
            yield Step.sized("masks", winners.size)
            if (mask := winners == index).any():
                found.append(FoundMask(pack(mask), _score(logits, index, mask), label, None))
        return found

    def _answering(self, case: Case) -> Steps[Tensors]:
        winners, _ = yield from self._labelling(checked_frame(case.inputs.get(FRAME)))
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


class PromptableSegmenter(Segmenter):
    """A segmenter that finds the object at a point or in a box. It encodes a frame once for any number of prompts."""

    def __init__(self, spec: SegmentationSpec, executor: Executor) -> None:
        assert spec.prompting is not None
        super().__init__(spec, executor, {"latents": (1, None, None)})
        self._prompting, self._slots = spec.prompting, spec.prompting.max_points + SPARE_SLOTS
        given = {**self._image_outputs, "places": (1, self._slots, 2), "kinds": (1, self._slots)}
        self._check_role("prompt", given, {"logits": (None, None, None), "scores": (None,)})
        self._last: tuple[Frame, StageTensors] | None = None

    @property
    def interleaves(self) -> bool:
        return False  # It keeps the last frame's features.

    def segmenting(
        self, frame: Frame, prompts: Sequence[ObjectPrompt], candidates: bool, pack: Callable[[Array], PackedMask]
    ) -> Steps[list[FoundMask[PackedMask]]]:
        """For each prompt the best mask, or all candidates with the best first. A score is a predicted IoU."""
        features = yield from self._features(frame, prompts)
        found = []
        for number, prompt in enumerate(prompts):
            logits, scores = yield from self._decoding(features, prompt, frame)
            ranked = (1 + np.argsort(-scores[1:], kind="stable")).tolist()
            for index in ranked if candidates else [0 if self._is_clear(prompt, logits[0]) else ranked[0]]:
                mask = yield from _mask_of(logits[index], frame)
                yield Step.sized("masks", frame.size)
                found.append(FoundMask(pack(mask), float(scores[index]), prompt.label, number))
        return found

    def _answering(self, case: Case) -> Steps[Tensors]:
        frame, prompts, self._last = checked_frame(case.inputs.get(FRAME)), prompts_of_case(case.inputs), None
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

    def _features(self, frame: Frame, prompts: Sequence[ObjectPrompt]) -> Steps[StageTensors]:
        check_prompts(prompts, frame.shape[0], frame.shape[1], self._prompting.max_points)
        if self._last is None or not np.array_equal(self._last[0], frame):
            self._last = None  # On a GPU the stages are about to write over it, and may be dropped halfway.
            self._last = frame.copy(), (yield from self._looking(frame))
        return self._last[1]

    def _decoding(self, features: StageTensors, prompt: ObjectPrompt, frame: Frame) -> Steps[tuple[Floats, Floats]]:
        corners = [(prompt.box[:2], TOP_LEFT), (prompt.box[2:], BOTTOM_RIGHT)] if prompt.box else []
        used = [*((point, OBJECT) for point in prompt.points), *((point, BACKGROUND) for point in prompt.background)]
        used += [*corners, ((0, 0), END)]
        places, kinds = zip(*used, *[((0, 0), UNUSED)] * (self._slots - len(used)), strict=True)
        size = self.spec.frame.size
        # The half pixel is one of the resized frame's.
        shares = np.array(places) / frame.shape[1::-1] + 0.5 / np.array([size.width, size.height])
        given = features | {"places": shares[None].astype(np.float32), "kinds": np.array([kinds], np.int32)}
        outputs = yield from self._call("prompt", given)
        return self._finite("logits", outputs["logits"]), self._finite("scores", outputs["scores"])

    def _is_clear(self, prompt: ObjectPrompt, logits: Floats) -> bool:
        """One point could mean a part or the whole, and SAM was trained to offer candidates for it."""
        if prompt.box is None and len(prompt.points) + len(prompt.background) == 1:
            return False
        delta = self._prompting.stability_delta
        return bool((logits > delta).sum() >= self._prompting.min_stability * (logits > -delta).sum())


def checked_frame(value: Array | str | None) -> Frame:
    if value is None or isinstance(value, str):
        raise InputError(f"{FRAME!r}: expected an RGB frame, got {'none' if value is None else 'text'}")
    return as_frame(FRAME, value)


def _score(logits: Floats, index: int, mask: Array) -> float:
    places = np.flatnonzero(mask)
    rows, columns = np.divmod(places[:: -(-len(places) // _SCORED_PIXELS)], mask.shape[1])
    sampled = bilinear_at(logits, mask.shape[0], mask.shape[1], rows, columns)
    return float(np.mean(1 / np.exp(sampled - sampled[index]).sum(0)))


def _mask_of(logits: Floats, frame: Frame) -> Steps[Array]:
    height, width = frame.shape[:2]
    mask = np.empty((height, width), bool)
    for rows in bands(height, width):
        yield Step.sized("enlarge", mask[rows].size)
        mask[rows] = bilinear(logits, height, width, rows) > 0
    return mask
