"""Checks at load that every stage's inputs exist, in the shapes that the stage was built for."""

from collections.abc import Mapping, Sequence

from taktd.engines.arrays import Shape
from taktd.engines.bundle.manifest import Stage
from taktd.engines.errors import BundleError
from taktd.engines.kinds.policy.runner import Signature
from taktd.engines.kinds.policy.spec import PolicySpec
from taktd.engines.kinds.policy.tensors import camera_shapes, shared_shapes

LoadedStage = tuple[Stage, Signature]

HISTORY, NEXT = "history", "next_"
"""In a world model, the input `history…` is the stage's own last `next_history…`, and zeros at first."""


def tensors_read(stages: Sequence[LoadedStage]) -> set[str]:
    return {stage.namespace + name for stage, graph in stages for name in graph.inputs}


def pads_cameras(stages: Sequence[LoadedStage]) -> bool:
    """Stages that ask how many cameras there are get a slot for each that there could be, with zeros if unused."""
    return "camera_count" in tensors_read(stages)


def check_wiring(spec: PolicySpec, stages: Sequence[LoadedStage]) -> None:
    shared = shared_shapes(spec)
    camera_outputs = connect(stages, "camera", camera_shapes(spec))
    required = sum(camera.required or pads_cameras(stages) for camera in spec.cameras)
    chunk = (1, *spec.noise_shape)
    for camera_count in sorted({max(required, 1), len(spec.cameras)}):
        known = shared | {name: (camera_count, *shape[1:]) for name, shape in camera_outputs.items()}
        connect(stages, "encode", known)
        known |= {"noisy_actions": chunk, "step": (1,)}
        velocity = connect(stages, "step", known).get("velocity")
        if velocity is None or not _fits(velocity, chunk):
            raise BundleError(f"the last step stage must return the tensor 'velocity' of shape {chunk}, not {velocity}")


def connect(stages: Sequence[LoadedStage], role: str, known: dict[str, Shape]) -> Mapping[str, Shape]:
    """Add the outputs of the role's stages to `known`, and return those of its last one."""
    outputs: Mapping[str, Shape] = {}
    for stage, graph in stages:
        if stage.role != role:
            continue
        for name, shape in _named(stage, graph.inputs).items():
            if role in ("encoder", "decoder") and name.startswith(HISTORY) and graph.outputs.get(NEXT + name) == shape:
                continue
            if name not in known:
                raise BundleError(f"{stage.file} reads the tensor {name!r}, which nothing before it provides")
            if not _fits(shape, known[name]):
                raise BundleError(
                    f"{stage.file} was built for the tensor {name!r} of shape {shape}, but manifest.json "
                    f"implies {known[name]}. Convert again with the cameras and joints that you want."
                )
        outputs = _named(stage, graph.outputs)
        known |= outputs
    return outputs


def _named(stage: Stage, shapes: Mapping[str, Shape]) -> dict[str, Shape]:
    return {stage.namespace + name: shape for name, shape in shapes.items()}


def _fits(first: Shape, second: Shape) -> bool:
    return len(first) == len(second) and all(a == b or None in (a, b) for a, b in zip(first, second, strict=True))
