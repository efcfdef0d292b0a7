"""A LeRobot robot's motors and cameras, used so that a camera's fault does not take the motors with it."""

import queue
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import Any

from taktd.robots.lerobot import LeRobotRobot, arms_of
from taktd.runtime.errors import StartupError

Reading = Mapping[str, Any]

# The controller would call an older observation stale.
_READ_TIMEOUT_S = 0.5


def driver_message(error: BaseException) -> str:
    """A driver's error as one line. Some have line breaks, and some have no text."""
    return " ".join(str(error).split()) or type(error).__name__


class Hardware:
    """A robot's motors and cameras.

    Reads run on a thread, so that one which hangs cannot keep a stopping command from being sent.
    """

    def __init__(self, robot: LeRobotRobot) -> None:
        self._robot = robot
        self._reads: queue.SimpleQueue[Future[Reading] | None] = queue.SimpleQueue()
        self._last_read: Future[Reading] | None = None

    def connect(self) -> None:
        threading.Thread(target=self._serve_reads, name="taktd-robot-reads", daemon=True).start()
        try:
            self._robot.connect(calibrate=False)  # Calibrating would ask for the arm to be moved.
            is_calibrated = self._robot.is_calibrated
        except Exception as cause:
            raise StartupError(f"cannot connect to the robot: {driver_message(cause)}") from cause
        if not is_calibrated:
            raise StartupError("the robot is not calibrated. Run lerobot-calibrate with the same --robot.id.")

    def read(self, timeout_s: float = _READ_TIMEOUT_S) -> Reading:
        """Reads the motors and the cameras. It raises what the driver raised."""
        if self._last_read is None or self._last_read.done():
            self._last_read = Future()
            self._reads.put(self._last_read)
            if wait([self._last_read], timeout_s).done:
                return self._last_read.result()
        raise TimeoutError("the robot's driver does not return from reading the motors and cameras")

    def read_motors(self) -> Reading:
        with self._without_cameras():
            return self.read()

    def send(self, action: dict[str, float]) -> object:
        """Returns what the driver says that it sent, and raises what it raised."""
        with self._without_cameras():
            return self._robot.send_action(dict(action))

    def keep_torque(self) -> bool:
        """Have the torque stay on after disconnecting. False if the driver has no such setting."""
        configs: list[Any] = [getattr(arm, "config", None) for arm in arms_of(self._robot)]
        able = [config for config in configs if hasattr(config, "disable_torque_on_disconnect")]
        for config in able:
            config.disable_torque_on_disconnect = False
        return len(able) == len(configs)

    def disconnect(self) -> None:
        self._reads.put(None)
        if self._robot.is_connected:
            self._robot.disconnect()
            return
        # It lost a camera, or only one of its arms was connected.
        with self._without_cameras():
            for arm in arms_of(self._robot):
                if arm.is_connected:
                    arm.disconnect()

    def _serve_reads(self) -> None:
        while (read := self._reads.get()) is not None:
            try:
                read.set_result(self._robot.get_observation())
            except BaseException as error:
                read.set_exception(error)

    @contextmanager
    def _without_cameras(self) -> Iterator[None]:
        """LeRobot has no call for the motors alone, and refuses every call once one of `cameras` is not connected."""
        set_aside = [(arm, arm.cameras) for arm in arms_of(self._robot) if isinstance(vars(arm).get("cameras"), dict)]
        for arm, _ in set_aside:
            arm.cameras = {}
        try:
            yield
        finally:
            for arm, cameras in set_aside:
                arm.cameras = cameras
