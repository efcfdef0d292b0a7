"""A sweep as a picture: success with its interval, one panel per scene."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from matplotlib.figure import Figure

from taktd.runtime.evaluation.cells import Result

# The first of these that varies goes along the axis.
_AXES = {
    "delay_ticks": "delay (ticks)",
    "horizon": "horizon (rows)",
    "mode": "mode",
    "model": "model",
    "control": "control",
}


def plot_sweep(results: Sequence[Result], path: Path) -> None:
    cells = [asdict(result.cell) for result in results]
    along, *in_label = [name for name in _AXES if len({cell[name] for cell in cells}) > 1] or ["delay_ticks"]
    scenes = list(dict.fromkeys(cell["scene"] for cell in cells))
    figure = Figure(figsize=(5 * len(scenes), 3.6), layout="constrained")
    for scene, panel in zip(scenes, figure.subplots(1, len(scenes), sharey=True, squeeze=False)[0], strict=True):
        curves: defaultdict[str, list[Result]] = defaultdict(list)
        for cell, result in zip(cells, results, strict=True):
            if cell["scene"] == scene:
                label = ", ".join(f"horizon {cell[name]}" if name == "horizon" else cell[name] for name in in_label)
                curves[label.replace("$", r"\$")].append(result)
        for label, points in curves.items():
            x = [getattr(point.cell, along) for point in points]
            (line,) = panel.plot(x, [100 * point.successes / point.episodes for point in points], "o-", label=label)
            low, high = ([100 * point.wilson_95[side] for point in points] for side in (0, 1))
            panel.vlines(x, low, high, line.get_color(), alpha=0.5)
        panel.set(title=f"{scene} (simulated)", xlabel=_AXES[along], ylim=(0, 102), xticks=x)
        panel.grid(alpha=0.3)
    figure.axes[0].set_ylabel("success (%), with 95% interval")
    if in_label:
        figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right upper")
    figure.savefig(path, dpi=110)
