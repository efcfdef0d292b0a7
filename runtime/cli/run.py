"""taktd run"""

import logging
import math
import signal
import time
from contextlib import ExitStack
from typing import Annotated

import typer

from taktd.robots import Client, Command, Controller
from taktd.robots.lerobot import Robot, Wiring, make_robot
from taktd.robots.wire import DEFAULT_ENDPOINT
from taktd.runtime.cli.options import ClientKeyOption, ServerKeyOption
from taktd.runtime.cli.output import figure, print_line
from taktd.runtime.errors import StartupError

_SHOWN_EVERY_S = 1.0


def run(
    context: typer.Context,
    task: Annotated[str | None, typer.Option(help="The instruction, for a policy that reads one.")] = None,
    endpoint: Annotated[
        list[str] | None,
        typer.Option(metavar="URL", envvar="TAKTD_ENDPOINT", help="The daemon's address. Repeat it for a spare."),
    ] = None,
    client_key: ClientKeyOption = None,
    server_key: ServerKeyOption = None,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="Which policy, if it serves several.")] = None,
    hz: Annotated[float | None, typer.Option(help="The control rate. Default: the policy's.")] = None,
    mode: Annotated[str | None, typer.Option(help="How chunks are joined. Default: async, or ACT's ensemble.")] = None,
    limits: Annotated[
        str | None, typer.Option(metavar="PROFILE|FILE", help="Such as so101. Default: the range seen in training.")
    ] = None,
    seconds: Annotated[float | None, typer.Option(min=0, help="Stop after this long. Default: at Ctrl-C.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Read the robot and show the actions; send none.")] = False,
) -> None:
    """Drive a LeRobot robot from a running daemon. Describe the robot with LeRobot's own flags:

    \b
      taktd run --robot.type=so101_follower --robot.port=/dev/ttyACM0 --robot.id=left \\
        --robot.cameras='{top: {type: opencv, index_or_path: 0, width: 640, height: 480, fps: 30}}' \\
        --task 'tidy up' --limits so101 --dry-run
    """
    if not any(argument.startswith(("--robot.", "--config_path")) for argument in context.args):
        raise typer.BadParameter("say which robot, as in --robot.type=so101_follower", param_hint="--robot.type")
    logging.basicConfig(format="%(message)s")
    robot = make_robot(context.args)
    with ExitStack() as stack:
        client = stack.enter_context(Client(endpoint or DEFAULT_ENDPOINT, key=client_key, server_key=server_key))
        wiring = Wiring(robot, client.describe_model(model), task)
        # Before the robot is connected, which already puts torque on some.
        controller = stack.enter_context(Controller(client, hz, mode, limits=limits, joints=wiring.joints, model=model))
        wiring.check_kinds(controller.velocity_joints)
        print_line(str(controller.verdict))
        print_line("Connecting. LeRobot's driver may switch the torque now and at the end, and a raised arm may fall.")
        if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # A dropped terminal must still end with a stop.
            signal.signal(signal.SIGHUP, signal.default_int_handler)
            stack.callback(signal.signal, signal.SIGHUP, signal.SIG_DFL)
        _connect(robot, stack)
        last = _drive(robot, wiring, controller, math.inf if seconds is None else seconds, dry_run)
        report = controller.report()
    trip_ms = figure(report.round_trip_ms.p99 if report.round_trip_ms else None, ".0f")
    print_line(f"{report.ticks} ticks, {report.starved_ticks} starved; the round trip's p99 was {trip_ms} ms.")
    if dry_run:
        print_line("This was a dry run: no action was sent to the robot.")
    if last and last.latched:
        raise StartupError(f"the robot was stopped: {last.detail}")


def _connect(robot: Robot, stack: ExitStack) -> None:
    stack.callback(lambda: robot.disconnect() if robot.is_connected else None)
    try:
        robot.connect(calibrate=False)  # Calibrating would ask for the arm to be moved.
    except Exception as cause:  # Each kind of bus and camera has errors of its own.
        raise StartupError(f"cannot connect to the robot: {cause}") from cause
    if not robot.is_calibrated:
        raise StartupError("the robot is not calibrated. Run lerobot-calibrate with the same --robot.id.")


def _drive(robot: Robot, wiring: Wiring, controller: Controller, seconds: float, dry_run: bool) -> Command | None:
    """Until the time is up, Ctrl-C, or a latch. However it ends, the last thing sent is a stop."""
    command, shown_s = None, -math.inf
    try:
        for _ in controller.ticks(seconds):
            captured_s = time.monotonic()
            try:
                observation = wiring.observation(robot.get_observation())
            except Exception as error:  # A lost packet is one tick's hold. If it goes on, the controller latches.
                if command is None:
                    raise StartupError(f"cannot read the robot: {error}") from error
                observation = None
            command = controller.step(observation, captured_s=captured_s)
            if not dry_run:
                _send(robot, wiring, command)
            elif not command.holding and captured_s - shown_s >= _SHOWN_EVERY_S:
                shown_s = captured_s
                print_line(
                    "would send " + ", ".join(f"{name} {value:.4g}" for name, value in wiring.action(command).items())
                )
            if command.latched:
                break
    except KeyboardInterrupt:
        pass
    finally:
        if (stop := controller.stop()) and not dry_run:
            _send(robot, wiring, stop)
    return command


def _send(robot: Robot, wiring: Wiring, command: Command) -> None:
    try:
        robot.send_action(wiring.action(command))
    except Exception as cause:
        raise StartupError(f"cannot command the robot: {cause}") from cause
