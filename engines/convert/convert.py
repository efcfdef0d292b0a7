"""What `taktd convert` does with a checkpoint or a bundle, by the kind of model."""

from dataclasses import replace
from pathlib import Path

from taktd.engines.background.compare import Findings
from taktd.engines.bundle.store import Bundle, open_bundle
from taktd.engines.convert.background import convert_background
from taktd.engines.convert.options import ConvertOptions, is_bundle, is_manifest
from taktd.engines.convert.policy import convert_policy
from taktd.engines.documents import read_toml
from taktd.engines.errors import CheckpointError
from taktd.engines.families import background_reader
from taktd.engines.families.checkpoint.source import Source
from taktd.engines.progress import Progress, quiet
from taktd.engines.verify.compare import Report


def is_policy(source: str) -> bool:
    if is_bundle(source):
        return open_bundle(Path(source)).manifest.kind == "policy"
    if is_manifest(source):
        return bool(read_toml(Path(source), CheckpointError).get("kind", "policy") == "policy")
    return background_reader(Source(source)) is None


def convert(
    source: str, destination: Path, options: ConvertOptions | None = None, progress: Progress = quiet
) -> tuple[Bundle, Report | Findings]:
    """Write a bundle, and return it with its first variant's errors. On any failure, nothing is written."""
    convert_kind = convert_policy if is_policy(source) else convert_background
    return convert_kind(source, destination, _for_what_it_has(source, options or ConvertOptions()), progress)


def _for_what_it_has(source: str, options: ConvertOptions) -> ConvertOptions:
    """A bundle that was made --for one kind of device gives another for that kind."""
    if len(options.targets) == 1 or not is_bundle(source):
        return options
    manifest = open_bundle(Path(source)).manifest
    if len(manifest.variants) > 1 or manifest.family == "imported":
        return options
    return replace(options, only_for="cpu" if "cpu" in manifest.variants[0].backends else "gpu")
