"""A toy kind of model, which mixes a frame's mean colour into a few numbers. It is the example in docs/extending.md."""

import itertools

import numpy as np

from taktd.engines.bundle.schema import Spec
from taktd.engines.kinds.base import FrameField, Kind, Model, Reply, Task
from taktd.engines.kinds.cases import DRIFT_LIMITS, Case, Scorer, drift, take_answers
from taktd.engines.kinds.images import fitted, tabletop
from taktd.engines.kinds.inputs import Picture, as_frame


class TintSpec(Spec):
    kind = "tint"

    frame: Picture


class TintModel(Model):
    def __init__(self, spec, executor):
        super().__init__(executor)
        self._picture, size = spec.frame, spec.frame.size
        self._check_role("look", {"frame": (size.height, size.width, 3)}, {"tint": (None,)})

    def looking(self, frame):
        outputs = yield from self._call("look", {"frame": fitted("frame", as_frame("frame", frame), self._picture)})
        return self._finite("tint", outputs["tint"])

    def _answering(self, case):
        return {"tint": (yield from self.looking(case.inputs["frame"]))}


class Look(Task[TintModel]):
    frame: FrameField

    @property
    def inputs(self):
        return {"frame": self.frame}

    def run(self, model, inputs):
        return Reply(arrays={"tint": (yield from model.looking(inputs["frame"]))})


class TintScorer(Scorer):
    def score(self, case, found):
        return {"tint_error": drift(case, "tint", found["tint"])}


class TintKind(Kind[TintSpec]):
    spec_type = TintSpec
    operations = {"look": Look}  # noqa: RUF012
    answer_keys = ("tint",)

    def describe(self):
        return {"inputs": [{"name": "frame", "aliases": []} | self.spec.frame.describe()]}

    def model(self, executor, encoder=None):
        return TintModel(self.spec, executor)

    def case_from(self, name, arrays):
        answers = take_answers(name, arrays, self.answer_keys)
        return Case(name, arrays, answers)

    def synthetic_cases(self, seed):
        rng = np.random.default_rng(seed)
        return (Case(f"case {index}", {"frame": tabletop(rng, self.spec.frame.size)}) for index in itertools.count())

    def default_limits(self, precision):
        return {"tint_error": DRIFT_LIMITS[precision]}

    def scorer(self):
        return TintScorer()
