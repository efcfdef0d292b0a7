"""A bundle's inputs and outputs as a robot sees them, for clients and for `taktd inspect`."""

from typing import Any

from taktd.engines.bundle.background_spec import Picture, SegmentationSpec, Vector, WorldSpec
from taktd.engines.bundle.store import Bundle
from taktd.engines.kinds.policy.spec import PolicySpec


def describe(bundle: Bundle) -> dict[str, Any]:
    manifest, spec = bundle.manifest, bundle.manifest.spec
    identity = {"kind": manifest.kind, "family": manifest.family, "fingerprint": bundle.fingerprint}
    if isinstance(spec, PolicySpec):
        return identity | _policy(spec)
    return identity | (_world(spec) if isinstance(spec, WorldSpec) else _segmenter(spec))


def _policy(spec: PolicySpec) -> dict[str, Any]:
    cameras = [
        {
            **_names(spec, camera.name),
            "type": "image",
            "required": camera.required,
            "shape": [size.height, size.width, 3] if (size := camera.trained_size) else None,
        }
        for camera in spec.cameras
    ]
    state = {
        **_names(spec, spec.state.name),
        "type": "vector",
        "required": True,
        "shape": [spec.state.size],
        "joints": spec.state.names,
        "statistics": spec.state.statistics,
    }
    inputs: list[dict[str, Any]] = [entry | {"history": spec.history} for entry in (*cameras, state)]
    if text := spec.instruction:
        inputs.append({**_names(spec, text.name), "type": "text", "required": True, "max_tokens": text.max_tokens})
    actions = {
        "name": "actions",
        "shape": [spec.action.rows, spec.action.size],
        "joints": spec.action.names,
        "statistics": _output_statistics(spec),
        "execute_rows": spec.action.execute_rows,
        "fps": spec.action.fps,
        "action_space": spec.action.space,
        "ensembled": spec.action.ensembled,
    }
    return {
        "inputs": inputs,
        "noise": {"shape": list(spec.noise_shape), "law": spec.solver.noise_law},
        "solver_steps": spec.solver.steps,
        "outputs": [actions],
        "encoder": spec.encoder and spec.encoder.model_dump(),
    }


def _output_statistics(spec: PolicySpec) -> dict[str, list[float]]:
    """A joint that is added to the state comes out as a position, so the state's figures are the ones that fit it."""
    added, own, state = spec.action.added_to_state, spec.action.statistics, spec.state.statistics
    if not added:
        return own
    return {
        name: [(state if is_added else own)[name][joint] for joint, is_added in enumerate(added)]
        for name in own
        if name in state
    }


def _segmenter(spec: SegmentationSpec) -> dict[str, Any]:
    return {
        "inputs": [{"name": "frame", "aliases": []} | _picture(spec.frame)],
        "labels": spec.labels,
        "max_points": spec.prompting and spec.prompting.max_points,
    }


def _world(spec: WorldSpec) -> dict[str, Any]:
    dynamics, size = spec.dynamics, spec.decoded_size
    cameras = [_names(spec, camera.name) | _picture(camera) for camera in spec.cameras]
    return {
        "inputs": [*cameras, *(_names(spec, vector.name) | _vector(vector) for vector in spec.vectors)],
        "latent": spec.latent.model_dump(),
        "frames_per_latent": spec.frames_per_latent,
        "dynamics": dynamics
        and {
            "action": _vector(dynamics.action),
            "fps": dynamics.fps,
            "action_space": dynamics.space,
            "gives": dynamics.gives,
        },
        "decoded_shape": size and [size.height, size.width, 3],
        "surprise": spec.surprise and spec.surprise.model_dump(),
    }


def _picture(picture: Picture) -> dict[str, Any]:
    shape = [picture.size.height, picture.size.width, 3]
    return {"type": "image", "required": True, "shape": shape, "resize": picture.resize}


def _vector(vector: Vector) -> dict[str, Any]:
    return {
        "type": "vector",
        "required": True,
        "shape": [vector.size],
        "joints": vector.joints,
        "statistics": vector.statistics,
    }


def _names(spec: PolicySpec | WorldSpec, model_name: str) -> dict[str, Any]:
    accepted = [sent for sent in dict.fromkeys([*spec.rename, model_name]) if spec.rename.get(sent, sent) == model_name]
    return {"name": next(iter(accepted), model_name), "aliases": accepted[1:]}
