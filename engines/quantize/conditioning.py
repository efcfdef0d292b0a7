"""Exact changes to both sides of a product, after which each rounds better.

A few input channels are far larger than the rest, and would set the step for all. Smoothing moves a part of that
spread into the weights. A rotation then shares what is left of each outlier among the channels beside it.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from taktd.engines.arrays import Floats
from taktd.engines.graph.builder import Graph, Value, constant_array, ints, is_constant, only_consumer
from taktd.engines.quantize.calibration import ChannelStatistics

TINY = np.float32(1e-20)
NORMS = ("LayerNormalization", "RMSNormalization")

# A channel that calibration found nearly silent may not be so on the robot; this bounds how far it is amplified.
_QUIETEST_CHANNEL = 1e-3
_STRENGTHS = (0, 0.25, 0.375, 0.5)
# Each of the two takes a pass over the input, and must lower the noise by this factor to earn it.
_WORTH_SMOOTHING, _WORTH_ROTATING = 1.05, 1.15
_JUDGED_COLUMNS = 128
# A Hadamard matrix that leaves a constant row as it is. Sylvester's would pile a GELU's mean into one channel.
_QUARTER = 0.5 - np.eye(4, dtype=np.float32)
_ROTATION = np.kron(_QUARTER, _QUARTER)
_BLOCK = len(_ROTATION)


@dataclass(frozen=True)
class Conditioning:
    """A smoothing and a rotation of one product: x @ weight = inputs(x) @ weights(weight), for (in, out)."""

    divisor: Floats
    rotates: bool = False

    @property
    def smooths(self) -> bool:
        return bool((self.divisor != 1).any())

    def inputs(self, rows: Floats) -> Floats:
        rows = rows / self.divisor
        return (rows.reshape(-1, _BLOCK) @ _ROTATION).reshape(rows.shape) if self.rotates else rows

    def weights(self, weight: Floats) -> Floats:
        weight = weight * self.divisor[:, None]
        return (
            (_ROTATION @ weight.reshape(-1, _BLOCK, weight.shape[1])).reshape(weight.shape) if self.rotates else weight
        )

    def peak(self, seen: ChannelStatistics) -> float:
        """The largest input. After a rotation that is an estimate, from the tokens that were kept."""
        return float(
            np.abs(self.inputs(np.concatenate([seen.samples, seen.extremes]) if self.rotates else seen.peak)).max()
        )

    def apply(self, graph: Graph, x: Value, dtype: type[np.floating] = np.float32) -> Value:
        """Add `inputs` to a graph."""
        if self.smooths and not _folded_into_norm(graph, x, self.divisor):
            x = graph.op("Mul", x, (1 / self.divisor).astype(dtype))
        if not self.rotates:
            return x
        if graph.portable:
            return graph.reshape(_reflected(graph, graph.reshape(x, 0, 0, -1, 4, 4), dtype), 0, 0, -1)
        blocks = graph.reshape(x, 0, 0, len(self.divisor) // _BLOCK, _BLOCK)
        return graph.reshape(graph.op("MatMul", blocks, _ROTATION.astype(dtype)), 0, 0, len(self.divisor))


def smoothing_for(weight: Floats, channel_sizes: Floats, strength: float) -> Floats:
    """Each input channel's divisor. At a strength of 0.5, the channel and its weights come out equally large."""
    divisor = (_floored(channel_sizes) / _floored(np.sqrt(np.einsum("io,io->i", weight, weight)))) ** strength
    return np.asarray(divisor / np.median(divisor), np.float32)


def best_for_eight_bits(
    weight: Floats,
    seen: ChannelStatistics,
    weight_steps: Callable[[Floats], Floats],
    *,
    per_token: bool,
    headroom: float = 1,
    may_smooth: bool = True,
    may_rotate: bool = True,
) -> tuple[Conditioning, float]:
    """The best conditioning, and the rounding noise that it leaves in the result, as a share of a usual token's."""
    some = weight[:, :: -(-weight.shape[1] // _JUDGED_COLUMNS)]
    tokens, balanced = np.concatenate([seen.samples, seen.extremes]), smoothing_for(weight, seen.rms, 1)

    def noise(choice: Conditioning) -> float:
        """Rounding to steps of s adds a variance of s²/12."""
        rows, columns = choice.inputs(tokens).astype(np.float64), choice.weights(some)
        peak = np.abs(rows).max(axis=1) if per_token else headroom * choice.peak(seen)
        from_inputs = np.mean(np.square(peak / 127)) * np.square(columns, dtype=np.float64).sum()
        from_weights = (
            np.square(rows - choice.inputs(seen.mean)).sum(axis=1).mean() * np.square(weight_steps(columns)).sum()
        )
        return float(np.sqrt((from_inputs + from_weights) / 12))

    def price(choice: Conditioning) -> float:
        return noise(choice) * _WORTH_SMOOTHING ** int(choice.smooths) * _WORTH_ROTATING ** int(choice.rotates)

    rotations = (False, True) if may_rotate and len(weight) % _BLOCK == 0 else (False,)
    strengths = _STRENGTHS if may_smooth else _STRENGTHS[:1]
    best = min(
        (Conditioning(balanced**strength, rotates) for rotates in rotations for strength in strengths), key=price
    )
    usual = np.median(np.linalg.norm(seen.samples.astype(np.float64) @ some, axis=1))
    return best, noise(best) / float(max(usual, TINY))


def _reflected(graph: Graph, blocks: Value, dtype: type[np.floating]) -> Value:
    """The rotation as two reflections, which a GPU does within the kernel before. A product would be one of its own."""
    for axis in (-1, -2):
        halved = graph.op("Mul", blocks, np.array(0.5, dtype))
        blocks = graph.op("Sub", graph.op("ReduceSum", halved, ints(axis)), blocks)
    return blocks


def _folded_into_norm(graph: Graph, x: Value, divisor: Floats) -> bool:
    """Divide `x` at no cost, if it comes from a norm that feeds nothing else: its gain and bias are divided."""
    norm = x.producer()
    if norm is None or only_consumer(x) is None:
        return False
    if norm.op_type == "Cast" and norm.inputs[0] is not None:
        return _folded_into_norm(graph, norm.inputs[0], divisor)
    # A norm that is spelt out ends in a product with its gain.
    if norm.op_type not in (*NORMS, "Mul") or not all(map(is_constant, norm.inputs[1:])):
        return False
    parameters = [constant_array(value) for value in norm.inputs[1:]]
    if parameters[0].dtype != np.float32:
        return False
    for index, parameter in enumerate(parameters, 1):
        norm.replace_input_with(index, graph.constant(parameter / divisor))
    return True


def _floored(sizes: Floats) -> Floats:
    return np.asarray(np.maximum(sizes, max(_QUIETEST_CHANNEL * sizes.max(), TINY)), np.float32)
