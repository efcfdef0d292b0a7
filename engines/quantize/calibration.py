"""What flows through each graph while the float32 model runs."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx_ir as ir

from taktd.engines.arrays import Array, Floats
from taktd.engines.backends.cpu import CpuBackend
from taktd.engines.backends.executor import HostGraph, LoadedStage
from taktd.engines.bundle.manifest import Stage
from taktd.engines.graph.builder import Graph, Value, ints
from taktd.engines.graph.marks import QUANTIZABLE
from taktd.engines.quantize.half import values_at_risk

_SAMPLES_PER_RUN, _MOST_SAMPLES, _MOST_EXTREMES = 6, 96, 8
# Further made-up pictures leave a large encoder's drift on photographs as it is.
_ENOUGH_TOKENS, _FEWEST_RUNS = 4096, 2
# A small one gains from them, and they cost it next to no time.
_LARGE_WEIGHTS = 10**7


@dataclass(frozen=True)
class ChannelStatistics:
    """The inputs of one product in calibration, with one entry or one column for each channel."""

    peak: Floats
    mean: Floats
    rms: Floats
    samples: Floats
    """Some tokens, spread over the cases and the positions."""
    extremes: Floats
    """The largest tokens."""


@dataclass(frozen=True)
class ConvolutionRanges:
    """The lowest and the highest value that went into a convolution in calibration, and that came out of it."""

    inputs: tuple[float, float]
    outputs: tuple[float, float]


@dataclass(frozen=True)
class StageStatistics:
    """The values that calibration saw in one stage, by the names of its nodes."""

    products: dict[str, ChannelStatistics]
    peaks: dict[str, float]
    """The peaks of the values that float16 might have to hold. Only a portable graph has them."""
    convolutions: dict[str, ConvolutionRanges] = field(default_factory=dict)
    rows: dict[str, int] = field(default_factory=dict)
    """For each layer that can be quantized: how many tokens or pixels it gives in a run."""
    runs: int = 1


def quantizable(graph: Graph, operator: str) -> dict[str, ir.Node]:
    return {
        str(node.name): node for node in graph.ir if QUANTIZABLE in node.metadata_props and node.op_type == operator
    }


def quantizable_products(graph: Graph) -> dict[str, ir.Node]:
    return quantizable(graph, "MatMul")


def quantizable_layers(graph: Graph) -> dict[str, ir.Node]:
    """Products and convolutions, in the order in which they run."""
    return {str(node.name): node for node in graph.ir if QUANTIZABLE in node.metadata_props}


def tied_layers(graph: Graph) -> dict[str, list[str]]:
    """Each quantizable layer's name, with those of all that have its weights, as in a backbone for two cameras."""
    users: dict[object, list[str]] = {}
    for name, node in quantizable_layers(graph).items():
        # A product's weights are rounded to suit its own inputs, so two products never share the result.
        users.setdefault(node.inputs[1] if node.op_type == "Conv" else name, []).append(name)
    return {name: names for names in users.values() for name in names}


def weight_shape(layer: ir.Node) -> tuple[int, int]:
    """The shape of a layer's weight, as a matrix of (in, out)."""
    weight = layer.inputs[1]
    assert weight is not None and weight.const_value is not None
    shape = weight.const_value.shape.numpy()
    return (math.prod(shape[1:]), shape[0]) if layer.op_type == "Conv" else (shape[0], shape[1])


def calibrate(
    stages: Sequence[Stage],
    folder: Path,
    run: Callable[[Sequence[LoadedStage[HostGraph]]], object],
    may_repeat: Collection[str] = (),
) -> dict[str, StageStatistics]:
    """Each stage's statistics, by its name. `run` puts the calibration cases through the sessions that it is given.

    Once a large stage of `may_repeat` has seen enough tokens, it no longer runs, and gives its earlier results again.
    """
    probes = [LoadedStage(stage, _ProbedSession(folder / stage.file, stage.name in may_repeat)) for stage in stages]
    run(probes)
    return {probe.stage.name: probe.graph.statistics() for probe in probes if probe.graph.runs}


