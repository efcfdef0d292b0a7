"""The run as a GIF, which plays anywhere and needs no codec."""

from collections.abc import Iterator
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from taktd.runtime.demo.run import Run
from taktd.runtime.demo.stages import VIDEO_PX, Stage

_TICKS_PER_FRAME = 4
_CAPTION_PX = 30


def write_video(stage: Stage, run: Run, path: Path) -> None:
    frames = _captioned_frames(stage, run)
    frame_ms = 1e3 * _TICKS_PER_FRAME / run.verdict.hz
    next(frames).save(path, save_all=True, append_images=frames, duration=frame_ms, loop=0)


def _captioned_frames(stage: Stage, run: Run) -> Iterator[Image.Image]:
    font = ImageFont.load_default(12)
    for number, episode in enumerate(run.episodes):
        palette = None
        pictures = stage.film(number, episode.commands, _TICKS_PER_FRAME)
        for picture, command in zip(pictures, episode.commands[::_TICKS_PER_FRAME], strict=True):
            frame = Image.new("RGB", (VIDEO_PX, VIDEO_PX + _CAPTION_PX), "white")
            frame.paste(picture)
            draw = ImageDraw.Draw(frame)
            draw.text((4, VIDEO_PX + 2), episode.title, "black", font)
            draw.text((4, VIDEO_PX + 15), "holding" if command.holding else "queue", "black", font)
            length_px = (VIDEO_PX - 56) * command.queued_ticks / run.verdict.chunk_ticks
            draw.rectangle((52, VIDEO_PX + 20, 52 + length_px, VIDEO_PX + 26), "steelblue")
            # With one palette and no dithering, only what moves is stored again.
            palette = palette or frame.quantize(method=Image.Quantize.MAXCOVERAGE)
            yield frame.quantize(palette=palette, dither=Image.Dither.NONE)
