"""A sweep: every combination of the conditions on the same episodes, and its results."""

import atexit
import itertools
import logging
import math
import multiprocessing
import signal
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from taktd.engines.builtin import SIM_CALIBRATION, SIM_POLICY
from taktd.engines.bundle.manifest import Precision
from taktd.engines.progress import Progress
from taktd.robots import Client
from taktd.robots.errors import failure
from taktd.robots.sim.graphics import require_simulator
from taktd.robots.sim.tasks import TASKS
from taktd.runtime.errors import StartupError
from taktd.runtime.evaluation.episodes import SMOOTHNESS, Cell, EpisodeOutcome, bind_to_simulator, run_episode
from taktd.runtime.launch import launch_daemon
from taktd.runtime.measuring.energy import await_idle_power, settled_energy

if TYPE_CHECKING:
    from taktd.robots.sim.robot import SimRobot

# Real time does not count, so a large model may take as long as it needs.
_TIMEOUT_S = 600.0
_EPISODES_PER_BATCH = 25
_Z_95 = 1.959963984540054


# Here the closed loop is the judge, so only a broken conversion is refused.
_ANYTHING_SANE = {"action_max_sigma": 10.0, "action_rms_sigma": 1, "latent_drift": 1}


# The first of these that varies goes along a plot's axis.
_AXES = {
    "delay_ticks": "delay (ticks)",
    "horizon": "horizon (rows)",
    "mode": "mode",
    "model": "model",
    "control": "control",
}


@dataclass(frozen=True)
class CellResult:
    """The figures of one cell, over all its episodes."""

    cell: Cell
    episodes: int
    successes: int
    wilson_95: tuple[float, float]
    successes_by_task: dict[str, int]
    mean_ticks: float | None
    """Of the successful episodes."""
    seam_jump_sigma: float | None
    seam_step_sigma: float | None
    step_sigma: float | None
    starved_ticks: int
    energy: dict[str, Any]
    """As health gives it for a model, with `j_per_success`: all episodes' joules over the successful ones."""


