"""Writes tests/data/lerobot: tiny SmolVLA checkpoints that LeRobot saved, with the answers that it gave.

Run it in the environment that tools/references/lerobot_oracle.py needs. A checkpoint without a model.safetensors uses
that of `default`, which keeps the repository small.
"""

import json
import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import lerobot_oracle as oracle
import numpy as np
import torch
import transformers
from lerobot.configs.types import NormalizationMode, RTCAttentionSchedule
from lerobot.policies.common.vla_utils import resize_with_pad
from lerobot.policies.factory import make_pre_post_processors
from lerobot.policies.rtc.configuration_rtc import RTCConfig
from lerobot.processor import NormalizerProcessorStep, RenameObservationsProcessorStep, TokenizerProcessorStep
from safetensors.numpy import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

FOLDER = Path(__file__).resolve().parents[2] / "tests/data/lerobot"
BACKBONE = Path("backbone")
WEIGHTS = "model.safetensors"
# The double space before a digit is tokenized differently by tokenizer.json and by transformers.
TASKS = ["open the drawer", "Move cube  42 to the café <image>\n"]
TINY = {"vlm_model_name": str(BACKBONE), "resize_imgs_with_padding": (64, 64), "num_vlm_layers": 4}
TINY |= {"chunk_size": 10, "n_action_steps": 8, "max_state_dim": 16, "max_action_dim": 16}


def modes(visual: str, state: str, action: str) -> dict[str, Any]:
    chosen = {"VISUAL": visual, "STATE": state, "ACTION": action}
    return {"normalization_mapping": {kind: NormalizationMode(mode) for kind, mode in chosen.items()}}


@dataclass(frozen=True)
class Variant:
    options: dict[str, Any] = field(default_factory=dict)
    cameras: dict[str, tuple[int, int]] = field(default_factory=lambda: {"top": (48, 64), "wrist": (48, 64)})
    state: int = 6
    action: int = 6
    own_weights: bool = False
    declared: dict[str, Any] | None = None
    """The config's features, where they differ from the dataset's."""
    left_out: str = ""
    still_joint: bool = False
    steps: dict[type, dict[str, Any]] = field(default_factory=dict)
    """Changes to the preprocessor's steps."""


VARIANTS = {
    "default": Variant(own_weights=True),
    "min_max": Variant(modes("MEAN_STD", "MIN_MAX", "MIN_MAX"), still_joint=True),
    "quantiles": Variant(modes("MIN_MAX", "QUANTILES", "QUANTILE10"), state=9, action=4),
    "identity_action": Variant(modes("QUANTILES", "QUANTILE10", "IDENTITY")),
    "one_key_normalized": Variant(
        modes("MEAN_STD", "MEAN_STD", "QUANTILES"),
        steps={NormalizerProcessorStep: {"normalize_observation_keys": {oracle.STATE}, "eps": 0.5}},
    ),
    # As lerobot-train leaves a fine-tune of smolvla_base: the base model's features, the dataset's statistics.
    "fine_tuned": Variant(
        {"pretrained_path": Path("lerobot/smolvla_base")},
        state=8,
        action=7,
        declared=oracle.features({f"camera{number}": (256, 256) for number in (1, 2, 3)}, state=6, action=7),
        steps={
            RenameObservationsProcessorStep: {
                "rename_map": {
                    "observation.images.wrist": "observation.images.camera1",
                    "observation.images.top": "observation.images.camera2",
                }
            }
        },
    ),
    "empty_cameras": Variant({"empty_cameras": 2, "prefix_length": 150}),
    "image_markers": Variant({"add_image_special_tokens": True, "empty_cameras": 1}, left_out="top"),
    "aloha": Variant({"adapt_to_pi_aloha": True}, cameras={"top": (48, 64)}, state=14, action=14, still_joint=True),
    "odd_frames": Variant({"resize_imgs_with_padding": (96, 96)}, cameras={"a": (101, 57), "b": (23, 49), "c": (8, 8)}),
    "wide_input": Variant({"resize_imgs_with_padding": (128, 32)}),
    "solver": Variant(
        {"num_steps": 3, "chunk_size": 17, "min_period": 1e-4, "max_period": 9.0, "pad_language_to": "longest"},
        steps={TokenizerProcessorStep: {"padding_side": "left", "padding": "max_length", "max_length": 40}},
    ),
    "self_attention": Variant(
        {"attention_mode": "self_attn", "num_vlm_layers": 2, "expert_width_multiplier": 0.5, "max_state_dim": 6},
        own_weights=True,
    ),
    "fewer_expert_layers": Variant(
        {"num_vlm_layers": -1, "num_expert_layers": 3, "self_attn_every_n_layers": -1, "load_vlm_weights": False},
        own_weights=True,
    ),
}


