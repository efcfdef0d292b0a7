"""Training statistics, and the scaling that each of LeRobot's normalisation modes makes of them."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from taktd.engines.arrays import Array
from taktd.engines.errors import CheckpointError, listing
from taktd.engines.families.checkpoint.config import NormalizationMode
from taktd.engines.families.checkpoint.tensors import Tensors
from taktd.engines.kinds.inputs import Statistics
from taktd.engines.kinds.policy.spec import Scaling

Table = dict[str, dict[str, Array]]
"""Feature name, then statistic name."""

DEFAULT_EPS = 1e-8
EMBEDDED_PATTERN = r"(?:normalize_inputs|normalize_targets|unnormalize_outputs)\..*"

_DATASET_SEPARATOR = ".buffer."
_NEEDED = {
    "MEAN_STD": ("mean", "std"),
    "MIN_MAX": ("min", "max"),
    "QUANTILES": ("q01", "q99"),
    "QUANTILE10": ("q10", "q90"),
}


def read_table(tensors: Tensors) -> Table:
    """A processor's state file, whose names are `<feature>.<statistic>`."""
    table: Table = {}
    for name in tensors.names:
        feature, _, statistic = name.rpartition(".")
        table.setdefault(feature, {})[statistic] = tensors.raw(name)
    return table


def read_embedded_table(tensors: Tensors, module: str, features: Collection[str]) -> Table:
    """Statistics as older checkpoints hold them: `<module>.[<dataset>_]buffer_<feature>.<statistic>`."""
    dotted = {feature.replace(".", "_"): feature for feature in features}
    table: Table = {}
    for name in tensors.names:
        if match := re.fullmatch(rf"{module}\.(?:(.+?)_)?buffer_(.+)\.(\w+)", name):
            dataset, feature, statistic = match.groups()
            prefix = dataset + _DATASET_SEPARATOR if dataset else ""
            table.setdefault(prefix + dotted.get(feature, feature), {})[statistic] = tensors.raw(name)
    return table


def datasets_in(table: Table) -> set[str]:
    return {key.partition(_DATASET_SEPARATOR)[0] for key in table if _DATASET_SEPARATOR in key}


def select_dataset(table: Table, dataset: str) -> Table:
    """File one dataset's statistics under the plain feature names."""
    prefix = dataset + _DATASET_SEPARATOR
    return table | {key.removeprefix(prefix): values for key, values in table.items() if key.startswith(prefix)}


@dataclass(frozen=True)
class Normalizer:
    """One normalising or un-normalising step: the mode of each feature that it touches, and its statistics."""

    where: str
    modes: Mapping[str, NormalizationMode]
    table: Table
    eps: float = DEFAULT_EPS

    def width(self, feature: str) -> int | None:
        """How many values the feature had in training, if its statistics tell."""
        needed = (name for pair in _NEEDED.values() for name in pair)
        return next((self.table[feature][name].size for name in needed if name in self.table.get(feature, {})), None)

    def statistics(self, feature: str, size: int) -> Statistics:
        return {
            name: values.astype(np.float64).ravel().tolist()
            for name, values in self.table.get(feature, {}).items()
            if name != "count" and values.size == size and np.isfinite(values).all()
        }

    def scaling(self, feature: str, size: int, *, inverse: bool = False) -> Scaling:
        mode = self.modes.get(feature, "IDENTITY")
        if mode == "IDENTITY":
            return Scaling.identity(size)
        first, second = (self._values(feature, name, size) for name in _NEEDED[mode])
        if mode == "MEAN_STD":
            # LeRobot adds eps when it divides by the deviation, but not when it multiplies.
            offset, scale = first, second if inverse else second + self.eps
        else:
            scale = np.where(second == first, self.eps, second - first) / 2
            offset = first + scale
        return Scaling(mode=mode, offset=offset.tolist(), scale=scale.tolist())

    def _values(self, feature: str, name: str, size: int) -> Array:
        if feature not in self.table:
            raise self._missing(feature)
        values = self.table[feature].get(name)
        subject = f"{self.where}: {self.modes[feature]} needs the statistic '{feature}.{name}'"
        if values is None:
            raise CheckpointError(f"{subject}, but there is only {listing(sorted(self.table[feature]))}")
        if values.size != size:
            raise CheckpointError(f"{subject} with {size} values, but it has {values.size}")
        if not np.isfinite(values).all():
            raise CheckpointError(f"{subject}, but it holds NaN or infinity: it was never filled from a dataset")
        return values.astype(np.float64).ravel()

    def _missing(self, feature: str) -> CheckpointError:
        # LeRobot passes such a feature through unchanged, which sends normalised values to the motors.
        problem = f"{self.where}: {feature!r} is to be normalised by {self.modes[feature]} but has no statistics"
        candidates = sorted(key for key in self.table if key.endswith(_DATASET_SEPARATOR + feature))
        if candidates:
            example = candidates[0].partition(_DATASET_SEPARATOR)[0]
            return CheckpointError(
                f"{problem} under that name, only {listing(candidates)}. "
                f"Choose the dataset that matches your robot, for example --statistics {example}."
            )
        return CheckpointError(
            f"{problem}; there are some for {listing(sorted(self.table))}. Restore the statistics from training, "
            f"or pass --unnormalized {feature} if the policy was trained on raw values."
        )
