"""Writes tests/data/families: tiny ACT, Diffusion Policy, π0 and π0.5 checkpoints that LeRobot saved, with its answers.

Run it in the environment that tools/references/lerobot_oracle.py needs. Its networks are narrowed, and nothing else is
changed. A checkpoint without weights uses those that `weights.txt` names.
"""

import json
import os
import re
import shutil
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import lerobot_oracle as oracle
import numpy as np
import torch
import transformers
from lerobot.configs.types import NormalizationMode
from narrow_networks import VOCABULARY, narrow
from peft import LoraConfig
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, normalizers, processors, trainers

FOLDER = Path(__file__).resolve().parents[2] / "tests/data/families"
WEIGHTS, TOKENIZER = "model.safetensors", "tokenizer"
TASKS = ["open the drawer", " Move_cube  42\nto the café "]
_PI = {"chunk_size": 10, "n_action_steps": 8, "max_state_dim": 16, "max_action_dim": 16, "image_resolution": (28, 28)}
TINY = {
    "act": {"dim_model": 32, "n_heads": 4, "dim_feedforward": 48, "n_encoder_layers": 2, "n_vae_encoder_layers": 1}
    | {"chunk_size": 10, "n_action_steps": 8, "latent_dim": 4},
    "diffusion": {"horizon": 16, "n_action_steps": 8, "down_dims": (32, 32), "diffusion_step_embed_dim": 16}
    | {"spatial_softmax_num_keypoints": 4},
    "pi0": _PI,
    "pi05": _PI,
}
_NAMES = ["pan", "lift", "elbow", "flex", "roll", "Gripper.pos"]
_RELATIVE = {"use_relative_actions": True, "action_feature_names": _NAMES}


@dataclass(frozen=True)
class Variant:
    family: str
    options: dict[str, Any] = field(default_factory=dict)
    cameras: dict[str, tuple[int, int]] = field(default_factory=lambda: {"top": (48, 64), "wrist": (48, 64)})
    weights_of: str | None = None
    left_out: str = ""
    lora: dict[str, Any] | None = None


def modes(visual: str, state: str, action: str) -> dict[str, Any]:
    chosen = {"VISUAL": visual, "STATE": state, "ACTION": action}
    return {"normalization_mapping": {kind: NormalizationMode(mode) for kind, mode in chosen.items()}}


_DDIM = {"noise_scheduler_type": "DDIM", "num_inference_steps": 10}
VARIANTS = {
    "act": Variant("act"),
    "act_other": Variant(
        "act",
        {"pre_norm": True, "feedforward_activation": "gelu", "n_decoder_layers": 2, "use_vae": False}
        | {"vision_backbone": "resnet50", "temporal_ensemble_coeff": 0.01, "n_action_steps": 1}
        | modes("MIN_MAX", "QUANTILES", "MIN_MAX"),
        cameras={"top": (70, 33), "wrist": (32, 100)},
    ),
    "act_lora": Variant(
        "act",
        weights_of="act",
        lora={"target_modules": ["linear1", "conv2"], "modules_to_save": ["action_head"], "use_rslora": True},
    ),
    "diffusion": Variant("diffusion"),
    "diffusion_ddim": Variant("diffusion", _DDIM, weights_of="diffusion"),
    "diffusion_ddpm_sample": Variant(
        "diffusion",
        {"num_inference_steps": 7, "prediction_type": "sample", "beta_schedule": "linear", "clip_sample_range": 0.7},
        weights_of="diffusion",
    ),
    "diffusion_resized": Variant(
        "diffusion",
        _DDIM
        | {
            "prediction_type": "sample",
            "beta_schedule": "scaled_linear",
            "num_train_timesteps": 45,
            "clip_sample": False,
        }
        | {"resize_shape": (40, 75), "crop_ratio": 0.85, "n_action_steps": 16},
        weights_of="diffusion",
    ),
    "diffusion_other": Variant(
        "diffusion",
        _DDIM
        | {"use_group_norm": True, "use_separate_rgb_encoder_per_camera": False, "use_film_scale_modulation": False}
        | {"n_obs_steps": 3, "crop_shape": (41, 59), "down_dims": (8, 16, 24), "kernel_size": 3, "n_groups": 4},
    ),
    "pi0": Variant("pi0"),
    "pi0_other": Variant(
        "pi0",
        _RELATIVE | {"empty_cameras": 1, "num_inference_steps": 3, "chunk_size": 13, "min_period": 1e-3},
        cameras={"top": (57, 20), "wrist": (28, 28), "side": (9, 40)},
        weights_of="pi0",
        left_out="wrist",
    ),
    "pi0_lora": Variant("pi0", weights_of="pi0", lora={}),
    "pi05": Variant("pi05"),
    "pi05_other": Variant(
        "pi05", _RELATIVE | modes("IDENTITY", "MEAN_STD", "QUANTILE10") | {"max_period": 9.0}, weights_of="pi05"
    ),
}


