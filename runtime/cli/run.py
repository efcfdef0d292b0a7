"""taktd run"""

import math
import signal
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Annotated

import typer

from taktd.robots import Client, Controller, RunReport
from taktd.robots.lerobot import Wiring, make_robot
from taktd.robots.wire import DEFAULT_ENDPOINT
from taktd.runtime.cli.options import ClientKeyOption, ServerKeyOption
from taktd.runtime.cli.output import figure
from taktd.runtime.driving.checks import check_calibration, check_observation, refuse_other_units
from taktd.runtime.driving.hardware import Hardware
from taktd.runtime.driving.operator import Operator, RunConsole
from taktd.runtime.driving.sender import CommandLog, CommandSender
from taktd.runtime.driving.session import DrivingSession
from taktd.runtime.errors import StartupError


def run(
    context: typer.Context,
    task: Annotated[str | None, typer.Option(help="The instruction, for a policy that reads one.")] = None,
    endpoint: Annotated[
        list[str] | None,
        typer.Option(metavar="URL", envvar="TAKTD_ENDPOINT", help="The daemon's address. Repeat it for a spare."),
    ] = None,
    client_key: ClientKeyOption = None,
    server_key: ServerKeyOption = None,
    jpeg_quality: Annotated[
        int | None, typer.Option(min=1, max=100, help="Send the frames as JPEG, for a slow link. Default: raw.")
    ] = None,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="Which policy, if it serves several.")] = None,
    hz: Annotated[float | None, typer.Option(help="The control rate. Default: the policy's.")] = None,
    mode: Annotated[str | None, typer.Option(help="How chunks are joined. Default: async, or ACT's ensemble.")] = None,
    limits: Annotated[
        str | None, typer.Option(metavar="PROFILE|FILE", help="Such as so101. Default: the range seen in training.")
    ] = None,
    seconds: Annotated[float | None, typer.Option(min=0, help="Stop after this long. Default: at Ctrl-C.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Read the robot and show the actions; send none.")] = False,
    returns: Annotated[
        bool, typer.Option("--return/--no-return", help="At the end, go slowly back to the starting pose.")
    ] = True,
    check_units: Annotated[
        bool, typer.Option(help="Refuse a robot, profile and policy that seem to be in different units.")
    ] = True,
    command_log: Annotated[
        Path | None, typer.Option(metavar="FILE|FOLDER", help="Log each command and its reason, in a new file.")
    ] = None,
) -> None:
    """Drive a LeRobot robot from a running daemon. Describe the robot with LeRobot's own flags:

    \b
      taktd run --robot.type=so101_follower --robot.port=/dev/ttyACM0 --robot.id=left \\
        --robot.cameras='{top: {type: opencv, index_or_path: 0, width: 640, height: 480, fps: 30}}' \\
        --task 'tidy up' --limits so101 --dry-run

    After a fault the robot holds its pose until Enter or SIGUSR1. Ctrl-C ends the run, and a second stops all motion.
    """
    if not any(argument.startswith(("--robot.", "--config_path")) for argument in context.args):
        raise typer.BadParameter("say which robot, as in --robot.type=so101_follower", param_hint="--robot.type")
    robot = make_robot(context.args)
    with ExitStack() as stack:
        # Outermost, so that nothing is printed in the loop's thread and the last messages still come out.
        console = stack.enter_context(RunConsole())
        client = stack.enter_context(
            Client(endpoint or DEFAULT_ENDPOINT, jpeg_quality=jpeg_quality, key=client_key, server_key=server_key)
        )
        # Every check comes before the robot is connected, which already puts torque on some.
        description = client.describe_model(model)
        wiring = Wiring(robot, description, task)
        controller = stack.enter_context(
            Controller(client, hz, mode, limits=limits, joints=wiring.joints, model=model, check_units=check_units)
        )
        # The controller calls the joints as the profile does.
        robot_names = dict(zip(controller.joints, wiring.joints, strict=True))
        wiring.check_kinds([robot_names[name] for name in controller.velocity_joints])
        if check_units:
            refuse_other_units(robot, description, limits, controller.units_problem)
        check_observation(client, description, wiring)
        check_calibration(robot)
        operator, log = stack.enter_context(Operator()), None
        if command_log:
            header = {"model": description["name"], "fingerprint": description["fingerprint"], "task": task}
            header |= {"joints": wiring.joints, "hz": controller.hz, "dry_run": dry_run}
            log = stack.enter_context(closing(CommandLog(command_log, header)))
        console.say(str(controller.verdict))
        if log:
            console.say(f"Logging each command to {log.path}")
        console.say("Connecting. LeRobot's driver may switch the torque now and at the end, and a raised arm may fall.")
        hardware = Hardware(robot)
        sender = CommandSender(hardware, log, dry_run)
        session = DrivingSession(hardware, wiring, controller, sender, operator, console, dry_run, returns)
        session.run(math.inf if seconds is None else seconds)
        if sender.last or not session.problems:
            _summarise(console, controller.report(), dry_run)
    if session.problems:
        raise StartupError("\n".join(dict.fromkeys(session.problems)))
    if operator.endings and operator.endings[0] in (signal.SIGTERM, signal.SIGQUIT):
        raise typer.Exit(128 + operator.endings[0])


def _summarise(console: RunConsole, report: RunReport, dry_run: bool) -> None:
    trip_ms = figure(report.round_trip_ms.p99 if report.round_trip_ms else None, ".0f")
    console.say(f"{report.ticks} ticks, {report.starved_ticks} starved; the round trip's p99 was {trip_ms} ms.")
    if dry_run:
        console.say("This was a dry run: no action was sent to the robot.")
