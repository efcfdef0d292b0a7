"""Latency of a daemon's model, measured through the real client."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from taktd.robots import Chunk, Client
from taktd.robots.errors import failure
from taktd.telemetry.latency import percentiles_ms

_COMMON_FRAME_SHAPE = (480, 640, 3)
_TOTALS = ("round_trip_ms", "transfer_ms", "queue_ms", "decode_ms", "engine_ms")


def bench(client: Client, model: str | None, task: str, requests: int, warmup: int) -> dict[str, Any]:
    """One request at a time, back to back."""
    models = client.describe()["models"]
    chosen = [entry for entry in models if model in (None, entry["name"])]
    if len(chosen) != 1:
        raise failure("unknown_model", f"--model: expected one of {', '.join(repr(entry['name']) for entry in models)}")
    description = chosen[0]
    observation = _observation(description["inputs"], task)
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


def _observation(inputs: Sequence[Mapping[str, Any]], task: str) -> dict[str, Any]:
    """The model's time does not depend on what the frames show, so they are noise."""
    rng = np.random.default_rng(0)
    has_required_camera = any(entry["type"] == "image" and entry["required"] for entry in inputs)
    observation: dict[str, Any] = {}
    for entry in inputs:
        if entry["type"] == "text":
            observation[entry["name"]] = task
        elif entry["type"] == "vector":
            observation[entry["name"]] = np.array(entry["statistics"].get("mean", np.zeros(entry["shape"])), np.float32)
        elif entry["required"] or not has_required_camera:
            observation[entry["name"]] = rng.integers(0, 256, entry["shape"] or _COMMON_FRAME_SHAPE, np.uint8)
    return observation
