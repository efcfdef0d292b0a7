"""The Wan2.1 video VAE in diffusers' format. Its latents are the posterior's mean, as diffusers' `mode()`.

Each stage takes one frame. A causal convolution over three frames is a flat one over their channels side by side: the
two of its history, and the new one.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

import numpy as np
from pydantic import Field, PositiveInt, model_validator

from taktd.engines.bundle.manifest import Rate, Role
from taktd.engines.documents import parse
from taktd.engines.errors import CheckpointError
from taktd.engines.families.blocks import layers
from taktd.engines.families.blocks.inputs import normalized_frame
from taktd.engines.families.checkpoint.config import Hints, NoEffect, Strict
from taktd.engines.families.checkpoint.weights import Weights
from taktd.engines.families.recipe import Recipe, StageRecipe, latent_space_of
from taktd.engines.graph.builder import Graph, Value, ints
from taktd.engines.kinds.inputs import ImageSize
from taktd.engines.kinds.world.model import HISTORY, NEXT
from taktd.engines.kinds.world.spec import Latent, WorldCamera, WorldSpec
from taktd.engines.repository import Repository

_MapShape = tuple[int, int, int]
_StageBody = Callable[["_CausalLayers", Value], Value | Sequence[Value]]
_HALF_RANGE = np.array(127.5, np.float32)
_INPUT = "video"
_DEFAULT_SIZE = (256, 256)
_FRAMES_PER_LATENT = 4


class WanVaeConfig(Strict):
    """Every field of diffusers' AutoencoderKLWan configuration."""

    base_dim: PositiveInt
    decoder_base_dim: PositiveInt | None = None
    z_dim: PositiveInt
    dim_mult: list[PositiveInt] = Field(min_length=3)
    num_res_blocks: PositiveInt
    attn_scales: list[float]
    temperal_downsample: list[bool]
    latents_mean: list[float]
    latents_std: list[float]
    # Wan2.2's VAE differs in these.
    is_residual: Literal[False] = False
    patch_size: None = None
    in_channels: Literal[3] = 3
    out_channels: Literal[3] = 3

    dropout: NoEffect = None
    clip_output: NoEffect = None
    scale_factor_temporal: NoEffect = None
    scale_factor_spatial: NoEffect = None

    @model_validator(mode="after")
    def _check(self) -> "WanVaeConfig":
        if len(self.temperal_downsample) != len(self.dim_mult) - 1 or sum(self.temperal_downsample) != 2:
            raise ValueError(
                "temperal_downsample must have an entry between each two of dim_mult, and two that are true"
            )
        return self