def write_backbone() -> None:
    """A tiny SmolVLM, with a tokenizer built like the published one."""
    tokenizer = Tokenizer(models.BPE())
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), byte_level])
    tokenizer.decoder = decoders.ByteLevel()
    roles = {"fake_image_token": "<fake_token_around_image>", "global_image_token": "<global-img>"}
    roles |= {"image_token": "<image>", "end_of_utterance_token": "<end_of_utterance>"}
    specials = ["<|endoftext|>", *roles.values()]
    trainer = trainers.BpeTrainer(vocab_size=320, initial_alphabet=byte_level.alphabet(), special_tokens=specials)
    tokenizer.train_from_iterator([*oracle.TASKS, "row  1  2  3  4  5"], trainer)
    BACKBONE.mkdir()
    tokenizer.save(str(BACKBONE / "tokenizer.json"), pretty=False)
    processor = {"processor_class": "SmolVLMProcessor"}
    settings = {"tokenizer_class": "GPT2Tokenizer", "pad_token": specials[0], "extra_special_tokens": roles}
    (BACKBONE / "tokenizer_config.json").write_text(json.dumps(settings | processor, indent=2))
    images = {"image_processor_type": "SmolVLMImageProcessor", "video_processor_type": "SmolVLMVideoProcessor"}
    (BACKBONE / "preprocessor_config.json").write_text(json.dumps(images | processor))

    vision = {"hidden_size": 24, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 3}
    text = {"hidden_size": 48, "intermediate_size": 40, "num_hidden_layers": 6, "num_attention_heads": 6}
    text |= {"num_key_value_heads": 2, "head_dim": 8, "vocab_size": 320, "rms_norm_eps": 1e-5, "rope_theta": 1e5}
    config = transformers.SmolVLMConfig(
        vision_config=vision | {"image_size": 64, "patch_size": 8}, text_config=text, scale_factor=2, pad_token_id=0
    )
    config.text_config.dtype = torch.bfloat16
    transformers.SmolVLMForConditionalGeneration(config).bfloat16().save_pretrained(BACKBONE)


def write_weights(config: Any, folder: Path) -> None:
    """At the default scale, layers this narrow attend evenly, and a wrong mask or position would go unseen."""
    policy = oracle.seeded_policy(config)
    for name, tensor in policy.state_dict().items():
        if tensor.ndim > 1:
            tensor.copy_(torch.randn(tensor.shape) / tensor[0].numel() ** 0.5)
        else:
            tensor.copy_(0.1 * torch.randn(tensor.shape) + ("norm" in name and name.endswith("weight")))
    policy.save_pretrained(folder)


def write_variant(name: str, variant: Variant, rng: np.random.Generator) -> None:
    folder = Path(name)
    dataset = oracle.features(variant.cameras, variant.state, variant.action)
    config = oracle.policy_config(variant.declared or dataset, **TINY | variant.options)
    config.validate_features()
    statistics = oracle.seeded_statistics(rng, dataset)
    if variant.still_joint:
        for feature in (oracle.STATE, "action"):
            for key in ("mean", "std", "min", "max"):
                statistics[feature][key][3] = 0 if key == "std" else 12.5
    if variant.own_weights:
        write_weights(config, folder)
    else:
        config.save_pretrained(folder)
        shutil.copy(Path("default", WEIGHTS), folder)
    before, after = make_pre_post_processors(config, dataset_stats=statistics)
    for step in before.steps:
        vars(step).update(variant.steps.get(type(step), {}))
    before.save_pretrained(folder)
    after.save_pretrained(folder)

    sent = {key: feature for key, feature in dataset.items() if key != f"observation.images.{variant.left_out}"}
    oracle.write_cases(folder, [oracle.observation(rng, sent, statistics, task) for task in TASKS], rng)
    if not variant.own_weights:
        (folder / WEIGHTS).unlink()


def write_circle() -> None:
    """A full-size frame, and the pixels that SmolVLA's preprocessing makes of it."""
    y, x = np.mgrid[:480, :640]
    inside = (x - 320) ** 2 + (y - 240) ** 2 < 100**2
    frame = np.where(inside[..., None], np.uint8([255, 128, 7]), np.uint8([0, 30, 60]))
    pixels = resize_with_pad(torch.from_numpy(frame).movedim(-1, 0)[None] / 255, 512, 512, pad_value=0) * 2 - 1
    np.savez_compressed("circle.npz", frame=frame, pixels=pixels.numpy())


def write_guided() -> None:
    """LeRobot's real-time chunking on the first default case, steered towards the second one's actions."""
    rtc = RTCConfig(enabled=True, prefix_attention_schedule=RTCAttentionSchedule.EXP)
    guided, case = oracle.Oracle(Path("default"), rtc_config=rtc), dict(np.load("default/cases/0.npz"))
    statistics = load_file(next(Path("default").glob("*unnormalizer*.safetensors")))
    prefix = np.load("default/cases/1.npz")["action"]
    normalized = torch.from_numpy((prefix - statistics["action.mean"]) / statistics["action.std"])
    answers = {
        f"{delay}_of_{rows}": guided.predict(
            case, prev_chunk_left_over=normalized[None, :rows], inference_delay=delay, execution_horizon=rows
        )
        for delay, rows in ((0, 4), (2, 6), (3, 10), (5, 3))
    }
    np.savez_compressed("guided.npz", prefix=prefix, **answers)


def main() -> None:
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir(parents=True)
    os.chdir(FOLDER)  # The checkpoints name their backbone by a relative path.
    torch.manual_seed(0)
    write_backbone()
    for seed, (name, variant) in enumerate(VARIANTS.items()):
        write_variant(name, variant, np.random.default_rng(seed))
    write_circle()
    write_guided()
    for name in (WEIGHTS, "generation_config.json", "preprocessor_config.json"):
        (BACKBONE / name).unlink(missing_ok=True)


if __name__ == "__main__":
    main()
