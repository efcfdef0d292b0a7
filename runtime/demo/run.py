"""The demo's control loop, which is the one that a real robot would run, and the models that watch beside it."""

import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from taktd.engines.builtin import SERVED_BY_DEFAULT, SIM_WORLD
from taktd.robots import Chunk, Client, Command, Controller, RunReport, Segmentation, UnavailableError, Verdict
from taktd.robots.control.record import Exchange
from taktd.robots.sim.tasks import CAMERA, HZ
from taktd.runtime.demo.live_view import LiveView
from taktd.runtime.demo.scenarios import Scenario
from taktd.runtime.launch import launch_daemon

AHEAD_TICKS = 16
AHEAD_S = AHEAD_TICKS / HZ
_PAUSE_S = 0.04


@dataclass(frozen=True)
class OverlayImages:
    """The masks and the imagined frame that the video shows beside the camera."""

    masks: Segmentation
    future: np.ndarray
    """The frame that the queued actions should lead to."""


class DemoOverlay:
    """The segmenter and the world model at work beside the policy.

    It has a thread and a client of its own, since its calls wait for gaps between the policy's.
    """

    def __init__(self, endpoint: str, controller: Controller) -> None:
        self.latest: OverlayImages | None = None
        self.looks = 0
        self._client, self._controller = Client(endpoint), controller
        self._observation: Mapping[str, object] | None = None
        self._over = threading.Event()
        self._thread = threading.Thread(target=self._look_until_over, name="taktd-overlay")

    def show(self, observation: Mapping[str, object] | None) -> None:
        """Hands over the newest observation, or None between episodes."""
        self._observation = observation
        self.latest = self.latest if observation else None

    def __enter__(self) -> "DemoOverlay":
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
                self.latest, self.looks = (
                    OverlayImages(self._client.segment(observation[CAMERA]), future),
                    self.looks + 1,
                )
            except UnavailableError:  # In `ensemble` mode the policy may leave no gap.
                self.latest = None


class DelayedClient(Client):
    """A client whose answers come as late as a large model's: no sooner than `delay_s` after the request."""

    def __init__(self, endpoint: str, delay_s: float) -> None:
        super().__init__(endpoint)
        self.delay_s = delay_s

    def predict(self, observation: Mapping[str, object], **options: Any) -> Chunk:
        chunk = super().predict(observation, **options)
        time.sleep(max(self.delay_s - chunk.timing.round_trip_ms / 1e3, 0))
        return chunk


@dataclass
class DemoEpisode:
    """The record of one episode, tick by tick."""

    title: str
    ending: str | None = None
    times_s: list[float] = field(default_factory=list)
    commands: list[Command] = field(default_factory=list)
    overlays: list[OverlayImages | None] = field(default_factory=list)


@dataclass(frozen=True)
class DemoRun:
    """The record of the whole demo, from which its pictures are drawn."""

    verdict: Verdict
    episodes: list[DemoEpisode]
    exchanges: list[Exchange]
    report: RunReport


def run_demo(scenario: Scenario, mode: str, delay_s: float, say: Callable[[str], None]) -> DemoRun:
    with (
        launch_daemon([*map(str, SERVED_BY_DEFAULT), "--backend=cpu", "--threads=1"]) as daemon,
        DelayedClient(daemon.endpoint, delay_s) as client,
        Controller(client, mode=mode, limits="sim", allow_infeasible=True, world=SIM_WORLD.name) as controller,
        DemoOverlay(daemon.endpoint, controller) as overlay,
    ):
        verdict = controller.verdict
        say(str(verdict))
        episodes = []
        for number in range(scenario.episodes):
            episodes.append(episode := DemoEpisode(scenario.begin(number)))
            with LiveView(episode.title, controller.joints) as view:
                _play(scenario, controller, episode, view, overlay)
            surprise = next((tick for tick, command in enumerate(episode.commands) if command.surprise), None)
            noticed = "" if surprise is None else f"; surprised at {surprise / controller.hz:.1f} s"
            say(f"{episode.title}: {episode.ending} after {len(episode.commands) / controller.hz:.1f} s{noticed}")
        say(f"Between the chunks, {overlay.looks} frames were segmented and their futures imagined.")
        return DemoRun(verdict, episodes, controller.exchanges(), controller.report())


def _play(
    scenario: Scenario, controller: Controller, episode: DemoEpisode, view: LiveView, overlay: DemoOverlay
) -> None:
    controller.reset()
    controller.resume()
    for _ in controller.ticks():
        observation = scenario.observe()
        command = controller.step(observation)
        episode.times_s.append(time.monotonic())
        episode.commands.append(command)
        episode.overlays.append(overlay.latest)
        overlay.show(observation)
        view.show(np.asarray(observation[CAMERA]), command)
        if ending := scenario.act(command):
            episode.ending = ending
            overlay.show(None)
            return
