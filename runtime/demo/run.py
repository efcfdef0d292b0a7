"""The demo's control loop: the one that a real robot would run."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from taktd.engines.builtin import SERVED_BY_DEFAULT, SIM_WORLD
from taktd.robots import Chunk, Client, Command, Controller, RunReport, Verdict
from taktd.robots.control.record import Exchange
from taktd.robots.sim.tasks import CAMERA
from taktd.runtime.demo.insight import Insight, Onlooker
from taktd.runtime.demo.live_view import LiveView
from taktd.runtime.demo.stages import Stage
from taktd.runtime.launch import launch_daemon


class DelayedClient(Client):
    """Makes a small model answer as late as a large one: no sooner than `delay_s` after the request."""

    def __init__(self, endpoint: str, delay_s: float) -> None:
        super().__init__(endpoint)
        self.delay_s = delay_s

    def predict(self, observation: Mapping[str, object], **options: Any) -> Chunk:
        chunk = super().predict(observation, **options)
        time.sleep(max(self.delay_s - chunk.timing.round_trip_ms / 1e3, 0))
        return chunk


@dataclass
class Episode:
    title: str
    ending: str | None = None
    times_s: list[float] = field(default_factory=list)
    commands: list[Command] = field(default_factory=list)
    insights: list[Insight | None] = field(default_factory=list)


@dataclass(frozen=True)
class Run:
    verdict: Verdict
    episodes: list[Episode]
    exchanges: list[Exchange]
    report: RunReport


def run_demo(stage: Stage, mode: str, delay_s: float, say: Callable[[str], None]) -> Run:
    with (
        launch_daemon([*map(str, SERVED_BY_DEFAULT), "--backend=cpu", "--threads=1"]) as daemon,
        DelayedClient(daemon.endpoint, delay_s) as client,
        Controller(client, mode=mode, limits="sim", allow_infeasible=True, world=SIM_WORLD.name) as controller,
        Onlooker(daemon.endpoint, controller) as onlooker,
    ):
        verdict = controller.verdict
        say(str(verdict))
        episodes = []
        for number in range(stage.episodes):
            episodes.append(episode := Episode(stage.begin(number)))
            with LiveView(episode.title, controller.joints) as view:
                _play(stage, controller, episode, view, onlooker)
            surprise = next((tick for tick, command in enumerate(episode.commands) if command.surprise), None)
            noticed = "" if surprise is None else f"; surprised at {surprise / controller.hz:.1f} s"
            say(f"{episode.title}: {episode.ending} after {len(episode.commands) / controller.hz:.1f} s{noticed}")
        say(f"Between the chunks, {onlooker.looks} frames were segmented and their futures imagined.")
        return Run(verdict, episodes, controller.exchanges(), controller.report())


def _play(stage: Stage, controller: Controller, episode: Episode, view: LiveView, onlooker: Onlooker) -> None:
    controller.reset()
    controller.resume()
    for _ in controller.ticks():
        observation = stage.observe()
        command = controller.step(observation)
        episode.times_s.append(time.monotonic())
        episode.commands.append(command)
        episode.insights.append(onlooker.latest)
        onlooker.show(observation)
        view.show(np.asarray(observation[CAMERA]), command)
        if ending := stage.act(command):
            episode.ending = ending
            onlooker.show(None)
            return
