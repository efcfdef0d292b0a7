"""What a family makes of a checkpoint."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from taktd.engines.bundle.manifest import AnswerSource, Role
from taktd.engines.bundle.policy_spec import PolicySpec
from taktd.engines.checkpoint.tensors import Tensors
from taktd.engines.graph.builder import Graph


@dataclass(frozen=True)
class StageRecipe:
    name: str
    role: Role
    build: Callable[[bool], Graph]
    """Given whether the graph is to be portable. Called for one stage at a time, to hold few weights in memory."""


@dataclass(frozen=True)
class Recipe:
    family: str
    spec: PolicySpec
    tokenizer: dict[str, Any]
    stages: list[StageRecipe]
    tensors: Tensors
    notes: list[str]
    answers_from: AnswerSource = "lerobot"
    """What wrote the answers in the cases that come with such a checkpoint."""
