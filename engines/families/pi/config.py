"""Every field of LeRobot 0.6.1's configurations of π0 and π0.5, with its default."""

from typing import Literal

from pydantic import PositiveInt, model_validator

from taktd.engines.families.checkpoint.config import NoEffect
from taktd.engines.families.flow_config import FlowConfig

_Variant = Literal["gemma_300m", "gemma_2b"]


class PiConfig(FlowConfig):
    # The widths and depths that these stand for are read from the weights.
    paligemma_variant: _Variant = "gemma_2b"
    action_expert_variant: _Variant = "gemma_300m"
    num_inference_steps: PositiveInt = 10
    image_resolution: tuple[PositiveInt, PositiveInt] = (224, 224)
    use_relative_actions: bool = False

    # LeRobot takes these from the processors' files when it loads a checkpoint, and so does taktd.
    tokenizer_max_length: NoEffect = None
    relative_exclude_joints: NoEffect = None
    action_feature_names: NoEffect = None
    # Training and loading.
    dtype: NoEffect = None
    time_sampling_beta_alpha: NoEffect = None
    time_sampling_beta_beta: NoEffect = None
    time_sampling_scale: NoEffect = None
    time_sampling_offset: NoEffect = None
    gradient_checkpointing: NoEffect = None

    @model_validator(mode="after")
    def _check(self) -> "PiConfig":
        if len(set(self.image_resolution)) > 1:
            raise ValueError("image_resolution must be square")
        return self

    @property
    def empty_camera_size(self) -> tuple[int, int]:
        return self.image_resolution
