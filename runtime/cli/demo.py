"""taktd demo"""

from pathlib import Path
from typing import Annotated

import typer

from taktd.robots import RunReport
from taktd.robots.control.modes import DEFAULT_MODE, mode_named
from taktd.robots.sim.graphics import SimulatorUnavailable, require_simulator
from taktd.runtime.cli.output import print_line, print_table
from taktd.runtime.errors import StartupError


def demo(
    output: Annotated[Path, typer.Option(metavar="DIR", help="Where to leave the pictures.")] = Path("taktd-demo"),
    episodes: Annotated[int, typer.Option(min=1, max=100, help="The second four have the object moved.")] = 8,
    mode: Annotated[str, typer.Option(metavar="M", help="sync, async, ensemble or rtc.")] = DEFAULT_MODE,
    delay_ms: Annotated[int, typer.Option(min=0, max=1000, help="Hold each answer back to this latency.")] = 60,
    replay: Annotated[bool, typer.Option("--replay", help="Replay a recording, even if the simulator works.")] = False,
) -> None:
    """Drive a simulated robot through a daemon in real time, and leave a video and a timeline."""
    from taktd.runtime.demo.run import run_demo
    from taktd.runtime.demo.stages import RecordedStage, SimulatedStage
    from taktd.runtime.demo.timeline import draw_timeline
    from taktd.runtime.demo.video import write_video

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
    stage = RecordedStage() if replay else SimulatedStage(episodes)
    try:
        run = run_demo(stage, mode, delay_ms / 1e3, print_line)
        _print_report(run.report)
        print_line("\nDrawing the video.")
        video, timeline = output / "demo.gif", output / "timeline.png"
        try:
            draw_timeline(run, timeline)
            write_video(stage, run, video)
        except OSError as cause:
            raise StartupError(f"cannot write to {output}: {cause}. Choose another folder with --output.") from cause
    finally:
        stage.close()
    print_line(f"Wrote {video} and {timeline}.")
    if advice:
        print_line(advice)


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
