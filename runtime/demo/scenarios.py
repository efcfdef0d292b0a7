"""What the demo drives: the simulator, or failing that a recording of it."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
from PIL import Image

from taktd.robots import Command
from taktd.robots.sim.tasks import CAMERA, EPISODE_TICKS, STATE, TASKS

VIDEO_PX = 288
RECORDED_FRAMES = Path(__file__).with_name("episode.jpg")
"""One frame per tick, stacked from top to bottom."""
RECORDED_STATES = RECORDED_FRAMES.with_suffix(".json")


class Scenario(Protocol):
    """The robot and the scene that the demo drives."""

    episodes: int

    def begin(self, episode: int) -> str:
        """Sets up an episode, and returns its title."""

    def observe(self) -> dict[str, object]: ...

    def act(self, command: Command) -> str | None:
        """Returns how the episode ended, once it has."""

    def film(self, episode: int, commands: Sequence[Command], every: int) -> Iterator[Image.Image]:
        """Play the episode again, for a camera that is too slow to run in real time."""

    def close(self) -> None: ...


class SimulatedScenario:
    """The simulator's tasks in turn, with the object moved in every second round."""

    def __init__(self, episodes: int) -> None:
        from taktd.robots.sim.robot import SimRobot

        self.episodes = episodes
        self._robot = SimRobot()

    def begin(self, episode: int) -> str:
        round_number, index = divmod(episode, len(TASKS))
        self._robot.reset(TASKS[index], seed=episode, disturbed=round_number % 2 == 1)
        self._ticks = 0
        return TASKS[index].instruction + (" (object moved)" if round_number % 2 else "")

    def observe(self) -> dict[str, object]:
        return self._robot.observe()

    def act(self, command: Command) -> str | None:
        self._robot.act(command.action)
        self._ticks += 1
        return "done" if self._robot.succeeded else "not done" if self._ticks >= EPISODE_TICKS else None

    def film(self, episode: int, commands: Sequence[Command], every: int) -> Iterator[Image.Image]:
        from taktd.robots.sim.robot import SimCamera

        self.begin(episode)
        camera = SimCamera(self._robot.scene, VIDEO_PX, whole_arm=True)
        try:
            for tick, command in enumerate(commands):
                if tick % every == 0:
                    yield Image.fromarray(camera.capture())
                self.act(command)
        finally:
            camera.close()

    def close(self) -> None:
        self._robot.close()


class RecordedScenario:
    """One recorded episode. It waits while the controller holds, and otherwise goes on whatever the action is."""

    episodes = 1

    def __init__(self) -> None:
        recording = json.loads(RECORDED_STATES.read_bytes())
        self._task, self._states = recording["task"], np.array(recording["states"], np.float32)
        with Image.open(RECORDED_FRAMES) as strip:
            self._frames = np.split(np.asarray(strip), len(self._states))

    def begin(self, episode: int) -> str:
        self._row = self._ticks = 0
        return f"{self._task} (recorded)"

    def observe(self) -> dict[str, object]:
        # The lowest bit alternates as a sensor's would: a recording that waits is not a frozen camera.
        return {CAMERA: self._frames[self._row] ^ self._ticks % 2, STATE: self._states[self._row], "task": self._task}

    def act(self, command: Command) -> str | None:
        self._row += not command.holding
        self._ticks += 1
        return "replayed" if self._row == len(self._states) else "cut short" if command.latched else None

    def film(self, episode: int, commands: Sequence[Command], every: int) -> Iterator[Image.Image]:
        rows = np.cumsum([0, *(not command.holding for command in commands[:-1])])
        return (Image.fromarray(self._frames[row]).resize((VIDEO_PX, VIDEO_PX)) for row in rows[::every])

    def close(self) -> None:
        """It holds nothing open."""
