"""The segmenter and the world model at work beside the policy, in the time that it leaves."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from taktd.robots import Client, Controller, Segmentation, UnavailableError
from taktd.robots.sim.tasks import CAMERA, HZ

AHEAD_TICKS = 16
AHEAD_S = AHEAD_TICKS / HZ
_PAUSE_S = 0.04


@dataclass(frozen=True)
class Insight:
    masks: Segmentation
    future: np.ndarray
    """The frame that the queued actions should lead to."""


class Onlooker:
    """It has a thread and a client of its own, since its calls wait for gaps between the policy's."""

    def __init__(self, endpoint: str, controller: Controller) -> None:
        self.latest: Insight | None = None
        self.looks = 0
        self._client, self._controller = Client(endpoint), controller
        self._observation: Mapping[str, object] | None = None
        self._over = threading.Event()
        self._thread = threading.Thread(target=self._look_until_over, name="taktd-onlooker")

    def show(self, observation: Mapping[str, object] | None) -> None:
        """None between episodes."""
        self._observation = observation
        self.latest = self.latest if observation else None

    def __enter__(self) -> "Onlooker":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()
        self._thread.join()
        self._client.close()

    def _look_until_over(self) -> None:
        while not self._over.wait(_PAUSE_S):
            observation, actions = self._observation, self._controller.planned_actions()[:AHEAD_TICKS]
            if observation is None or not len(actions):
                continue
            try:
                future = self._client.decode(self._client.imagine(observation, actions).latents[-1]).frames
                self.latest, self.looks = Insight(self._client.segment(observation[CAMERA]), future), self.looks + 1
            except UnavailableError:  # In `ensemble` mode the policy may leave no gap.
                self.latest = None
