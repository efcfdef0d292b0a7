"""Checks at load that every stage's inputs exist, in the shapes that the stage was built for."""

from collections.abc import Mapping, Sequence

from taktd.engines.backends.base import Session, Shape
from taktd.engines.bundle.manifest import Stage
from taktd.engines.bundle.policy_spec import PolicySpec
from taktd.engines.errors import BundleError

LoadedStage = tuple[Stage, Session]


def check_wiring(spec: PolicySpec, stages: Sequence[LoadedStage]) -> None:
    """Mirrors the tensors that `Policy` supplies; docs/bundles.md lists them."""
    per_camera: dict[str, Shape] = {
        "frame": (None, None, 3),
        "fitted_size": (2,),
        "pixel_offset": (3, 1, 1),
        "pixel_scale": (3, 1, 1),
    }
    shared: dict[str, Shape] = {"token_ids": (1, None), "state": (1, 1, spec.state.size)}
    camera_outputs = _connect(stages, "camera", per_camera)
    required = sum(camera.required for camera in spec.cameras)
    chunk = (1, *spec.noise_shape)
    for camera_count in sorted({max(required, 1), len(spec.cameras)}):
        known = shared | {name: (camera_count, *shape[1:]) for name, shape in camera_outputs.items()}
        _connect(stages, "encode", known)
        known |= {"noisy_actions": chunk, "step": (1,)}
        velocity = _connect(stages, "step", known).get("velocity")
        if velocity is None or not _fits(velocity, chunk):
            raise BundleError(f"the last step stage must return the tensor 'velocity' of shape {chunk}, not {velocity}")


def _connect(stages: Sequence[LoadedStage], role: str, known: dict[str, Shape]) -> Mapping[str, Shape]:
    """Add the outputs of the role's stages to `known`, and return those of its last one."""
    outputs: Mapping[str, Shape] = {}
    for stage, session in stages:
        if stage.role != role:
            continue
        for name, shape in session.inputs.items():
            if name not in known:
                raise BundleError(f"{stage.file} reads the tensor {name!r}, which nothing before it provides")
            if not _fits(shape, known[name]):
                raise BundleError(
                    f"{stage.file} was built for the tensor {name!r} of shape {shape}, but manifest.json "
                    f"implies {known[name]}. Convert again with the cameras and joints that you want."
                )
        outputs = session.outputs
        known |= outputs
    return outputs


def _fits(first: Shape, second: Shape) -> bool:
    return len(first) == len(second) and all(a == b or None in (a, b) for a, b in zip(first, second, strict=True))
