"""The Wan VAE's layers as a chain of stages that each take one frame.

A causal convolution over three frames is a flat one over their channels side by side: the two of its history, and the
new one.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from taktd.engines.bundle.manifest import Rate, Role
from taktd.engines.families.blocks import layers
from taktd.engines.families.blocks.image import normalized_frame
from taktd.engines.families.checkpoint.tensors import Tensors
from taktd.engines.families.recipe import StageRecipe
from taktd.engines.graph.builder import Graph, Value, ints
from taktd.engines.kinds.world.model import HISTORY, NEXT

_Shape = tuple[int, int, int]
_Body = Callable[["_Layers", Value], Value | Sequence[Value]]
_HALF_RANGE = np.array(127.5, np.float32)


class Chain:
    def __init__(self, role: Role, shape: _Shape) -> None:
        self.stages: list[StageRecipe] = []
        self.shape, self._role = shape, role
        self._source = "frame0" if role == "encoder" else "latent"

    def from_frame(self, tensors: Tensors, channels: int) -> None:
        self._add(lambda net, x: net.causal(x, tensors, 3, channels, quantizable=False), channels)

    def from_latent(self, mixing: Tensors, tensors: Tensors, channels: int) -> None:
        inputs = self.shape[0]

        def body(net: _Layers, x: Value) -> Value:
            x = net.pointwise(x, mixing, inputs, inputs, quantizable=False)
            return net.causal(x, tensors, inputs, channels, quantizable=False)

        self._add(body, channels)

    def residual(self, tensors: Tensors, channels: int) -> None:
        inputs = self.shape[0]

        def body(net: _Layers, x: Value) -> Value:
            y = net.causal(net.activated(x, tensors / "norm1", inputs), tensors / "conv1", inputs, channels)
            y = net.causal(net.activated(y, tensors / "norm2", channels), tensors / "conv2", channels, channels)
            shortcut = x if inputs == channels else net.pointwise(x, tensors / "conv_shortcut", inputs, channels)
            return net.graph.op("Add", shortcut, y)

        self._add(body, channels)

    def attention(self, tensors: Tensors) -> None:
        width = self.shape[0]
        self._add(lambda net, x: net.attention(x, tensors, width), width)

    def shrink(self, tensors: Tensors, *, in_time: bool) -> None:
        width = self.shape[0]

        def body(net: _Layers, x: Value) -> Value:
            return layers.convolution(net.graph, x, tensors / "resample.1", (width, width, 3, 3), stride=2, pads=(0, 1))

        self._add(body, width, scale=0.5)
        if in_time:
            self._add(lambda net, x: net.causal(x, tensors / "time_conv", width, width, kernel=1), width, rate="half")

    def enlarge(self, tensors: Tensors, *, in_time: bool) -> None:
        width, rows, columns = self.shape

        def two_frames(net: _Layers, x: Value) -> Sequence[Value]:
            x = net.causal(x, tensors / "time_conv", width, 2 * width, kernel=1)
            return net.graph.node("Split", (x, ints(width, width)), "", {"axis": 1}, outputs=2)

        def body(net: _Layers, x: Value) -> Value:
            x = layers.doubled_in_size(net.graph, x, rows, columns)
            return layers.convolution(net.graph, x, tensors / "resample.1", (width // 2, width, 3, 3))

        if in_time:
            self._add(two_frames, width, rate="double")
        self._add(body, width // 2, scale=2)

    def to_latent(self, tensors: Tensors, mixing: Tensors, channels: int) -> None:
        inputs = self.shape[0]

        def body(net: _Layers, x: Value) -> Value:
            x = net.pointwise(net.ending(x, tensors, inputs, 2 * channels), mixing, 2 * channels, 2 * channels, False)
            return net.graph.op("Slice", x, ints(0), ints(channels), ints(1))  # The rest is the variance.

        self._add(body, channels, target="latent")

    def to_pixels(self, tensors: Tensors) -> None:
        inputs, height, width = self.shape

        def body(net: _Layers, x: Value) -> Value:
            graph = net.graph
            x = graph.op("Clip", net.ending(x, tensors, inputs, 3), np.array(-1, np.float32), np.array(1, np.float32))
            x = graph.op("Transpose", graph.reshape(x, 3, height, width), perm=[1, 2, 0])
            with graph.in_float32():
                return graph.op("Add", graph.op("Mul", x, _HALF_RANGE), _HALF_RANGE)

        self._add(body, 3, target="pixels")

    def _add(self, body: _Body, channels: int, *, scale: float = 1, rate: Rate = "same", target: str = "") -> None:
        name, shape = (
            f"{self._role}{len(self.stages)}",
            (channels, int(self.shape[1] * scale), int(self.shape[2] * scale)),
        )
        build = partial(_graph, body, self._source, self.shape, target or name, shape)
        self.stages.append(StageRecipe(name, self._role, build, rate))
        self.shape, self._source = shape, name


def _graph(body: _Body, source: str, shape: _Shape, target: str, out_shape: _Shape, portable: bool) -> Graph:
    graph = Graph.new(target, portable=portable)
    if source == "frame0":
        x = normalized_frame(graph, source, shape[1], shape[2], _HALF_RANGE, _HALF_RANGE)
    else:
        x = graph.input(source, [1, *shape])
    results = body(_Layers(graph, shape[1], shape[2]), x)
    for name, result in zip(
        (target, f"{target}_later"), [results] if isinstance(results, Value) else results, strict=False
    ):
        graph.output(name, result, [*out_shape[1:], 3] if target == "pixels" else [1, *out_shape])
    return graph


class _Layers:
    def __init__(self, graph: Graph, height: int, width: int) -> None:
        self.graph, self._size = graph, (height, width)

    def causal(
        self, x: Value, tensors: Tensors, inputs: int, outputs: int, *, kernel: int = 3, quantizable: bool = True
    ) -> Value:
        graph, name, shape = self.graph, f"{HISTORY}{len(self.graph.ir.inputs)}", [1, 2 * inputs, *self._size]
        frames = graph.op("Concat", graph.input(name, shape), x, axis=1)
        graph.output(NEXT + name, graph.op("Slice", frames, ints(inputs), ints(3 * inputs), ints(1)), shape)
        weight = tensors.take("weight", outputs, inputs, 3, kernel, kernel).swapaxes(1, 2)
        weight = weight.reshape(outputs, 3 * inputs, kernel, kernel)
        return layers.convolve(graph, frames, weight, tensors.take("bias", outputs), quantizable=quantizable)

    def pointwise(self, x: Value, tensors: Tensors, inputs: int, outputs: int, quantizable: bool = True) -> Value:
        weight = tensors.take("weight", outputs, inputs, 1, 1, 1)[..., 0]
        return layers.convolve(self.graph, x, weight, tensors.take("bias", outputs), quantizable=quantizable)

    def activated(self, x: Value, tensors: Tensors, channels: int) -> Value:
        return layers.silu(self.graph, self._normalized(x, tensors.take("gamma", channels, 1, 1, 1)[..., 0]))

    def ending(self, x: Value, tensors: Tensors, inputs: int, outputs: int) -> Value:
        x = self.activated(x, tensors / "norm_out", inputs)
        return self.causal(x, tensors / "conv_out", inputs, outputs, quantizable=False)

    def attention(self, x: Value, tensors: Tensors, width: int) -> Value:
        graph = self.graph

        def linear(y: Value, name: str, outputs: int) -> Value:
            weight = tensors.take(f"{name}.weight", outputs, width, 1, 1)[..., 0, 0]
            return layers.affine(graph, y, weight, tensors.take(f"{name}.bias", outputs))

        y = graph.reshape(self._normalized(x, tensors.take("norm.gamma", width, 1, 1)), 1, width, -1)
        query, key, value = graph.split(
            linear(graph.op("Transpose", y, perm=[0, 2, 1]), "to_qkv", 3 * width), [width] * 3
        )
        y = linear(layers.full_attention(graph, query, key, value, 1, width), "proj", width)
        return graph.op("Add", x, graph.reshape(graph.op("Transpose", y, perm=[0, 2, 1]), 1, width, *self._size))

    def _normalized(self, x: Value, gain: np.ndarray) -> Value:
        graph = self.graph
        with graph.in_float32():
            length = graph.op("Sqrt", graph.op("ReduceSum", graph.op("Mul", x, x), ints(1)))
            unit = graph.op("Div", x, graph.op("Max", length, np.array(1e-12, np.float32)))
            return graph.op("Mul", unit, gain * np.float32(len(gain) ** 0.5))
