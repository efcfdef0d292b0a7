"""The flags of `--policy.type=taktd`."""

from dataclasses import dataclass, field
from typing import NoReturn

from lerobot.configs import NormalizationMode, PreTrainedConfig

from taktd.robots.wire import DEFAULT_ENDPOINT

CANNOT_TRAIN = "a policy of type taktd has no weights to train. Train the checkpoint, and convert it again."


@PreTrainedConfig.register_subclass("taktd")
@dataclass
class TaktdConfig(PreTrainedConfig):
    """The way to a daemon, and how its chunks are played. All else about the policy comes from the daemon."""

    endpoint: str = DEFAULT_ENDPOINT
    # The policy's name, if the daemon serves several.
    model: str | None = None
    timeout_s: float = 30.0
    # This client's .key_secret file and the daemon's .key file.
    key: str | None = None
    server_key: str | None = None
    # From 1 to 100. Compression changes the frames a little.
    jpeg_quality: int | None = None

    # How many rows of a chunk are played before the next is asked for. Default: the checkpoint's.
    n_action_steps: int | None = None
    # Ask on every tick and average the chunks, as ACT can. Default: the checkpoint's.
    temporal_ensemble_coeff: float | None = None
    # If false, a robot's joints are taken in its own order, whatever they are called.
    match_joints: bool = True
    # The command's own --rename_map is added to this.
    rename_map: dict[str, str] = field(default_factory=dict)

    # Frames are sent from the host's memory, so a copy on a GPU would be wasted.
    device: str | None = "cpu"
    push_to_hub: bool = False
    # The daemon normalises.
    normalization_mapping: dict[str, NormalizationMode] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.temporal_ensemble_coeff is not None and self.n_action_steps not in (None, 1):
            raise ValueError("temporal ensembling asks on every tick, so leave --policy.n_action_steps out")

    def validate_features(self) -> None:
        """The policy does this, once it has the daemon's description."""

    def get_optimizer_preset(self) -> NoReturn:
        raise NotImplementedError(CANNOT_TRAIN)

    def get_scheduler_preset(self) -> None:
        return None

    @property
    def observation_delta_indices(self) -> None:
        return None

    @property
    def action_delta_indices(self) -> None:
        return None

    @property
    def reward_delta_indices(self) -> None:
        return None
