"""A policy's chunks against what the demonstrator did next, in float32 and as quantized, as figures and as a plot.

A policy need not copy its demonstrator, so no limit applies. Quantizing should not widen the distance.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from taktd.engines.arrays import Floats
from taktd.engines.errors import CaseError
from taktd.engines.kinds.cases import rms
from taktd.engines.kinds.policy.accuracy import JointError, joint_errors
from taktd.engines.kinds.policy.spec import Action
from taktd.engines.verify.dataset.samples import DatasetSample

_EPISODES_DRAWN = 3


@dataclass(frozen=True)
class DemonstrationError:
    """The distance of one model's chunks from the recorded actions."""

    action_rms_sigma: float
    joints: list[JointError]


class Demonstrations:
    """The chunks that one or two models gave for a dataset's frames, with the actions that were recorded after each."""

    def __init__(self, action: Action, fps: float) -> None:
        self._action, self._fps = action, fps
        self._recorded: dict[int, Floats] = {}
        self._chunks: dict[str, list[tuple[int, int, Floats]]] = {}

    @property
    def episodes(self) -> list[int]:
        return sorted(self._recorded)

    def add(self, model: str, sample: DatasetSample, chunk: Floats) -> None:
        """Rows beyond the episode's end are left out."""
        if (episode := sample.episode.index) not in self._recorded:
            self._recorded[episode] = sample.view.actions(sample.episode)
        self._chunks.setdefault(model, []).append((episode, sample.row, chunk[: sample.episode.length - sample.row]))

    def errors(self) -> dict[str, DemonstrationError]:
        """By the names that `add` was given."""
        errors = {}
        for model, chunks in self._chunks.items():
            parts = [chunk - self._recorded[episode][row : row + len(chunk)] for episode, row, chunk in chunks]
            joints = joint_errors(self._action, np.concatenate(parts))
            errors[model] = DemonstrationError(rms(np.array([joint.rms_sigma for joint in joints])), joints)
        return errors

    def plot(self, path: Path, labels: dict[str, str]) -> None:
        """A row for each joint and a column for each of a few episodes. `labels` are the models' for the legend."""
        from matplotlib.figure import Figure

        episodes = list(self._recorded)[:_EPISODES_DRAWN]
        names = self._action.names or [f"joint {index}" for index in range(self._action.size)]
        figure = Figure((4.5 * len(episodes), 1.6 * len(names) + 1), layout="constrained")
        grid = figure.subplots(len(names), len(episodes), sharex="col", sharey="row", squeeze=False)
        for (joint, column), axes in np.ndenumerate(grid):
            recorded = self._recorded[episode := episodes[column]][:, joint]
            axes.plot(np.arange(len(recorded)) / self._fps, recorded, "0.7", linewidth=3, label="recorded")
            for (model, chunks), style in zip(self._chunks.items(), ("C0-", "C1--"), strict=False):
                for _, row, chunk in (each for each in chunks if each[0] == episode):
                    times_s = (row + np.arange(len(chunk))) / self._fps
                    axes.plot(times_s, chunk[:, joint], style, marker=".", markevery=[0], label=labels[model])
            axes.set_title(f"episode {episode}" if joint == 0 else "")
            axes.set_xlabel("seconds" if joint == len(names) - 1 else "")
            axes.set_ylabel(names[joint] if column == 0 else "", parse_math=False)
        lines, texts = grid[0, 0].get_legend_handles_labels()
        legend = dict(zip(texts, lines, strict=True))
        figure.legend(legend.values(), legend, loc="outside upper center", ncols=len(legend))
        try:
            figure.savefig(path)
        except OSError as cause:
            raise CaseError(f"cannot write {path}: {cause.strerror}") from cause
