"""What flows through each graph while the float32 model runs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx_ir as ir

from taktd.engines.arrays import Array, Floats
from taktd.engines.backends.cpu import CpuBackend
from taktd.engines.bundle.manifest import Stage
from taktd.engines.graph.builder import Graph, ints
from taktd.engines.graph.layers import QUANTIZABLE
from taktd.engines.policy.host import Session
from taktd.engines.quantize.half import values_at_risk


@dataclass(frozen=True)
class ChannelStatistics:
    """One entry per input channel of a product."""

    peak: Floats
    mean: Floats
    magnitude: Floats | None = None
    """The mean of the absolute values. Only of a portable graph."""


@dataclass(frozen=True)
class ConvolutionRanges:
    inputs: tuple[float, float]
    outputs: tuple[float, float]


@dataclass(frozen=True)
class StageStatistics:
    products: dict[str, ChannelStatistics]
    peaks: dict[str, float]
    """Of the values that float16 might have to hold. Only of a portable graph."""
    convolutions: dict[str, ConvolutionRanges] = field(default_factory=dict)


def quantizable(graph: Graph, operator: str) -> dict[str, ir.Node]:
    return {
        str(node.name): node for node in graph.ir if QUANTIZABLE in node.metadata_props and node.op_type == operator
    }


def quantizable_products(graph: Graph) -> dict[str, ir.Node]:
    return quantizable(graph, "MatMul")


def calibrate(
    stages: Sequence[Stage], folder: Path, run: Callable[[Sequence[tuple[Stage, Session]]], object]
) -> dict[str, StageStatistics]:
    """By stage name. `run` puts the calibration cases through the sessions that it is given."""
    probes = [(stage, _ProbedSession(folder / stage.file)) for stage in stages]
    run(probes)
    return {stage.name: probe.statistics() for stage, probe in probes if probe.runs}


class _ProbedSession:
    """Runs a graph with more outputs, and keeps those to itself."""

    def __init__(self, path: Path) -> None:
        graph = Graph.load(path)
        own_outputs = {value.name for value in graph.ir.outputs}
        self._products, self._convolutions = list(quantizable_products(graph)), list(quantizable(graph, "Conv"))
        _add_probes(graph)
        probed_path = path.with_suffix(".probed.onnx")
        graph.save_without_weights(probed_path)
        graph.release()
        self._session = CpuBackend().load(probed_path, shares_memory=True)
        self.inputs = self._session.inputs
        self.outputs = {name: shape for name, shape in self._session.outputs.items() if name in own_outputs}
        self._totals: dict[str, Array] = {}
        self.runs = 0

    def run(self, tensors: Mapping[str, Array]) -> dict[str, Array]:
        outputs = self._session.run(tensors)
        self.runs += 1
        for name in outputs.keys() - self.outputs.keys():
            combine = np.add if name.startswith(("mean:", "magnitude:")) else np.maximum
            self._totals[name] = combine(self._totals.get(name, np.float32(0)), outputs.pop(name))
        return outputs

    def statistics(self) -> StageStatistics:
        totals = self._totals
        means = {name: np.asarray(total / self.runs, np.float32) for name, total in totals.items()}

        def bounds(name: str) -> tuple[float, float]:
            return -float(totals[f"below:{name}"]), float(totals[f"above:{name}"])

        return StageStatistics(
            {
                name: ChannelStatistics(totals[f"peak:{name}"], means[f"mean:{name}"], means.get(f"magnitude:{name}"))
                for name in self._products
            },
            {name.removeprefix("range:"): float(peak) for name, peak in totals.items() if name.startswith("range:")},
            {name: ConvolutionRanges(bounds(f"in:{name}"), bounds(f"out:{name}")) for name in self._convolutions},
        )


def _add_probes(graph: Graph) -> None:
    at_risk, products = set(values_at_risk(graph) if graph.portable else ()), quantizable_products(graph)
    # ONNX Runtime computes the output that was added last first. In the other order, the whole network would run
    # before any probe, and every tensor in it would have to be kept.
    for node in reversed(list(graph.ir)):
        for value in (value for value in (*node.outputs, *node.inputs) if value in at_risk):
            if value.producer() in (node, None):
                at_risk.remove(value)
                graph.output(f"range:{value.name}", graph.op("ReduceMax", graph.op("Abs", value), keepdims=0), [])
        if QUANTIZABLE in node.metadata_props and node.op_type == "Conv":
            for side, x in (("in", node.inputs[0]), ("out", node.outputs[0])):
                graph.output(f"above:{side}:{node.name}", graph.op("ReduceMax", x, keepdims=0), [])
                graph.output(f"below:{side}:{node.name}", graph.op("Neg", graph.op("ReduceMin", x, keepdims=0)), [])
        if (name := str(node.name)) in products:
            x = node.inputs[0]
            size = graph.op("Abs", x)
            probes = [("peak", "ReduceMax", size), ("mean", "ReduceMean", x), ("magnitude", "ReduceMean", size)]
            for figure, reduction, operand in probes[: 3 if graph.portable else 2]:
                graph.output(f"{figure}:{name}", graph.op(reduction, operand, ints(0, 1), keepdims=0), [name])
