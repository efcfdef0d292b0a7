"""Every field of LeRobot 0.6.1's SmolVLA configuration, with its default, and of the backbone's."""

from typing import Literal

from pydantic import BaseModel, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from taktd.engines.checkpoint.config import Feature, NoEffect, NormalizationMode, PolicyConfig
from taktd.engines.checkpoint.interface import EMPTY_CAMERA_PREFIX
from taktd.engines.graph.decoder import DecoderConfig
from taktd.engines.graph.siglip import SiglipConfig


class SmolVLAConfig(PolicyConfig):
    normalization_mapping: dict[str, NormalizationMode] = {"STATE": "MEAN_STD", "ACTION": "MEAN_STD"}  # noqa: RUF012
    chunk_size: PositiveInt = 50
    n_action_steps: PositiveInt = 50
    max_state_dim: PositiveInt = 32
    max_action_dim: PositiveInt = 32
    resize_imgs_with_padding: tuple[PositiveInt, PositiveInt] = (512, 512)  # Width first. LeRobot cannot save None.
    empty_cameras: NonNegativeInt = 0
    adapt_to_pi_aloha: bool = False
    tokenizer_max_length: PositiveInt = 48
    num_steps: PositiveInt = 10
    vlm_model_name: str = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
    add_image_special_tokens: bool = False
    attention_mode: Literal["cross_attn", "self_attn"] = "cross_attn"
    num_expert_layers: int = -1
    num_vlm_layers: int = 16
    self_attn_every_n_layers: int = 2
    expert_width_multiplier: PositiveFloat = 0.75
    min_period: PositiveFloat = 4e-3
    max_period: PositiveFloat = 4.0

    # LeRobot itself cannot run the other value of these two.
    use_delta_joint_actions_aloha: Literal[False] = False
    use_cache: Literal[True] = True

    # Only the newest observation is read, and padding tokens are masked out and take no position.
    n_obs_steps: NoEffect = None
    prefix_length: NoEffect = None
    pad_language_to: NoEffect = None
    # Guidance does nothing until a request brings the previous chunk.
    rtc_config: NoEffect = None
    # Training and loading.
    compile_model: NoEffect = None
    compile_mode: NoEffect = None
    load_vlm_weights: NoEffect = None
    freeze_vision_encoder: NoEffect = None
    train_expert_only: NoEffect = None
    train_state_proj: NoEffect = None
    optimizer_lr: NoEffect = None
    optimizer_betas: NoEffect = None
    optimizer_eps: NoEffect = None
    optimizer_weight_decay: NoEffect = None
    optimizer_grad_clip_norm: NoEffect = None
    scheduler_warmup_steps: NoEffect = None
    scheduler_decay_steps: NoEffect = None
    scheduler_decay_lr: NoEffect = None

    @model_validator(mode="after")
    def _check(self) -> "SmolVLAConfig":
        if self.n_action_steps > self.chunk_size:
            raise ValueError(f"n_action_steps {self.n_action_steps} is more than chunk_size {self.chunk_size}")
        return self

    @property
    def cameras(self) -> dict[str, Feature]:
        """In the order in which the model reads them, with the placeholders that LeRobot appends."""
        placeholder = Feature(type="VISUAL", shape=[3, 480, 640])
        return super().cameras | {f"{EMPTY_CAMERA_PREFIX}{index}": placeholder for index in range(self.empty_cameras)}


class BackboneConfig(BaseModel):
    """config.json of the SmolVLM model that `vlm_model_name` names."""

    model_type: Literal["smolvlm"]
    scale_factor: PositiveInt = 2
    vision_config: SiglipConfig
    text_config: DecoderConfig
