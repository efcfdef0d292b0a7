"""One episode in one cell of a sweep, under the controller's own logic.

The clock is the tick count, so a run repeats exactly.
"""

import hashlib
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from taktd.robots import Chunk, Client, RobotStatus
from taktd.robots.control.action_queue import MODES, Mode
from taktd.robots.control.binding import Binding, PolicyFacts
from taktd.robots.control.inputs import History
from taktd.robots.control.loop import ControlLoop, LoopSettings
from taktd.robots.control.timing import LatencyEstimate
from taktd.robots.errors import failure
from taktd.robots.profiles import load_limits
from taktd.robots.sim.tasks import CAMERA, EPISODE_TICKS, HZ, STATE, STATE_NAMES, TASKS, twin_of
from taktd.robots.wire import shown

if TYPE_CHECKING:
    from taktd.robots.sim.robot import SimRobot

SCENES = ("static", "disturbed")
CONTROLS = ("none", "black-image", "swapped-instruction")
FIRST_TRAINING_SEED = 10**9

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
    """The result of one episode, with its samples of smoothness."""

    task: str
    succeeded: bool
    ticks: int
    starved_ticks: int
    chunks: int
    smoothness: dict[str, list[float]]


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
    task, binding, rng = TASKS[seed % len(TASKS)], bind_to_simulator(description), np.random.default_rng([seed, 2])
    robot.reset(task, seed, disturbed=cell.scene == "disturbed")
    loop = ControlLoop(
        binding, LoopSettings(EVALUATED_MODES[cell.mode], cell.horizon), LatencyEstimate(cell.delay_ticks / HZ)
    )
    under_way: dict[int, tuple[int, Chunk]] = {}
    chunks, history = 0, History()

    def deliver(tick: int) -> None:
        if tick in under_way:
            loop.receive(*under_way.pop(tick), tick / HZ)

    for tick in range(EPISODE_TICKS):
        deliver(tick)
        if binding.policy.history:
            history.add(_observe(robot, binding, cell.control), binding, tick / HZ)
        if request := loop.observe(tick / HZ, binding.pose_in(robot.read_state())):
            chunk = client.predict(
                history.stacked(binding) if binding.policy.history else _observe(robot, binding, cell.control),
                model=cell.model,
                noise=_noise(description["noise"], rng),
                prefix=request.prefix,
                delay_rows=request.delay_rows,
                robot=RobotStatus(cell.account),
            )
            under_way[tick + cell.delay_ticks] = request.id, chunk
            chunks += 1
            deliver(tick)
        robot.act(loop.command(tick / HZ).action)
        if robot.succeeded:
            break
    smoothness = {name: list(loop.record.samples[name]) for name in SMOOTHNESS}
    return EpisodeOutcome(task.name, robot.succeeded, tick + 1, loop.record.report().starved_ticks, chunks, smoothness)


def _observe(robot: "SimRobot", binding: Binding, control: str) -> dict[str, object]:
    observation = robot.observe() | {STATE: robot.read_state()[binding.joints.state_order]}
    if control == "black-image":
        observation[CAMERA] = np.zeros_like(observation[CAMERA])
    elif control == "swapped-instruction":
        observation["task"] = twin_of(robot.task).instruction
    return observation


def _noise(described: dict[str, Any], rng: np.random.Generator) -> np.ndarray:
    shape: list[int] = described["shape"]
    return rng.uniform(-1, 1, shape) if described["law"] == "uniform" else rng.standard_normal(shape)
