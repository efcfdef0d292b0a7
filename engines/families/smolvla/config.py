"""Every field of LeRobot 0.6.1's SmolVLA configuration, with its default, and of the backbone's."""

from typing import Literal

from pydantic import BaseModel, PositiveFloat, PositiveInt

from taktd.engines.families.blocks.decoder import DecoderConfig
from taktd.engines.families.blocks.siglip import SiglipConfig
from taktd.engines.families.checkpoint.config import NoEffect, NormalizationMode
from taktd.engines.families.flow_config import FlowConfig


class SmolVLAConfig(FlowConfig):
    normalization_mapping: dict[str, NormalizationMode] = {"STATE": "MEAN_STD", "ACTION": "MEAN_STD"}  # noqa: RUF012
    resize_imgs_with_padding: tuple[PositiveInt, PositiveInt] = (512, 512)  # Width first. LeRobot cannot save None.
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

    # LeRobot itself cannot run the other value of these two.
    use_delta_joint_actions_aloha: Literal[False] = False
    use_cache: Literal[True] = True

    # Padding tokens are masked out and take no position.
    prefix_length: NoEffect = None
    pad_language_to: NoEffect = None
    # Training and loading.
    load_vlm_weights: NoEffect = None
    train_state_proj: NoEffect = None


class BackboneConfig(BaseModel):
    """config.json of the SmolVLM model that `vlm_model_name` names."""

    model_type: Literal["smolvlm"]
    scale_factor: PositiveInt = 2
    vision_config: SiglipConfig
    text_config: DecoderConfig
