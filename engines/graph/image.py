"""From a camera's frame to an encoder's pixels."""

import numpy as np
import onnx_ir as ir

from taktd.engines.bundle.policy_spec import ImageSize
from taktd.engines.graph.builder import Graph, ints


def resize_graph(size: ImageSize) -> Graph:
    """Normalise, shrink or enlarge to `fitted_size`, pad on the left and top, and map [0, 1] to [-1, 1].

    The resize is PyTorch's bilinear one: half-pixel centres, no antialiasing, no rounding back to 8 bits.
    """
    graph = Graph.new("resize")
    frame = graph.input("frame", ["height", "width", 3], ir.DataType.UINT8)
    fitted = graph.input("fitted_size", [2], ir.DataType.INT64)
    offset, scale = graph.input("pixel_offset", [3, 1, 1]), graph.input("pixel_scale", [3, 1, 1])

    x = graph.op("Cast", graph.op("Transpose", frame, perm=[2, 0, 1]), to=ir.DataType.FLOAT)
    sizes = graph.op("Concat", ints(1, 3), fitted, axis=0)
    x = graph.op("Resize", graph.op("Unsqueeze", x, ints(0)), None, None, sizes, mode="linear")
    # Normalising commutes with the resize, but must come before the padding.
    x = graph.op("Div", graph.op("Sub", graph.op("Div", x, np.array(255, np.float32)), offset), scale)
    missing = graph.op("Sub", ints(size.height, size.width), fitted)
    x = graph.op("Pad", x, graph.op("Concat", ints(0, 0), missing, ints(0, 0, 0, 0), axis=0))
    x = graph.op("Sub", graph.op("Add", x, x), np.array(1, np.float32))
    graph.output("pixels", x, [1, 3, size.height, size.width])
    return graph
