"""Every combination of the conditions, on the same episodes."""

import atexit
import itertools
import multiprocessing
import signal
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from taktd.engines.progress import Progress
from taktd.robots import Client
from taktd.robots.errors import failure
from taktd.robots.sim.graphics import require_simulator
from taktd.robots.sim.tasks import TASKS
from taktd.runtime.errors import StartupError
from taktd.runtime.evaluation.cells import SMOOTHNESS, Cell, Result, wilson_interval
from taktd.runtime.evaluation.episode import Outcome, bind_to_simulator, run_episode
from taktd.runtime.launch import launch_daemon
from taktd.runtime.measuring.metering import await_idle_power, settled_energy

if TYPE_CHECKING:
    from taktd.robots.sim.robot import SimRobot

# Real time does not count, so a large model may take as long as it needs.
_TIMEOUT_S = 600.0
_EPISODES_PER_BATCH = 25


@dataclass(frozen=True)
class Sweep:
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

    def run(self, processes: int, progress: Progress) -> list[Result]:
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
                outcomes: list[Outcome] = []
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


@contextmanager
def _simulators(processes: int) -> Iterator[ProcessPoolExecutor]:
    others = multiprocessing.active_children()
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"), _leave_interrupts_to_parent) as pool:
        try:
            yield pool
        except BaseException:
            # The pool would wait for every batch, and those would wait for a daemon that Ctrl-C has stopped too.
            for worker in {*multiprocessing.active_children()} - {*others}:
                worker.terminate()
            raise


def _leave_interrupts_to_parent() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)


@cache
def _robot_of_this_process() -> "SimRobot":
    from taktd.robots.sim.robot import SimRobot

    robot = SimRobot()
    atexit.register(robot.close)
    return robot


def _run_batch(endpoint: str, cell: Cell, seeds: range) -> list[Outcome]:
    with Client(endpoint, _TIMEOUT_S) as client:
        description = client.describe_model(cell.model)
        return [run_episode(_robot_of_this_process(), client, description, cell, seed) for seed in seeds]


def _summarize(cell: Cell, outcomes: Sequence[Outcome], energy: dict[str, Any]) -> Result:
    def mean(values: list[Any]) -> float | None:
        return fmean(values) if values else None

    won = [outcome for outcome in outcomes if outcome.succeeded]
    is_metered_whole = energy["chunks"] == sum(outcome.chunks for outcome in outcomes)
    return Result(
        cell=cell,
        episodes=len(outcomes),
        successes=len(won),
        wilson_95=wilson_interval(len(won), len(outcomes)),
        successes_by_task={task.name: sum(outcome.task == task.name for outcome in won) for task in TASKS},
        mean_ticks=mean([outcome.ticks for outcome in won]),
        starved_ticks=sum(outcome.starved_ticks for outcome in outcomes),
        energy=energy | {"j_per_success": energy["active_j"] / len(won) if won and is_metered_whole else None},
        **{name: mean([value for outcome in outcomes for value in outcome.smoothness[name]]) for name in SMOOTHNESS},
    )
