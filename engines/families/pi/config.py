"""Every field of LeRobot 0.6.1's configurations of π0 and π0.5, with its default."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from taktd.engines.checkpoint.config import Feature, NoEffect, PolicyConfig
from taktd.engines.checkpoint.interface import EMPTY_CAMERA_PREFIX

_Variant = Literal["gemma_300m", "gemma_2b"]


class PiConfig(PolicyConfig):
    # The widths and depths that these stand for are read from the weights.
    paligemma_variant: _Variant = "gemma_2b"
    action_expert_variant: _Variant = "gemma_300m"
    chunk_size: PositiveInt = 50
    n_action_steps: PositiveInt = 50
    max_state_dim: PositiveInt = 32
    max_action_dim: PositiveInt = 32
    num_inference_steps: PositiveInt = 10
    min_period: PositiveFloat = 4e-3
    max_period: PositiveFloat = 4.0
    image_resolution: tuple[PositiveInt, PositiveInt] = (224, 224)
    empty_cameras: NonNegativeInt = 0
    use_relative_actions: bool = False

    # LeRobot takes these from the processors' files when it loads a checkpoint, and so does taktd.
    tokenizer_max_length: NoEffect = None
    relative_exclude_joints: NoEffect = None
    action_feature_names: NoEffect = None
    # Only the newest observation is read, and guidance does nothing until a request brings the previous chunk.
    n_obs_steps: NoEffect = None
    rtc_config: NoEffect = None
    # Training and loading.
    dtype: NoEffect = None
    time_sampling_beta_alpha: NoEffect = None
    time_sampling_beta_beta: NoEffect = None
    time_sampling_scale: NoEffect = None
    time_sampling_offset: NoEffect = None
    gradient_checkpointing: NoEffect = None
    compile_model: NoEffect = None
    compile_mode: NoEffect = None
    freeze_vision_encoder: NoEffect = None
    train_expert_only: NoEffect = None
    optimizer_lr: NoEffect = None
    optimizer_betas: NoEffect = None
    optimizer_eps: NoEffect = None
    optimizer_weight_decay: NoEffect = None
    optimizer_grad_clip_norm: NoEffect = None
    scheduler_warmup_steps: NoEffect = None
    scheduler_decay_steps: NoEffect = None
    scheduler_decay_lr: NoEffect = None

    @model_validator(mode="after")
    def _check(self) -> "PiConfig":
        if self.n_action_steps > self.chunk_size:
            raise ValueError(f"n_action_steps {self.n_action_steps} is more than chunk_size {self.chunk_size}")
        if len(set(self.image_resolution)) > 1:
            raise ValueError("image_resolution must be square")
        return self

    @property
    def cameras(self) -> dict[str, Feature]:
        placeholder = Feature(type="VISUAL", shape=[3, *self.image_resolution])
        return super().cameras | {f"{EMPTY_CAMERA_PREFIX}{index}": placeholder for index in range(self.empty_cameras)}
