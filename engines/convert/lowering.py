"""Writes float32 graphs at a lower precision, but for the layers that are to stay in float or are faster so."""

import gc
import math
import shutil
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

import numpy as np
from onnx_ir.passes.common import DeduplicateHashedInitializersPass

from taktd.engines.arrays import Floats
from taktd.engines.backends.cpu import CpuBackend
from taktd.engines.bundle.manifest import Precision, Stage
from taktd.engines.bundle.scratch import scratch_folder
from taktd.engines.convert.options import CUDA_PRECISIONS, Target
from taktd.engines.convert.stages import cuda_file, stage_file, with_weight_sizes
from taktd.engines.errors import CheckpointError
from taktd.engines.families.blocks import layers
from taktd.engines.graph.builder import Graph, constant_array
from taktd.engines.graph.marks import HALVABLE, LONG_ATTENTION, QUANTIZABLE, SQUARE_ATTENTION
from taktd.engines.graph.tiling import tile
from taktd.engines.progress import Progress
from taktd.engines.quantize.calibration import (
    ChannelStatistics,
    StageStatistics,
    quantizable_products,
    tied_layers,
    weight_shape,
)
from taktd.engines.quantize.cpu import (
    attention_shape,
    quantizable_attention,
    quantize_attention,
    quantize_for_cpu,
    quantize_graph,
)
from taktd.engines.quantize.gpu import lower_precision
from taktd.engines.quantize.half import caches_that_fit, sum_in_float32
from taktd.engines.quantize.plan import QuantizableLayer

_WORTH_COLLECTING_BYTES = 100 * 10**6
# Layers that are faster in float may make the weights this much larger.
_MOST_GROWTH = 0.1
_BYTES_ADDED_PER_WEIGHT = 3
# A busy machine must not decide a close race.
_CLEARLY = 1.1
_FEWEST_ROUNDS, _MOST_ROUNDS, _ENOUGH_S = 3, 30, 0.3


