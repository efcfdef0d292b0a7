"""The one place where an observation is checked against what the model expects."""

from dataclasses import dataclass

import numpy as np

from taktd.engines.arrays import Array, Floats, Frame
from taktd.engines.errors import InputError, listing
from taktd.engines.kinds.inputs import RawObservation, as_array, as_frame, check_numbers
from taktd.engines.kinds.policy.spec import Camera, Images, PolicySpec

_ASPECT_TOLERANCE = 0.02


@dataclass(frozen=True)
class View:
    """One camera's frame, and the size that it will be fitted to."""

    camera: Camera
    frame: Frame
    """If the fit is `as_trained`, the ticks are on a first axis."""
    fitted_size: tuple[int, int]


@dataclass(frozen=True)
class CheckedObservation:
    """An observation that has been checked against a policy's spec."""

    views: list[View]
    """In the model's camera order, whatever order they came in."""
    state: Floats
    instruction: str | Array
    """Text, or the token ids that a client has made of it."""
    warnings: list[str]


def check_observation(raw: RawObservation, spec: PolicySpec) -> CheckedObservation:
    sent_as = _match_names(raw, spec)
    known = {*_always_read(spec), *(camera.name for camera in spec.cameras)}
    unread = [sent for name, sent in sent_as.items() if name not in known]
    warnings = [f"ignored {listing(unread)}, which the model does not read"] if unread else []

    views = []
    for camera in spec.cameras:
        if (sent := sent_as.get(camera.name)) is not None and spec.images.fit == "as_trained":
            views.append(_view_as_trained(sent, raw[sent], camera, spec.history))
        elif sent is not None:
            frame = as_frame(sent, as_array(sent, raw[sent]))
            views.append(View(camera, frame, fitted_size(sent, frame, spec.images)))
            warnings += _aspect_warnings(sent, frame, camera)

    instruction = _text(spec.instruction.name, raw[sent_as[spec.instruction.name]]) if spec.instruction else ""
    sent = sent_as[spec.state.name]
    ticks = [check_numbers(sent, tick, (spec.state.size,)) for tick in _ticks(sent, raw[sent], 1, spec.history)]
    return CheckedObservation(views, np.stack(ticks) if spec.history else ticks[0], instruction, warnings)


def fitted_size(name: str, frame: Frame, images: Images) -> tuple[int, int]:
    """The height and width at which the frame just fits into the encoder's input."""
    height, width = frame.shape[:2]
    target = images.size
    if images.fit == "exact" and (height, width) != (target.height, target.width):
        raise InputError(f"{name!r}: expected a frame of {target.height}x{target.width}, got {height}x{width}")
    if images.fit == "as_trained":
        return height, width
    if images.fit in ("stretch", "exact"):
        return target.height, target.width
    # LeRobot's arithmetic, rounding included: it sometimes comes out one pixel short.
    ratio = max(width / target.width, height / target.height)
    fitted = int(height / ratio), int(width / ratio)
    if 0 in fitted:
        raise InputError(f"{name!r}: a frame of shape {frame.shape} is too narrow for {target.height}x{target.width}")
    return fitted


def _ticks(name: str, value: Array | str, axes: int, history: int | None) -> list[Array]:
    """`axes` are those of one tick. One observation is never repeated here: mid-episode that would be a wrong past."""
    array = as_array(name, value)
    if history is None or (history == 1 and array.ndim == axes):
        return [array]
    if array.ndim != axes + 1 or len(array) != history:
        raise InputError(
            f"{name!r}: expected the last {history} ticks on a first axis, the oldest first; got shape {array.shape}. "
            "At an episode's start, repeat the first. A Controller does all that."
        )
    return list(array)


def _view_as_trained(name: str, value: Array | str, camera: Camera, history: int | None) -> View:
    frames, size = [as_frame(name, tick) for tick in _ticks(name, value, 3, history)], camera.trained_size
    assert size is not None
    if frames[0].shape[:2] != (size.height, size.width):
        came = "x".join(map(str, frames[0].shape[:2]))
        raise InputError(f"{name!r}: expected a frame of {size.height}x{size.width}, as in training; got {came}")
    return View(camera, np.stack(frames) if len(frames) > 1 else frames[0][None], (size.height, size.width))


def _match_names(raw: RawObservation, spec: PolicySpec) -> dict[str, str]:
    """Rename first, then look for what is missing. Maps the model's names to those that were sent."""
    sent_as: dict[str, str] = {}
    for sent in raw:
        name = spec.rename.get(sent, sent)
        if sent_as.setdefault(name, sent) != sent:
            raise InputError(f"{listing([sent_as[name], sent])} both stand for the model's {name!r}; send one of them")
    required = [*(camera.name for camera in spec.cameras if camera.required), *_always_read(spec)]
    if missing := [name for name in required if name not in sent_as]:
        raise InputError(
            f"the observation lacks {listing(map(spec.robot_name, missing))}. "
            f"Expected {listing(map(spec.robot_name, required))}; got {listing(raw)}. "
            "Send those names, or map yours with `taktd convert --rename YOURS=EXPECTED`."
        )
    cameras = [camera.name for camera in spec.cameras]
    if not any(name in sent_as for name in cameras):
        raise InputError(f"expected at least one of {listing(map(spec.robot_name, cameras))}; got {listing(raw)}")
    return sent_as


def _always_read(spec: PolicySpec) -> list[str]:
    return [spec.state.name, *([spec.instruction.name] if spec.instruction else [])]


def _text(name: str, value: Array | str) -> str | Array:
    if not isinstance(value, str) and not (value.dtype == np.int32 and value.ndim == 1):
        raise InputError(f"{name!r}: expected text, got {value.dtype} {value.shape}")
    return value


def _aspect_warnings(name: str, frame: Frame, camera: Camera) -> list[str]:
    height, width = frame.shape[:2]
    trained = camera.trained_size
    if trained is None or abs(width / height * trained.height / trained.width - 1) <= _ASPECT_TOLERANCE:
        return []
    return [f"{name!r} is {height}x{width} but was {trained.height}x{trained.width} in training, another aspect ratio"]
