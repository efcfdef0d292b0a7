"""The commands that drive the simulator: taktd demo and eval"""

import os
from collections.abc import Collection
from dataclasses import asdict, astuple, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from taktd.engines.bundle.scratch import scratch_folder
from taktd.robots import RunReport
from taktd.robots.control.action_queue import DEFAULT_MODE, mode_named
from taktd.robots.sim.graphics import SimulatorUnavailable, require_simulator
from taktd.robots.sim.tasks import EPISODE_TICKS, HZ
from taktd.runtime.cli.options import BackendName, BackendOption, EmulateFlag, PrecisionChoice, SysfsOption, check_plot
from taktd.runtime.cli.output import JsonFlag, figure, print_json, print_line, print_table, progress
from taktd.runtime.errors import StartupError
from taktd.runtime.evaluation.episodes import CONTROLS, EVALUATED_MODES, FIRST_TRAINING_SEED, SCENES

if TYPE_CHECKING:
    from taktd.runtime.evaluation.sweep import CellResult

_MAX_EPISODES = 100_000
_MAX_HORIZON_ROWS = 10_000
_MAX_SOLVER_STEPS = 10
_MAX_DEFAULT_JOBS = 4
_PRECISIONS = [precision.value for precision in PrecisionChoice]


def demo(
    output: Annotated[Path, typer.Option(metavar="DIR", help="Where to leave the pictures.")] = Path("taktd-demo"),
    episodes: Annotated[int, typer.Option(min=1, max=100, help="The second four have the object moved.")] = 8,
    mode: Annotated[str, typer.Option(metavar="M", help="sync, async, ensemble or rtc.")] = DEFAULT_MODE,
    delay_ms: Annotated[int, typer.Option(min=0, max=1000, help="Hold each answer back to this latency.")] = 60,
    replay: Annotated[bool, typer.Option("--replay", help="Replay a recording, even if the simulator works.")] = False,
) -> None:
    """Drive a simulated robot through a daemon in real time, and leave a video and a timeline."""
    from taktd.runtime.demo.pictures import draw_timeline, write_video
    from taktd.runtime.demo.run import run_demo
    from taktd.runtime.demo.scenarios import RecordedScenario, SimulatedScenario

    mode_named(mode)
    advice = None
    try:
        if not replay:
            require_simulator()
    except SimulatorUnavailable as error:
        replay, advice = True, f"This was a replay, not the full demo: {error}"
    try:
        output.mkdir(parents=True, exist_ok=True)
    except OSError as cause:
        raise StartupError(
            f"cannot make the folder {output}: {cause.strerror}. Choose another with --output."
        ) from cause

    print_line("Replaying a recorded episode: its pictures do not react to the actions." if replay else "Simulating.")
    print_line(
        f"Starting a daemon with the built-in models. The policy's answers are held back to {delay_ms} ms, on purpose."
    )
    scenario = RecordedScenario() if replay else SimulatedScenario(episodes)
    try:
        run = run_demo(scenario, mode, delay_ms / 1e3, print_line)
        _print_report(run.report)
        print_line("\nDrawing the video.")
        video, timeline = output / "demo.gif", output / "timeline.png"
        try:
            draw_timeline(run, timeline)
            write_video(scenario, run, video)
        except OSError as cause:
            raise StartupError(f"cannot write to {output}: {cause}. Choose another folder with --output.") from cause
    finally:
        scenario.close()
    print_line(f"Wrote {video} and {timeline}.")
    if advice:
        print_line(advice)


