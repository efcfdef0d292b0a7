"""How slow work tells its caller where it is."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

Item = TypeVar("Item")

Progress = Callable[[str], None]
"""Called with a few words as each step begins."""


def quiet(step: str) -> None:
    """The Progress of a caller that shows none."""


def announced(cases: Sequence[Item], activity: str, progress: Progress) -> Iterator[Item]:
    for number, case in enumerate(cases, 1):
        progress(f"{activity}: case {number} of {len(cases)}")
        yield case
