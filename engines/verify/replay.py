"""A recording's requests again, on any policy, against the actions that the robot was given."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from taktd.engines.errors import CaseError, listing
from taktd.engines.kinds.cases import Case
from taktd.engines.kinds.policy.accuracy import JointError, joint_errors, joint_sigma
from taktd.engines.kinds.policy.model import Policy
from taktd.engines.kinds.policy.solver import draw_noise
from taktd.engines.kinds.policy.spec import PolicySpec
from taktd.engines.verify.recording.reader import Recorded, Replayable


@dataclass(frozen=True)
class Replay:
    """The distance between a policy's actions and those in a recording."""

    requests: int
    identical: int
    """Bit for bit."""
    with_other_noise: int
    """The recorded noise did not fit, so these differ by chance too."""
    action_max_sigma: float
    action_rms_sigma: float
    worst_request: str | None
    sigma_from: str
    joints: list[JointError]
    recorded_with: list[dict[str, str | int]]


def replay(policy: Policy, requests: Iterable[Recorded]) -> Replay:
    spec, rng = policy.spec, np.random.default_rng(0)
    sigma, sigma_from = joint_sigma(spec.action)
    errors, peaks, identical, with_other_noise = [], {}, 0, 0
    origins: Counter[tuple[str, str, str]] = Counter()
    for recorded in requests:
        loaded = recorded.load()
        case, request = _fitted(spec, recorded, loaded), loaded.request
        if "noise" not in case.arguments:
            with_other_noise += 1
            case = replace(case, arguments=case.arguments | {"noise": draw_noise(spec, rng)})
        expected = case.answers["action"]
        actions = policy.answer(case)["action"][: len(expected)]
        errors.append(actions.astype(np.float64) - expected)
        peaks[case.name] = float(np.abs(errors[-1] / sigma).max())
        identical += actions.tobytes() == expected.tobytes()
        origins[request.fingerprint, request.backend, request.precision + " emulated" * request.emulated] += 1
    joints = joint_errors(spec.action, np.concatenate(errors))
    worst = max(peaks, key=peaks.__getitem__)
    return Replay(
        requests=len(errors),
        identical=identical,
        with_other_noise=with_other_noise,
        action_max_sigma=peaks[worst],
        action_rms_sigma=float(np.sqrt(np.mean([joint.rms_sigma**2 for joint in joints]))),
        worst_request=worst if peaks[worst] else None,
        sigma_from=sigma_from,
        joints=joints,
        recorded_with=[
            {"fingerprint": fingerprint, "backend": backend, "precision": precision, "requests": count}
            for (fingerprint, backend, precision), count in origins.items()
        ],
    )


def recorded_case(spec: PolicySpec, recorded: Recorded) -> Case:
    """The request as the robot would have sent it to this policy, with the recorded actions as its answer."""
    return _fitted(spec, recorded, recorded.load())


def _fitted(spec: PolicySpec, recorded: Recorded, loaded: Replayable) -> Case:
    """Joints go by name, as a Controller's do. Rows beyond its chunk are dropped, and noise that it cannot use."""
    request, observation, rows = loaded.request, dict(loaded.observation), spec.action.rows
    if loaded.actions.shape[1] != spec.action.size:
        raise CaseError(f"{recorded} has {loaded.actions.shape[1]} joints, and the bundle has {spec.action.size}.")
    columns = _columns(recorded, request.action_joints, spec.action.names)
    state = observation.get(name := request.state_name or "")
    if spec.state and isinstance(state, np.ndarray) and state.shape[-1:] == (spec.state.size,):
        observation[name] = state[..., _columns(recorded, request.state_joints, spec.state.names)]
    arguments = {}
    shapes = [spec.noise_shape, *[(1 + spec.solver.steps, *spec.noise_shape)] * (spec.solver.method == "ddpm")]
    if spec.solver.noise_law == "none":
        arguments["noise"] = np.zeros(spec.noise_shape, np.float32)
    elif loaded.noise is not None and loaded.noise.shape in shapes and request.noise_law == spec.solver.noise_law:
        arguments["noise"] = loaded.noise
    if prefix := loaded.prefix:
        arguments |= {"prefix": np.asarray(prefix.actions)[:rows, columns], "delay_rows": np.array(prefix.delay_rows)}
    return Case(str(recorded), observation, {"action": loaded.actions[:rows, columns]}, arguments)


def _columns(recorded: Recorded, theirs: Sequence[str] | None, ours: Sequence[str] | None) -> list[int] | slice:
    if theirs is None or ours is None:
        return slice(None)
    if sorted(theirs) != sorted(ours):
        raise CaseError(f"{recorded} has the joints {listing(theirs)}, and the bundle has {listing(ours)}.")
    return [theirs.index(name) for name in ours]
