"""The built-in policy at any precision, and with any number of solver steps."""

from pathlib import Path

from taktd.engines.builtin import SIM_CALIBRATION, SIM_POLICY
from taktd.engines.bundle.manifest import Precision
from taktd.engines.progress import Progress

# Here the closed loop is the judge, so only a broken conversion is refused.
_ANYTHING_SANE = {"action_max_sigma": 10.0, "action_rms_sigma": 1, "latent_drift": 1}


def sim_policy(precision: Precision, steps: int | None, for_gpu: bool, scratch: Path, progress: Progress) -> Path:
    """A bundle that ships with taktd, or else one that is made in `scratch`."""
    if steps is None and (precision == "fp32" or (precision in SIM_POLICY and not for_gpu)):
        return SIM_POLICY[precision]
    from taktd.engines.convert.options import CPU_PRECISIONS, ConvertOptions
    from taktd.engines.convert.pipeline import convert

    name = f"sim-policy-{precision}" + (f"-{steps}-steps" if steps else "")
    progress(f"Making {name}")
    options = ConvertOptions(
        precision,
        None if precision == "fp32" else SIM_CALIBRATION,
        tolerance=_ANYTHING_SANE,
        only_for="gpu" if for_gpu or precision not in CPU_PRECISIONS else "cpu",
        times_kernels=False,
        solver_steps=steps,
    )
    return convert(str(SIM_POLICY["fp32"]), scratch / name, options)[0].folder
