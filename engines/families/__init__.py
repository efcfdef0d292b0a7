"""The model families that `taktd convert` knows, by the `type` in their config.json."""

from collections.abc import Callable

from taktd.engines.checkpoint.interface import Hints
from taktd.engines.checkpoint.source import Source
from taktd.engines.errors import CheckpointError, listing
from taktd.engines.families import keypoint_flow, smolvla
from taktd.engines.families.recipe import Recipe

FAMILIES: dict[str, Callable[[Source, Hints], Recipe]] = {"smolvla": smolvla.read, "keypoint_flow": keypoint_flow.read}


def read_checkpoint(source: Source, hints: Hints) -> Recipe:
    if source.folder is not None and source.find("config.json") is None:
        inside = ("pretrained_model", "checkpoints/last/pretrained_model")
        meant = [source.folder / name for name in inside if (source.folder / name).is_dir()]
        advice = f"Did you mean {meant[0]}?" if meant else "Give the pretrained_model folder that LeRobot wrote."
        raise CheckpointError(f"{source.name} has no config.json. {advice}")
    family = source.json("config.json").get("type")
    if not isinstance(family, str) or family not in FAMILIES:
        found = "has no 'type', so it is not a LeRobot policy" if family is None else f"is of type {family!r}"
        raise CheckpointError(f"{source.name}/config.json {found}. Supported: {listing(FAMILIES)}.")
    return FAMILIES[family](source, hints)
