"""What ordinary changes of its input do to a float32 policy. An error is small or large only beside those."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from taktd.engines.arrays import Array
from taktd.engines.bundle.manifest import Change, Yardsticks
from taktd.engines.policy.frames import as_frame
from taktd.engines.policy.pipeline import Policy
from taktd.engines.progress import Progress
from taktd.engines.verify.cases import Case
from taktd.engines.verify.compare import DEFAULT_TOLERANCE, compare

MEASURED_CASES = 2
CAMERA_NOISE_LEVELS = 2
"""A standard deviation, in grey levels of 255."""
BARELY_REACTS_SIGMA = 0.1


def measure_yardsticks(policy: Policy, cases: Sequence[Case], progress: Progress) -> Yardsticks:
    """`cases` hold this policy's answers. Each keeps its noise, so that only the change counts."""
    rng, cases = np.random.default_rng(0), cases[:MEASURED_CASES]
    pairs = list(zip(cases, [*cases[1:], cases[0]], strict=True))

    def change(what: str, observations: Sequence[Mapping[str, Array | str]]) -> Change:
        progress(f"Measuring what {what} does in float32")
        changed = [
            replace(case, observation=case.observation | dict(new))
            for case, new in zip(cases, observations, strict=True)
        ]
        report = compare(policy, changed, DEFAULT_TOLERANCE["fp32"])
        return Change(action_rms_sigma=report.action_rms_sigma, latent_drift=report.latent_drift)

    noisy = [{name: _noisy(frame, rng) for name, frame in _frames(policy, case).items()} for case in cases]
    swapped = [_other_frames(_frames(policy, case), _frames(policy, other)) for case, other in pairs]
    # Latents of another length, as of a longer instruction, have no distance from these.
    alike = all(_shape(case.latents) == _shape(other.latents) for case, other in pairs)
    noise, frames, observation = change("camera noise", noisy), change("another scene", swapped), None
    if len({case.digest for case in cases}) > 1 and len({frozenset(case.observation) for case in cases}) == 1:
        cases = cases if alike else [replace(case, latents=None) for case in cases]
        observation = change("another observation", [other.observation for _, other in pairs])
    return Yardsticks(camera_noise=noise, other_frames=frames, other_observation=observation)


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


def _shape(latents: Array | None) -> tuple[int, ...] | None:
    return None if latents is None else latents.shape
