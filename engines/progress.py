"""How slow work tells its caller where it is."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import TypeVar

Item = TypeVar("Item")
# A recording may have thousands of cases.
_MAX_LINES = 100


class Activity(Enum):
    """The sort of work that has begun, which says how long it may stay silent."""

    WORKING = "working"
    BUILDING_ENGINE = "building_engine"


@dataclass(frozen=True)
class ProgressEvent:
    """The start of one step of slow work."""

    text: str
    activity: Activity = Activity.WORKING


class Progress:
    """A channel for progress events. Slow work calls it with a few words as each step begins."""

    def __init__(self, listener: Callable[[ProgressEvent], object]) -> None:
        self._listener = listener

    def __call__(self, text: str, activity: Activity = Activity.WORKING) -> None:
        self._listener(ProgressEvent(text, activity))

    def about(self, subject: str) -> "Progress":
        """The same channel, with the subject's name before each text."""
        return Progress(lambda event: self._listener(replace(event, text=f"{subject}: {event.text}")))


quiet = Progress(lambda _: None)


def announced(cases: Sequence[Item], task: str, progress: Progress) -> Iterator[Item]:
    """The cases, with an event as each begins."""
    for number, case in enumerate(cases, 1):
        if (number - 1) % (len(cases) // _MAX_LINES + 1) == 0:
            progress(f"{task}: case {number} of {len(cases)}")
        yield case
