"""A recording's requests again, on any policy, against the actions that the robot was given."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from taktd.engines.kinds.policy.noise import draw_noise
from taktd.engines.model import Model
from taktd.engines.verify.cases import Case
from taktd.engines.verify.compare import JointError, joint_errors, joint_sigma, predict_case
from taktd.engines.verify.recording.fitting import fitted_to
from taktd.engines.verify.recording.reader import Recorded


@dataclass(frozen=True)
class Replay:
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


def replay(model: Model, requests: Iterable[Recorded]) -> Replay:
    spec, rng = model.policy.spec, np.random.default_rng(0)
    sigma, sigma_from = joint_sigma(spec.action)
    errors, peaks, identical, with_other_noise = [], {}, 0, 0
    origins: Counter[tuple[str, str, str]] = Counter()
    for recorded in requests:
        fitted = fitted_to(spec, recorded)
        noise = draw_noise(spec, rng) if fitted.noise is None else fitted.noise
        case = Case(str(recorded), fitted.observation, noise, prefix=fitted.prefix)
        actions = predict_case(model.policy, case).actions[: len(fitted.actions)]
        errors.append(actions.astype(np.float64) - fitted.actions)
        peaks[case.name] = float(np.abs(errors[-1] / sigma).max())
        identical += actions.tobytes() == fitted.actions.tobytes()
        with_other_noise += fitted.noise is None
        request = fitted.request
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