class _ProbedSession:
    """A session that runs a graph with more outputs, and keeps those to itself."""

    def __init__(self, path: Path, may_repeat: bool) -> None:
        graph = Graph.load(path)
        own_outputs = {value.name for value in graph.ir.outputs}
        self._products, self._convolutions = list(quantizable_products(graph)), list(quantizable(graph, "Conv"))
        shapes = {name: weight_shape(node) for name, node in quantizable_layers(graph).items()}
        self._widths = {name: shape[1] for name, shape in shapes.items()}
        is_large = sum(map(math.prod, shapes.values())) >= _LARGE_WEIGHTS
        _add_probes(graph)
        probed_path = path.with_suffix(".probed.onnx")
        graph.save_without_weights(probed_path)
        graph.release()
        self._session = CpuBackend().session(probed_path)
        self.inputs = self._session.inputs
        self.outputs = {name: shape for name, shape in self._session.outputs.items() if name in own_outputs}
        self._totals: dict[str, Array] = {}
        self._tokens: dict[str, Floats] = {}
        self._rng = np.random.default_rng(0)
        # A convolution's fixed scale needs every picture.
        self._may_repeat = may_repeat and is_large and not self._convolutions
        self._earlier: list[dict[str, Array]] = []
        self.runs = 0

    def run(self, tensors: Mapping[str, Array]) -> dict[str, Array]:
        if self._has_seen_enough():
            outputs = dict(self._earlier[self.runs % len(self._earlier)])
        else:
            outputs = self._session.run(tensors)
            self._earlier += [dict(outputs)] * self._may_repeat
        self.runs += 1
        for name in sorted(outputs.keys() - self.outputs.keys()):  # In a fixed order, for the same random draws.
            figure, value = name.partition(":")[0], outputs.pop(name)
            if figure in ("samples", "extremes"):
                self._keep_tokens(name, figure, value)
            else:
                combine = np.add if figure in ("mean", "square", "size") else np.maximum
                self._totals[name] = combine(self._totals.get(name, np.float32(0)), value)
        return outputs

    def _has_seen_enough(self) -> bool:
        tokens = (
            sum(float(run[f"size:{name}"]) for run in self._earlier) / width for name, width in self._widths.items()
        )
        return len(self._earlier) >= _FEWEST_RUNS and max(tokens, default=0) >= _ENOUGH_TOKENS

    def _keep_tokens(self, name: str, figure: str, new: Floats) -> None:
        kept = np.concatenate([self._tokens.get(name, new[:0]), new])
        if figure == "extremes":
            kept = kept[np.argsort(-np.abs(kept).max(axis=1))[:_MOST_EXTREMES]]
        elif len(kept) > _MOST_SAMPLES:  # A reservoir: every run has the same chance.
            places = self._rng.integers(self.runs * len(new), size=len(new))
            kept[places[places < _MOST_SAMPLES]] = new[places < _MOST_SAMPLES]
            kept = kept[:_MOST_SAMPLES]
        self._tokens[name] = kept

    def statistics(self) -> StageStatistics:
        totals = self._totals
        means = {name: np.asarray(total / self.runs, np.float32) for name, total in totals.items()}

        def bounds(name: str) -> tuple[float, float]:
            return -float(totals[f"below:{name}"]), float(totals[f"above:{name}"])

        def channels(name: str) -> ChannelStatistics:
            tokens = (self._tokens[f"{figure}:{name}"] for figure in ("samples", "extremes"))
            return ChannelStatistics(
                totals[f"peak:{name}"], means[f"mean:{name}"], np.sqrt(means[f"square:{name}"]), *tokens
            )

        return StageStatistics(
            {name: channels(name) for name in self._products},
            {name.removeprefix("range:"): float(peak) for name, peak in totals.items() if name.startswith("range:")},
            {name: ConvolutionRanges(bounds(f"in:{name}"), bounds(f"out:{name}")) for name in self._convolutions},
            {name: max(round(float(means[f"size:{name}"]) / width), 1) for name, width in self._widths.items()},
            self.runs,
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
        if QUANTIZABLE in node.metadata_props:
            size = graph.op("Cast", graph.op("Size", node.outputs[0]), to=ir.DataType.FLOAT)
            graph.output(f"size:{node.name}", size, [])
        if (name := str(node.name)) in products:
            _probe_channels(graph, name, graph.reshape(node.inputs[0], -1, weight_shape(node)[0]))


def _probe_channels(graph: Graph, name: str, tokens: Value) -> None:
    size = graph.op("Abs", tokens)
    probes = (
        ("peak", "ReduceMax", size),
        ("mean", "ReduceMean", tokens),
        ("square", "ReduceMean", graph.op("Mul", size, size)),
    )
    for figure, reduction, operand in probes:
        graph.output(f"{figure}:{name}", graph.op(reduction, operand, ints(0), keepdims=0), [name])
    # Steps of the golden ratio, since even ones would stay in one column of an image's patches.
    shares = (np.arange(1, _SAMPLES_PER_RUN + 1) * 0.618034 % 1).astype(np.float32)
    count = graph.op("Cast", graph.op("Shape", tokens, end=1), to=ir.DataType.FLOAT)
    places = {
        "samples": graph.op("Cast", graph.op("Mul", count, shares), to=ir.DataType.INT64),
        "extremes": graph.op("ArgMax", graph.op("ReduceMax", size, ints(1), keepdims=0), axis=0),
    }
    for figure, chosen in places.items():
        graph.output(f"{figure}:{name}", graph.op("Gather", tokens, chosen), [figure, name])
