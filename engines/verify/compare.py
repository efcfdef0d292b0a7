"""How far a policy's answers are from the right ones, and whether that is too far."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

import numpy as np

from taktd.engines.arrays import Array
from taktd.engines.bundle.manifest import Precision, Tolerance
from taktd.engines.errors import CaseError, DeviceError, InferenceError, InputError
from taktd.engines.kinds.policy.noise import draw_noise
from taktd.engines.kinds.policy.pipeline import Policy, Prediction
from taktd.engines.kinds.policy.spec import Action
from taktd.engines.verify.cases import Case

DEFAULT_TOLERANCE: dict[Precision, Tolerance] = {
    "fp32": Tolerance(action_max_sigma=1e-3, action_rms_sigma=1e-3, latent_drift=1e-3),
    "fp16": Tolerance(action_max_sigma=0.05, action_rms_sigma=0.01, latent_drift=0.02),
    "int8": Tolerance(action_max_sigma=0.25, action_rms_sigma=0.04, latent_drift=0.12),
    # These formats round more coarsely than INT8, and get twice and four times its limits.
    "fp8": Tolerance(action_max_sigma=0.5, action_rms_sigma=0.08, latent_drift=0.24),
    "int4": Tolerance(action_max_sigma=1, action_rms_sigma=0.16, latent_drift=0.48),
    "nvfp4": Tolerance(action_max_sigma=1, action_rms_sigma=0.16, latent_drift=0.48),
}

# A joint that barely moved in training would otherwise fail on float32 rounding alone.
_MIN_SIGMA_OF_OFFSET, _MIN_SIGMA = 1e-3, 1e-6


@dataclass(frozen=True)
class JointError:
    """`sigma`, `max_error` and `rms_error` are in the robot's units."""

    name: str
    sigma: float
    max_error: float
    rms_error: float
    max_sigma: float
    rms_sigma: float


@dataclass(frozen=True)
class CaseResult:
    name: str
    action_max_sigma: float
    action_rms_sigma: float
    latent_drift: float | None
    used_for_calibration: bool


@dataclass(frozen=True)
class StepCost:
    """How far the actions are from the float32 policy's with all its solver steps. No limit applies to it."""

    steps: int
    trained_steps: int
    action_max_sigma: float
    action_rms_sigma: float


@dataclass(frozen=True)
class Report:
    passed: bool
    failures: list[str]
    action_max_sigma: float
    action_rms_sigma: float
    latent_drift: float | None
    """Of the worst case. None if no case holds latents."""
    sigma_from: str
    joints: list[JointError]
    cases: list[CaseResult]
    fewer_steps: StepCost | None = None

    @property
    def figures(self) -> dict[str, float]:
        figures = {name: getattr(self, name) for name in Tolerance.model_fields}
        return {name: value for name, value in figures.items() if value is not None}


def compare(policy: Policy, cases: Iterable[Case], tolerance: Tolerance, calibrated_on: Collection[str] = ()) -> Report:
    action = policy.spec.action
    sigma, sigma_from = joint_sigma(action)
    errors, results, shortfalls = [], [], []
    for case in cases:
        if case.actions is None or case.noise is None:
            lacking = "action" if case.actions is None else "noise"
            raise CaseError(f"{case.name} holds no {lacking!r}. Give a float32 bundle to answer it with --reference.")
        prediction = predict_case(policy, case)
        errors.append(difference(case.name, "action", prediction.actions, case.actions))
        in_sigma = errors[-1] / sigma
        if (with_all := case.actions_with_all_steps) is not None:
            shortfalls.append(difference(case.name, "action_with_all_steps", prediction.actions, with_all) / sigma)
        drift = _drift(case, prediction)
        results.append(CaseResult(case.name, _peak(in_sigma), _rms(in_sigma), drift, case.digest in calibrated_on))

    error = np.concatenate(errors)
    drifts = [result.latent_drift for result in results if result.latent_drift is not None]
    max_sigma, rms_sigma, worst_drift = _peak(error / sigma), _rms(error / sigma), max(drifts, default=None)
    checks = (
        ("the largest action error", max_sigma, tolerance.action_max_sigma, " σ"),
        ("the RMS action error", rms_sigma, tolerance.action_rms_sigma, " σ"),
        ("the latent drift", worst_drift, tolerance.latent_drift, ""),
    )
    failures = [
        f"{what} is {found:.3g}{unit}, over the limit of {limit:g}{unit}"
        for what, found, limit, unit in checks
        if found is not None and not found <= limit
    ]
    joints, solver, cost = joint_errors(action, error), policy.spec.solver, None
    if shortfalls and solver.trained_steps:
        cost = StepCost(solver.steps, solver.trained_steps, _peak(np.stack(shortfalls)), _rms(np.stack(shortfalls)))
    return Report(not failures, failures, max_sigma, rms_sigma, worst_drift, sigma_from, joints, results, cost)


