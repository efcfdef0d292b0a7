"""Which world model's encoder goes with a policy that reads latents."""

from collections.abc import Sequence

from taktd.engines.bundle.store import Bundle
from taktd.engines.errors import BundleError, listing


def encoder_for(policy: Bundle, others: Sequence[Bundle]) -> Bundle | None:
    """The first whose latents are those that it was trained on. None if it names no encoder."""
    if (spec := policy.manifest.policy) is None or (needed := spec.encoder) is None:
        return None
    worlds = {str(other.folder): (other, world) for other in others if (world := other.manifest.world)}
    for bundle, world in worlds.values():
        if (world.latent.space, world.latent.shape) == (needed.latent_space, needed.latent_shape):
            return bundle
    found = f"{listing(worlds)} gives other latents, on which it would act wrongly" if worlds else "none was given"
    raise BundleError(
        f"{policy.folder} reads the latents of the world model {needed.name!r} (space {needed.latent_space}), and "
        f"{found}. Serve that bundle beside it, or one that was converted from it or with it as --reference; "
        "`taktd verify` takes it as --encoder."
    )
