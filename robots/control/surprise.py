"""Whether things went as a world model predicted, judged over back-to-back stretches of ticks."""

import math
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from taktd.robots.client import Client
from taktd.robots.control.binding import Binding
from taktd.robots.control.inputs import for_sending, read_state
from taktd.robots.control.loop import ControlLoop
from taktd.robots.control.supervisor import Hold
from taktd.robots.errors import TaktdError, UnavailableError, failure
from taktd.robots.limits import check_positive
from taktd.robots.observations import as_values
from taktd.robots.wire import shown

REACTIONS = ("replan", "hold")
_DEFAULT_STEPS, _MAX_STEPS = 4, 255
# A stretch that took so much more or less than its ticks should have is not the one that the model predicts.
_PACE_TOLERANCE = 2

RobotObservation = Mapping[str, object]

_BACKLOG = 4
_CLOSING_WAIT_S, _RETRY_AFTER_S = 0.2, 0.1


@dataclass(frozen=True)
class WorldFacts:
    """What a controller has to know about a world model, from the daemon's description of it."""

    name: str
    latent_space: str
    inputs: list[list[str]]
    """The names that each may have."""
    steps: int
    threshold: float

    @classmethod
    def read(cls, description: Mapping[str, Any], binding: Binding, threshold: float | None) -> "WorldFacts":
        name, dynamics, policy = description["name"], description.get("dynamics"), binding.policy
        if not dynamics:
            raise failure("incompatible_model", f"world: {shown(name)} is not a world model with dynamics")
        pairs = {
            "number of joints": (dynamics["action"]["shape"][0], policy.action.size),
            "joints": (dynamics["action"]["joints"], policy.action.names and list(policy.action.names)),
            "rate": (dynamics["fps"], policy.hz),
            "action space": (dynamics["action_space"], policy.space),
        }
        for fact, (its, policys) in pairs.items():
            if its is not None and policys is not None and its != policys:
                problem = f"world: {shown(name)} cannot predict this policy's actions: its {fact} is {shown(its)}"
                raise failure("incompatible_model", f"{problem}, and the policy's is {shown(policys)}")
        reads_vector = any(entry["type"] == "vector" for entry in description["inputs"])
        if reads_vector and policy.state_key is None and (np.diff(binding.joints.columns) < 0).any():
            problem = f"world: {shown(name)} reads a state and the policy does not, so nothing puts its joints in order"
            raise failure("incompatible_model", f"{problem}. List the robot's joints in the policy's order.")
        given = description["surprise"] or {"steps": _DEFAULT_STEPS, "threshold": None}
        if (threshold := given["threshold"] if threshold is None else threshold) is None:
            raise failure(
                "invalid_argument", f"{shown(name)} does not say how large a surprise is. Pass surprise_threshold=."
            )
        check_positive("surprise_threshold", threshold)
        inputs = [[entry["name"], *entry["aliases"]] for entry in description["inputs"]]
        return cls(name, description["latent"]["space"], inputs, given["steps"], threshold)


@dataclass(frozen=True)
class Stretch:
    """A few consecutive ticks: the observations before and after them, and the actions in between."""

    before: RobotObservation
    actions: np.ndarray
    """What was commanded, as the policy's rows."""
    after: RobotObservation
    ended_s: float
    is_on_time: bool = True

    def surprise(self, client: Client, world: WorldFacts) -> float:
        """The RMS difference between the latent that was predicted and the one that was seen."""
        imagined = client.imagine(self.before, self.actions, model=world.name)
        seen = client.encode(self.after, model=world.name)
        if {imagined.latent_space, seen.latent_space} != {world.latent_space}:
            raise failure("incompatible_model", f"the daemon now serves another world model as {shown(world.name)}")
        return float(np.sqrt(np.mean(np.square(imagined.latents[-1] - seen.latent))))


class Stretches:
    """A buffer that cuts a run's ticks into back-to-back stretches. It keeps no clock."""

    def __init__(self, steps: int) -> None:
        self._steps = steps
        self.forget()

    def forget(self) -> None:
        self._start: tuple[RobotObservation, np.ndarray, float] | None = None
        self._commands: list[np.ndarray] = []

    def is_due(self, binding: Binding) -> bool:
        """Whether this tick's observation would end one and begin the next."""
        return self._start is None or len(self._commands) >= binding.ticks_of_rows(self._steps)

    def add(
        self, now_s: float, seen: tuple[RobotObservation, np.ndarray] | None, command: np.ndarray, binding: Binding
    ) -> Stretch | None:
        """Call it on every tick, with an observation and its pose if one is due. Without one, the stretch goes on."""
        ended, ticks = None, len(self._commands)
        if seen is not None:
            if self._start is not None:
                before, anchor, began_s = self._start
                rows = binding.to_rows(np.array(self._commands), anchor)[: round(ticks * binding.rows_per_tick)]
                is_on_time = 1 / _PACE_TOLERANCE < (now_s - began_s) * binding.hz / ticks < _PACE_TOLERANCE
                ended = Stretch(before, rows, seen[0], now_s, is_on_time)
            self._start, self._commands = (*seen, now_s), []
        if binding.rows_of_ticks(len(self._commands)) > _MAX_STEPS:
            self.forget()
        self._commands.append(command)
        return ended


