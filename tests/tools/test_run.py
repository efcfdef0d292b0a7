"""`taktd run` with a subclass of LeRobot's own Robot, made from LeRobot's own flags. Only the motors are missing."""

import signal
from dataclasses import dataclass, field

import numpy as np
import pytest

pytest.importorskip("lerobot")

from lerobot.robots import Robot, RobotConfig
from typer.testing import CliRunner

from taktd.robots import RequestError
from taktd.robots.lerobot import Wiring, make_robot
from taktd.runtime.cli import app
from taktd.runtime.errors import StartupError
from taktd.runtime.launch import launch_daemon
from tools.references.echo_policy import echo_policy

MADE = []
PROFILE = "format_version = 1\n" + "".join(
    f'[[joints]]\nname = "{name}"\nlow = -30\nhigh = 30\nmax_speed = 100\n' for name in ("pan", "lift")
)


@RobotConfig.register_subclass("bench_arm")
@dataclass
class BenchArmConfig(RobotConfig):
    camera: str = "top"
    calibrated: bool = True
    fails_after: int = 10**9
    suffix: str = ".pos"
    hangs_up_after: int = 0
    events: list[str] = field(default_factory=list)


class BenchArm(Robot):
    """Its joints are in the opposite order to the policy's, and they stay where they are."""

    config_class, name = BenchArmConfig, "bench_arm"
    is_connected = False

    def __init__(self, config):
        super().__init__(config)
        self.config, self.sent, self._reads = config, [], 0
        MADE.append(self)

    @property
    def action_features(self):
        return {name + self.config.suffix: float for name in ("lift", "pan")}

    @property
    def observation_features(self):
        return self.action_features | {self.config.camera: (8, 8, 3)}

    @property
    def is_calibrated(self):
        return self.config.calibrated

    def connect(self, calibrate=True):
        self.is_connected = True
        self.config.events.append(f"connect, calibrate={calibrate}")

    def disconnect(self):
        self.is_connected = False
        self.config.events.append("disconnect")

    def get_observation(self):
        self._reads += 1
        if self._reads == self.config.hangs_up_after:
            signal.raise_signal(signal.SIGHUP)
        if self._reads > self.config.fails_after:
            raise ConnectionError("no status packet")
        frame = np.random.default_rng(self._reads).integers(0, 256, (8, 8, 3), np.uint8)
        return {"lift.pos": 20.0, "pan.pos": 10.0, self.config.camera: frame}

    def send_action(self, action):
        self.sent.append(action)
        return action

    calibrate = configure = None


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    (folder / "arm.toml").write_text(PROFILE)
    with launch_daemon([str(echo_policy(folder / "echo", 1))]) as daemon, pytest.MonkeyPatch.context() as patch:
        # LeRobot looks for a robot's class in the package above its configuration's.
        patch.setattr("lerobot.robots.utils.make_device_from_device_class", BenchArm)
        own = ["run", "--robot.type=bench_arm", f"--robot.calibration_dir={folder}", f"--limits={folder}/arm.toml"]
        yield lambda *flags: (CliRunner().invoke(app, [*own, "--endpoint", daemon.endpoint, *flags]), MADE[-1])


def test_it_gives_the_verdict_first_and_drives_each_joint_by_its_name(run):
    result, robot = run("--seconds=1.5", "--no-return")
    assert (result.exit_code, "at 50 Hz is feasible" in result.output.splitlines()[0]) == (0, True)
    assert robot.sent[0] == {"lift.pos": 20, "pan.pos": 10}
    assert robot.sent[-1] == pytest.approx({"lift.pos": 21, "pan.pos": 11}, abs=0.02)
    assert robot.config.events == ["connect, calibrate=False", "disconnect"]


def test_a_dry_run_sends_nothing(run):
    result, robot = run("--seconds=1.5", "--dry-run")
    assert (result.exit_code, robot.sent, "would send lift.pos 2" in result.output) == (0, [], True)


def test_a_robot_that_does_not_fit_is_never_connected_and_one_that_is_not_calibrated_never_moves(run):
    result, robot = run("--robot.camera=side")
    assert ("needs the camera 'top'" in str(result.exception), robot.config.events) == (True, [])
    result, robot = run("--robot.calibrated=false")
    assert ("lerobot-calibrate" in str(result.exception), robot.sent, robot.is_connected) == (True, [], False)


@pytest.mark.parametrize(("suffix", "phrase"), [("", "neither .pos nor .vel"), (".vel", "lift")])
def test_a_robot_that_a_hold_would_not_hold_is_never_connected(run, suffix, phrase):
    result, robot = run(f"--robot.suffix={suffix}" if suffix else "--robot.suffix=''", "--seconds=1")
    assert (phrase in str(result.exception), robot.config.events) == (True, [])


def test_a_velocity_is_not_sent_for_a_position(run):
    _, robot = run("--robot.camera=side")
    wiring = Wiring(
        robot,
        {"inputs": [{"name": "s", "type": "vector", "shape": [2], "joints": None}], "outputs": [{"joints": None}]},
        None,
    )
    with pytest.raises(RequestError, match="a velocity for the robot's 'pan"):
        wiring.check_kinds(["pan.pos"])


def test_a_dropped_terminal_ends_with_a_stop(run):
    result, robot = run("--robot.hangs_up_after=20", "--seconds=30")
    assert (result.exit_code, robot.sent[-1], robot.is_connected) == (0, {"lift.pos": 20, "pan.pos": 10}, False)
    assert len(robot.sent) < 30


def test_a_bus_that_fails_holds_the_arm_until_the_time_is_up(run):
    result, robot = run("--robot.fails_after=10", "--seconds=4", "--no-return")
    assert (type(result.exception), robot.is_connected) == (StartupError, False)
    assert "no status packet" in str(result.exception)
    assert all(action == robot.sent[10] for action in robot.sent[10:])


def test_lerobots_own_so101_is_made_from_its_flags_and_wired_to_a_policy(tmp_path):
    cameras = "--robot.cameras={top: {type: opencv, index_or_path: 0, width: 64, height: 48, fps: 30}}"
    robot = make_robot(
        ["--robot.type=so101_follower", f"--robot.port={tmp_path}/none", f"--robot.calibration_dir={tmp_path}", cameras]
    )
    joints = [
        f"{name}.pos" for name in ("shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll", "gripper")
    ]
    state = {"name": "observation.state", "type": "vector", "shape": [6], "joints": joints}
    assert Wiring(robot, {"inputs": [state], "outputs": [{"joints": joints}]}, None).joints == joints
    with pytest.raises(RequestError, match="the policy's state is"):
        Wiring(robot, {"inputs": [state | {"joints": [*joints[:5], "force"]}], "outputs": [{"joints": joints}]}, None)
    with pytest.raises(RequestError, match="cannot make that robot"):
        make_robot(["--robot.type=so999"])
