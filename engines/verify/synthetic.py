"""Made-up observations, for when the user has given none. They exercise a model; they are not its task."""

import itertools
from collections.abc import Iterator

import numpy as np

from taktd.engines.arrays import Array, Floats, Frame
from taktd.engines.kinds.policy.instruction import InstructionEncoder
from taktd.engines.kinds.policy.joints import normalize_state
from taktd.engines.kinds.policy.noise import draw_noise
from taktd.engines.kinds.policy.spec import ImageSize, PolicySpec, State
from taktd.engines.verify.cases import Case

_COMMON_CAMERA = ImageSize(height=480, width=640)
_INSTRUCTIONS = (
    "Grasp the yellow block and drop it into the bin on the left.",
    "close the cabinet door",
    "put the mug next to the 2 spoons, then wipe the table with the sponge",
    "Fold the towel",
    "push the green button",
    "take the lid off the jar and hand it over",
    "Insert the peg into the socket.",
)


def synthetic_cases(spec: PolicySpec, instructions: InstructionEncoder, seed: int) -> Iterator[Case]:
    """An endless, repeatable series, with states drawn from the training statistics."""
    rng = np.random.default_rng(seed)
    cameras = [camera for camera in spec.cameras if camera.required] or spec.cameras[:1]
    for index in itertools.count():
        frames = {camera.name: tabletop(rng, camera.trained_size or _COMMON_CAMERA) for camera in cameras}
        state = _state(rng, spec.state)
        if spec.history:  # Slow motion: the scene drifts by two pixels in each tick.
            ages = range(spec.history)[::-1]
            frames = {name: np.stack([np.roll(frame, 2 * age, 1) for age in ages]) for name, frame in frames.items()}
            state = state + np.float32(0.02) * np.outer(ages, _state(rng, spec.state) - state).astype(np.float32)
        observation: dict[str, Array | str] = {spec.robot_name(name): frame for name, frame in frames.items()}
        observation[spec.robot_name(spec.state.name)] = state
        if spec.instruction:
            words = _INSTRUCTIONS[(seed + index) % len(_INSTRUCTIONS)].split()
            while words and instructions.count(" ".join(words), normalize_state(state, spec)) > spec.max_tokens:
                words.pop()
            observation[spec.instruction.name] = " ".join(words)
        yield Case(f"synthetic case {index}", observation, draw_noise(spec, rng))


def tabletop(rng: np.random.Generator, size: ImageSize) -> Frame:
    """Shaded boxes and discs on a textured surface, under uneven light and with sensor noise."""
    y, x = np.mgrid[: size.height, : size.width].astype(np.float32) / max(size.height, size.width)
    image = np.full((*x.shape, 3), rng.uniform(50, 200) + rng.uniform(-35, 35, 3), np.float32)
    grain = sum(np.sin(rng.normal(0, 8 * 2**octave) * x + rng.normal(0, 8 * 2**octave) * y) for octave in range(6))
    image += rng.uniform(0, 6) * np.asarray(grain)[..., None]
    for _ in range(rng.integers(5, 16)):
        angle, (length, width) = rng.uniform(0, np.pi), rng.uniform(0.015, 0.18, 2)
        dx, dy = x - rng.uniform(0, x.max()), y - rng.uniform(0, y.max())
        along = (dx * np.cos(angle) + dy * np.sin(angle)) / length
        across = (dy * np.cos(angle) - dx * np.sin(angle)) / width
        inside = np.hypot(along, across) < 1 if rng.random() < 0.5 else np.maximum(abs(along), abs(across)) < 1
        image[inside] = rng.uniform(0, 255, 3) * (1 - rng.uniform(0, 0.3) * along[inside, None])
    image *= (1 + rng.normal(0, 0.25) * (x - 0.5) + rng.normal(0, 0.25) * (y - 0.5))[..., None]
    image += rng.normal(0, rng.uniform(1, 4), image.shape)
    return image.clip(0, 255).astype(np.uint8)


def _state(rng: np.random.Generator, state: State) -> Floats:
    centre = state.statistics.get("mean", state.scaling.offset)
    spread = state.statistics.get("std", state.scaling.scale)
    return np.asarray(centre + spread * rng.standard_normal(state.size), np.float32)
