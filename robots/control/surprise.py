"""Whether things went as a world model predicted, judged over back-to-back stretches of ticks. It keeps no clock."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from taktd.robots.client import Client
from taktd.robots.control.binding import Binding
from taktd.robots.control.policy import check_positive
from taktd.robots.errors import failure
from taktd.robots.wire import shown

REACTIONS = ("replan", "hold")
_DEFAULT_STEPS, _MAX_STEPS = 4, 255
# A stretch that took so much more or less than its ticks should have is not the one that the model predicts.
_PACE_TOLERANCE = 2

Observation = Mapping[str, object]


@dataclass(frozen=True)
class WorldFacts:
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
    before: Observation
    actions: np.ndarray
    """What was commanded, as the policy's rows."""
    after: Observation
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
    def __init__(self, steps: int) -> None:
        self._steps = steps
        self.forget()

    def forget(self) -> None:
        self._start: tuple[Observation, np.ndarray, float] | None = None
        self._commands: list[np.ndarray] = []

    def is_due(self, binding: Binding) -> bool:
        """Whether this tick's observation would end one and begin the next."""
        return self._start is None or len(self._commands) >= binding.ticks_of_rows(self._steps)

    def add(
        self, now_s: float, seen: tuple[Observation, np.ndarray] | None, command: np.ndarray, binding: Binding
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
