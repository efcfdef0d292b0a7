"""What ordinary changes of its input do to a float32 policy. An error is small or large only beside those."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from taktd.engines.arrays import Array
from taktd.engines.bundle.manifest import Change, Yardsticks
from taktd.engines.errors import CaseError
from taktd.engines.kinds.policy.frames import as_frame
from taktd.engines.kinds.policy.pipeline import Policy
from taktd.engines.progress import Progress
from taktd.engines.verify.cases import Case
from taktd.engines.verify.compare import joint_sigma, predict_case, relative_error

MEASURED_CASES = 2
CAMERA_NOISE_LEVELS = 2
"""A standard deviation, in grey levels of 255."""
BARELY_REACTS_SIGMA = 0.1


def measure_yardsticks(policy: Policy, cases: Sequence[Case], progress: Progress) -> Yardsticks:
    """`cases` hold this policy's answers. Each keeps its noise, so that only the change counts."""
    rng, cases = np.random.default_rng(0), cases[:MEASURED_CASES]
    pairs = list(zip(cases, [*cases[1:], cases[0]], strict=True))

    def change(what: str, inputs: Sequence[Mapping[str, Array | str]]) -> Change:
        progress(f"Measuring what {what} does in float32")
        moves, drifts = [], []
        for case, new in zip(cases, inputs, strict=True):
            found = predict_case(policy, replace(case, observation={**case.observation, **new}))
            assert case.actions is not None
            moves.append((found.actions - case.actions) / joint_sigma(policy.spec.action)[0])
            # π0.5 reads the state as text, so another state may give latents of another length.
            if found.latents is not None and case.latents is not None and found.latents.shape == case.latents.shape:
                drifts.append(relative_error(found.latents - case.latents, case.latents))
        return Change(action_rms_sigma=np.sqrt(np.mean(np.square(moves))), latent_drift=max(drifts, default=None))

    noisy = [{name: _noisy(frame, rng) for name, frame in _frames(policy, case).items()} for case in cases]
    frames = [_other_frames(_frames(policy, case), _frames(policy, other)) for case, other in pairs]
    whole = [_without_instruction(policy, other, case.observation) for case, other in pairs]
    noise, scene, observation = change("camera noise", noisy), change("another scene", frames), None
    if len({case.digest for case in cases}) > 1:
        with suppress(CaseError):  # One case's instruction and another's state may be too long a prompt together.
            observation = change("another observation", whole)
    return Yardsticks(camera_noise=noise, other_frames=scene, other_observation=observation)


def blindness_warning(yardsticks: Yardsticks | None) -> str | None:
    if yardsticks is None or (moved := yardsticks.other_frames.action_rms_sigma) >= BARELY_REACTS_SIGMA:
        return None
    return (
        f"this policy barely reacts to its cameras: other frames move its actions by {moved:.2g} σ. So a small action "
        "error says little; judge by the drift. If the cases show different scenes, check the policy's training."
    )


def _frames(policy: Policy, case: Case) -> dict[str, Array]:
    """As uint8 with the channels last, whatever their spelling in the case."""
    cameras, frames = {camera.name for camera in policy.spec.cameras}, {}
    for name, value in case.observation.items():
        if policy.spec.rename.get(name, name) in cameras and not isinstance(value, str):
            frames[name] = (
                as_frame(name, value) if value.ndim == 3 else np.stack([as_frame(name, tick) for tick in value])
            )
    return frames


def _noisy(frame: Array, rng: np.random.Generator) -> Array:
    return np.asarray(np.rint(frame + rng.normal(0, CAMERA_NOISE_LEVELS, frame.shape)).clip(0, 255), np.uint8)


def _other_frames(own: dict[str, Array], others: dict[str, Array]) -> dict[str, Array]:
    """A frame that the other case lacks, or has too, is turned upside down."""
    return {
        name: frame[..., ::-1, ::-1, :] if np.array_equal(others.get(name, frame), frame) else others[name]
        for name, frame in own.items()
    }


def _without_instruction(policy: Policy, case: Case, wanted: Collection[str]) -> dict[str, Array | str]:
    """Another instruction would give latents of another length."""
    text = policy.spec.instruction and policy.spec.instruction.name
    return {
        name: value
        for name, value in case.observation.items()
        if name in wanted and policy.spec.rename.get(name, name) != text
    }
