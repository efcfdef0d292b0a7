"""The run's first episodes as a picture: requests, chunks, the queue and the actions. It needs only Pillow."""

import itertools
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from taktd.runtime.demo.run import Episode, Run

_EPISODES_SHOWN = 3
_WIDTH_PX, _HEIGHT_PX, _LEFT_PX, _RIGHT_PX = 1200, 440, 110, 15
_LANES_PX = {"requests": (55, 75), "chunks": (95, 185), "queue": (205, 275), "velocity\nx, y, z": (295, 385)}
_CHUNK_TRACKS = 6
_TOP_SPEED_M_S = 0.8
_KEY = {
    "request": "darkorange",
    "past on arrival": "silver",
    "played": "steelblue",
    "replaced": "lightblue",
    "holding": "mistyrose",
}


def draw_timeline(run: Run, path: Path) -> None:
    episodes = run.episodes[:_EPISODES_SHOWN]
    chart = _Chart(episodes[0].times_s[0], episodes[-1].times_s[-1])
    chart.text(10, 8, str(run.verdict))
    for episode in episodes:
        _draw_ticks(chart, episode, run)
        _draw_exchanges(chart, episode, run)
    chart.label()
    chart.image.save(path)


class _Chart:
    def __init__(self, start_s: float, end_s: float) -> None:
        self.image = Image.new("RGB", (_WIDTH_PX, _HEIGHT_PX), "white")
        self.draw = ImageDraw.Draw(self.image)
        self._font = ImageFont.load_default(13)
        self._start_s, self._length_s = start_s, max(end_s - start_s, 0.1)

    def x(self, time_s: float) -> float:
        return _LEFT_PX + (_WIDTH_PX - _LEFT_PX - _RIGHT_PX) * (time_s - self._start_s) / self._length_s

    def bar(self, from_s: float, to_s: float, top: float, bottom: float, meaning: str) -> None:
        if to_s > from_s:
            self.draw.rectangle((self.x(from_s), top, self.x(to_s), bottom), _KEY[meaning])

    def text(self, x: float, y: float, text: str) -> None:
        self.draw.text((x, y), text, "black", self._font)

    def label(self) -> None:
        for name, (top, bottom) in _LANES_PX.items():
            self.text(10, top, name)
            self.draw.line((_LEFT_PX, bottom + 1, _WIDTH_PX - _RIGHT_PX, bottom + 1), "gray")
        for half_seconds in range(int(2 * self._length_s) + 1):
            self.text(self.x(self._start_s + half_seconds / 2) - 3, 390, f"{half_seconds / 2:g} s")
        for index, (meaning, colour) in enumerate(_KEY.items()):
            left = _LEFT_PX + 150 * index
            self.draw.rectangle((left, 418, left + 14, 430), colour)
            self.text(left + 20, 416, meaning)


def _draw_ticks(chart: _Chart, episode: Episode, run: Run) -> None:
    requests, _, queue, velocity = _LANES_PX.values()
    ticks = list(zip(episode.times_s, episode.commands, strict=True))
    chart.text(chart.x(episode.times_s[0]), 33, episode.title)
    for time_s, command in ticks:
        if command.holding:
            chart.bar(time_s, time_s + 1 / run.verdict.hz, requests[0], velocity[1], "holding")

    def trace(lane: tuple[int, int], shares: list[float], colour: str) -> None:
        heights = (lane[1] - share * (lane[1] - lane[0]) for share in shares)
        chart.draw.line(list(zip(map(chart.x, episode.times_s), heights, strict=True)), colour, 2)

    trace(queue, [command.queued_ticks / run.verdict.chunk_ticks for _, command in ticks], "steelblue")
    for axis, colour in enumerate(("firebrick", "seagreen", "royalblue")):
        trace(velocity, [0.5 + float(command.action[axis]) / _TOP_SPEED_M_S / 2 for _, command in ticks], colour)


def _draw_exchanges(chart: _Chart, episode: Episode, run: Run) -> None:
    (request_top, request_bottom), (top, bottom), *_ = _LANES_PX.values()
    hz, end_s = run.verdict.hz, episode.times_s[-1]
    exchanges = [item for item in run.exchanges if episode.times_s[0] - 1 / hz <= item.sent_s < end_s]
    for exchange in exchanges:
        chart.bar(exchange.sent_s + 0.004, min(exchange.ended_s, end_s), request_top, request_bottom, "request")
    used = [exchange for exchange in exchanges if exchange.fate == "used"]
    track_px = (bottom - top) / _CHUNK_TRACKS
    for index, (exchange, following) in enumerate(itertools.zip_longest(used, used[1:])):
        y = top + track_px * (index % _CHUNK_TRACKS)
        row_0_s = exchange.ended_s - exchange.skipped_ticks / hz
        last_s = min(row_0_s + run.verdict.chunk_ticks / hz, end_s)
        replaced_s = min(following.ended_s, last_s) if following else last_s
        edges = itertools.pairwise((row_0_s, exchange.ended_s, replaced_s, last_s))
        for (from_s, to_s), meaning in zip(edges, ("past on arrival", "played", "replaced"), strict=True):
            chart.bar(from_s, to_s, y, y + track_px - 4, meaning)
