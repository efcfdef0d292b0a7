"""What the action experts of SmolVLA and the π models share: the flow's time, and its mixing with the actions."""

import numpy as np
import onnx_ir as ir

from taktd.engines.arrays import Array
from taktd.engines.families.blocks import layers
from taktd.engines.families.checkpoint.tensors import Tensors
from taktd.engines.graph.builder import Graph, Value
from taktd.engines.kinds.policy.spec import PolicySpec

Periods = tuple[float, float]
"""The shortest and the longest."""


def time_waves(spec: PolicySpec, width: int, periods: Periods) -> Array:
    """(steps, width). LeRobot rounds the time to float32 and takes the sines in float64."""
    times = (1 + np.arange(spec.solver.steps) * spec.solver.step_size).astype(np.float32)
    radians = 2 * np.pi * times[:, None].astype(np.float64) / np.geomspace(*periods, width // 2)
    return np.concatenate([np.sin(radians), np.cos(radians)], axis=1)


def step_input(graph: Graph) -> Value:
    return graph.input("step", [1], ir.DataType.INT64)


def embed_actions(graph: Graph, tensors: Tensors, spec: PolicySpec, width: int, periods: Periods) -> Value:
    """Mix the noisy actions with the flow time.

    Nothing non-linear lies between the action's projection and the mixing layer, so the two are multiplied
    out here. The time takes one value per step, so its share becomes a table of biases.
    """
    project = tensors.take("action_in_proj.weight", width, spec.solver.width).astype(np.float64)
    mixing = tensors.take("action_time_mlp_in.weight", width, 2 * width).astype(np.float64)
    mix_action, mix_time = np.split(mixing, 2, 1)
    bias = mix_action @ tensors.take("action_in_proj.bias", width) + tensors.take("action_time_mlp_in.bias", width)
    bias_by_step = time_waves(spec, width, periods) @ mix_time.T + bias

    actions = graph.input("noisy_actions", [1, *spec.noise_shape])
    step_bias = graph.op("Gather", bias_by_step.astype(np.float32), step_input(graph))
    x = layers.affine(graph, actions, (mix_action @ project).astype(np.float32), step_bias, quantizable=False)
    return layers.linear(
        graph, layers.silu(graph, x), tensors / "action_time_mlp_out", (width, width), bias=True, quantizable=False
    )
