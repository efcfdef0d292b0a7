"""Points and boxes that say which object is meant, in the frame's own pixels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, Field

from taktd.engines.documents import parse
from taktd.engines.errors import PromptError
from taktd.engines.kinds.inputs import RawObservation

MAX_PROMPTS = 64
MAX_LABEL_CHARS = 128
_MAX_POINTS_READ = 256
Point = tuple[float, float]


@dataclass(frozen=True)
class ObjectPrompt:
    """The points and the box that pick out one object."""

    points: Sequence[Point] = ()
    background: Sequence[Point] = ()
    box: tuple[float, float, float, float] | None = None
    label: str | None = None


_Points = Annotated[list[Annotated[list[float], Field(min_length=2, max_length=2)]], Field(max_length=_MAX_POINTS_READ)]


class _Entry(BaseModel, extra="forbid", strict=True):
    points: _Points | None = None
    background: _Points | None = None
    box: Annotated[list[float], Field(min_length=4, max_length=4)] | None = None
    label: Annotated[str, Field(max_length=MAX_LABEL_CHARS)] | None = None


class _Entries(BaseModel, strict=True):
    prompts: Annotated[list[_Entry], Field(max_length=MAX_PROMPTS)] | None


def read_prompts(entries: object) -> list[ObjectPrompt]:
    """The prompts in a message. The model checks them against the frame."""
    fields: list[Any] = parse(_Entries, {"prompts": entries}, "the request", PromptError).prompts or []
    return [
        ObjectPrompt(each.points or (), each.background or (), each.box and tuple(each.box), each.label)
        for each in fields
    ]


def check_prompts(prompts: Sequence[ObjectPrompt], height: int, width: int, max_points: int) -> None:
    if not 1 <= len(prompts) <= MAX_PROMPTS:
        raise PromptError(f"this model needs 1 to {MAX_PROMPTS} prompts, each with points or a box; got {len(prompts)}")
    for index, prompt in enumerate(prompts):
        if problem := next(_problems(prompt, height, width, max_points), None):
            raise PromptError(f"prompt {index}: {problem}")


def prompts_of_case(inputs: RawObservation) -> list[ObjectPrompt]:
    """One prompt for each row of `points` (x, y), and one for each row of `boxes`."""
    points, boxes = (
        np.asarray(inputs.get("points", np.empty((0, 2)))),
        np.asarray(inputs.get("boxes", np.empty((0, 4)))),
    )
    for name, rows, width in (("points", points, 2), ("boxes", boxes, 4)):
        if rows.shape[1:] != (width,) or rows.dtype.kind not in "fiu":
            raise PromptError(f"{name!r}: expected numbers of shape (n, {width}), got {rows.dtype} {rows.shape}")
    return [
        *(ObjectPrompt([tuple(row)]) for row in points.tolist()),
        *(ObjectPrompt(box=tuple(row)) for row in boxes.tolist()),
    ]


def _problems(prompt: ObjectPrompt, height: int, width: int, max_points: int) -> Iterator[str]:
    points = [*prompt.points, *prompt.background]
    if not prompt.points and prompt.box is None:
        yield "expected a box, or a point on the object"
    if len(points) > max_points:
        yield f"expected at most {max_points} points, got {len(points)}"
    corners = [] if prompt.box is None else [prompt.box[:2], prompt.box[2:]]
    for x, y in (*points, *corners):
        if not (0 <= x <= width and 0 <= y <= height):
            yield f"({x:g}, {y:g}) is outside the frame, which is {width} wide and {height} high. Give (x, y) in pixels"
    if corners and not (corners[0][0] < corners[1][0] and corners[0][1] < corners[1][1]):
        yield f"expected the box as (left, top, right, bottom), got {prompt.box}"
