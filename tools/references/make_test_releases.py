"""Writes tests/data/releases/VERSION.json: the tiny checkpoints as another release of LeRobot saves and answers them.

    make_test_releases.py VERSION [NAME ...] [--keep DIR]

Run it where that release is installed, with the transformers that it asks for. For the π models of 0.4, that is
4.53 with openpi's changes. The weights, the statistics and the observations are those of the checkpoints that
make_test_checkpoints.py and make_test_families.py wrote, so only the JSON files and the actions are stored.
"""

import argparse
import dataclasses
import json
import os
import shutil
import tempfile
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers
from lerobot.configs.policies import PreTrainedConfig
from lerobot.policies.factory import get_policy_class, make_policy_config, make_pre_post_processors
from narrow_networks import narrow
from safetensors.torch import load_file

DATA = Path(__file__).resolve().parents[2] / "tests/data"
WEIGHTS, STATE = "model.safetensors", "observation.state"
_NORMALIZED_FRAMES = {"VISUAL": "MEAN_STD", "STATE": "MEAN_STD", "ACTION": "MEAN_STD"}
VARIANTS: dict[str, tuple[str, dict[str, Any]]] = {
    "act": ("families/act", {}),
    "act_without_state": ("families/act", {}),
    "diffusion": ("families/diffusion_other", {}),
    "smolvla": ("lerobot/default", {"load_vlm_weights": False}),
    "pi0": ("families/pi0", {}),
    "pi0_normalized_frames": ("families/pi0", {"normalization_mapping": _NORMALIZED_FRAMES}),
    # LeRobot does not save this number with the step that pads to it, and loads that step with 32.
    "pi05": ("families/pi05", {"max_state_dim": 32}),
    "pi05_relative": ("families/pi05_other", {}),
}
"""The checkpoint that each is made of, and the changes to its configuration."""


def configuration(name: str, folder: Path) -> PreTrainedConfig:
    """The fields that this release has too, through its own reader."""
    base, changes = VARIANTS[name]
    fields = json.loads((DATA / base / "config.json").read_text()) | changes
    known = {"type", *(each.name for each in dataclasses.fields(make_policy_config(fields["type"], device="cpu")))}
    if name == "act_without_state":
        del fields["input_features"][STATE]
    (folder / "config.json").write_text(json.dumps({key: value for key, value in fields.items() if key in known}))
    config = PreTrainedConfig.from_pretrained(folder)
    config.pretrained_path = None
    return config


def write_checkpoint(name: str, folder: Path) -> None:
    base, config = DATA / VARIANTS[name][0], configuration(name, folder)
    owner = base.with_name((base / "weights.txt").read_text()) if (base / "weights.txt").exists() else base
    stored = {key.replace("tower.vision_model.", "tower."): value for key, value in load_file(owner / WEIGHTS).items()}
    policy = get_policy_class(config.type)(config).float()
    for key, tensor in policy.state_dict().items():
        # 0.4 ties PaliGemma's head to its table. Without a state, ACT's tables of positions lose their second row.
        if "lm_head" not in key and "vae_encoder" not in key:
            tensor.copy_(stored[key.replace("tower.vision_model.", "tower.")][tuple(map(slice, tensor.shape))])
    policy.save_pretrained(folder)
    statistics: dict[str, dict[str, torch.Tensor]] = {}
    for key, values in load_file(next(base.glob("*preprocessor*.safetensors"))).items():
        statistics.setdefault(key.rpartition(".")[0], {})[key.rpartition(".")[2]] = values
    for processor in make_pre_post_processors(config, dataset_stats=statistics):
        processor.save_pretrained(folder)


@torch.no_grad()
def answers(name: str, folder: Path) -> list[list[list[float]]]:
    """The saved checkpoint's chunks for its base's cases."""
    config, chunks = PreTrainedConfig.from_pretrained(folder), []
    policy = get_policy_class(config.type)(config).float().eval()
    missing, unknown = policy.load_state_dict(load_file(folder / WEIGHTS), strict=False)
    assert not unknown and all("embed_tokens" in key for key in missing), (missing, unknown)
    before, after = make_pre_post_processors(config, str(folder))
    for path in sorted((DATA / VARIANTS[name][0]).glob("cases/*.npz")):
        case = np.load(path)
        batch: dict[str, Any] = {"task": str(case["task"])} if "task" in case else {}
        # ACT takes its device from the state, even if it does not read that.
        for key in (key for key in case if key.startswith("observation.")):
            value = torch.from_numpy(case[key])[None]
            batch[key] = value.movedim(-1, -3) / 255 if value.dtype == torch.uint8 else value
        batch, noise = before(batch), torch.from_numpy(case["noise"])[None] if "noise" in case else None
        if config.type == "act":
            chunk = policy.predict_action_chunk(batch)
        elif config.type == "diffusion":  # Before 0.6, only the model itself takes a whole history.
            frames = torch.stack([batch[key] for key in config.image_features], dim=-4)
            chunk = policy.diffusion.generate_actions(batch | {"observation.images": frames}, noise=noise)
        else:
            with mock.patch.object(policy.model, "sample_noise", return_value=noise):
                chunk = policy.predict_action_chunk(batch)
        chunks.append(after(chunk)[0].double().numpy().round(5).tolist())
    return chunks


def documents(folder: Path) -> dict[str, Any]:
    """The JSON files, less a tokenizer's vocabulary, which is its base's."""
    found = {path.relative_to(folder).as_posix(): json.loads(path.read_text()) for path in folder.rglob("*.json")}
    found.get("tokenizer/tokenizer.json", {}).pop("model", None)
    return dict(sorted(found.items()))


def use_local_tokenizers(patches: ExitStack) -> None:
    """PaliGemma's is gated, and the tiny SmolVLM has no image processor."""
    for family in ("pi0", "pi05"):
        module = import_module(f"lerobot.policies.{family}.processor_{family}")

        def step(kind: Any = module.TokenizerProcessorStep, **options: Any) -> Any:
            return kind(**options | {"tokenizer_name": "tokenizer"})

        patches.enter_context(mock.patch.object(module, "TokenizerProcessorStep", step))

    def processor(name: str, **_: Any) -> SimpleNamespace:
        return SimpleNamespace(tokenizer=transformers.AutoTokenizer.from_pretrained(name))

    patches.enter_context(mock.patch.object(transformers.AutoProcessor, "from_pretrained", processor))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("version")
    parser.add_argument("names", nargs="*", default=list(VARIANTS))
    parser.add_argument("--keep", type=Path, help="a folder in which to leave the whole checkpoints")
    arguments = parser.parse_args()
    path = DATA / "releases" / f"{arguments.version}.json"
    entries = json.loads(path.read_text()) if path.exists() else {}
    with ExitStack() as patches:
        root = (arguments.keep or Path(patches.enter_context(tempfile.TemporaryDirectory()))).resolve()
        narrow(patches)
        use_local_tokenizers(patches)
        for name in arguments.names:
            base, folder = VARIANTS[name][0], root / name
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            os.chdir((DATA / base).parent)  # The checkpoints name their tokenizer by a relative path.
            write_checkpoint(name, folder)
            entries[name] = {
                "base": base,
                "transformers": transformers.__version__,
                "files": documents(folder),
                "stores_table_once": not any("embed_tokens" in key for key in load_file(folder / WEIGHTS)),
                "actions": answers(name, folder),
            }
    path.parent.mkdir(exist_ok=True)
    lines = (f"{json.dumps(name)}:{json.dumps(entries[name], separators=(',', ':'))}" for name in sorted(entries))
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