class SurpriseMonitor:
    """A monitor that has a world model judge each stretch, on a thread and a connection of its own."""

    def __init__(self, client: Client, world: WorldFacts, holds: bool) -> None:
        self._client, self._world, self._holds = client.twin(), world, holds
        self._stretches = Stretches(world.steps)
        self._asked: queue.SimpleQueue[tuple[int, Stretch, threading.Event] | None] = queue.SimpleQueue()
        self._told: deque[tuple[int, float, float | TaktdError]] = deque()
        self._epoch, self._checked_s = 0, math.inf
        self.trouble: str | None = None
        """Why the last stretch could not be judged."""
        self._judging: threading.Event | None = None
        self._is_unavailable = False
        self._thread = threading.Thread(target=self._run, name="taktd-surprise", daemon=True)
        self._thread.start()

    def reset(self) -> None:
        """Drops the stretch under way, and the answers that are still to come."""
        self._stretches.forget()
        self._epoch, self._checked_s = self._epoch + 1, math.inf

    def catch_up(self, wait_for: Callable[[threading.Event], bool]) -> None:
        """Lets the clock wait for the last stretch's judgement, unless the daemon was not there for the one before."""
        if self._judging and not self._is_unavailable and not wait_for(self._judging):
            self.reset()
        self._judging = None

    def react(self, loop: ControlLoop, now_s: float) -> float | None:
        """Acts on the world model's answers, before a tick. Returns the surprise, if one has just come to light."""
        surprise, world = None, self._world
        self._checked_s = min(self._checked_s, now_s)
        while self._told:
            epoch, ended_s, outcome = self._told.popleft()
            if isinstance(outcome, TaktdError):
                self.trouble = str(outcome)
                loop.record.add_prediction(outcome.code)
                if self._holds and epoch == self._epoch and not isinstance(outcome, UnavailableError):
                    loop.latch(Hold("unwatched", f"{world.name} could not judge what happened: {outcome}"))
            elif epoch == self._epoch:
                self.trouble, self._checked_s = None, ended_s
                loop.record.add_prediction("surprising" if outcome > world.threshold else "confirmed", outcome)
                if outcome > world.threshold:
                    surprise = outcome
                    loop.replan(ended_s)
        patience_s = loop.settings.max_hold_s + 2 * loop.binding.ticks_of_rows(world.steps) / loop.binding.hz
        if self._holds and surprise is not None:
            detail = f"the scene is {surprise:.3g} from {world.name}'s prediction; the limit is {world.threshold:g}"
            loop.latch(Hold("surprise", detail))
        elif self._holds and now_s - self._checked_s > patience_s:
            cause = self.trouble or "the daemon has not answered"
            loop.latch(Hold("unwatched", f"{world.name} has judged nothing for {patience_s:.1f} s: {cause}"))
        return surprise

    def note(
        self, loop: ControlLoop, now_s: float, seen: tuple[RobotObservation, np.ndarray] | None, command: np.ndarray
    ) -> None:
        """Adds a finished tick. `seen` is its observation and pose, or None if they could not be used."""
        if loop.supervisor.latch:
            self.reset()
            return
        try:
            is_due = self._stretches.is_due(loop.binding)
            if is_due and seen is None:
                self.trouble = "the observation cannot be used"
            kept = (self._inputs(seen[0], loop.binding), seen[1]) if seen and is_due else None
        except TaktdError as error:
            self.trouble, kept = str(error), None
        if stretch := self._stretches.add(now_s, kept, command, loop.binding):
            # A moved object shows in one stretch only, so a robot that is to hold skips none. It latches instead.
            if self._holds or (stretch.is_on_time and self._asked.qsize() < _BACKLOG):
                self._judging = threading.Event()
                self._asked.put((self._epoch, stretch, self._judging))
            else:
                loop.record.add_prediction("skipped")

    def close(self) -> None:
        self._epoch += 1
        self._asked.put(None)
        self._client.close()
        self._thread.join(_CLOSING_WAIT_S)

    def _inputs(self, observation: Mapping[str, object], binding: Binding) -> RobotObservation:
        names = [next((name for name in choices if name in observation), choices[0]) for choices in self._world.inputs]
        if missing := [name for name in names if name not in observation]:
            raise failure(
                "invalid_observation", f"the observation lacks {shown(missing)}, which {self._world.name} reads"
            )
        return for_sending(
            as_values({name: observation[name] for name in names}), read_state(observation, binding), binding
        )

    def _run(self) -> None:
        while (job := self._asked.get()) is not None:
            epoch, stretch, judging = job
            while epoch == self._epoch:
                self._told.append((epoch, stretch.ended_s, outcome := self._judged(stretch)))
                self._is_unavailable = isinstance(outcome, UnavailableError)
                if not (self._holds and self._is_unavailable):
                    break
                if newest := self._judging:  # It may be behind this one, which is retried for as long as it takes.
                    newest.set()
                time.sleep(_RETRY_AFTER_S)
            judging.set()

    def _judged(self, stretch: Stretch) -> float | TaktdError:
        try:
            return stretch.surprise(self._client, self._world)
        except TaktdError as error:
            return error
        except Exception as error:  # A bug must end in a reason, not in a silent thread.
            return failure("internal", f"unexpected {error!r} in the client")