def joint_errors(action: Action, error: Array) -> list[JointError]:
    """`error` is (rows, joints)."""
    names = action.names or [f"joint {index}" for index in range(action.size)]
    return [
        JointError(name, float(unit), _peak(column), _rms(column), _peak(column / unit), _rms(column / unit))
        for name, unit, column in zip(names, joint_sigma(action)[0], error.T, strict=True)
    ]


def answered_by(reference: Policy, case: Case) -> Case:
    """The case with the reference's answers in place of any that it had."""
    if case.noise is None:
        case = replace(case, noise=draw_noise(reference.spec, np.random.default_rng(int(case.digest, 16))))
    prediction = predict_case(reference, case)
    return replace(case, actions=prediction.actions, latents=prediction.latents)


def completed_by(reference: Policy, case: Case) -> Case:
    """The case with the reference's answers where it has none. Without latents, drift would go unchecked."""
    if not case.is_answered:
        return answered_by(reference, case)
    return case if case.latents is not None else replace(case, latents=predict_case(reference, case).latents)


def joint_sigma(action: Action) -> tuple[Array, str]:
    """Each joint's standard deviation in training, and what stood in for it if the checkpoint has none."""
    if "std" in action.statistics:
        sigma, origin = action.statistics["std"], "the training data's standard deviation"
    elif action.scaling.mode == "IDENTITY":
        sigma, origin = action.scaling.scale, "one robot unit, since the checkpoint has no statistics"
    else:
        sigma, origin = action.scaling.scale, "half the normalised range, since the checkpoint has no deviation"
    floor = np.maximum(_MIN_SIGMA_OF_OFFSET * np.abs(action.scaling.offset), _MIN_SIGMA)
    return np.maximum(np.abs(sigma), floor), origin


def predict_case(policy: Policy, case: Case) -> Prediction:
    try:
        return policy.predict(case.observation, case.noise, case.prefix)
    except DeviceError:
        raise
    except (InputError, InferenceError) as error:
        raise CaseError(f"{case.name}: {error}") from error


def _drift(case: Case, prediction: Prediction) -> float | None:
    if case.latents is None or prediction.latents is None:
        return None
    return relative_error(difference(case.name, "value_cache", prediction.latents, case.latents), case.latents)


def relative_error(error: Array, expected: Array) -> float:
    return _rms(error) / max(_rms(expected), float(np.finfo(np.float32).tiny))


def difference(case_name: str, key: str, found: Array, expected: Array) -> Array:
    if found.shape != expected.shape:
        raise CaseError(
            f"{case_name}: {key!r} has shape {expected.shape} but the model gives {found.shape}. "
            "Is the case from another checkpoint?"
        )
    return np.asarray(found != expected if found.dtype == bool else found.astype(np.float64) - expected)


def _peak(values: Array) -> float:
    return float(np.abs(values).max())


def _rms(values: Array) -> float:
    return float(np.sqrt(np.mean(np.square(values, dtype=np.float64))))
