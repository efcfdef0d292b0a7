"""One step of the solver as a graph, so that a GPU runs the whole loop without the host."""

import numpy as np
import onnx_ir as ir

from taktd.engines.graph.builder import Graph, ints
from taktd.engines.kinds.policy.guidance import strength
from taktd.engines.kinds.policy.spec import PolicySpec


def integrator_graph(spec: PolicySpec) -> Graph:
    """The arithmetic of `Guidance.correction` and the Euler step, in float32. Zero weights mean no guidance."""
    graph, steps, chunk = Graph.new("integrator", portable=True), spec.solver.steps, [1, *spec.noise_shape]
    actions, velocity = graph.input("noisy_actions", chunk), graph.input("velocity", chunk)
    target, weights = graph.input("guidance_target", chunk), graph.input("guidance_weights", chunk)
    step = graph.input("step", [1], ir.DataType.INT64)
    remaining = graph.op("Gather", np.arange(steps, 0, -1, dtype=np.float32), step)
    gain = graph.op("Gather", np.array([strength(index, steps) / steps for index in range(steps)], np.float32), step)

    increment = graph.op("Mul", velocity, np.array(spec.solver.step_size, np.float32))
    finished = graph.op("Add", actions, graph.op("Mul", remaining, increment))
    correction = graph.op("Mul", graph.op("Mul", gain, weights), graph.op("Sub", target, finished))
    graph.output("next_actions", graph.op("Add", actions, graph.op("Add", increment, correction)), chunk)
    graph.output("next_step", graph.op("Add", step, ints(1)), [1], ir.DataType.INT64)
    return graph
