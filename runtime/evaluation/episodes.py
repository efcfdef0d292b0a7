"""One episode in one cell of a sweep, played by a controller whose clock is its steps, so that it repeats exactly."""

import hashlib
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from taktd.robots import Client, Command, Controller
from taktd.robots.control.action_queue import MODES, Mode
from taktd.robots.control.binding import Binding, PolicyFacts
from taktd.robots.control.record import Spread
from taktd.robots.errors import ErrorCode, failure
from taktd.robots.profiles import load_limits
from taktd.robots.sim.tasks import CAMERA, EPISODE_TICKS, FRAME_PX, HZ, STATE, STATE_NAMES, TASKS, twin_of
from taktd.robots.wire import shown

if TYPE_CHECKING:
    from taktd.robots.sim.robot import SimRobot

SCENES = ("static", "disturbed")
CONTROLS = ("none", "black-image", "swapped-instruction")
FIRST_TRAINING_SEED = 10**9
# Keeps the solver's noise apart from the layout, which has the same seed.
_NOISE_STREAM = 2

# The baselines ask when `async` does, so that only the joining differs.
EVALUATED_MODES = MODES | {
    "lerobot": Mode("lerobot", "ahead", lambda predictions: np.full(len(predictions), 0.7), blends_grippers=True),
    "row0": Mode("row0", "ahead", skips_played=False),
}

SMOOTHNESS = ("seam_jump_sigma", "seam_step_sigma", "step_sigma")


@dataclass(frozen=True)
class Cell:
    """One combination of a sweep's conditions."""

    model: str
    precision: str
    scene: str
    control: str
    mode: str
    horizon: int
    delay_ticks: int
    emulated: bool = False
    solver_steps: int | None = None

    @property
    def account(self) -> str:
        """The robot's name under which the daemon books this cell's energy."""
        return f"eval {hashlib.sha256(repr(self).encode()).hexdigest()[:12]}"


@dataclass(frozen=True)
class EpisodeOutcome:
    """The result of one episode, with those figures of smoothness that have samples."""

    task: str
    succeeded: bool
    ticks: int
    starved_ticks: int
    chunks: int
    smoothness: dict[str, Spread]


def bind_to_simulator(description: dict[str, Any]) -> Binding:
    if description["kind"] != "policy":
        raise failure(
            "incompatible_model", f"{shown(description['name'])} is a {description['kind']} model, not a policy"
        )
    required = {entry["name"] for entry in description["inputs"] if entry["required"]}
    if foreign := sorted(required - {CAMERA, STATE, "task"}):
        problem = f"{shown(description['name'])} is not a policy for the simulator: it needs {shown(foreign)}"
        raise failure("incompatible_model", f"{problem}, and the simulator has {CAMERA}")
    binding = Binding(PolicyFacts.read(description, None, None), load_limits("sim"), HZ)
    if binding.policy.space != "velocity" or binding.policy.state.size != len(STATE_NAMES):
        raise failure(
            "incompatible_model", f"the simulator takes velocities, and its state is {', '.join(STATE_NAMES)}"
        )
    return binding


def run_episode(
    robot: "SimRobot", client: Client, description: dict[str, Any], cell: Cell, seed: int
) -> EpisodeOutcome:
    """Plays one episode. The seed decides the task, the layout, the disturbance and the solver's noise."""
    task, inputs = TASKS[seed % len(TASKS)], PolicyFacts.read(description, None, None).input_names
    robot.reset(task, seed, disturbed=cell.scene == "disturbed")
    with Controller(
        client,
        HZ,
        EVALUATED_MODES[cell.mode],
        limits="sim",
        model=cell.model,
        horizon=cell.horizon,
        name=cell.account,
        allow_infeasible=True,
        clock="steps",
        delay_ticks=cell.delay_ticks,
        seed=(seed, _NOISE_STREAM),
    ) as controller:
        for _ in range(EPISODE_TICKS):
            observation = {name: entry for name, entry in _observe(robot, cell.control).items() if name in inputs}
            command = controller.step(observation)
            if command.holding:
                _check_answered(controller, command)
            robot.act(command.action)
            if robot.succeeded:
                break
        controller.reset()  # It waits for the last request, whose joules the daemon counts too.
        report = controller.report()
    smoothness = {name: spread for name in SMOOTHNESS if (spread := getattr(report, name))}
    chunks = sum(report.requests.values())
    return EpisodeOutcome(task.name, robot.succeeded, report.ticks, report.starved_ticks, chunks, smoothness)


def _observe(robot: "SimRobot", control: str) -> dict[str, object]:
    """Rendering takes longer than all else, so the frame is left to the ticks that send it."""

    def frame() -> object:
        return np.zeros((FRAME_PX, FRAME_PX, 3), np.uint8) if control == "black-image" else robot.observe()[CAMERA]

    task = twin_of(robot.task) if control == "swapped-instruction" else robot.task
    return {CAMERA: frame, STATE: robot.read_state(), "task": task.instruction}


def _check_answered(controller: Controller, command: Command) -> None:
    """A robot holds through a failure of the daemon or the camera. Here that would pass for the policy's failure."""
    if command.reason == "bad_observation":
        raise failure("invalid_observation", command.detail)
    for exchange in controller.exchanges()[-1:]:
        if exchange.fate not in ("used", "expired", "abandoned"):
            raise failure(cast(ErrorCode, exchange.fate), command.detail)
