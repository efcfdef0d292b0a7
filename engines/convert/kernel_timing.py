"""Times integer kernels against float ones on this CPU. Fewer bits are not faster unless the kernel is."""

import time
from pathlib import Path

import numpy as np

from taktd.engines.arrays import Floats
from taktd.engines.backends.cpu import CpuBackend
from taktd.engines.bundle.scratch import scratch_folder
from taktd.engines.families.blocks import layers
from taktd.engines.graph.builder import Graph
from taktd.engines.quantize.calibration import ChannelStatistics, quantizable_products
from taktd.engines.quantize.cpu import quantize_graph

# A busy machine must not decide a close race.
_CLEARLY = 1.1
_FEWEST_ROUNDS, _MOST_ROUNDS, _ENOUGH_S = 3, 30, 0.3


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
