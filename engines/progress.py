"""How slow work tells its caller where it is."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

Item = TypeVar("Item")
# A recording may have thousands of cases.
_MAX_LINES = 100

Progress = Callable[[str], None]
"""Called with a few words as each step begins."""


def quiet(step: str) -> None:
    """The Progress of a caller that shows none."""


def announced(cases: Sequence[Item], activity: str, progress: Progress) -> Iterator[Item]:
    for number, case in enumerate(cases, 1):
        if (number - 1) % (len(cases) // _MAX_LINES + 1) == 0:
            progress(f"{activity}: case {number} of {len(cases)}")
        yield case
