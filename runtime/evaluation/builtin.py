"""The built-in policy at any precision."""

from pathlib import Path

from taktd.engines.builtin import SIM_CALIBRATION, SIM_POLICY
from taktd.engines.bundle.manifest import Precision, Tolerance
from taktd.engines.progress import Progress

# Here the closed loop is the judge, so only a broken conversion is refused.
_ANYTHING_SANE = Tolerance(action_max_sigma=10, action_rms_sigma=1, latent_drift=1)


def sim_policy(precision: Precision, for_gpu: bool, scratch: Path, progress: Progress) -> Path:
    """A bundle that ships with taktd, or else one that is made in `scratch`."""
    if precision == "fp32" or (precision in SIM_POLICY and not for_gpu):
        return SIM_POLICY[precision]
    from taktd.engines.convert import convert
    from taktd.engines.options import ConvertOptions

    progress(f"Converting the built-in policy to {precision}")
    options = ConvertOptions(precision, SIM_CALIBRATION, tolerance=_ANYTHING_SANE, only_for="gpu")
    return convert(str(SIM_POLICY["fp32"]), scratch / f"sim-policy-{precision}", options)[0].folder
