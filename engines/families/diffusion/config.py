"""Every field of LeRobot 0.6.1's Diffusion Policy configuration, with its default."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from taktd.engines.families.blocks.resnet import ResNetName
from taktd.engines.families.checkpoint.config import NoEffect, NormalizationMode, OnlyCamerasAndState

_Share = Annotated[float, Field(gt=0, lt=1)]

FINAL_GROUPS = 8
"""Of the U-Net's last norm, to which LeRobot does not pass n_groups."""


class DiffusionConfig(OnlyCamerasAndState):
    normalization_mapping: dict[str, NormalizationMode] = Field(
        default={"VISUAL": "MEAN_STD", "STATE": "MIN_MAX", "ACTION": "MIN_MAX"}
    )
    n_obs_steps: int = Field(default=2, ge=1, le=32)
    horizon: PositiveInt = 64
    n_action_steps: PositiveInt = 32
    vision_backbone: ResNetName = "resnet18"
    resize_shape: tuple[PositiveInt, PositiveInt] | None = None
    crop_ratio: float = Field(default=1, gt=0, le=1)
    crop_shape: tuple[PositiveInt, PositiveInt] | None = None
    use_group_norm: bool = False
    spatial_softmax_num_keypoints: PositiveInt = 32
    use_separate_rgb_encoder_per_camera: bool = True
    down_dims: list[PositiveInt] = Field(default=[512, 1024, 2048], min_length=1)
    kernel_size: PositiveInt = 5
    n_groups: PositiveInt = 8
    diffusion_step_embed_dim: int = Field(default=128, ge=4, multiple_of=2)
    use_film_scale_modulation: bool = True
    noise_scheduler_type: Literal["DDPM", "DDIM"] = "DDPM"
    num_train_timesteps: int = Field(default=100, ge=1, le=10_000)
    beta_schedule: Literal["squaredcos_cap_v2", "linear", "scaled_linear"] = "squaredcos_cap_v2"
    beta_start: _Share = 1e-4
    beta_end: _Share = 0.02
    prediction_type: Literal["epsilon", "sample"] = "epsilon"
    clip_sample: bool = True
    clip_sample_range: PositiveFloat = 1.0
    num_inference_steps: PositiveInt | None = None

    # Training and loading. At inference the crop is always the centre.
    crop_is_random: NoEffect = None
    drop_n_last_frames: NoEffect = None
    pretrained_backbone_weights: NoEffect = None
    gradient_checkpointing: NoEffect = None
    compile_model: NoEffect = None
    compile_mode: NoEffect = None
    do_mask_loss_for_padding: NoEffect = None
    optimizer_lr: NoEffect = None
    optimizer_betas: NoEffect = None
    optimizer_eps: NoEffect = None
    optimizer_weight_decay: NoEffect = None
    scheduler_name: NoEffect = None
    scheduler_warmup_steps: NoEffect = None

    @model_validator(mode="after")
    def _check(self) -> "DiffusionConfig":
        rules = {
            "horizon must halve once for each of down_dims": self.horizon % 2 ** len(self.down_dims) == 0,
            "n_obs_steps must be at most horizon": self.n_obs_steps <= self.horizon,
            "kernel_size must be odd": self.kernel_size % 2 == 1,
            "n_groups must divide each of down_dims": all(width % self.n_groups == 0 for width in self.down_dims),
            f"the first of down_dims must be a multiple of {FINAL_GROUPS}": self.down_dims[0] % FINAL_GROUPS == 0,
            "num_inference_steps must be at most num_train_timesteps": self.steps <= self.num_train_timesteps,
        }
        if broken := [rule for rule, holds in rules.items() if not holds]:
            raise ValueError(broken[0])
        return self

    @property
    def steps(self) -> int:
        return self.num_inference_steps or self.num_train_timesteps

    @property
    def crop(self) -> tuple[int, int] | None:
        """With `resize_shape`, LeRobot takes it from `crop_ratio`, whatever `crop_shape` says."""
        if self.resize_shape is None:
            return self.crop_shape
        return int(self.resize_shape[0] * self.crop_ratio), int(self.resize_shape[1] * self.crop_ratio)
