"""An encoder, with the dynamics and the decoder that go with it if there are any."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from taktd.engines.arrays import Array, Floats, Shape
from taktd.engines.background.engine import Engine
from taktd.engines.background.network import Network, check_role, run_role
from taktd.engines.bundle.background_spec import Dynamics, WorldSpec
from taktd.engines.errors import InputError, UnsupportedError
from taktd.engines.kinds.policy.observation import RawObservation
from taktd.engines.kinds.policy.spec import ImageSize
from taktd.engines.kinds.world import inputs
from taktd.engines.kinds.world.stream import Stream
from taktd.engines.stepping import Step, Steps


@dataclass(frozen=True)
class Rollout:
    """Row t is the result of action t. With several sequences, everything has one more axis in front."""

    latents: Floats
    rewards: Floats | None
    values: Floats | None
    frames: Array | None = None


class WorldModel(Engine):
    def __init__(self, spec: WorldSpec, network: Network, *, only_encodes: bool = False) -> None:
        super().__init__(network)
        self.spec, latent = spec, tuple(spec.latent.shape)
        given: dict[str, Shape] = {f"vector{index}": (1, vector.size) for index, vector in enumerate(spec.vectors)}
        given |= {f"frame{index}": (item.size.height, item.size.width, 3) for index, item in enumerate(spec.cameras)}
        check_role(network, "encoder", given, {"latent": (1, *latent)})
        if (dynamics := spec.dynamics) and not only_encodes:
            batch = dynamics.batch
            wanted: dict[str, Shape] = {"next_latent": (batch, *latent), **dict.fromkeys(dynamics.gives, (batch,))}
            check_role(
                network, "dynamics", {"latent": (batch, *latent), "action": (batch, dynamics.action.size)}, wanted
            )
        if (size := spec.decoded_size) and not only_encodes:
            check_role(network, "decoder", {"latent": (1, *latent)}, {"pixels": (size.height, size.width, 3)})

    def encoding(self, raw: RawObservation) -> Steps[Floats]:
        """One latent. A clip gives several, along a first axis."""
        observation = inputs.check_observation(raw, self.spec)
        clip, stream = inputs.clip_in(observation, self.spec), Stream(self.network, "encoder", "latent")
        latents = []
        for moment in [observation] if clip is None else [{self.spec.cameras[0].name: frame} for frame in clip]:
            yield Step.sized("resize", sum(value.size for value in moment.values()))
            latents += yield from stream.push(inputs.encoder_tensors(moment, self.spec))
        return self._finite("latents", latents[0][0] if clip is None else np.concatenate(latents))

    def imagining(self, start: RawObservation | Array | str, actions: Array | str, with_frames: bool) -> Steps[Rollout]:
        """From an observation or a latent."""
        dynamics = self._dynamics()
        checked = inputs.check_actions(actions, dynamics)
        inputs.check_result_size("latents", (*checked.shape[:-1], *self.spec.latent.shape), 4)
        if with_frames:
            self._check_frames(checked.shape[:-1])
        if isinstance(start, Mapping):
            latent = yield from self.encoding(start)
        else:
            latent = inputs.check_latents(start, self.spec, more_axes=0)
        rollout = yield from self._rolling_out(latent, checked, dynamics)
        return replace(rollout, frames=(yield from self.decoding(rollout.latents))) if with_frames else rollout

    def decoding(self, value: Array | str, convert: Callable[[Floats], Array] = inputs.as_levels) -> Steps[Array]:
        """A frame for each latent. A video model takes several as one clip, and gives all of its frames."""
        self._decoded_size()
        per_latent, rank = self.spec.frames_per_latent, len(self.spec.latent.shape)
        latents = inputs.check_latents(value, self.spec, more_axes=1 if per_latent else 2)
        leading = latents.shape[:-rank]
        shape = self._check_frames((1 + (leading[0] - 1) * per_latent,) if per_latent and leading else leading)
        stream, frames = Stream(self.network, "decoder", "pixels"), []
        for latent in latents.reshape(-1, *self.spec.latent.shape):
            decoded = yield from stream.push({"latent": latent[None]})
            frames += [convert(self._finite("pixels", pixels)) for pixels in decoded]
        yield Step.sized("finish", len(frames))
        return np.stack(frames).reshape(shape)

    def _answering(self, case: Mapping[str, Array]) -> Steps[dict[str, Array]]:
        answers = {"latents": (yield from self.encoding(case))}
        if self.spec.dynamics:
            if "actions" not in case:
                raise InputError("the case lacks 'actions'")
            rollout = yield from self.imagining(answers["latents"], case["actions"], with_frames=False)
            predicted = {"future": rollout.latents, "rewards": rollout.rewards, "values": rollout.values}
            answers |= {name: array for name, array in predicted.items() if array is not None}
        if self.spec.decoded_size:
            answers["pixels"] = yield from self.decoding(answers["latents"], np.asarray)
        return answers

    def _rolling_out(self, latent: Floats, actions: Floats, dynamics: Dynamics) -> Steps[Rollout]:
        sequences, batch = actions.reshape(-1, *actions.shape[-2:]), dynamics.batch
        shapes = {name: () if name in dynamics.gives else latent.shape for name in ("next_latent", *dynamics.gives)}
        results = {name: np.empty((*sequences.shape[:2], *shape), np.float32) for name, shape in shapes.items()}
        for first in range(0, len(sequences), batch):
            # The last batch is filled with copies, which keep the graph within the ranges of the real ones.
            rows = np.arange(first, first + batch).clip(max=len(sequences) - 1)
            current = np.repeat(latent[None], batch, 0)
            for step in range(sequences.shape[1]):
                outputs = yield from run_role(
                    self.network, "dynamics", {"latent": current, "action": sequences[rows, step]}
                )
                fetched = {name: self._finite("predictions", outputs[name]) for name in results}
                for name, array in fetched.items():
                    results[name][first : first + batch, step] = array[: len(sequences) - first]
                current = fetched["next_latent"]
        results = {name: array if actions.ndim == 3 else array[0] for name, array in results.items()}
        return Rollout(results["next_latent"], results.get("reward"), results.get("value"))

    def _check_frames(self, leading: tuple[int, ...]) -> tuple[int, ...]:
        size = self._decoded_size()
        inputs.check_result_size("frames", shape := (*leading, size.height, size.width, 3), 1)
        return shape

    def _dynamics(self) -> Dynamics:
        if self.spec.dynamics is None:
            raise UnsupportedError("this model has no dynamics, so it cannot imagine. It can encode.")
        return self.spec.dynamics

    def _decoded_size(self) -> ImageSize:
        if self.spec.decoded_size is None:
            raise UnsupportedError("this model has no decoder, so it gives latents and no frames.")
        return self.spec.decoded_size
