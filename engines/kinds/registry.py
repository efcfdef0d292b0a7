"""The kinds of model that taktd knows, and the opening of a bundle of any of them."""

from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from taktd.engines.bundle.schema import Spec
from taktd.engines.bundle.store import MANIFEST_NAME, Bundle, read_bundle
from taktd.engines.errors import BundleError, listing
from taktd.engines.kinds.base import Kind

_LOCATIONS = [
    "taktd.engines.kinds.policy.kind:PolicyKind",
    "taktd.engines.kinds.segmentation.kind:SegmentationKind",
    "taktd.engines.kinds.world.kind:WorldKind",
]
KINDS: dict[str, type[Kind[Any]]] = {kind.spec_type.kind: kind for kind in map(resolve_name, _LOCATIONS)}


def kind_for(spec: Spec, folder: Path) -> Kind[Any]:
    return KINDS[spec.kind](spec, folder)


def kind_of(bundle: Bundle) -> Kind[Any]:
    return kind_for(bundle.manifest.spec, bundle.folder)


def open_bundle(folder: Path) -> Bundle:
    """Read and check a bundle's manifest. `check_files` is a separate step, since it reads every byte."""
    bundle = read_bundle(folder, {name: kind.spec_type for name, kind in KINDS.items()})
    for variant in bundle.manifest.variants:
        if missing := kind_of(bundle).default_limits(variant.precision).keys() - variant.tolerance.keys():
            raise BundleError(f"{folder / MANIFEST_NAME}: a variant's tolerance lacks a limit for {listing(missing)}")
    return bundle


def describe(bundle: Bundle) -> dict[str, Any]:
    """A bundle's identity, inputs and outputs, for clients and for `taktd inspect`."""
    identity = {"kind": bundle.manifest.kind, "family": bundle.manifest.family, "fingerprint": bundle.fingerprint}
    return identity | kind_of(bundle).describe()
