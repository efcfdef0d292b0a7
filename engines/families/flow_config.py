"""The fields that LeRobot 0.6.1's configurations of SmolVLA and the π models share, with their defaults."""

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from taktd.engines.families.checkpoint.config import Feature, NoEffect, PolicyConfig
from taktd.engines.families.checkpoint.interface import EMPTY_CAMERA_PREFIX


class FlowConfig(PolicyConfig):
    chunk_size: PositiveInt = 50
    n_action_steps: PositiveInt = 50
    max_state_dim: PositiveInt = 32
    max_action_dim: PositiveInt = 32
    min_period: PositiveFloat = 4e-3
    max_period: PositiveFloat = 4.0
    empty_cameras: NonNegativeInt = 0

    # Only the newest observation is read, and guidance does nothing until a request brings the previous chunk.
    n_obs_steps: NoEffect = None
    rtc_config: NoEffect = None
    # Training and loading.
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
    def _fits_the_chunk(self) -> "FlowConfig":
        if self.n_action_steps > self.chunk_size:
            raise ValueError(f"n_action_steps {self.n_action_steps} is more than chunk_size {self.chunk_size}")
        return self

    @property
    def empty_camera_size(self) -> tuple[int, int]:
        return 480, 640

    @property
    def cameras(self) -> dict[str, Feature]:
        """In the order in which the model reads them, with the placeholders that LeRobot appends."""
        placeholder = Feature(type="VISUAL", shape=[3, *self.empty_camera_size])
        return super().cameras | {f"{EMPTY_CAMERA_PREFIX}{index}": placeholder for index in range(self.empty_cameras)}
