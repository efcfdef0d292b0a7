"""A user's own ONNX files and TensorRT plans, and the manifest that says what their tensors mean."""

from pathlib import Path

from taktd.engines.convert.imported.manifest import ContradictionError, PolicyManifest, read_filled_in
from taktd.engines.convert.imported.perception import read_segmenter, read_world_model
from taktd.engines.convert.imported.policy import read_policy
from taktd.engines.documents import parse
from taktd.engines.errors import CheckpointError
from taktd.engines.families.recipe import Recipe


def read_manifest(path: Path) -> tuple[Recipe, str]:
    """The recipe, and the name of the file to give as the bundle's source."""
    document = read_filled_in(path)
    kind = document.get("kind", "policy")
    try:
        if kind == "policy":
            description = parse(PolicyManifest, document, path, CheckpointError)
            return read_policy(description, path), Path(description.file).name
        if kind in ("segmentation", "world"):
            return (read_world_model if kind == "world" else read_segmenter)(document, path), path.name
    except ContradictionError as error:
        raise CheckpointError(f"{path}: {error}") from None
    raise CheckpointError(f"{path}: kind: expected 'policy', 'segmentation' or 'world', got {kind!r:.80}")
