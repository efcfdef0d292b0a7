"""The sizes and wiring that follow from a SmolVLA configuration and its backbone's."""

import math
from dataclasses import dataclass

from taktd.engines.errors import CheckpointError
from taktd.engines.families.blocks.decoder import DecoderConfig
from taktd.engines.families.checkpoint.config import ACTION, STATE
from taktd.engines.families.smolvla.config import BackboneConfig, SmolVLAConfig
from taktd.engines.kinds.policy.spec import PolicySpec

BACKBONE = "model.vlm_with_expert.vlm.model"
"""Where a checkpoint keeps the backbone's weights."""
_FEED_FORWARD_MULTIPLE = 256


@dataclass(frozen=True)
class ExpertLayer:
    index: int
    backbone_index: int
    """The backbone layer whose keys and values it reads."""
    cross_attends: bool
    """True: it sees only the observation. False: also the earlier rows of the chunk."""


@dataclass(frozen=True)
class Architecture:
    config: SmolVLAConfig
    backbone: BackboneConfig
    spec: PolicySpec
    image_marker_ids: tuple[int, int] | None
    """With `add_image_special_tokens`: the token on both sides of an image, and the one that opens it."""

    def __post_init__(self) -> None:
        config, size = self.config, self.spec.images.size
        side = math.isqrt(math.prod(self.patch_grid))
        if side == 0 or side**2 != math.prod(self.patch_grid) or side % self.backbone.scale_factor:
            raise CheckpointError(
                f"resize_imgs_with_padding: the backbone cannot read images of {size.width}x{size.height}; their "
                f"patches must fill a square whose side is a multiple of {self.backbone.scale_factor}"
            )
        if config.num_expert_layers > 0 and self.backbone_layers % config.num_expert_layers:
            raise CheckpointError(
                f"num_expert_layers {config.num_expert_layers} must divide the {self.backbone_layers} backbone layers"
            )
        if self.spec.state.size > config.max_state_dim:
            raise CheckpointError(f"{STATE} has {self.spec.state.size} values, more than max_state_dim")
        if self.expert.hidden_size % 2:
            raise CheckpointError(f"expert_width_multiplier gives the {ACTION} expert an odd width")

    @property
    def patch_grid(self) -> tuple[int, int]:
        size, patch = self.spec.images.size, self.backbone.vision_config.patch_size
        return size.height // patch, size.width // patch

    @property
    def image_tokens(self) -> int:
        return math.prod(self.patch_grid) // self.backbone.scale_factor**2

    @property
    def max_positions(self) -> int:
        """Images with their three markers, the instruction, the state and the chunk."""
        images = len(self.spec.cameras) * (self.image_tokens + 3)
        return images + self.spec.max_tokens + 1 + self.config.chunk_size

    @property
    def backbone_layers(self) -> int:
        published = self.backbone.text_config.num_hidden_layers
        return min(published, self.config.num_vlm_layers) if self.config.num_vlm_layers > 0 else published

    @property
    def expert(self) -> DecoderConfig:
        """A narrower copy of the backbone's decoder with the same heads."""
        text = self.backbone.text_config
        width = int(text.hidden_size * self.config.expert_width_multiplier)
        inner = math.ceil(4 * (2 * width // 3) / _FEED_FORWARD_MULTIPLE) * _FEED_FORWARD_MULTIPLE
        return text.model_copy(update={"hidden_size": width, "intermediate_size": inner, "head_dim": text.head_width})

    @property
    def expert_layers(self) -> list[ExpertLayer]:
        config = self.config
        count = config.num_expert_layers if config.num_expert_layers > 0 else self.backbone_layers
        stride, period = self.backbone_layers // count, config.self_attn_every_n_layers

        def cross_attends(backbone_index: int) -> bool:
            return config.attention_mode == "cross_attn" and not (period > 0 and backbone_index % period == 0)

        return [ExpertLayer(index, index * stride, cross_attends(index * stride)) for index in range(count)]