class Lowering:
    """The writer of one target's quantized stages, which remembers what it has written and timed."""

    def __init__(
        self,
        stages: Sequence[Stage],
        folder: Path,
        precision: Precision,
        target: Target,
        statistics: Mapping[str, StageStatistics],
        lanes: Callable[[Stage], int] | None,
        static_scales: bool = False,
    ) -> None:
        """`lanes` says how a stage will be run on this CPU. Without it nothing is timed."""
        for stage in (stage for stage in stages if stage.name not in statistics):
            raise CheckpointError(f"no calibration case reaches the {stage.name} stage. A video model needs clips.")
        self._stages, self._folder, self._statistics, self._lanes = stages, folder, statistics, lanes
        self._precision: Precision = precision
        self._target: Target = target
        self._written: dict[str, set[str]] = {}
        self._tiles: dict[str, bool] = {}
        self._static_scales = static_scales
        self._half_tensors: set[str] = set()
        self.layers = [layer for stage in stages for layer in self._layers_of(stage)]

    @property
    def untiled(self) -> list[str]:
        """The stages that measured faster in one piece, with float attention."""
        return [name for name, tiles in self._tiles.items() if not tiles]

    def faster_in_float(self, progress: Progress) -> list[QuantizableLayer]:
        """Such products as memory allows, the smallest first. One of each shape is timed."""
        if self._lanes is None:
            return []
        progress("Timing integer kernels against float ones")
        allowance = _MOST_GROWTH * sum(layer.weights for layer in self.layers) / _BYTES_ADDED_PER_WEIGHT
        stages, kept = {stage.name: stage for stage in self._stages}, []
        verdicts: dict[tuple[int, ...], bool] = {}
        for layer in sorted(self.layers, key=lambda layer: layer.weights):
            stage, seen = stages[layer.stage], self._statistics[layer.stage]
            if layer.name not in seen.products or layer.weights > allowance:
                continue
            inputs, rows, lanes = seen.products[layer.name], seen.rows[layer.name], self._lanes(stage)
            if (shape := (rows, len(inputs.peak), layer.weights, lanes)) not in verdicts:
                graph = Graph.load(self._folder / stage.file)
                weight = constant_array(quantizable_products(graph)[layer.name].inputs[1])
                verdicts[shape] = is_slower_in_integers(weight, inputs, rows, lanes)
                graph.release()
            if verdicts[shape]:
                kept.append(layer)
                allowance -= layer.weights
        return kept

    def write(self, kept: Collection[QuantizableLayer], progress: Progress) -> list[Stage]:
        """Only the stages that differ from the last time are written again."""
        lowered = []
        for stage in self._stages:
            file = stage_file(self._precision, stage.name, self._target)
            names = {layer.name for layer in kept if layer.stage == stage.name}
            if self._written.get(stage.name) != names:
                progress(f"Quantizing the {stage.name} graph to {self._precision}")
                self._write(stage, names, self._folder / file)
                self._written[stage.name] = names
            lowered.append(stage.model_copy(update={"file": file}))
        return lowered

    def _layers_of(self, stage: Stage) -> list[QuantizableLayer]:
        """Layers that share their weights count as one, so that those are never stored in two precisions."""
        graph, seen, layers = Graph.load(self._folder / stage.file), self._statistics[stage.name], []
        tied, attention = tied_layers(graph), quantizable_attention(graph)
        self._half_tensors |= caches_that_fit(graph, seen.peaks)
        for node in graph.ir:
            if (name := str(node.name)) in tied and name == tied[name][0]:
                weights, rows = math.prod(weight_shape(node)), sum(seen.rows[each] for each in tied[name])
                layers.append(QuantizableLayer(stage.name, name, 2 * seen.runs * rows * weights, weights))
            elif name in attention:
                layers.append(QuantizableLayer(stage.name, name, 4 * seen.runs * math.prod(attention_shape(node)), 0))
        return layers

    def _write(self, stage: Stage, kept: set[str], path: Path) -> None:
        graph, seen = Graph.load(self._folder / stage.file), self._statistics[stage.name]
        tied = tied_layers(graph)
        kept = {each for name in kept for each in tied.get(name, [name])}
        for node in (node for node in graph.ir if node.name in kept):
            node.metadata_props.pop(SQUARE_ATTENTION, None)
            node.metadata_props.pop(LONG_ATTENTION, None)
            if node.metadata_props.pop(QUANTIZABLE, None):
                node.metadata_props[HALVABLE] = "1"
        if self._target == "cpu":
            quantize_for_cpu(graph, seen.convolutions)
            quantize_graph(graph, seen.products)
        else:
            halves, static = self._half_tensors, self._static_scales
            lower_precision(graph, self._precision, stage.role, seen, half_tensors=halves, static_scales=static)
        if any(len(names) > 1 for names in tied.values()):  # Each has rounded the same weights for itself.
            graph.tidy()
            DeduplicateHashedInitializersPass()(graph.model)
        path.with_suffix(".weights").unlink(missing_ok=True)  # A session of the last trial may still have it mapped.
        graph.save(path)
        graph.release()
        if with_weight_sizes(stage, self._folder).weight_bytes > _WORTH_COLLECTING_BYTES:
            gc.collect()  # The weights that were replaced are in nodes that are no longer part of it.
        if self._target == "gpu":
            self._widen_sums(path)
        elif self._tiles.get(stage.name, True):
            self._tile(stage, path)

    def _widen_sums(self, path: Path) -> None:
        """ONNX Runtime would take the casts at their word and multiply in float32, so it keeps the graph without."""
        if self._precision in CUDA_PRECISIONS:
            shutil.copyfile(path, self._folder / cuda_file(path.relative_to(self._folder).as_posix()))
        graph = Graph.load(path)
        sum_in_float32(graph)
        graph.tidy()
        graph.save_without_weights(path)

    def _tile(self, stage: Stage, path: Path) -> None:
        """Tiles suit a thread or two. Many threads do better on whole tensors."""
        graph, tiled = Graph.load(path), path.with_suffix(".tiled.onnx")
        quantize_attention(graph)
        if not tile(graph):
            return
        graph.tidy()
        graph.save_without_weights(tiled)
        if stage.name not in self._tiles:
            self._tiles[stage.name] = self._lanes is None or not is_clearly_slower(tiled, path, self._lanes(stage))
        if self._tiles[stage.name]:
            tiled.replace(path)
        else:
            tiled.unlink()


def is_clearly_slower(graph: Path, other: Path, lanes: int) -> bool:
    """Of two graphs with the same float32 inputs, of fixed shapes. Each is judged by its best run."""
    sessions, rng = [CpuBackend().session(path, lanes) for path in (graph, other)], np.random.default_rng(0)
    shapes = {name: [size or 1 for size in shape] for name, shape in sessions[0].inputs.items()}
    inputs = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    times_s: list[list[float]] = [[], []]
    for rounds in range(_MOST_ROUNDS):
        if rounds >= _FEWEST_ROUNDS and sum(times_s[0]) > _ENOUGH_S:
            break
        for session, own in zip(sessions, times_s, strict=True):
            started_s = time.perf_counter()
            session.run(inputs)
            own.append(time.perf_counter() - started_s)
    return min(times_s[0]) > _CLEARLY * min(times_s[1])


def is_slower_in_integers(weight: Floats, seen: ChannelStatistics, rows: int, lanes: int) -> bool:
    """`weight` is (in, out)."""
    with scratch_folder() as scratch:
        integer, floating = paths = Path(scratch, "integer.onnx"), Path(scratch, "float.onnx")
        for path in paths:
            graph = Graph.new("product")
            product = layers.affine(graph, graph.input("x", [1, rows, len(weight)]), weight.T)
            graph.output("y", product, [1, rows, weight.shape[1]])
            if path == integer:
                quantize_graph(graph, dict.fromkeys(quantizable_products(graph), seen))
            graph.save(path)
            graph.release()
        return is_clearly_slower(integer, floating, lanes)