def read(source: Repository, hints: Hints) -> Recipe:
    hints.refuse_all_but("the Wan VAE", "size", "rename")
    inside = "" if source.find("config.json") else "vae/"
    document = {key: value for key, value in source.json(f"{inside}config.json").items() if not key.startswith("_")}
    config = parse(WanVaeConfig, document, f"{source.name}/{inside}config.json", CheckpointError)
    (height, width), shrinking = hints.size or _DEFAULT_SIZE, 2 ** (len(config.dim_mult) - 1)
    if height % shrinking or width % shrinking:
        raise CheckpointError(f"--size: expected multiples of {shrinking}, got {height}x{width}")
    if set(hints.rename.values()) - {_INPUT}:
        raise CheckpointError(f"--rename: the model's only input is {_INPUT!r}")
    path = source.require(f"{inside}diffusion_pytorch_model.safetensors")
    tensors, size = Weights(path), ImageSize(height=height, width=width)
    latent = (config.z_dim, height // shrinking, width // shrinking)
    statistics = {"mean": config.latents_mean, "std": config.latents_std}
    spec = WorldSpec(
        cameras=[WorldCamera(name=_INPUT, size=size, resize="exact")],
        vectors=[],
        rename=dict(hints.rename),
        latent=Latent(shape=list(latent), space=latent_space_of(path), statistics=statistics),
        frames_per_latent=_FRAMES_PER_LATENT,
        dynamics=None,
        decoded_size=size,
    )
    stages = [*_encoder(tensors, config, height, width).stages, *_decoder(tensors, config, latent).stages]
    notes = [] if hints.size else [f"It takes frames of {height}x{width}. --size sets another size."]
    return Recipe("wan_vae", spec, stages, tensors, notes)


class StageChain:
    """The encoder's or the decoder's stages, appended a layer at a time. `shape` is that of the last one's result."""

    def __init__(self, role: Role, shape: _MapShape) -> None:
        self.stages: list[StageRecipe] = []
        self.shape, self._role = shape, role
        self._source = "frame0" if role == "encoder" else "latent"

    def from_frame(self, tensors: Weights, channels: int) -> None:
        self._add(lambda net, x: net.causal(x, tensors, 3, channels, quantizable=False), channels)

    def from_latent(self, mixing: Weights, tensors: Weights, channels: int) -> None:
        inputs = self.shape[0]

        def body(net: _CausalLayers, x: Value) -> Value:
            x = net.pointwise(x, mixing, inputs, inputs, quantizable=False)
            return net.causal(x, tensors, inputs, channels, quantizable=False)

        self._add(body, channels)

    def residual(self, tensors: Weights, channels: int) -> None:
        inputs = self.shape[0]

        def body(net: _CausalLayers, x: Value) -> Value:
            y = net.causal(net.activated(x, tensors / "norm1", inputs), tensors / "conv1", inputs, channels)
            y = net.causal(net.activated(y, tensors / "norm2", channels), tensors / "conv2", channels, channels)
            shortcut = x if inputs == channels else net.pointwise(x, tensors / "conv_shortcut", inputs, channels)
            return net.graph.op("Add", shortcut, y)

        self._add(body, channels)

    def attention(self, tensors: Weights) -> None:
        width = self.shape[0]
        self._add(lambda net, x: net.attention(x, tensors, width), width)

    def shrink(self, tensors: Weights, *, in_time: bool) -> None:
        width = self.shape[0]

        def body(net: _CausalLayers, x: Value) -> Value:
            return layers.convolution(net.graph, x, tensors / "resample.1", (width, width, 3, 3), stride=2, pads=(0, 1))

        self._add(body, width, scale=0.5)
        if in_time:
            self._add(lambda net, x: net.causal(x, tensors / "time_conv", width, width, kernel=1), width, rate="half")

    def enlarge(self, tensors: Weights, *, in_time: bool) -> None:
        width, rows, columns = self.shape

        def two_frames(net: _CausalLayers, x: Value) -> Sequence[Value]:
            x = net.causal(x, tensors / "time_conv", width, 2 * width, kernel=1)
            return net.graph.node("Split", (x, ints(width, width)), "", {"axis": 1}, outputs=2)

        def body(net: _CausalLayers, x: Value) -> Value:
            x = layers.doubled_in_size(net.graph, x, rows, columns)
            return layers.convolution(net.graph, x, tensors / "resample.1", (width // 2, width, 3, 3))

        if in_time:
            self._add(two_frames, width, rate="double")
        self._add(body, width // 2, scale=2)

    def to_latent(self, tensors: Weights, mixing: Weights, channels: int) -> None:
        inputs = self.shape[0]

        def body(net: _CausalLayers, x: Value) -> Value:
            x = net.pointwise(net.ending(x, tensors, inputs, 2 * channels), mixing, 2 * channels, 2 * channels, False)
            return net.graph.op("Slice", x, ints(0), ints(channels), ints(1))  # The rest is the variance.

        self._add(body, channels, target="latent")

    def to_pixels(self, tensors: Weights) -> None:
        inputs, height, width = self.shape

        def body(net: _CausalLayers, x: Value) -> Value:
            graph = net.graph
            x = graph.op("Clip", net.ending(x, tensors, inputs, 3), np.array(-1, np.float32), np.array(1, np.float32))
            x = graph.op("Transpose", graph.reshape(x, 3, height, width), perm=[1, 2, 0])
            with graph.in_float32():
                return graph.op("Add", graph.op("Mul", x, _HALF_RANGE), _HALF_RANGE)

        self._add(body, 3, target="pixels")

    def _add(self, body: _StageBody, channels: int, *, scale: float = 1, rate: Rate = "same", target: str = "") -> None:
        name, shape = (
            f"{self._role}{len(self.stages)}",
            (channels, int(self.shape[1] * scale), int(self.shape[2] * scale)),
        )
        build = partial(_graph, body, self._source, self.shape, target or name, shape)
        self.stages.append(StageRecipe(name, self._role, build, rate))
        self.shape, self._source = shape, name


def _graph(body: _StageBody, source: str, shape: _MapShape, target: str, out_shape: _MapShape, portable: bool) -> Graph:
    graph = Graph.new(target, portable=portable)
    if source == "frame0":
        x = normalized_frame(graph, source, shape[1], shape[2], _HALF_RANGE, _HALF_RANGE)
    else:
        x = graph.input(source, [1, *shape])
    results = body(_CausalLayers(graph, shape[1], shape[2]), x)
    for name, result in zip(
        (target, f"{target}_later"), [results] if isinstance(results, Value) else results, strict=False
    ):
        graph.output(name, result, [*out_shape[1:], 3] if target == "pixels" else [1, *out_shape])
    return graph


class _CausalLayers:
    """The layers within one stage. A causal one adds its history to the graph's inputs and outputs."""

    def __init__(self, graph: Graph, height: int, width: int) -> None:
        self.graph, self._size = graph, (height, width)

    def causal(
        self, x: Value, tensors: Weights, inputs: int, outputs: int, *, kernel: int = 3, quantizable: bool = True
    ) -> Value:
        graph, name, shape = self.graph, f"{HISTORY}{len(self.graph.ir.inputs)}", [1, 2 * inputs, *self._size]
        frames = graph.op("Concat", graph.input(name, shape), x, axis=1)
        graph.output(NEXT + name, graph.op("Slice", frames, ints(inputs), ints(3 * inputs), ints(1)), shape)
        weight = tensors.take("weight", outputs, inputs, 3, kernel, kernel).swapaxes(1, 2)
        weight = weight.reshape(outputs, 3 * inputs, kernel, kernel)
        return layers.convolve(graph, frames, weight, tensors.take("bias", outputs), quantizable=quantizable)

    def pointwise(self, x: Value, tensors: Weights, inputs: int, outputs: int, quantizable: bool = True) -> Value:
        weight = tensors.take("weight", outputs, inputs, 1, 1, 1)[..., 0]
        return layers.convolve(self.graph, x, weight, tensors.take("bias", outputs), quantizable=quantizable)

    def activated(self, x: Value, tensors: Weights, channels: int) -> Value:
        return layers.silu(self.graph, self._normalized(x, tensors.take("gamma", channels, 1, 1, 1)[..., 0]))

    def ending(self, x: Value, tensors: Weights, inputs: int, outputs: int) -> Value:
        x = self.activated(x, tensors / "norm_out", inputs)
        return self.causal(x, tensors / "conv_out", inputs, outputs, quantizable=False)

    def attention(self, x: Value, tensors: Weights, width: int) -> Value:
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


def _encoder(tensors: Weights, config: WanVaeConfig, height: int, width: int) -> StageChain:
    chain, weights, numbers = StageChain("encoder", (3, height, width)), tensors / "encoder", itertools.count()
    chain.from_frame(weights / "conv_in", config.base_dim)
    for level, multiple in enumerate(config.dim_mult):
        for _ in range(config.num_res_blocks):
            chain.residual(weights / "down_blocks" / next(numbers), config.base_dim * multiple)
            if 0.5**level in config.attn_scales:
                chain.attention(weights / "down_blocks" / next(numbers))
        if level < len(config.temperal_downsample):
            chain.shrink(weights / "down_blocks" / next(numbers), in_time=config.temperal_downsample[level])
    _middle(chain, weights / "mid_block")
    chain.to_latent(weights, tensors / "quant_conv", config.z_dim)
    return chain


def _decoder(tensors: Weights, config: WanVaeConfig, latent: tuple[int, int, int]) -> StageChain:
    chain, weights, base = (
        StageChain("decoder", latent),
        tensors / "decoder",
        config.decoder_base_dim or config.base_dim,
    )
    chain.from_latent(tensors / "post_quant_conv", weights / "conv_in", base * config.dim_mult[-1])
    _middle(chain, weights / "mid_block")
    for level, multiple in enumerate(reversed(config.dim_mult)):
        for index in range(config.num_res_blocks + 1):
            chain.residual(weights / "up_blocks" / level / "resnets" / index, base * multiple)
        if level < len(config.temperal_downsample):
            chain.enlarge(
                weights / "up_blocks" / level / "upsamplers.0", in_time=config.temperal_downsample[-1 - level]
            )
    chain.to_pixels(weights)
    return chain


def _middle(chain: StageChain, tensors: Weights) -> None:
    chain.residual(tensors / "resnets.0", chain.shape[0])
    chain.attention(tensors / "attentions.0")
    chain.residual(tensors / "resnets.1", chain.shape[0])