@dataclass(frozen=True)
class Sweep:
    """The values of each condition, and the seeds on which every combination is run."""

    bundles: Sequence[Path]
    scenes: Sequence[str]
    controls: Sequence[str]
    modes: Sequence[str]
    horizons: Sequence[int]
    """Empty for each bundle's own."""
    delays_ticks: Sequence[int]
    seeds: range
    backend: str = "cpu"
    emulate: bool = False
    sysfs: Path = Path("/sys")

    def run(self, processes: int, progress: Progress) -> list[CellResult]:
        require_simulator()
        progress("Starting the daemon")
        with ExitStack() as stack:
            # One thread: the results must not depend on the machine, and the simulator needs the other cores.
            settings = [
                f"--backend={self.backend}",
                "--threads=1",
                f"--sysfs-root={self.sysfs}",
                *(["--emulate"] if self.emulate else []),
            ]
            folders = [str(path.absolute()) for path in self.bundles]
            daemon = stack.enter_context(launch_daemon([*folders, *settings], progress=progress))
            client = stack.enter_context(Client(daemon.endpoint))
            models = {model["name"]: model for model in client.describe()["models"]}
            # A world model may be there as a policy's encoder.
            policies = [model for model in models.values() if model["kind"] == "policy"] or models.values()
            cells = [cell for model in policies for cell in self._cells(model)]
            await_idle_power(client, models[cells[0].model])
            pool = stack.enter_context(_simulators(processes))
            size = min(_EPISODES_PER_BATCH, -(-len(self.seeds) // processes))
            batches = [self.seeds[start : start + size] for start in range(0, len(self.seeds), size)]
            pending = [[pool.submit(_run_batch, daemon.endpoint, cell, seeds) for seeds in batches] for cell in cells]
            results = []
            for number, futures in enumerate(pending, 1):
                outcomes: list[EpisodeOutcome] = []
                for future in futures:
                    progress(f"Cell {number} of {len(cells)}: {len(outcomes)} of {len(self.seeds)} episodes")
                    while wait([future], timeout=1).not_done:
                        if daemon.process.poll() is not None:
                            raise StartupError(
                                f"the daemon has died:\n{daemon.log.read_text(errors='replace').strip()}"
                            )
                    outcomes += future.result()
                results.append(outcomes)
            energies = settled_energy(client, [(models[cell.model], cell.account) for cell in cells])
            return list(map(_summarize, cells, results, energies))

    def _cells(self, model: dict[str, Any]) -> Iterator[Cell]:
        policy = bind_to_simulator(model).policy
        if (longest := max(self.horizons, default=0)) > policy.rows:
            raise failure(
                "invalid_argument", f"--horizon: expected at most the chunk's {policy.rows} rows, got {longest}"
            )
        horizons = self.horizons or [policy.execute_rows]
        for conditions in itertools.product(self.scenes, self.controls, self.modes, horizons, self.delays_ticks):
            yield Cell(
                model["name"],
                model["precision"],
                *conditions,
                emulated=model["emulated"],
                solver_steps=model["solver_steps"],
            )


def wilson_interval(successes: int, trials: int) -> tuple[float, float]:
    pull = _Z_95**2
    centre = (successes + pull / 2) / (trials + pull)
    half = _Z_95 * math.sqrt(successes * (trials - successes) / trials + pull / 4) / (trials + pull)
    return max(centre - half, 0.0), min(centre + half, 1.0)


def sim_policy(precision: Precision, steps: int | None, for_gpu: bool, scratch: Path, progress: Progress) -> Path:
    """The built-in policy at that precision and number of solver steps.

    One that is not shipped is made in `scratch`.
    """
    if steps is None and (precision == "fp32" or (precision in SIM_POLICY and not for_gpu)):
        return SIM_POLICY[precision]
    from taktd.engines.convert.options import CPU_PRECISIONS, ConvertOptions
    from taktd.engines.convert.pipeline import convert

    name = f"sim-policy-{precision}" + (f"-{steps}-steps" if steps else "")
    progress(f"Making {name}")
    options = ConvertOptions(
        precision,
        None if precision == "fp32" else SIM_CALIBRATION,
        tolerance=_ANYTHING_SANE,
        only_for="gpu" if for_gpu or precision not in CPU_PRECISIONS else "cpu",
        times_kernels=False,
        solver_steps=steps,
    )
    return convert(str(SIM_POLICY["fp32"]), scratch / name, options)[0].folder


def plot_sweep(results: Sequence[CellResult], path: Path) -> None:
    """Draws success with its interval, one panel for each scene."""
    from matplotlib.figure import Figure

    cells = [asdict(result.cell) for result in results]
    along, *in_label = [name for name in _AXES if len({cell[name] for cell in cells}) > 1] or ["delay_ticks"]
    scenes = list(dict.fromkeys(cell["scene"] for cell in cells))
    figure = Figure(figsize=(5 * len(scenes), 3.6), layout="constrained")
    for scene, panel in zip(scenes, figure.subplots(1, len(scenes), sharey=True, squeeze=False)[0], strict=True):
        curves: defaultdict[str, list[CellResult]] = defaultdict(list)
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


@contextmanager
def _simulators(processes: int) -> Iterator[ProcessPoolExecutor]:
    others = multiprocessing.active_children()
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"), _prepare_worker) as pool:
        try:
            yield pool
        except BaseException:
            # The pool would wait for every batch, and those would wait for a daemon that Ctrl-C has stopped too.
            for worker in {*multiprocessing.active_children()} - {*others}:
                worker.terminate()
            raise


def _prepare_worker() -> None:
    """Interrupts are the parent's to handle, and holds are results, not warnings."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    logging.getLogger("taktd.control").setLevel(logging.ERROR)


@cache
def _robot_of_this_process() -> "SimRobot":
    from taktd.robots.sim.robot import SimRobot

    robot = SimRobot()
    atexit.register(robot.close)
    return robot


def _run_batch(endpoint: str, cell: Cell, seeds: range) -> list[EpisodeOutcome]:
    with Client(endpoint, _TIMEOUT_S) as client:
        description = client.describe_model(cell.model)
        return [run_episode(_robot_of_this_process(), client, description, cell, seed) for seed in seeds]


def _summarize(cell: Cell, outcomes: Sequence[EpisodeOutcome], energy: dict[str, Any]) -> CellResult:
    def pooled_mean(name: str) -> float | None:
        spreads = [outcome.smoothness[name] for outcome in outcomes if name in outcome.smoothness]
        samples = sum(spread.count for spread in spreads)
        return math.fsum(spread.mean * spread.count for spread in spreads) / samples if samples else None

    won = [outcome for outcome in outcomes if outcome.succeeded]
    is_metered_whole = energy["chunks"] == sum(outcome.chunks for outcome in outcomes)
    return CellResult(
        cell=cell,
        episodes=len(outcomes),
        successes=len(won),
        wilson_95=wilson_interval(len(won), len(outcomes)),
        successes_by_task={task.name: sum(outcome.task == task.name for outcome in won) for task in TASKS},
        mean_ticks=fmean(outcome.ticks for outcome in won) if won else None,
        starved_ticks=sum(outcome.starved_ticks for outcome in outcomes),
        energy=energy | {"j_per_success": energy["active_j"] / len(won) if won and is_metered_whole else None},
        **{name: pooled_mean(name) for name in SMOOTHNESS},
    )
