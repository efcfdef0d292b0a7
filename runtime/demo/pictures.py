"""What the demo leaves behind: a timeline, and a GIF, which plays anywhere without a codec. Both need only Pillow."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from taktd.runtime.demo.run import AHEAD_S, DemoEpisode, DemoRun, OverlayImages
from taktd.runtime.demo.scenarios import VIDEO_PX, Scenario

_EPISODES_SHOWN = 3
_CHART_WIDTH_PX, _CHART_HEIGHT_PX, _LEFT_PX, _RIGHT_PX = 1200, 440, 110, 15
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


_TICKS_PER_FRAME = 4
_CAPTION_PX = 30
_SURPRISE_SHOWS_FOR_TICKS = 24
_HEADINGS = ("camera", "mask", f"imagined, {AHEAD_S:g} s ahead")
_LABEL_COLOURS = {"gripper": (255, 255, 255), "faucet": (230, 159, 0), "puck": (213, 94, 0), "marker": (86, 180, 233)}
_NO_LABEL = (40, 40, 40)


def draw_timeline(run: DemoRun, path: Path) -> None:
    """Draws the run's first episodes: requests, chunks, the queue and the actions."""
    episodes = run.episodes[:_EPISODES_SHOWN]
    chart = _Chart(episodes[0].times_s[0], episodes[-1].times_s[-1])
    chart.text(10, 8, str(run.verdict))
    for episode in episodes:
        _draw_ticks(chart, episode, run)
        _draw_exchanges(chart, episode, run)
    chart.label()
    chart.image.save(path)


def write_video(scenario: Scenario, run: DemoRun, path: Path) -> None:
    frames = _video_frames(scenario, run)
    frame_ms = 1e3 * _TICKS_PER_FRAME / run.verdict.hz
    next(frames).save(path, save_all=True, append_images=frames, duration=frame_ms, loop=0)


class _Chart:
    def __init__(self, start_s: float, end_s: float) -> None:
        self.image = Image.new("RGB", (_CHART_WIDTH_PX, _CHART_HEIGHT_PX), "white")
        self.draw = ImageDraw.Draw(self.image)
        self._font = ImageFont.load_default(13)
        self._start_s, self._length_s = start_s, max(end_s - start_s, 0.1)

    def x(self, time_s: float) -> float:
        return _LEFT_PX + (_CHART_WIDTH_PX - _LEFT_PX - _RIGHT_PX) * (time_s - self._start_s) / self._length_s

    def bar(self, from_s: float, to_s: float, top: float, bottom: float, meaning: str) -> None:
        if to_s > from_s:
            self.draw.rectangle((self.x(from_s), top, self.x(to_s), bottom), _KEY[meaning])

    def text(self, x: float, y: float, text: str) -> None:
        self.draw.text((x, y), text, "black", self._font)

    def label(self) -> None:
        for name, (top, bottom) in _LANES_PX.items():
            self.text(10, top, name)
            self.draw.line((_LEFT_PX, bottom + 1, _CHART_WIDTH_PX - _RIGHT_PX, bottom + 1), "gray")
        for half_seconds in range(int(2 * self._length_s) + 1):
            self.text(self.x(self._start_s + half_seconds / 2) - 3, 390, f"{half_seconds / 2:g} s")
        for index, (meaning, colour) in enumerate(_KEY.items()):
            left = _LEFT_PX + 150 * index
            self.draw.rectangle((left, 418, left + 14, 430), colour)
            self.text(left + 20, 416, meaning)


def _draw_ticks(chart: _Chart, episode: DemoEpisode, run: DemoRun) -> None:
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


def _draw_exchanges(chart: _Chart, episode: DemoEpisode, run: DemoRun) -> None:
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


def _video_frames(scenario: Scenario, run: DemoRun) -> Iterator[Image.Image]:
    for number, episode in enumerate(run.episodes):
        pictures = scenario.film(number, episode.commands, _TICKS_PER_FRAME)
        ticks = range(0, len(episode.commands), _TICKS_PER_FRAME)
        frames = [_video_frame(picture, episode, tick, run) for picture, tick in zip(pictures, ticks, strict=True)]
        # With one palette and no dithering, only what moves is stored again.
        palette = frames[len(frames) // 2].quantize(method=Image.Quantize.MAXCOVERAGE)
        yield from (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)


def _video_frame(camera: Image.Image, episode: DemoEpisode, tick: int, run: DemoRun) -> Image.Image:
    frame = Image.new("RGB", (len(_HEADINGS) * VIDEO_PX, VIDEO_PX + _CAPTION_PX), "white")
    draw, font, command = ImageDraw.Draw(frame), ImageFont.load_default(12), episode.commands[tick]
    for column, (picture, heading) in enumerate(
        zip([camera, *_panels(episode.overlays[tick])], _HEADINGS, strict=True)
    ):
        frame.paste(picture.resize((VIDEO_PX, VIDEO_PX), Image.Resampling.NEAREST), (column * VIDEO_PX, 0))
        draw.text((column * VIDEO_PX + 4, VIDEO_PX - 17), heading, "white", font)
    draw.text((4, VIDEO_PX + 2), episode.title, "black", font)
    draw.text((4, VIDEO_PX + 15), "holding" if command.holding else "queue", "black", font)
    length_px = (VIDEO_PX - 56) * command.queued_ticks / run.verdict.chunk_ticks
    draw.rectangle((52, VIDEO_PX + 20, 52 + length_px, VIDEO_PX + 26), "steelblue")
    if any(past.surprise for past in episode.commands[max(tick - _SURPRISE_SHOWS_FOR_TICKS, 0) : tick + 1]):
        draw.text((2 * VIDEO_PX + 4, VIDEO_PX + 8), "surprise: replanning", _LABEL_COLOURS["puck"], font)
    return frame


def _panels(images: OverlayImages | None) -> list[Image.Image]:
    if images is None:
        return [Image.new("RGB", (1, 1), _NO_LABEL)] * 2
    labels = np.empty((*images.masks[0].size, 3), np.uint8)
    for mask in images.masks:
        labels[mask.pixels] = _LABEL_COLOURS.get(mask.label or "", _NO_LABEL)
    return [Image.fromarray(labels), Image.fromarray(images.future)]
