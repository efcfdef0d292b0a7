"""Cases for segmenters and world models: from .npz files, photographs or recordings, or made up."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from taktd.engines.arrays import Array, Floats, Frame
from taktd.engines.bundle.background_spec import BackgroundSpec, SegmentationSpec, Vector, WorldSpec
from taktd.engines.errors import CaseError
from taktd.engines.kinds.policy.spec import ImageSize
from taktd.engines.kinds.segmentation.segmenter import FRAME
from taktd.engines.verify.cases import CaseSource, case_sources, digest_of, read_arrays
from taktd.engines.verify.recording.reader import OnMadeUp, Recorded
from taktd.engines.verify.synthetic import tabletop

ANSWERS = ("masks", "scores", "latents", "future", "rewards", "values", "pixels")
_PICTURES = (".jpg", ".jpeg", ".png")
_HORIZON, _SEQUENCES, _PROMPTS_EACH = 8, 4, 2
_PROMPTED_SIZE = ImageSize(height=480, width=640)


@dataclass(frozen=True)
class Sample:
    name: str
    inputs: dict[str, Array]
    answers: dict[str, Array] = field(default_factory=dict)

    @property
    def digest(self) -> str:
        return digest_of(self.inputs)


def sample_files(folder: Path, on_made_up: OnMadeUp | None = None) -> Sequence[CaseSource]:
    return case_sources(folder, (".npz", *_PICTURES), on_made_up)


def read_sample(spec: BackgroundSpec, path: CaseSource) -> Sample:
    """Prompts or actions that the file lacks are drawn. A policy's case will do, if it has the inputs."""
    if isinstance(path, Recorded):
        arrays = {name: value for name, value in path.load().observation.items() if not isinstance(value, str)}
    elif path.suffix.lower() in _PICTURES:
        arrays = {FRAME if isinstance(spec, SegmentationSpec) else spec.input_names[0]: _read_picture(path)}
    else:
        arrays = read_arrays(path)
    answers = {name: arrays.pop(name) for name in ANSWERS if name in arrays}
    for name, answer in answers.items():
        if answer.dtype.kind not in ("bui" if name == "masks" else "f") or not np.isfinite(answer).all():
            raise CaseError(f"{path}: {name!r} must hold {'booleans' if name == 'masks' else 'finite floats'}")
    if isinstance(spec, SegmentationSpec):
        frames = [array for array in arrays.values() if array.ndim == 3]
        inputs = {FRAME: frames[0]} if frames else {}
        inputs |= {name: arrays[name] for name in (FRAME, "points", "boxes") if name in arrays}
    else:
        inputs = {spec.rename.get(name, name): array for name, array in arrays.items()}
        inputs = {name: inputs[name] for name in (*spec.input_names, "actions") if name in inputs}
    return Sample(str(path), _completed(spec, inputs, np.random.default_rng(int(digest_of(inputs), 16))), answers)


def synthetic_samples(spec: BackgroundSpec, count: int, seed: int) -> Iterator[Sample]:
    rng = np.random.default_rng(seed)
    for index in range(count):
        inputs: dict[str, Array]
        if isinstance(spec, SegmentationSpec):
            inputs = {FRAME: tabletop(rng, _PROMPTED_SIZE if spec.prompting else spec.frame.size)}
        else:
            inputs = {camera.name: tabletop(rng, camera.size) for camera in spec.cameras}
            inputs |= {vector.name: _drawn(vector, rng) for vector in spec.vectors}
            if spec.frames_per_latent:  # The shortest clip that uses every stage.
                shifts = range(1 + spec.frames_per_latent)
                inputs = {
                    name: np.stack([np.roll(frame, 2 * shift, 1) for shift in shifts]) for name, frame in inputs.items()
                }
        yield Sample(f"synthetic case {index}", _completed(spec, inputs, rng))


def _completed(spec: BackgroundSpec, inputs: dict[str, Array], rng: np.random.Generator) -> dict[str, Array]:
    if isinstance(spec, WorldSpec):
        if spec.dynamics and "actions" not in inputs:
            return inputs | {"actions": _drawn(spec.dynamics.action, rng, (_SEQUENCES, _HORIZON))}
    elif spec.prompting and FRAME in inputs and inputs[FRAME].ndim == 3 and not inputs.keys() & {"points", "boxes"}:
        shape = inputs[FRAME].shape
        size = np.array(shape[:0:-1] if shape[0] == 3 else shape[1::-1])
        points, corners = (
            size * rng.uniform(0.1, 0.9, (_PROMPTS_EACH, 2)),
            size * rng.uniform(0, 0.5, (_PROMPTS_EACH, 2)),
        )
        return inputs | {
            "points": points,
            "boxes": np.hstack([corners, corners + size * rng.uniform(0.2, 0.5, corners.shape)]),
        }
    return inputs


def _drawn(vector: Vector, rng: np.random.Generator, leading: Sequence[int] = ()) -> Floats:
    figures, shape = vector.statistics, (*leading, vector.size)
    if "std" not in figures and figures.keys() >= {"min", "max"}:
        return rng.uniform(figures["min"], figures["max"], shape).astype(np.float32)
    return np.asarray(figures.get("mean", 0) + figures.get("std", 1) * rng.standard_normal(shape), np.float32)


def _read_picture(path: Path) -> Frame:
    try:
        with Image.open(path, formats=("JPEG", "PNG")) as image:
            if image.mode.startswith(("I", "F")):
                raise CaseError(f"{path} has more than 8 bits in a channel. Save it as 8-bit RGB.")
            return np.asarray(ImageOps.exif_transpose(image).convert("RGBA"))[..., :3].copy()
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as cause:
        raise CaseError(f"cannot read {path} as a JPEG or PNG picture: {cause}") from cause
