"""Terminal output. Names come from users' files and from the network, so they are never markup or escapes."""

import json
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from taktd.engines.progress import Progress, ProgressEvent
from taktd.runtime.logs import goes_to_journal, printable, single_line

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]

_UNLIMITED_WIDTH = 10_000


def print_line(text: str = "") -> None:
    print(printable(text), flush=True)


def print_error(text: str) -> None:
    priority = "<3>" if goes_to_journal() else ""
    print(priority + f"error: {printable(text)}".replace("\n", f"\n{priority}"), file=sys.stderr)


def print_json(document: object, *, one_line: bool = False) -> None:
    print(json.dumps(document, indent=None if one_line else 2), flush=True)


def print_table(columns: Sequence[str], rows: Iterable[Sequence[str]], *, text_columns: int = 1) -> None:
    """The columns after the first `text_columns` hold figures, and are aligned to the right."""
    table = Table(box=None, pad_edge=False)
    for index, title in enumerate(columns):
        table.add_column(title, justify="left" if index < text_columns else "right", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(single_line(cell))) for cell in row))
    Console(width=None if sys.stdout.isatty() else _UNLIMITED_WIDTH).print(table)


def figure(value: float | None, spec: str = ".3g") -> str:
    return "n/a" if value is None else format(value, spec)


def megabytes(size_bytes: int | None) -> str:
    return "unknown" if size_bytes is None else f"{size_bytes / 1e6:,.1f} MB"


@contextmanager
def progress() -> Iterator[Progress]:
    """Yields a channel that shows each step: on a spinner in a terminal, else one line each on stderr."""
    console, started_s = Console(stderr=True), time.monotonic()

    def line(event: ProgressEvent) -> str:
        return f"[{time.monotonic() - started_s:3.0f} s] {printable(event.text)}"

    if console.is_terminal:
        with console.status("") as status:
            yield Progress(lambda event: status.update(Text(line(event))))
    else:
        yield Progress(lambda event: print(line(event), file=sys.stderr, flush=True))
