"""What a family makes of a checkpoint, and an importer of a user's files."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from taktd.engines.bundle.manifest import AnswerSource, Precision, Rate, Role
from taktd.engines.bundle.schema import Spec
from taktd.engines.bundle.store import Bundle, record_file
from taktd.engines.families.checkpoint.weights import Weights
from taktd.engines.graph.builder import Graph
from taktd.engines.kinds.policy.spec import PolicySpec

VISION_STAGE = "vision"
"""The name of a policy's image encoder, which is most of its work and reads nothing but frames."""


@dataclass(frozen=True)
class StageRecipe:
    """One stage of a model, and the way to build its graph."""

    name: str
    role: Role
    build: Callable[[bool], Graph] | Path
    """Given whether the graph is to be portable. Called for one stage at a time, to hold few weights in memory.

    A path is that of a TensorRT plan, which is copied.
    """
    rate: Rate = "same"
    role_on_gpu: Role | None = None
    namespace: str = ""


@dataclass(frozen=True)
class Recipe:
    """A model of any kind as its source describes it, before any graph is built."""

    family: str
    spec: Spec
    stages: list[StageRecipe]
    tensors: Weights | None
    """None for a user's own graphs, which are the same for every device."""
    notes: list[str] = field(default_factory=list)
    documents: dict[str, Any] = field(default_factory=dict)
    """The JSON files that the spec names, such as a tokenizer."""
    answers_from: AnswerSource = "given"
    """What wrote the answers in the cases that come with such a source."""
    precision: Precision = "fp32"
    encoder: Bundle | None = None
    """The world model whose latents it reads."""

    @property
    def is_imported(self) -> bool:
        """Whether its graphs are a user's own."""
        return self.family == "imported"


def policy_recipe(
    family: str,
    spec: PolicySpec,
    tokenizer: dict[str, Any],
    stages: list[StageRecipe],
    tensors: Weights,
    notes: list[str],
    answers_from: AnswerSource = "lerobot",
) -> Recipe:
    documents = {spec.instruction.tokenizer: tokenizer} if spec.instruction and spec.instruction.tokenizer else {}
    return Recipe(family, spec, stages, tensors, notes, documents, answers_from)


def vision_stage(spec: PolicySpec, build: Callable[[int, bool], Graph]) -> StageRecipe:
    """`build` is given the number of images too. A GPU takes them as one batch, unless some may be left out."""
    if not all(camera.required for camera in spec.cameras):
        return StageRecipe(VISION_STAGE, "camera", partial(build, 1))
    cameras = spec.most_views
    return StageRecipe(VISION_STAGE, "camera", lambda gpu: build(cameras if gpu else 1, gpu), role_on_gpu="encode")


def latent_space_of(weights: Path) -> str:
    return record_file(weights).sha256[:16]
