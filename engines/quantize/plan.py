"""Which layers stay in float, so that a model's errors fit their budget. It runs nothing itself.

Errors are vectors with an entry for each figure of the verification, and count that figure's budget as 1.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np

from taktd.engines.arrays import Array

MOST_SPLITS = 12
# Beyond this the bundle would no longer be what its precision says.
_MOST_IN_FLOAT = 0.5
# A group is fragile if its share of the error is this many times its share of the cost.
_FRAGILE = 1.25
_WORTHWHILE_GAIN = 0.9


@dataclass(frozen=True)
class QuantizableLayer:
    """A product, a convolution or an attention that may stay in float, with its cost in one request."""

    stage: str
    name: str
    operations: int
    weights: int


@dataclass(frozen=True, eq=False)
class _LayerGroup:
    layers: Sequence[QuantizableLayer]
    variances: Array
    """The squares of the errors when only these are quantized. Those of the groups roughly add up."""


Trial = Callable[[Sequence[QuantizableLayer]], Array]


def find_plan(
    layers: Sequence[QuantizableLayer], errors: Array, errors_with_only: Trial, errors_without: Trial
) -> list[QuantizableLayer]:
    """The layers to keep in float. `errors` are those with none kept."""
    groups, unplanned = _measured_groups(layers, errors_with_only, np.zeros_like(errors)), errors.max()
    kept: list[QuantizableLayer] = []
    while group := _most_fragile(groups, int(errors.argmax()), kept, layers):
        before = sum(each.variances for each in groups)
        groups.remove(group)
        kept += group.layers
        errors = errors * np.sqrt(1 - group.variances / np.maximum(before, np.finfo(float).tiny))
        if errors.max() <= 1 and (errors := errors_without(kept)).max() <= 1:  # Predicted, and then measured.
            return kept
    return kept if kept and errors_without(kept).max() < _WORTHWHILE_GAIN * unplanned else []


def _measured_groups(layers: Sequence[QuantizableLayer], errors_with_only: Trial, unknown: Array) -> list[_LayerGroup]:
    """Halving the most harmful group again and again finds one fragile layer among hundreds in a few trials."""
    groups = [_LayerGroup(layers, unknown)]
    for _ in range(MOST_SPLITS):
        if not (divisible := [group for group in groups if len(group.layers) > 1]):
            break
        groups.remove(worst := max(divisible, key=lambda group: float(group.variances.max())))
        middle = len(worst.layers) // 2
        groups += [
            _LayerGroup(half, errors_with_only(half) ** 2) for half in (worst.layers[:middle], worst.layers[middle:])
        ]
    return groups


def _most_fragile(
    groups: Sequence[_LayerGroup], figure: int, kept: list[QuantizableLayer], layers: Sequence[QuantizableLayer]
) -> _LayerGroup | None:
    def harm(group: _LayerGroup) -> float:
        return float(group.variances[figure]) / _cost(group.layers, layers)

    affordable = [group for group in groups if _cost([*kept, *group.layers], layers) <= _MOST_IN_FLOAT]
    best = max(affordable, key=harm, default=None)
    usual = sum(group.variances[figure] for group in groups) / (1 - _cost(kept, layers))
    return best if best and harm(best) > _FRAGILE * usual else None


def _cost(some: Collection[QuantizableLayer], layers: Collection[QuantizableLayer]) -> float:
    """Their share of the arithmetic and of the memory, which count alike."""
    operations = sum(layer.operations for layer in some) / sum(layer.operations for layer in layers)
    return (operations + sum(layer.weights for layer in some) / sum(layer.weights for layer in layers)) / 2
