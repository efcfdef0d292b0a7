"""The run as a GIF, which plays anywhere and needs no codec."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from taktd.runtime.demo.insight import AHEAD_S, Insight
from taktd.runtime.demo.run import Episode, Run
from taktd.runtime.demo.stages import VIDEO_PX, Stage

_TICKS_PER_FRAME = 4
_CAPTION_PX = 30
_SURPRISE_SHOWS_FOR_TICKS = 24
_HEADINGS = ("camera", "mask", f"imagined, {AHEAD_S:g} s ahead")
_COLOURS = {"gripper": (255, 255, 255), "faucet": (230, 159, 0), "puck": (213, 94, 0), "marker": (86, 180, 233)}
_NO_LABEL = (40, 40, 40)


def write_video(stage: Stage, run: Run, path: Path) -> None:
    frames = _frames(stage, run)
    frame_ms = 1e3 * _TICKS_PER_FRAME / run.verdict.hz
    next(frames).save(path, save_all=True, append_images=frames, duration=frame_ms, loop=0)


def _frames(stage: Stage, run: Run) -> Iterator[Image.Image]:
    for number, episode in enumerate(run.episodes):
        pictures = stage.film(number, episode.commands, _TICKS_PER_FRAME)
        ticks = range(0, len(episode.commands), _TICKS_PER_FRAME)
        frames = [_frame(picture, episode, tick, run) for picture, tick in zip(pictures, ticks, strict=True)]
        # With one palette and no dithering, only what moves is stored again.
        palette = frames[len(frames) // 2].quantize(method=Image.Quantize.MAXCOVERAGE)
        yield from (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)


def _frame(camera: Image.Image, episode: Episode, tick: int, run: Run) -> Image.Image:
    frame = Image.new("RGB", (len(_HEADINGS) * VIDEO_PX, VIDEO_PX + _CAPTION_PX), "white")
    draw, font, command = ImageDraw.Draw(frame), ImageFont.load_default(12), episode.commands[tick]
    for column, (picture, heading) in enumerate(
        zip([camera, *_panels(episode.insights[tick])], _HEADINGS, strict=True)
    ):
        frame.paste(picture.resize((VIDEO_PX, VIDEO_PX), Image.Resampling.NEAREST), (column * VIDEO_PX, 0))
        draw.text((column * VIDEO_PX + 4, VIDEO_PX - 17), heading, "white", font)
    draw.text((4, VIDEO_PX + 2), episode.title, "black", font)
    draw.text((4, VIDEO_PX + 15), "holding" if command.holding else "queue", "black", font)
    length_px = (VIDEO_PX - 56) * command.queued_ticks / run.verdict.chunk_ticks
    draw.rectangle((52, VIDEO_PX + 20, 52 + length_px, VIDEO_PX + 26), "steelblue")
    if any(past.surprise for past in episode.commands[max(tick - _SURPRISE_SHOWS_FOR_TICKS, 0) : tick + 1]):
        draw.text((2 * VIDEO_PX + 4, VIDEO_PX + 8), "surprise: replanning", _COLOURS["puck"], font)
    return frame


def _panels(insight: Insight | None) -> list[Image.Image]:
    if insight is None:
        return [Image.new("RGB", (1, 1), _NO_LABEL)] * 2
    labels = np.empty((*insight.masks[0].size, 3), np.uint8)
    for mask in insight.masks:
        labels[mask.pixels] = _COLOURS.get(mask.label or "", _NO_LABEL)
    return [Image.fromarray(labels), Image.fromarray(insight.future)]
