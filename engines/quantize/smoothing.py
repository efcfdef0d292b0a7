"""A few input channels of a product are far larger than the rest. This moves half of that spread into the weights."""

import numpy as np

from taktd.engines.arrays import Floats
from taktd.engines.graph.builder import Graph, Value, constant_array, is_constant, only_consumer

TINY = np.float32(1e-20)
NORMS = ("LayerNormalization", "RMSNormalization")
# A channel that calibration found nearly silent may not be so on the robot; this bounds how far it is amplified.
_QUIETEST_CHANNEL = 1e-3


def smoothing_for(weight: Floats, channel_sizes: Floats) -> Floats:
    """SmoothQuant's divisor for each input channel, with α = 0.5. `weight` is (in, out)."""
    smoothing = np.sqrt(_floored(channel_sizes) / _floored(np.abs(weight).max(axis=1)))
    return np.asarray(smoothing / np.median(smoothing), np.float32)


def folded_into_norm(graph: Graph, x: Value, divisor: Floats) -> bool:
    """Divide `x` at no cost, if it comes from a norm that feeds nothing else: its gain and bias are divided."""
    norm = x.producer()
    if norm is None or only_consumer(x) is None:
        return False
    if norm.op_type == "Cast" and norm.inputs[0] is not None:
        return folded_into_norm(graph, norm.inputs[0], divisor)
    # A norm that is spelt out ends in a product with its gain.
    if norm.op_type not in (*NORMS, "Mul") or not all(map(is_constant, norm.inputs[1:])):
        return False
    parameters = [constant_array(value) for value in norm.inputs[1:]]
    if parameters[0].dtype != np.float32:
        return False
    for index, parameter in enumerate(parameters, 1):
        norm.replace_input_with(index, graph.constant(parameter / divisor))
    return True


def _floored(peaks: Floats) -> Floats:
    return np.asarray(np.maximum(peaks, max(_QUIETEST_CHANNEL * peaks.max(), TINY)), np.float32)
