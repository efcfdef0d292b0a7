"""Runs a policy's stages one call at a time, with the tensors and the solver on the host."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Protocol

import numpy as np

from taktd.engines.arrays import Array, Floats
from taktd.engines.bundle.manifest import Role, Stage
from taktd.engines.kinds.policy.runner import Signature
from taktd.engines.kinds.policy.spec import PolicySpec
from taktd.engines.kinds.policy.tensors import Inputs, Tensors, real_latents
from taktd.engines.kinds.policy.wiring import pads_cameras
from taktd.engines.stepping import Step, Steps


class Session(Signature, Protocol):
    def run(self, tensors: Mapping[str, Array]) -> Tensors:
        """Take the inputs from `tensors` by name, and return outputs that the next run will not overwrite."""


class HostRunner:
    cuda_graphs = None

    def __init__(self, spec: PolicySpec, stages: Sequence[tuple[Stage, Session]], camera_lanes: int = 1) -> None:
        self.stages = stages
        self._spec = spec
        self._camera_slots = len(spec.cameras) if pads_cameras(stages) else 0
        self._map = map if camera_lanes == 1 else ThreadPoolExecutor(camera_lanes, "taktd-camera").map

    def solve(self, inputs: Inputs, with_latents: bool) -> Steps[tuple[Floats, Floats | None]]:
        solver, actions = self._spec.solver, inputs.noise
        tensors = inputs.shared | (yield from self._encode_views(inputs.cameras))
        yield from self._run("encode", tensors)
        for step in range(solver.steps):
            tensors |= {"noisy_actions": actions[None], "step": np.array([step], np.int64)}
            yield from self._run("step", tensors)
            increment = np.float32(solver.step_size) * tensors["velocity"][0]
            if inputs.guidance is not None:
                increment += inputs.guidance.correction(actions, increment, step)
            actions = actions + increment
        return actions, real_latents(tensors) if with_latents else None

    def _encode_views(self, known: list[Tensors]) -> Steps[Tensors]:
        """The last camera stage's outputs, joined over the views."""
        encoded: list[Tensors] = [{}]
        for stage, session in self.stages:
            if stage.role == "camera":
                yield Step(stage.name)
                encoded = list(self._map(partial(_run_stage, stage, session), known))
                known = [tensors | outputs for tensors, outputs in zip(known, encoded, strict=True)]
        for _ in range(self._camera_slots - len(encoded)):
            encoded.append({name: np.zeros_like(tensor) for name, tensor in encoded[0].items()})
        return {name: np.concatenate([outputs[name] for outputs in encoded]) for name in encoded[0]}

    def _run(self, role: Role, tensors: Tensors) -> Steps[None]:
        """Run the role's stages in order, adding their outputs to `tensors`."""
        for stage, session in self.stages:
            if stage.role == role:
                yield Step(stage.name)
                tensors |= _run_stage(stage, session, tensors)


def _run_stage(stage: Stage, session: Session, tensors: Tensors) -> Tensors:
    if not stage.namespace:
        return session.run(tensors)
    outputs = session.run({name: tensors[stage.namespace + name] for name in session.inputs})
    return {stage.namespace + name: tensor for name, tensor in outputs.items()}
