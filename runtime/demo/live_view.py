"""The policy's camera and the command, in the terminal. Anywhere else it shows nothing."""

import itertools
import shutil
import sys
import threading
from collections.abc import Sequence

import numpy as np
from PIL import Image
from rich.console import Console

from taktd.robots import Command

_PERIOD_S = 0.08
_LARGEST_PX, _SMALLEST_PX = 48, 12
_TEXT_COLUMNS = 44
_HIDE_CURSOR, _SHOW_CURSOR, _ERASE_LINE, _ERASE_BELOW, _PLAIN = "\x1b[?25l", "\x1b[?25h", "\x1b[K", "\x1b[J", "\x1b[0m"


class LiveView:
    """A picture in the terminal. It draws from a thread, because a slow terminal must not cost a tick."""

    def __init__(self, title: str, joints: Sequence[str]) -> None:
        self._title, self._joints = title, joints
        self._latest: tuple[np.ndarray, Command] | None = None
        self._over = threading.Event()
        self._thread = threading.Thread(target=self._draw_until_over, name="taktd-view")

    def show(self, frame: np.ndarray, command: Command) -> None:
        self._latest = frame, command

    def __enter__(self) -> "LiveView":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()
        self._thread.join()

    def _draw_until_over(self) -> None:
        console, (columns, rows) = Console(), shutil.get_terminal_size()
        size_px = min(_LARGEST_PX, 2 * (rows - 2), columns - _TEXT_COLUMNS) // 2 * 2
        if not console.color_system or console.options.ascii_only or size_px < _SMALLEST_PX:
            return
        while not self._over.wait(_PERIOD_S):
            if self._latest is not None:
                frame, command = self._latest
                picture = _half_blocks(frame, size_px, truecolor=console.color_system == "truecolor")
                lines = list(itertools.zip_longest(picture, self._text(command), fillvalue=""))
                screen = "".join(f"{left}  {right[: _TEXT_COLUMNS - 3]}{_ERASE_LINE}\n" for left, right in lines)
                print(f"{_HIDE_CURSOR}{screen}\x1b[{len(lines)}A", end="", flush=True)
        sys.stdout.write(_ERASE_BELOW + _SHOW_CURSOR)

    def _text(self, command: Command) -> list[str]:
        return [
            self._title,
            f"holding: {command.reason}" if command.holding else "moving",
            f"queue   {'▮' * command.queued_ticks}",
            *(f"{name:8}{value:+.2f}" for name, value in zip(self._joints, command.action, strict=True)),
        ]


def _half_blocks(frame: np.ndarray, size_px: int, *, truecolor: bool) -> list[str]:
    """Two pixels per character. Written directly: rich would hold the interpreter for longer than a tick."""
    pixels = np.asarray(Image.fromarray(frame).resize((size_px, size_px)))
    if truecolor:
        colours = [[f"2;{red};{green};{blue}" for red, green, blue in row] for row in pixels.tolist()]
    else:
        cube = 16 + np.digitize(pixels, (48, 115, 155, 195, 235)) @ (36, 6, 1)
        colours = [[f"5;{index}" for index in row] for row in cube.tolist()]
    return [
        "".join(f"\x1b[38;{top};48;{bottom}m▀" for top, bottom in zip(upper, lower, strict=True)) + _PLAIN
        for upper, lower in zip(colours[::2], colours[1::2], strict=True)
    ]
