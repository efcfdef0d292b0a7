"""Ticks on absolute deadlines, so that the error of each sleep does not add up."""

import math
import time
from collections.abc import Iterator


def next_slot(slot: int, began_s: float, hz: float) -> int:
    """Slot n is due n / hz after the start, and this tick began at `began_s`.

    Slots less than half a period after a late tick are skipped: catching up would play actions too fast.
    """
    return max(slot + 1, math.ceil(began_s * hz + 0.5))


def paced(hz: float, seconds: float = math.inf) -> Iterator[int]:
    """Counts from 0, once per period."""
    started_s, slot, count = time.monotonic(), 0, 0
    while slot < seconds * hz:
        if (early_s := started_s + slot / hz - time.monotonic()) > 0:
            time.sleep(early_s)
        slot = next_slot(slot, time.monotonic() - started_s, hz)
        yield count
        count += 1