def evaluate(
    bundles: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="BUNDLE",
            help="Policies for the simulator, and any encoders that they name. Default: the built-in policy.",
        ),
    ] = None,
    episodes: Annotated[int, typer.Option(min=1, max=_MAX_EPISODES, help="Per cell, over the four tasks.")] = 40,
    mode: Annotated[str, typer.Option(metavar="M,...", help=f"{', '.join(EVALUATED_MODES)}, or all.")] = DEFAULT_MODE,
    delay_ticks: Annotated[str, typer.Option(metavar="D,...", help=f"How late each chunk is, at {HZ} Hz.")] = "0",
    horizon: Annotated[
        str | None, typer.Option(metavar="ROWS,...", help="Rows played between observations. Default: the bundle's.")
    ] = None,
    precision: Annotated[
        str | None, typer.Option(metavar="P,...", help=f"Of the built-in policy: {', '.join(_PRECISIONS)}.")
    ] = None,
    solver_steps: Annotated[
        str | None, typer.Option(metavar="N,...", help="Of the built-in policy, which was trained with 10.")
    ] = None,
    scene: Annotated[str, typer.Option(metavar="S,...", help="static, or disturbed: the object is moved.")] = "static",
    control: Annotated[str, typer.Option(metavar="C,...", help=f"{', '.join(CONTROLS)}.")] = "none",
    seed: Annotated[int, typer.Option(min=0, max=FIRST_TRAINING_SEED - _MAX_EPISODES, help="The first episode's.")] = 0,
    jobs: Annotated[int | None, typer.Option(min=1, max=64, help="Simulator processes. They change no result.")] = None,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Also draw the table: .png, .svg or .pdf.")] = None,
    backend: BackendOption = BackendName.cpu,
    emulate: EmulateFlag = False,
    sysfs_root: SysfsOption = Path("/sys"),
    as_json: JsonFlag = False,
) -> None:
    """Measure closed-loop success on the simulator. Give several values, with commas, for a sweep."""
    from taktd.runtime.evaluation.sweep import Sweep, plot_sweep, sim_policy

    if bundles and (precision or solver_steps):
        flag = "--precision" if precision else "--solver-steps"
        raise typer.BadParameter("a bundle has its own; give one BUNDLE for each", param_hint=flag)
    counts = (
        [None] if solver_steps is None else _numbers(solver_steps, range(1, _MAX_SOLVER_STEPS + 1), "--solver-steps")
    )
    precisions = [] if bundles else _names(precision or "fp32", _PRECISIONS, "--precision")
    sweep = Sweep(
        bundles=bundles or [],
        scenes=_names(scene, SCENES, "--scene"),
        controls=_names(control, CONTROLS, "--control"),
        modes=_names(mode, EVALUATED_MODES, "--mode"),
        horizons=[] if horizon is None else _numbers(horizon, range(1, _MAX_HORIZON_ROWS + 1), "--horizon"),
        delays_ticks=_numbers(delay_ticks, range(EPISODE_TICKS), "--delay-ticks"),
        seeds=range(seed, seed + episodes),
        backend=backend.value,
        emulate=emulate,
        sysfs=sysfs_root,
    )
    if plot is not None:
        check_plot(plot)
    with progress() as announce, scratch_folder() as scratch:
        for_gpu = emulate or backend is not BackendName.cpu
        built_in = [
            sim_policy(PrecisionChoice(name).value, count, for_gpu, scratch, announce)
            for name in precisions
            for count in counts
        ]
        sweep = replace(sweep, bundles=bundles or built_in)
        results = sweep.run(jobs or min(os.cpu_count() or 1, _MAX_DEFAULT_JOBS), announce)
    if as_json:
        totals = {key: sum(getattr(result, key) for result in results) for key in ("episodes", "successes")}
        cells = [row.pop("cell") | row for row in map(asdict, results)]
        print_json(totals | {"simulated": True, "seed": seed, "cells": cells})
    else:
        _print_results(results)
    if plot is not None:
        plot_sweep(results, plot)


def _print_report(report: RunReport) -> None:
    clamps = ", ".join(f"{joint} on {count}" for joint, count in report.clamps.items()) or "nothing"
    print_line(f"\n{report.ticks} ticks, {report.starved_ticks} starved. Limits clamped {clamps}.")
    spreads = {
        "tick jitter, ms": report.tick_jitter_ms,
        "observation age, ms": report.observation_age_ms,
        "jump at a seam, σ": report.seam_jump_sigma,
        "round trip without the delay, ms": report.round_trip_ms,
        "  transfer": report.transfer_ms,
        "  queue": report.queue_ms,
        "  engine": report.engine_ms,
    }
    rows = ([name, f"{spread.p50:.2f}", f"{spread.p99:.2f}"] for name, spread in spreads.items() if spread)
    print_table(["", "p50", "p99"], rows)


def _names(text: str, known: Collection[str], flag: str) -> list[str]:
    names = list(known) if text == "all" else list(dict.fromkeys(part.strip() for part in text.split(",")))
    if unknown := [name for name in names if name not in known]:
        raise typer.BadParameter(f"expected {', '.join(known)} or all; got {unknown[0]!r}", param_hint=flag)
    return names


def _numbers(text: str, allowed: range, flag: str) -> list[int]:
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() and len(part) < 10 and int(part) in allowed for part in parts):
        raise typer.BadParameter(
            f"expected whole numbers from {allowed[0]} to {allowed[-1]}; got {text!r}", param_hint=flag
        )
    return sorted(set(map(int, parts)))


def _print_results(results: "list[CellResult]") -> None:
    metered = next((result.energy for result in results if result.energy["active_j"] is not None), None)
    in_joules = {"j_per_chunk": "J/chunk", "j_per_success": "J/success"} if metered else {}
    conditions = ["model", "precision", "scene", "control", "mode", "horizon", "delay", "steps"]
    rows = (
        [
            result.cell.model,
            result.cell.precision + (" emulated" if result.cell.emulated else ""),
            *map(str, (*astuple(result.cell)[2:-2], result.cell.solver_steps)),
            f"{result.successes}/{result.episodes}",
            "{:.1%} to {:.1%}".format(*result.wilson_95),
            figure(result.mean_ticks, ".0f"),
            figure(result.seam_jump_sigma, ".2f"),
            *(figure(result.energy[key]) for key in in_joules),
        ]
        for result in results
    )
    print_table(
        [*conditions, "successes", "95% interval", "ticks", "seam σ", *in_joules.values()], rows, text_columns=5
    )
    print_line(
        f"\nSimulated. An episode has {EPISODE_TICKS} ticks at {HZ} Hz. These are not Meta-World benchmark scores."
    )
    if metered:
        print_line(
            f"Joules are above idle ({metered['boundary']}, {metered['origin']}). "
            "A sensor that covers the CPU counts the simulator too."
        )
