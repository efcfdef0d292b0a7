"""Latency of a daemon's model, measured through the real client."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from taktd.robots import Chunk, Client
from taktd.robots.observations import made_up_observation
from taktd.telemetry.latency import percentiles_ms

_TOTALS = ("round_trip_ms", "transfer_ms", "queue_ms", "decode_ms", "engine_ms")


def bench(client: Client, model: str | None, task: str, requests: int, warmup: int) -> dict[str, Any]:
    """One request at a time, back to back."""
    description = client.describe_model(model)
    observation = made_up_observation(description["inputs"], task)
    chunks = [client.predict(observation, model=model) for _ in range(warmup + requests)][warmup:]
    return {
        "model": description["name"],
        "precision": description["precision"],
        "backend": description["backend"],
        "frames": [list(value.shape) for value in observation.values() if np.ndim(value) == 3],
        **summarize(chunks),
        **client.health()["memory"],
    }


def summarize(chunks: Sequence[Chunk]) -> dict[str, Any]:
    timings = [chunk.timing for chunk in chunks]
    return {
        "requests": len(timings),
        **{name: percentiles_ms(getattr(timing, name) for timing in timings) for name in _TOTALS},
        "stages_ms": {
            name: percentiles_ms(timing.stages_ms[name] for timing in timings) for name in timings[0].stages_ms
        },
    }
