"""Runs a policy on a GPU, with a program for each combination of frame sizes that robots send."""

from collections import OrderedDict
from collections.abc import Sequence

import numpy as np

from taktd.engines.arrays import Floats
from taktd.engines.backends.cuda.capture import GraphUse
from taktd.engines.backends.cuda.device import Device
from taktd.engines.backends.cuda.driver import CudaCallError
from taktd.engines.backends.cuda.engine import Engine
from taktd.engines.backends.cuda.program import Program
from taktd.engines.bundle.manifest import Stage
from taktd.engines.errors import InputError
from taktd.engines.kinds.policy.spec import PolicySpec
from taktd.engines.kinds.policy.tensors import Inputs, Tensors, real_latents
from taktd.engines.stepping import Step, Steps

MAX_PROGRAMS = 8
MAX_FRAME_PIXELS = 2**25 // 3
"""As many as one payload of the protocol holds."""


class GpuRunner:
    def __init__(
        self,
        spec: PolicySpec,
        stages: Sequence[tuple[Stage, Engine]],
        device: Device,
        graphs: GraphUse,
        *,
        captures: bool,
    ) -> None:
        """The last stage is the integrator. `captures` is False where the engines replay graphs of their own."""
        self.stages = stages[:-1]
        self._spec, self._all_stages, self._device = spec, stages, device
        self._graphs, self._captures = graphs, captures
        self._programs: OrderedDict[tuple[object, ...], Program] = OrderedDict()
        self._no_guidance = np.zeros(spec.noise_shape, np.float32)

    @property
    def cuda_graphs(self) -> str:
        return str(self._graphs)

    def solve(self, inputs: Inputs, with_latents: bool) -> Steps[tuple[Floats, Floats | None]]:
        guidance = inputs.guidance
        solver_tensors: Tensors = {
            "noisy_actions": inputs.noise[None],
            "step": np.zeros(1, np.int64),
            "guidance_target": (guidance.target if guidance else self._no_guidance)[None],
            "guidance_weights": (guidance.weights if guidance else self._no_guidance)[None],
        }
        groups = [inputs.shared | solver_tensors, *inputs.cameras]
        with self._device.guarded():
            program = self._program_for(groups)
        yield Step("gpu")
        with self._device.guarded():
            actions = program.run(groups)
            return actions, real_latents(program.fetch("latents", "present")) if with_latents else None

    def close(self) -> None:
        while self._programs:
            self._programs.popitem()[1].close()

    def _program_for(self, groups: Sequence[Tensors]) -> Program:
        shapes = tuple(tensor.shape for tensors in groups for tensor in tensors.values())
        if shapes not in self._programs:
            if (pixels := max(len(tensors.get("frame_pixels", ())) for tensors in groups)) > MAX_FRAME_PIXELS:
                raise InputError(f"expected frames of at most {MAX_FRAME_PIXELS:,} pixels on a GPU, got {pixels:,}")
            if len(self._programs) == MAX_PROGRAMS:
                self._programs.popitem(last=False)[1].close()
            self._programs[shapes] = self._new_program(groups)
        self._programs.move_to_end(shapes)
        return self._programs[shapes]

    def _new_program(self, groups: Sequence[Tensors]) -> Program:
        program = Program(self._device)
        try:
            program.lay_out(self._spec, self._all_stages, groups)
            if self._captures and self._graphs.is_on:
                program.run(groups)
                try:
                    program.capture()
                except CudaCallError as cause:
                    self._graphs.failure = str(cause)
        except BaseException:
            program.close()
            raise
        return program
