"""One run of a robot: connect, follow the controller, stop, return to the start, and disconnect."""

import math
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from taktd.robots import Command, Controller, TaktdError
from taktd.robots.control.binding import STALL_S
from taktd.robots.lerobot import Wiring
from taktd.runtime.driving.hardware import Hardware, Reading, driver_message
from taktd.runtime.driving.operator import Operator, RunConsole
from taktd.runtime.driving.return_path import Pose, ReturnPath
from taktd.runtime.driving.sender import CommandReason, CommandSender
from taktd.runtime.errors import StartupError

_SHOWN_EVERY_S = 1.0
# A pose that the return depends on is a median, so that one wrong reading cannot redirect the arm.
_READINGS = 3
_FIRST_READ_TIMEOUT_S = 5.0
# How long the end of a run waits for a bus that fails, and for an arm that lags.
_BUS_PATIENCE_S, _SETTLING_S = 2.0, 2.0


@dataclass
class DrivingSession:
    """One run of a robot, from connecting to disconnecting."""

    hardware: Hardware
    wiring: Wiring
    controller: Controller
    sender: CommandSender
    operator: Operator
    console: RunConsole
    dry_run: bool
    returns: bool
    problems: list[str] = field(default_factory=list)
    """Why the run must exit with an error, the first cause first."""
    _start: Pose = field(default_factory=dict)
    _measured: Pose | None = None
    _command: Command | None = None
    _has_moved: bool = False
    _shown_s: float = -math.inf

    def run(self, seconds: float) -> None:
        """However it ends, the last command is a stopping one."""
        ending = CommandReason("stop", "error", "an unexpected error")
        try:
            self.hardware.connect()
            self._start = self._median_pose(lambda: self.hardware.read(_FIRST_READ_TIMEOUT_S))
            ending = self._drive(seconds)
        except StartupError as error:
            self.problems.append(str(error))
            ending = CommandReason("stop", "error", str(error))
        except BaseException as error:
            ending = CommandReason("stop", "error", repr(error))
            raise
        finally:
            try:
                if self.sender.last:
                    self._finish(ending)
            finally:
                self._disconnect()

    def _drive(self, seconds: float) -> CommandReason:
        for _ in self.controller.ticks(seconds):
            captured_s = time.monotonic()
            # A read may be slow, so a signal is looked for before it and after it.
            observation = None if self.operator.endings else self._observe()
            if self.operator.endings:
                return CommandReason("stop", "signal", self.operator.endings[0].name)
            if self.console.pipe_is_broken:
                return CommandReason("stop", "output_closed", "nothing reads the run's output any more")
            self._obey_operator(observation)
            was_latched = self._command is not None and self._command.latched
            try:
                pose = self.wiring.pose_beside_state(self._measured)
                command = self.controller.step(observation, captured_s=captured_s, pose=pose)
            except TaktdError as cause:  # There is no position to hold yet.
                raise StartupError(str(cause)) from cause
            self._command, self._has_moved = command, self._has_moved or not command.holding
            why = CommandReason("control", command.reason, command.detail, command.latched, command.clamped)
            self.sender.send(self.wiring.action(command), self._measured, why)
            self._show(command, was_latched)
        return CommandReason("stop", "time_up", f"{seconds:g} s have passed")

    def _observe(self) -> dict[str, object] | Exception:
        """A lost packet is one tick's hold. If it goes on, the controller latches."""
        self._measured = None
        try:
            # A velocity is limited to what may stand for that much longer than a period.
            is_rolling = any(value for name, value in self.sender.last.items() if name.endswith(".vel"))
            reading = self.hardware.read(STALL_S) if is_rolling else self.hardware.read()
            if not self.sender.last:  # The controller holds its first reading unchecked, so it gets the median.
                reading = {**reading, **self._start}
            self._measured = self.wiring.measured(reading)
            return self.wiring.observation(reading)
        except Exception as error:
            return error

    def _obey_operator(self, observation: object) -> None:
        operator = self.operator
        if operator.asks_to_halt:
            operator.asks_to_halt = operator.asks_to_resume = False
            self.controller.halt()
        if not operator.asks_to_resume:
            return
        operator.asks_to_resume = False
        # It counts only for a latch that has been shown.
        if self._command is None or not self._command.latched:
            return
        refusal = driver_message(observation) if isinstance(observation, Exception) else None
        if refusal is None:
            try:
                self.controller.resume()
            except TaktdError as error:
                refusal = _for_operator(str(error))
        if refusal is None:
            self._command = None
        self.console.warn("Resuming." if refusal is None else f"Cannot resume, so the hold goes on: {refusal}")

    def _show(self, command: Command, was_latched: bool) -> None:
        if command.latched and not was_latched:
            self.console.warn(
                f"The robot holds its pose ({command.reason}): {_for_operator(command.detail)}\n"
                f"Ctrl-C ends the run. To resume, {self.operator.how_to_resume}"
            )
        if self.dry_run and not command.holding and time.monotonic() - self._shown_s >= _SHOWN_EVERY_S:
            self._shown_s = time.monotonic()
            self.console.say(f"would send {_listing(self.sender.last)}")

    def _finish(self, ending: CommandReason) -> None:
        command = self._command
        if command and command.latched:
            self.problems.append(f"the robot was stopped: {_for_operator(command.detail)}")
        # Limits in other units than the robot's say nothing of what is slow.
        is_unmoved = command is not None and command.reason == "wrong_units" and not self._has_moved
        must_return = self.returns and bool(self._start) and not (self.dry_run or is_unmoved)
        has_returned = False
        # Whoever halted the arm may have a hand in it, and does not expect the clock to start it.
        may_move = not (command and command.reason == "halted" and ending.reason == "time_up")
        self.operator.note_end_of_run()
        try:
            self.sender.stop(self._measured, ending, _BUS_PATIENCE_S, {})
            has_returned = must_return and may_move and self._return()
        except StartupError as error:
            self.problems.append(str(error))
        finally:
            if must_return and not has_returned:
                self.console.warn(
                    "The arm is not known to be back, so its torque stays on. Support it before you switch it off."
                    if self.hardware.keep_torque()
                    else "The arm is not known to be back, and may fall if its driver now switches the torque off."
                )

    def _return(self) -> bool:
        """Whether the arm arrived. The last command is again a stopping one."""
        ending = CommandReason("stop", "error", "the return failed")
        astray: Pose | None = {}
        try:
            way = self._plan_return()
            if way.duration_s and not self.operator.insists:
                self.console.say(f"Returning to the starting pose in {way.duration_s:.0f} s. Ctrl-C stops the arm.")
            self._follow(way.arm_poses())
            if (astray := self._settle(way)) == {}:
                self._follow(way.gripper_poses())
            if self.operator.insists:
                ending, astray = CommandReason("stop", "second_signal", self.operator.insists.name), {}
            elif astray is None:
                ending = CommandReason("stop", "unconfirmed", "the return was sent, but the arm cannot be read")
            elif astray:
                ending = CommandReason(
                    "stop", "blocked", f"the arm did not reach its starting pose: it is at {_listing(astray)}"
                )
                self.problems.append(f"{ending.detail}. Is something in its way?")
            else:
                ending = CommandReason("stop", "returned", "the return is complete")
        finally:
            # A blocked joint is told to stay where it is, or it would go on pushing.
            self.sender.stop(self._measured, ending, _BUS_PATIENCE_S, astray or {})
        return ending.reason == "returned"

    def _plan_return(self) -> ReturnPath:
        try:
            pose = self._median_pose(self.hardware.read_motors)
        except StartupError as error:
            self.console.warn(f"The return begins at the last command, and is not checked: {error}")
            self._measured, pose = None, self.sender.last
        limits = dict(zip(self.wiring.joints, self.controller.limits.joints, strict=True))
        joints = {name: limits[name] for name in self._start}
        return ReturnPath(joints, self._start, self.sender.last, pose, self.controller.hz)

    def _follow(self, poses: Iterator[Pose]) -> None:
        """A late tick or a failed command makes the way slower, and never a step longer."""
        why, sent_s, failed_reads = (
            CommandReason("return", "returning", ""),
            time.monotonic(),
            0 if self._measured else _READINGS,
        )
        pose = next(poses, None)
        for _ in self.controller.ticks():
            if pose is None or self.operator.insists:
                break
            try:
                self.sender.send(self.sender.last | pose, self._measured, why)
                pose, sent_s = next(poses, None), time.monotonic()
            except StartupError:
                if time.monotonic() - sent_s > _BUS_PATIENCE_S:
                    raise
            if failed_reads < _READINGS:  # Reads that fail may do so slowly.
                failed_reads = 0 if self._read_pose() else failed_reads + 1

    def _settle(self, way: ReturnPath) -> Pose | None:
        """The joints that have not arrived after a wait, or None if the arm cannot be read."""
        astray: Pose | None = None
        for _ in self.controller.ticks(_SETTLING_S):
            if self.operator.insists:
                break
            try:
                astray = way.astray(self._median_pose(self.hardware.read_motors))
            except StartupError:
                break
            if not astray:
                break
        return astray

    def _read_pose(self) -> Pose | None:
        try:
            self._measured = self.wiring.measured(self.hardware.read_motors())
        except Exception:  # The log shows it as a command without a measurement.
            self._measured = None
        return self._measured

    def _median_pose(self, read: Callable[[], Reading]) -> Pose:
        poses: list[Pose] = []
        failures = 0
        while len(poses) < _READINGS:
            try:
                reading = read()
                poses.append(self.wiring.pose(reading))
                self._measured = self.wiring.measured(reading)
            except Exception as cause:
                if (failures := failures + 1) == _READINGS:
                    raise StartupError(f"cannot read the robot: {driver_message(cause)}") from cause
        return {name: statistics.median(pose[name] for pose in poses) for name in poses[0]}

    def _disconnect(self) -> None:
        try:
            self.hardware.disconnect()
        except Exception as error:
            self.problems.append(f"cannot disconnect from the robot: {driver_message(error)}")


def _for_operator(detail: str) -> str:
    """The controller names its own argument."""
    return detail.replace("check_units=False", "--no-check-units")


def _listing(values: Pose) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in values.items())
