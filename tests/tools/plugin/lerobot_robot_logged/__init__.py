"""A LeRobot robot without motors, for `lerobot-rollout`. It writes down what it is told, and ends the run itself."""

import json
import signal
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from lerobot.robots import Robot, RobotConfig

POSE = {"pan": 10.0, "lift": 20.0}


@RobotConfig.register_subclass("logged_arm")
@dataclass
class LoggedArmConfig(RobotConfig):
    log: Path = Path("arm.jsonl")
    joints: list[str] = field(default_factory=lambda: ["lift.pos", "pan.pos"])
    """The opposite of the policy's order."""
    camera: str = "top"
    commands: int = 20
    pushed_after: int = 10**9
    """From this many commands on, every joint reads 10 more."""


class LoggedArm(Robot):
    config_class, name = LoggedArmConfig, "logged_arm"
    is_connected, is_calibrated = False, True
    calibrate = configure = None

    def __init__(self, config):
        super().__init__(config)
        self.config, self.cameras, self._sent = config, {config.camera: None}, 0

    @property
    def action_features(self):
        return dict.fromkeys(self.config.joints, float)

    @property
    def observation_features(self):
        return self.action_features | {self.config.camera: (64, 64, 3)}

    def connect(self, calibrate=True):
        self.is_connected = True
        self.config.log.touch()

    def disconnect(self):
        self.is_connected = False

    def get_observation(self):
        push = 10 * (self._sent >= self.config.pushed_after)
        pose = {joint: POSE.get(joint[:-4], 0.0) + push for joint in self.config.joints}
        return pose | {self.config.camera: np.zeros((64, 64, 3), np.uint8)}

    def send_action(self, action):
        with self.config.log.open("a") as log:
            print(json.dumps(action), file=log)
        self._sent += 1
        if self._sent == self.config.commands:
            signal.raise_signal(signal.SIGINT)
        return action
