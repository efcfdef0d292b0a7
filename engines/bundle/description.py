"""A bundle's inputs and outputs as a robot sees them, for clients and for `taktd inspect`."""

from typing import Any

from taktd.engines.bundle.policy_spec import PolicySpec
from taktd.engines.bundle.store import Bundle


def describe(bundle: Bundle) -> dict[str, Any]:
    manifest, spec = bundle.manifest, bundle.manifest.policy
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
    inputs = [*cameras, state]
    if text := spec.instruction:
        inputs.append({**_names(spec, text.name), "type": "text", "required": True, "max_tokens": text.max_tokens})
    actions = {
        "name": "actions",
        "shape": [spec.action.rows, spec.action.size],
        "joints": spec.action.names,
        "statistics": spec.action.statistics,
        "execute_rows": spec.action.execute_rows,
        "fps": spec.action.fps,
        "action_space": spec.action.space,
    }
    return {
        "kind": manifest.kind,
        "family": manifest.family,
        "fingerprint": bundle.fingerprint,
        "inputs": inputs,
        "noise": {"shape": list(spec.noise_shape), "law": spec.solver.noise_law},
        "outputs": [actions],
    }


def _names(spec: PolicySpec, model_name: str) -> dict[str, Any]:
    name = spec.robot_name(model_name)
    accepted = (sent for sent in dict.fromkeys([*spec.rename, model_name]) if spec.rename.get(sent, sent) == model_name)
    return {"name": name, "aliases": [sent for sent in accepted if sent != name]}
