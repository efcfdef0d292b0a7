"""Checks what a request gives a world model, before any of it is computed."""

import math

import numpy as np

from taktd.engines.arrays import Array, Floats, Tensors
from taktd.engines.errors import ActionsError, InputError, LatentError, TooLargeError, listing
from taktd.engines.kinds.images import fitted
from taktd.engines.kinds.inputs import RawObservation, as_frame, check_numbers
from taktd.engines.kinds.world.spec import Dynamics, WorldCamera, WorldSpec

MAX_HORIZON, MAX_SEQUENCES, MAX_CLIP_FRAMES = 256, 1024, 257
MAX_RESULT_BYTES = 32 * 2**20
"""As much as one array of the protocol holds."""


def check_observation(raw: RawObservation, spec: WorldSpec) -> dict[str, Array]:
    """By the model's names. Entries that it does not read are left out, since they are usually a policy's."""
    renamed = {spec.rename.get(name, name): value for name, value in raw.items()}
    if missing := [name for name in spec.input_names if name not in renamed]:
        raise InputError(f"the observation lacks {listing(missing)}; got {listing(raw)}")
    checked = {vector.name: check_numbers(vector.name, renamed[vector.name], (vector.size,)) for vector in spec.vectors}
    for camera in spec.cameras:
        if isinstance(value := renamed[camera.name], str):
            raise InputError(f"{camera.name!r}: expected an array, got text")
        checked[camera.name] = value
    return checked


def clip_in(observation: dict[str, Array], spec: WorldSpec) -> Array | None:
    """A video model's frames, if they came with an axis of time."""
    if not spec.frames_per_latent or (clip := observation[spec.cameras[0].name]).ndim != 4:
        return None
    if not 0 < len(clip) <= MAX_CLIP_FRAMES or (len(clip) - 1) % spec.frames_per_latent:
        examples = ", ".join(str(1 + count * spec.frames_per_latent) for count in range(3))
        raise InputError(
            f"{spec.cameras[0].name!r}: expected a clip of {examples}, … frames, up to {MAX_CLIP_FRAMES}; "
            f"got {len(clip)}. The frames beyond such a number would be lost."
        )
    check_result_size("latents", (1 + len(clip) // spec.frames_per_latent, *spec.latent.shape), 4)
    return clip


def encoder_tensors(observation: dict[str, Array], spec: WorldSpec) -> Tensors:
    def frame(camera: WorldCamera) -> Array:
        return fitted(camera.name, as_frame(camera.name, observation[camera.name]), camera)

    tensors: Tensors = {f"frame{index}": frame(camera) for index, camera in enumerate(spec.cameras)}
    return tensors | {f"vector{index}": observation[vector.name][None] for index, vector in enumerate(spec.vectors)}


def check_latents(value: Array | str, spec: WorldSpec, more_axes: int) -> Floats:
    shape = tuple(spec.latent.shape)
    found = () if isinstance(value, str) else value.shape
    if found[-len(shape) :] != shape or len(found) > len(shape) + more_axes or 0 in found:
        wanted = f"one latent of shape {shape}" + (", or several along leading axes" if more_axes else "")
        raise LatentError(f"expected {wanted}; got {_described(value)}. Is it from another model?")
    try:
        return check_numbers("latent", value, found)
    except InputError as error:
        raise LatentError(str(error)) from None


def check_actions(value: Array | str, dynamics: Dynamics) -> Floats:
    size, found = dynamics.action.size, () if isinstance(value, str) else value.shape
    if len(found) not in (2, 3) or found[-1] != size:
        raise ActionsError(
            f"expected actions of shape (steps, {size}) or (sequences, steps, {size}), got {_described(value)}"
        )
    if not 1 <= found[-2] <= MAX_HORIZON:
        raise ActionsError(f"expected a horizon of 1 to {MAX_HORIZON} steps, got {found[-2]}")
    if not 1 <= math.prod(found[:-2]) <= MAX_SEQUENCES:
        raise ActionsError(f"expected 1 to {MAX_SEQUENCES} action sequences, got {found[0]}")
    try:
        return check_numbers("actions", value, found)
    except InputError as error:
        raise ActionsError(str(error)) from None


def check_result_size(what: str, shape: tuple[int, ...], bytes_each: int) -> None:
    if math.prod(shape) * bytes_each > MAX_RESULT_BYTES:
        raise TooLargeError(
            f"the {what} would have the shape {shape}, which is over the limit of {MAX_RESULT_BYTES // 2**20} MiB. "
            "Ask for fewer at a time."
        )


def as_levels(pixels: Floats) -> Array:
    return np.rint(pixels).clip(0, 255).astype(np.uint8)


def _described(value: Array | str) -> str:
    return "text" if isinstance(value, str) else f"the shape {value.shape}"