def write_tokenizer() -> None:
    """Built like PaliGemma's, and saved by transformers."""
    tokenizer = Tokenizer(models.BPE(byte_fallback=True, fuse_unk=True, unk_token="<unk>"))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    specials, bytes_ = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>"], [f"<0x{byte:02X}>" for byte in range(256)]
    texts = [*oracle.TASKS, "Task: a, State: 1 20 37 148 -1 256 9;\nAction: "]
    tokenizer.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=VOCABULARY, special_tokens=specials + bytes_))
    model = json.loads(tokenizer.to_str())["model"]
    gemma = transformers.GemmaTokenizer(vocab=model["vocab"], merges=list(map(tuple, model["merges"])))
    gemma.backend_tokenizer.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 2)])
    gemma.save_pretrained(TOKENIZER)


def randomize(tensors: dict[str, torch.Tensor]) -> None:
    """At the default scale, layers this narrow attend evenly, and a wrong mask or position would go unseen."""
    for name, tensor in tensors.items():
        if not tensor.is_floating_point() or name.endswith("pos_grid"):
            continue
        # Gemma stores its gains less one.
        is_gain = name.endswith(("weight", "running_var")) and not re.search("language_model|gemma_expert", name)
        values = (
            torch.randn(tensor.shape) / tensor[0].numel() ** 0.5
            if tensor.ndim > 1
            else 0.1 * torch.randn(tensor.shape) + is_gain
        )
        tensor.copy_(values.bfloat16())


def write_weights(config: Any, variant: Variant, folder: Path) -> None:
    if variant.weights_of is None:
        randomize((policy := oracle.seeded_policy(config)).state_dict())
        policy.save_pretrained(folder)
        tensors = load_file(folder / WEIGHTS)
        halved = {
            name: each.bfloat16()
            for name, each in tensors.items()
            if each.is_floating_point() and "pos_grid" not in name
        }
        save_file(tensors | halved, folder / WEIGHTS)
    elif variant.lora is None:
        config.save_pretrained(folder)
        shutil.copy(Path(variant.weights_of, WEIGHTS), folder)
        (folder / "weights.txt").write_text(variant.weights_of)
    else:
        config.pretrained_path = Path(variant.weights_of)
        policy = oracle.get_policy_class(config.type).from_pretrained(variant.weights_of, config=config)
        adapted = policy.wrap_with_peft(
            LoraConfig(r=2, lora_alpha=3, **policy._get_default_peft_targets() or {} | variant.lora)
        )
        randomize({name: tensor.data for name, tensor in adapted.named_parameters() if tensor.requires_grad})
        # At full strength the flow is chaotic: one bit of the noise moves an action by 0.001 σ.
        for name, tensor in adapted.named_parameters():
            tensor.data *= 0.25 if "lora_B" in name else 1
        adapted.save_pretrained(folder)
        policy.config.save_pretrained(folder)
        (folder / "README.md").unlink()


def write_variant(name: str, variant: Variant, rng: np.random.Generator) -> None:
    folder, dataset = Path(name), oracle.features(variant.cameras, 6, 6)
    config = oracle.policy_config(dataset, variant.family, **TINY[variant.family] | variant.options)
    config.validate_features()
    statistics = oracle.seeded_statistics(rng, dataset)
    write_weights(config, variant, folder)
    oracle.write_processors(folder, config, statistics, TOKENIZER if variant.family.startswith("pi") else None)
    sent = {key: feature for key, feature in dataset.items() if key != f"observation.images.{variant.left_out}"}
    oracle.write_cases(folder, [oracle.observation_for(config, rng, sent, statistics, task) for task in TASKS], rng)
    if (folder / "weights.txt").exists():
        (folder / WEIGHTS).unlink()


def main() -> None:
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir(parents=True)
    os.chdir(FOLDER)  # The checkpoints name their tokenizer and their base by relative paths.
    torch.manual_seed(0)
    write_tokenizer()
    with ExitStack() as patches:
        narrow(patches)
        for seed, (name, variant) in enumerate(VARIANTS.items()):
            write_variant(name, variant, np.random.default_rng(seed))


if __name__ == "__main__":
    main()
