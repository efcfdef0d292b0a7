"""The policy as LeRobot calls it: batches of tensors go in, and each environment's action comes out."""

import weakref
from collections import deque
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np
import torch
from lerobot.policies.act.modeling_act import ACTTemporalEnsembler
from lerobot.policies.pretrained import PreTrainedPolicy
from torch import Tensor

from lerobot_policy_taktd.commands import JointOrder, check_environment, fit_robot, running_command
from lerobot_policy_taktd.configuration_taktd import CANNOT_TRAIN, TaktdConfig
from lerobot_policy_taktd.served import Floats, ServedPolicy
from taktd.robots.errors import failure

_ENSEMBLE_COEFF = 0.01
"""That of every bundle which was set up for ensembling: `taktd convert` takes no other."""

Observations = dict[str, Any]
"""Under the daemon's names: arrays or lists of text, each with one entry for each environment."""


class TaktdPolicy(PreTrainedPolicy):
    """A policy without weights, which asks a daemon for each chunk and plays it as the checkpoint's own class would.

    The daemon keeps no episode, so the queued actions, the history and the ensemble are kept here.
    """

    config_class = TaktdConfig
    name = "taktd"

    def __init__(self, config: TaktdConfig, **_: object) -> None:
        super().__init__(config)
        self._served = served = ServedPolicy(config)
        weakref.finalize(self, served.close)

        command = running_command(config)
        config.rename_map = getattr(command, "rename_map", {}) | config.rename_map
        check_environment(command, config, served)
        self._order = fit_robot(command, config, served) if hasattr(command, "robot") else JointOrder()

        self._execute_rows = served.action["execute_rows"] if config.n_action_steps is None else config.n_action_steps
        if not 1 <= self._execute_rows <= served.rows:
            problem = f"expected 1 to the chunk's {served.rows} rows, got {self._execute_rows}"
            raise failure("invalid_argument", f"--policy.n_action_steps: {problem}")
        coeff = config.temporal_ensemble_coeff
        if coeff is None and config.n_action_steps is None and served.action["ensembled"]:
            coeff = _ENSEMBLE_COEFF
        self._ensembler = None if coeff is None else ACTTemporalEnsembler(coeff, served.rows)
        self._actions: deque[Tensor] = deque()
        self._ticks: deque[Observations] = deque(maxlen=served.history or 1)

    @classmethod
    def from_pretrained(
        cls, pretrained_name_or_path: object = None, *, config: TaktdConfig | None = None, **_: object
    ) -> "TaktdPolicy":
        """There are no weights to load. `lerobot-rollout` calls this with no path."""
        return cls(config or TaktdConfig.from_pretrained(pretrained_name_or_path))

    def reset(self) -> None:
        self._actions.clear()
        self._ticks.clear()
        if self._ensembler:
            self._ensembler.reset()

    def select_action(self, batch: Mapping[str, Any], noise: Tensor | None = None) -> Tensor:
        """This tick's actions, (environments, joints)."""
        if self._served.history:
            self._remember(self._observations(batch))
        if self._actions:
            return self._actions.popleft()
        chunks = self._chunks(self._stacked_ticks() if self._served.history else self._observations(batch), noise)
        if self._ensembler:
            return self._ensembler.update(chunks)
        self._actions.extend(chunks[:, : self._execute_rows].unbind(1))
        return self._actions.popleft()

    def supports_rtc(self) -> bool:
        return (self._served.history or 1) == 1

    def predict_action_chunk(
        self,
        batch: Mapping[str, Any],
        noise: Tensor | None = None,
        inference_delay: int | None = None,
        prev_chunk_left_over: Tensor | None = None,
        execution_horizon: int | None = None,
    ) -> Tensor:
        """Whole chunks, (environments, rows, joints). For a history, the batch has the ticks on its second axis."""
        # `lerobot-rollout` sets this attribute, and passes the queued rows even when it will append to them.
        rtc = getattr(self.config, "rtc_config", None)
        queued = None
        if prev_chunk_left_over is not None and (rtc is None or rtc.enabled):
            queued = _floats(prev_chunk_left_over)[..., :execution_horizon, :]
        return self._chunks(self._observations(batch), noise, queued, inference_delay or 0)

    def forward(self, batch: Mapping[str, Any]) -> NoReturn:
        raise NotImplementedError(CANNOT_TRAIN)

    def get_optim_params(self) -> NoReturn:
        raise NotImplementedError(CANNOT_TRAIN)

    def _observations(self, batch: Mapping[str, Any]) -> Observations:
        types, observations = self._served.types, Observations()
        offered = {name: value for name, value in batch.items() if value is not None}
        self._served.check_names(offered)
        count = next(len(value) for name, value in offered.items() if types.get(name) in ("image", "vector"))
        for name, value in offered.items():
            if types.get(name) == "image":
                observations[name] = _frames(name, value)
            elif types.get(name) == "vector":
                observations[name] = _floats(value)[..., self._order.state or slice(None)]
            elif types.get(name) == "text":
                observations[name] = [value] * count if isinstance(value, str) else list(value)
        return observations

    def _remember(self, observations: Observations) -> None:
        """An episode's first observation stands for the ticks before it."""
        self._ticks.extend([observations] * (1 if self._ticks else self._served.history or 1))

    def _stacked_ticks(self) -> Observations:
        return {
            name: value if isinstance(value, list) else np.stack([tick[name] for tick in self._ticks], axis=1)
            for name, value in self._ticks[-1].items()
        }

    def _chunks(
        self, observations: Observations, noise: Tensor | None, queued: Floats | None = None, delay_rows: int = 0
    ) -> Tensor:
        count, columns = len(next(iter(observations.values()))), self._order.action or slice(None)
        noise = self._draw_noise(count) if noise is None else noise
        chunks = np.empty((count, self._served.rows, self._served.joint_count), np.float32)
        for index, chunk in enumerate(chunks):
            prefix = None
            if queued is not None:
                prefix = _without_padding((queued[index] if queued.ndim == 3 else queued)[: len(chunk), columns])
            chunk[:, columns] = self._served.predict(
                {name: values[index] for name, values in observations.items()},
                None if noise is None else _floats(noise[index]),
                prefix,
                delay_rows,
            )
        return torch.from_numpy(chunks)

    def _draw_noise(self, count: int) -> Tensor | None:
        """From PyTorch's generator rather than the daemon's, so that LeRobot's --seed repeats a run."""
        law, shape = self._served.noise["law"], (count, *self._served.noise["shape"])
        if law == "none":
            return None
        return torch.rand(shape) * 2 - 1 if law == "uniform" else torch.randn(shape)


def _floats(tensor: Tensor) -> Floats:
    """A copy, since an environment may write its next observation into the same memory."""
    return np.array(tensor.detach().float().cpu().numpy(), np.float32)


def _frames(name: str, images: Tensor) -> Any:
    """LeRobot has divided the camera's bytes by 255 and put the channels first. This undoes both exactly."""
    if images.is_floating_point():
        images = (images.float() * 255).round()
        if not (images.min() >= 0 and images.max() <= 255):
            problem = f"{name!r}: expected levels from 0 to 1. The daemon normalises, so leave that step out."
            raise failure("invalid_observation", problem)
    return images.movedim(-3, -1).to("cpu", torch.uint8, copy=True, memory_format=torch.contiguous_format).numpy()


def _without_padding(rows: Floats) -> Floats | None:
    """LeRobot pads the queued rows with zeros, which in a robot's units would be a pose to steer towards."""
    real = np.flatnonzero(rows.any(axis=1))
    return rows[: real[-1] + 1] if len(real) else None
