"""Diffusion Policy's U-Net over the chunk's rows. Activations are (1, rows, channels).

With so few rows a convolution is best done as one product over its windows, whose weights are packed once, and which
can be quantized like any other. What steers each block depends on the step and on the observation separately, so the
first is a table and the second is made once.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from taktd.engines.arrays import Array, Floats
from taktd.engines.families.blocks import layers
from taktd.engines.families.checkpoint.tensors import Tensors
from taktd.engines.families.diffusion.config import FINAL_GROUPS, DiffusionConfig
from taktd.engines.families.diffusion.schedule import timesteps
from taktd.engines.graph.builder import Graph, Value

_NORM_EPS = 1e-5
_MOST_JOINTS = 31


@dataclass(frozen=True)
class UNet:
    tensors: Tensors
    config: DiffusionConfig
    joints: int
    observed_width: int

    @property
    def steering_width(self) -> int:
        return sum(self._steering_widths().values())

    def steering(self, graph: Graph, observed: Value) -> Value:
        """The observation's share."""
        weight = self._steering_weight()[:, self.config.diffusion_step_embed_dim :]
        return layers.affine(graph, layers.mish(graph, observed), weight, quantizable=False)

    def __call__(self, graph: Graph, x: Value, steering: Value, step: Value) -> Value:
        dims, rows, skips, widths = self.config.down_dims, self.config.horizon, [], self._steering_widths()
        steering = graph.op("Add", steering, graph.op("Gather", self._steering_by_step(), step))
        steerings = dict(zip(widths, graph.split(steering, list(widths.values())), strict=True))

        def two_blocks(x: Value, name: str, inputs: int, outputs: int) -> Value:
            for index, width in enumerate((inputs, outputs)):
                x = self._block(graph, x, f"{name}.{index}", steerings[f"{name}.{index}"], (rows, width, outputs))
            return x

        for level, (inputs, outputs) in enumerate(pairwise([self.joints, *dims])):
            skips.append(x := two_blocks(x, f"down_modules.{level}", inputs, outputs))
            if level < len(dims) - 1:
                x = _convolution(graph, x, self.tensors / f"down_modules.{level}.2", (rows, outputs, outputs), 3, 2)
                rows //= 2
        x = two_blocks(x, "mid_modules", dims[-1], dims[-1])
        for level, (inputs, outputs) in enumerate(pairwise(dims[::-1])):
            x = two_blocks(graph.op("Concat", x, skips.pop(), axis=2), f"up_modules.{level}", 2 * inputs, outputs)
            x, rows = _doubled(graph, x, self.tensors / f"up_modules.{level}.2", rows, outputs), 2 * rows
        x = self._layer(graph, x, self.tensors / "final_conv.0", (rows, dims[0], dims[0]), FINAL_GROUPS)
        return _convolution(graph, x, self.tensors / "final_conv.1", (rows, dims[0], self.joints), 1)

    def _block(self, graph: Graph, x: Value, name: str, steering: Value, shape: tuple[int, int, int]) -> Value:
        block, (rows, inputs, outputs), groups = self.tensors / name, shape, self.config.n_groups
        y = self._layer(graph, x, block / "conv1", shape, groups)
        if self.config.use_film_scale_modulation:
            scale, steering = graph.split(steering, [outputs, outputs])
            y = graph.op("Mul", y, scale)
        y = self._layer(graph, graph.op("Add", y, steering), block / "conv2", (rows, outputs, outputs), groups)
        return graph.op("Add", y, x if inputs == outputs else _convolution(graph, x, block / "residual_conv", shape, 1))

    def _layer(self, graph: Graph, x: Value, layer: Tensors, shape: tuple[int, int, int], groups: int) -> Value:
        (rows, _, outputs), swap = shape, [0, 2, 1, 3]
        x = _convolution(graph, x, layer / "block.0", shape, self.config.kernel_size)
        x = graph.reshape(graph.op("Transpose", graph.reshape(x, 1, rows, groups, -1), perm=swap), 1, groups, -1)
        x = graph.reshape(layers.standardized(graph, x, groups, _NORM_EPS), 1, groups, rows, -1)
        x = graph.reshape(graph.op("Transpose", x, perm=swap), 1, rows, outputs)
        gain, bias = (layer.take(f"block.1.{name}", outputs) for name in ("weight", "bias"))
        return layers.mish(graph, graph.op("Add", graph.op("Mul", x, gain), bias))

    def _steering_widths(self) -> dict[str, int]:
        dims = self.config.down_dims
        levels = {f"down_modules.{level}": width for level, width in enumerate(dims)} | {"mid_modules": dims[-1]}
        levels |= {f"up_modules.{level}": width for level, width in enumerate(dims[-2::-1])}
        factor = 1 + self.config.use_film_scale_modulation
        return {f"{name}.{index}": factor * width for name, width in levels.items() for index in range(2)}

    def _steering_weight(self) -> Floats:
        inputs, widths = self.config.diffusion_step_embed_dim + self.observed_width, self._steering_widths()
        return np.concatenate(
            [self.tensors.take(f"{name}.cond_encoder.1.weight", widths[name], inputs) for name in widths]
        )

    def _steering_by_step(self) -> Floats:
        width, encoder = self.config.diffusion_step_embed_dim, self.tensors / "diffusion_step_encoder"
        rates = np.exp(np.arange(width // 2, dtype=np.float32) * np.float32(-np.log(10_000) / (width // 2 - 1)))
        radians = (timesteps(self.config).astype(np.float32)[:, None] * rates).astype(np.float64)
        x = np.concatenate([np.sin(radians), np.cos(radians)], axis=1)
        x = _mish(x @ encoder.take("1.weight", 4 * width, width).T + encoder.take("1.bias", 4 * width))
        x = _mish(x @ encoder.take("3.weight", width, 4 * width).T + encoder.take("3.bias", width))
        biases = [
            self.tensors.take(f"{name}.cond_encoder.1.bias", size) for name, size in self._steering_widths().items()
        ]
        return np.asarray(x @ self._steering_weight()[:, :width].T + np.concatenate(biases), np.float32)


def _convolution(
    graph: Graph, x: Value, layer: Tensors, shape: tuple[int, int, int], kernel: int, stride: int = 1
) -> Value:
    rows, inputs, outputs = shape
    weight = layer.take("weight", outputs, inputs, kernel).transpose(0, 2, 1).reshape(outputs, -1)
    # The few joints at either end would lose the most to eight bits, and gain nothing.
    is_wide = min(inputs, outputs) > _MOST_JOINTS
    return layers.affine(
        graph,
        _windows(graph, x, rows, inputs, kernel, stride),
        weight,
        layer.take("bias", outputs),
        quantizable=is_wide,
    )


def _doubled(graph: Graph, x: Value, layer: Tensors, rows: int, width: int) -> Value:
    """ConvTranspose1d(4, 2, 1): each row and its two neighbours give an even row and an odd one."""
    taps, none = layer.take("weight", width, width, 4).transpose(2, 1, 0), np.zeros((width, width), np.float32)
    weight = np.block([[taps[3], taps[1], none], [none, taps[2], taps[0]]])
    x = layers.affine(graph, _windows(graph, x, rows, width, 3, 1), weight, np.tile(layer.take("bias", width), 2))
    return graph.reshape(x, 1, 2 * rows, width)


def _windows(graph: Graph, x: Value, rows: int, width: int, kernel: int, stride: int) -> Value:
    if kernel == 1:
        return x
    padded = layers.zero_padded(graph, x, (1, rows, width), {1: (kernel // 2, kernel // 2)})
    places = np.arange(0, rows, stride, dtype=np.int64)[:, None] + np.arange(kernel)
    return graph.reshape(graph.op("Gather", padded, places.ravel(), axis=1), 1, len(places), -1)


def _mish(x: Array) -> Array:
    return np.asarray(x * np.tanh(np.logaddexp(0, x)))
