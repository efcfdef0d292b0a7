"""Chunked control. Only `controller`, `link` and `pacing` touch threads and clocks; the rest is given the time."""
