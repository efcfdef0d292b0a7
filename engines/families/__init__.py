"""The model families that `taktd convert` knows, by what their config.json calls them."""

from collections.abc import Callable

from taktd.engines.errors import CheckpointError, listing
from taktd.engines.families import act, diffusion, keypoint_flow, pi, sam2, smolvla, tdmpc, wan_vae
from taktd.engines.families.checkpoint.interface import Hints
from taktd.engines.families.checkpoint.source import Source
from taktd.engines.families.recipe import Recipe

FAMILIES: dict[str, Callable[[Source, Hints], Recipe]] = {
    "act": act.read,
    "diffusion": diffusion.read,
    "pi0": pi.read,
    "pi05": pi.read,
    "smolvla": smolvla.read,
    "keypoint_flow": keypoint_flow.read,
}
BackgroundReader = Callable[[Source, Hints], Recipe]
BACKGROUND_FAMILIES: dict[str, BackgroundReader] = {
    "sam2": sam2.read,
    "sam2_video": sam2.read,
    "AutoencoderKLWan": wan_vae.read,
    "tdmpc": tdmpc.read,
}


def background_reader(source: Source) -> BackgroundReader | None:
    """None unless it is a segmenter or a world model. A diffusers pipeline keeps its VAE in a folder."""
    name = next((name for name in ("config.json", "vae/config.json") if source.find(name)), None)
    config = source.json(name) if name else {}
    return BACKGROUND_FAMILIES.get(str(config.get("type", config.get("model_type", config.get("_class_name")))))


def read_checkpoint(source: Source, hints: Hints) -> Recipe:
    if source.folder is not None and source.find("config.json") is None:
        inside = ("pretrained_model", "checkpoints/last/pretrained_model")
        meant = [source.folder / name for name in inside if (source.folder / name).is_dir()]
        advice = f"Did you mean {meant[0]}?" if meant else "Give the pretrained_model folder that LeRobot wrote."
        raise CheckpointError(f"{source.name} has no config.json. {advice}")
    if hints.size:
        raise CheckpointError("--size does not apply to a policy. Leave it out.")
    family = source.json("config.json").get("type")
    if not isinstance(family, str) or family not in FAMILIES:
        found = "has no 'type', so it is not a LeRobot policy" if family is None else f"is of type {family!r}"
        raise CheckpointError(
            f"{source.name}/config.json {found}. Supported: {listing([*FAMILIES, *BACKGROUND_FAMILIES])}."
        )
    return FAMILIES[family](source, hints)
