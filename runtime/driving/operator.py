"""The person at a run: what they ask by signals and the Enter key, and the messages that they see."""

import errno
import logging
import os
import select
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TextIO

from taktd.runtime.logs import printable

_STDIN = 0
_LISTENING_S = 0.1


class Operator:
    """The operator's requests to halt, resume or end.

    The signal handlers only take note, since one that raised could do so in the middle of the stopping command.
    """

    def __init__(self) -> None:
        self.endings: list[signal.Signals] = []
        """The first ends the run, and a second ends all motion."""
        self.asks_to_halt = self.asks_to_resume = False
        self._endings_of_run = 1
        self._has_terminal = os.isatty(_STDIN)
        self._stack, self._has_left = ExitStack(), threading.Event()

    @property
    def insists(self) -> signal.Signals | None:
        """Once the run has ended: the signal that ends all motion, if one has come."""
        further = self.endings[self._endings_of_run :]
        return further[0] if further else signal.SIGTSTP if self.asks_to_halt else None

    def note_end_of_run(self) -> None:
        """If no signal ended it, the first one already stops the return."""
        self._endings_of_run = min(len(self.endings), 1)

    @property
    def how_to_resume(self) -> str:
        return f"{'press Enter, or ' if self._has_terminal else ''}run: kill -USR1 {os.getpid()}"

    def __enter__(self) -> "Operator":
        noted = [signal.SIGINT, signal.SIGTERM, signal.SIGQUIT, signal.SIGUSR1, signal.SIGTSTP]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under nohup.
            noted.append(signal.SIGHUP)
        for number in noted:
            self._stack.callback(signal.signal, number, signal.signal(number, self._note))
        # These would suspend a background job that uses the terminal, and its last velocity would stand.
        for number in (signal.SIGTTIN, signal.SIGTTOU):
            self._stack.callback(signal.signal, number, signal.signal(number, signal.SIG_IGN))
        if self._has_terminal:
            threading.Thread(target=self._listen, name="taktd-keys", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._has_left.set()
        self._stack.close()

    def _note(self, number: int, _: object) -> None:
        if number == signal.SIGUSR1:
            self.asks_to_resume = True
        elif number == signal.SIGTSTP:
            self.asks_to_halt = True
        else:
            self.endings.append(signal.Signals(number))

    def _listen(self) -> None:
        """It reads all the time, so that no earlier Enter is left waiting for a latch."""
        while not self._has_left.wait(_LISTENING_S):
            with suppress(OSError):  # The terminal is closed, or belongs to another job for now.
                while select.select([_STDIN], [], [], 0)[0] and (typed := os.read(_STDIN, 4096)):
                    if b"\n" in typed:
                        self.asks_to_resume = True


class RunConsole(logging.Handler):
    """A printer with its own thread, since a full pipe or a closed terminal must not reach the robot.

    Within its block it also prints what the controller and the robot's driver log.
    """

    def __init__(self) -> None:
        super().__init__()
        self.pipe_is_broken = False
        self._printer = ThreadPoolExecutor(1, "taktd-console")

    def say(self, text: str) -> None:
        self._printer.submit(self._print, text, sys.stdout)

    def warn(self, text: str) -> None:
        self._printer.submit(self._print, text, sys.stderr)

    def emit(self, record: logging.LogRecord) -> None:
        text = self.format(record)
        if not text.startswith("latched until resume()"):  # The run says that itself, and how an operator resumes.
            self.warn(text)

    def __enter__(self) -> "RunConsole":
        root = logging.getLogger()
        self._replaced, root.handlers = root.handlers, [self]
        return self

    def __exit__(self, *_: object) -> None:
        logging.getLogger().handlers = self._replaced
        self._printer.shutdown()

    def _print(self, text: str, stream: TextIO) -> None:
        """Any other failure stays in the future, which nobody reads: there is nowhere left to report it."""
        try:
            stream.write(printable(text) + "\n")  # In one piece, since a driver may print too.
            stream.flush()
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise
            self.pipe_is_broken |= error.errno == errno.EPIPE
            # The pipe or terminal is gone for good, and Python's last flush would replace the exit status with 120.
            with Path(os.devnull).open("wb") as nowhere:
                os.dup2(nowhere.fileno(), stream.fileno())
