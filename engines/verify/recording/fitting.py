"""A recorded request, as the robot would have sent it to another policy."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from taktd.engines.errors import CaseError, listing
from taktd.engines.kinds.policy.spec import PolicySpec
from taktd.engines.verify.recording.reader import Recorded, Replayable


def fitted_to(spec: PolicySpec, recorded: Recorded) -> Replayable:
    """Joints go by name, as a Controller's do. Rows beyond its chunk are dropped, and noise that it cannot use."""
    loaded, rows = recorded.load(), spec.action.rows
    request, observation = loaded.request, dict(loaded.observation)
    if loaded.actions.shape[1] != spec.action.size:
        raise CaseError(f"{recorded} has {loaded.actions.shape[1]} joints, and the bundle has {spec.action.size}.")
    columns = _columns(recorded, request.action_joints, spec.action.names)
    state = observation.get(name := request.state_name or "")
    if isinstance(state, np.ndarray) and state.shape[-1:] == (spec.state.size,):
        observation[name] = state[..., _columns(recorded, request.state_joints, spec.state.names)]
    prefix = loaded.prefix and replace(loaded.prefix, actions=np.asarray(loaded.prefix.actions)[:rows, columns])
    noise, shapes = (
        loaded.noise,
        [spec.noise_shape, *[(1 + spec.solver.steps, *spec.noise_shape)] * (spec.solver.method == "ddpm")],
    )
    if spec.solver.noise_law == "none":
        noise = np.zeros(spec.noise_shape, np.float32)
    elif noise is not None and (noise.shape not in shapes or request.noise_law != spec.solver.noise_law):
        noise = None
    return Replayable(request, observation, noise, prefix, loaded.actions[:rows, columns])


def _columns(recorded: Recorded, theirs: Sequence[str] | None, ours: Sequence[str] | None) -> list[int] | slice:
    if theirs is None or ours is None:
        return slice(None)
    if sorted(theirs) != sorted(ours):
        raise CaseError(f"{recorded} has the joints {listing(theirs)}, and the bundle has {listing(ours)}.")
    return [theirs.index(name) for name in ours]
