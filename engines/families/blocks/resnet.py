"""torchvision's ResNet, up to its last feature map. Its depth and widths are read from the weights."""

import itertools
from typing import Literal

import numpy as np

from taktd.engines.families.blocks import layers
from taktd.engines.families.checkpoint.tensors import Tensors
from taktd.engines.graph.builder import Graph, Value

ResNetName = Literal["resnet18", "resnet34", "resnet50", "resnet101", "resnet152"]
NAMED = ("conv1", "bn1", "layer1", "layer2", "layer3", "layer4")
NUMBERED = ("0", "1", "4", "5", "6", "7")
"""What its parts are called once they are put into a Sequential."""
_STRIDE = 32
_NORM_EPS = 1e-5
_CHANNELS_IN_A_GROUP = 16


def feature_grid(height: int, width: int) -> tuple[int, int]:
    return -(-height // _STRIDE), -(-width // _STRIDE)


class ResNet:
    """It may be applied to several images, which then share its weights."""

    def __init__(self, graph: Graph, tensors: Tensors, names: tuple[str, ...], *, group_norm: bool = False) -> None:
        self._graph, self._tensors, self._names, self._group_norm = graph, tensors, names, group_norm
        self._weights: dict[str, tuple[Value, Value]] = {}
        self.channels = 3
        """Of its result, once it has been applied."""
        tensors.skip(r".*\.num_batches_tracked")

    def __call__(self, x: Value, height: int, width: int) -> Value:
        """`x` is (images, 3, height, width)."""
        self._size = height, width
        graph, (first, first_norm, *stages) = self._graph, (self._tensors / name for name in self._names)
        # Three channels are too few for the integer kernels to gain.
        self._halve()
        x = graph.op("Relu", self._normed_convolution(x, first, first_norm, 2, quantizable=False))
        x = graph.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
        self._halve()
        for number, stage in enumerate(stages):
            for index in itertools.takewhile(lambda index: stage.has(f"{index}.conv1.weight"), itertools.count()):  # noqa: B023
                x = self._block(x, stage / index, stride=2 if number and not index else 1)
        return x

    def _halve(self) -> None:
        self._size = -(-self._size[0] // 2), -(-self._size[1] // 2)

    def _block(self, x: Value, block: Tensors, stride: int) -> Value:
        count, y = 3 if block.has("conv3.weight") else 2, x
        for number in range(1, count + 1):
            y = self._graph.op("Relu", y) if number > 1 else y
            strides = stride > 1 and number == count - 1  # The first convolution of 3x3 does.
            if strides:
                self._halve()
            y = self._normed_convolution(y, block / f"conv{number}", block / f"bn{number}", 1 + strides)
        if block.has("downsample.0.weight"):
            x = self._normed_convolution(x, block / "downsample.0", block / "downsample.1", stride)
        return self._graph.op("Relu", self._graph.op("Add", y, x))

    def _normed_convolution(
        self, x: Value, layer: Tensors, norm: Tensors, stride: int, quantizable: bool = True
    ) -> Value:
        graph, shape = self._graph, layer.shape_of("weight", axes=4)
        self.channels = channels = shape[0]
        if layer.scope not in self._weights:
            weight, bias = layer.take("weight", *shape), np.zeros(channels, np.float32)
            if not self._group_norm:
                gain = norm.take("weight", channels) / np.sqrt(
                    norm.take("running_var", channels).astype(float) + _NORM_EPS
                )
                weight = (weight * gain[:, None, None, None]).astype(np.float32)
                bias = (norm.take("bias", channels) - norm.take("running_mean", channels) * gain).astype(np.float32)
            self._weights[layer.scope] = graph.constant(weight), graph.constant(bias)
        x = graph.op("Conv", x, *self._weights[layer.scope], strides=[stride] * 2, pads=[shape[-1] // 2] * 4)
        x = layers.marked(x, quantizable)
        if not self._group_norm:
            return x
        groups = max(channels // _CHANNELS_IN_A_GROUP, 1)
        normed = layers.standardized(graph, graph.reshape(x, 0, groups, -1), groups, _NORM_EPS)
        normed = graph.reshape(normed, 0, channels, *self._size)
        gain, bias = (norm.take(name, channels)[:, None, None] for name in ("weight", "bias"))
        return graph.op("Add", graph.op("Mul", normed, gain), bias)
