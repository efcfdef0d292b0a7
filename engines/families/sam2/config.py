"""The fields of transformers' SAM 2 configuration that decide what an image's masks are."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator

_Pair = tuple[PositiveInt, PositiveInt]
_Four = tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt]


class _Section(BaseModel):
    """A part of a configuration. It ignores the video tracker's fields, and those that every model has."""

    model_config = ConfigDict(extra="ignore", frozen=True, allow_inf_nan=False)


class HieraConfig(_Section):
    """The sizes of Hiera, the image encoder's backbone."""

    blocks_per_stage: _Four
    embed_dim_per_stage: _Four
    num_attention_heads_per_stage: _Four
    window_size_per_stage: _Four
    global_attention_blocks: list[int]
    window_positional_embedding_background_size: _Pair
    mlp_ratio: PositiveFloat
    layer_norm_eps: PositiveFloat
    hidden_act: Literal["gelu"]
    num_query_pool_stages: Literal[3]
    query_stride: tuple[Literal[2], Literal[2]]
    patch_kernel_size: tuple[Literal[7], Literal[7]]
    patch_stride: tuple[Literal[4], Literal[4]]
    patch_padding: tuple[Literal[3], Literal[3]]


class VisionConfig(_Section):
    """The image encoder's backbone and its feature pyramid."""

    backbone_config: HieraConfig
    fpn_hidden_size: PositiveInt
    fpn_top_down_levels: tuple[Literal[2], Literal[3]]
    fpn_kernel_size: Literal[1]
    fpn_stride: Literal[1]
    fpn_padding: Literal[0]
    num_feature_levels: Literal[3]


class PromptEncoderConfig(_Section):
    """The size of the image in which prompts are placed."""

    image_size: PositiveInt = Field(multiple_of=32, le=4096)
    patch_size: Literal[16]


class MaskDecoderConfig(_Section):
    """The sizes of the mask decoder, and its rule for replacing an unstable mask."""

    hidden_size: PositiveInt = Field(multiple_of=8)
    mlp_dim: PositiveInt
    num_hidden_layers: int = Field(ge=2)
    num_attention_heads: PositiveInt
    attention_downsample_rate: PositiveInt
    num_multimask_outputs: PositiveInt
    iou_head_depth: int = Field(ge=2)
    iou_head_hidden_dim: PositiveInt
    dynamic_multimask_via_stability: bool
    dynamic_multimask_stability_delta: PositiveFloat
    dynamic_multimask_stability_thresh: float


class Sam2Config(_Section):
    """A SAM 2 checkpoint's config.json."""

    vision_config: VisionConfig
    prompt_encoder_config: PromptEncoderConfig
    mask_decoder_config: MaskDecoderConfig

    @model_validator(mode="after")
    def _check(self) -> "Sam2Config":
        windows = self.vision_config.backbone_config.window_size_per_stage
        if any(size % 2 for size in windows[:3]) or self.size_px // 4 % windows[0]:
            raise ValueError("window_size_per_stage: the first three must be even, and the first must divide the image")
        return self

    @property
    def size_px(self) -> int:
        return self.prompt_encoder_config.image_size


class _ProcessorSize(_Section):
    height: PositiveInt
    width: PositiveInt


class PreprocessorConfig(_Section):
    """The image processor's settings: how a frame is resized and normalised."""

    size: _ProcessorSize
    image_mean: tuple[float, float, float]
    image_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat]
    rescale_factor: PositiveFloat
    do_resize: Literal[True]
    do_rescale: Literal[True]
    do_normalize: Literal[True]
    resample: Literal[2]
    """PIL's number for bilinear resampling."""
