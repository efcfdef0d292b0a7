"""What flows into each quantizable product while the float32 policy runs."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from taktd.engines.arrays import Array, Floats
from taktd.engines.backends.base import Backend
from taktd.engines.bundle.manifest import Stage
from taktd.engines.bundle.policy_spec import PolicySpec
from taktd.engines.graph.builder import Graph, ints
from taktd.engines.graph.layers import QUANTIZABLE
from taktd.engines.policy.pipeline import Policy
from taktd.engines.verify.cases import Case


@dataclass(frozen=True)
class ChannelStatistics:
    """One entry per input channel of a product."""

    peak: Floats
    mean: Floats


def quantizable_products(graph: Graph) -> dict[str, ir.Node]:
    return {str(node.name): node for node in graph.ir if QUANTIZABLE in node.metadata_props}


def calibrate(
    spec: PolicySpec, stages: Sequence[Stage], folder: Path, backend: Backend, cases: Iterable[Case]
) -> dict[str, dict[str, ChannelStatistics]]:
    """By stage name, then by product."""
    probes = [(stage, _ProbedSession(folder / stage.file, backend)) for stage in stages]
    policy = Policy(spec, probes, folder)
    for case in cases:
        policy.predict(case.observation, case.noise)
    return {stage.name: probe.statistics() for stage, probe in probes}


class _ProbedSession:
    """Runs a graph with two more outputs per product, and keeps those to itself."""

    def __init__(self, path: Path, backend: Backend) -> None:
        graph = Graph.load(path)
        own_outputs = {value.name for value in graph.ir.outputs}
        products = quantizable_products(graph)
        token_axes = graph.constant(ints(0, 1)) if products else None
        for name, node in products.items():
            x = node.inputs[0]
            graph.output(f"peak:{name}", graph.op("ReduceMax", graph.op("Abs", x), token_axes, keepdims=0), [name])
            graph.output(f"mean:{name}", graph.op("ReduceMean", x, token_axes, keepdims=0), [name])
        probed_path = path.with_suffix(".probed.onnx")
        graph.save_without_weights(probed_path)
        self._session = backend.load(probed_path)
        self.inputs = self._session.inputs
        self.outputs: Mapping[str, tuple[int | None, ...]] = {
            name: shape for name, shape in self._session.outputs.items() if name in own_outputs
        }
        self._peaks: dict[str, Array] = dict.fromkeys(products, np.zeros(1, np.float32))
        self._summed_means = dict(self._peaks)
        self._runs = 0

    def run(self, tensors: Mapping[str, Array]) -> dict[str, Array]:
        outputs = self._session.run(tensors)
        self._runs += 1
        for name in self._peaks:
            self._peaks[name] = np.maximum(self._peaks[name], outputs.pop(f"peak:{name}"))
            self._summed_means[name] = self._summed_means[name] + outputs.pop(f"mean:{name}")
        return outputs

    def statistics(self) -> dict[str, ChannelStatistics]:
        return {
            name: ChannelStatistics(peak, np.asarray(self._summed_means[name] / self._runs, np.float32))
            for name, peak in self._peaks.items()
        }
