"""SAM 2's memory of one object: how a frame is remembered, and how a later one attends to the bank."""

import math
from functools import partial

import numpy as np

from taktd.engines.arrays import Array, Floats
from taktd.engines.families.blocks import layers
from taktd.engines.families.blocks.decoder import Rotary
from taktd.engines.families.checkpoint.weights import Weights
from taktd.engines.families.recipe import StageRecipe
from taktd.engines.families.sam2.config import MEMORY_WIDTH, VideoConfig
from taktd.engines.graph import blockwise
from taktd.engines.graph.builder import Graph, Value
from taktd.engines.graph.marks import LONG_ATTENTION
from taktd.engines.kinds.segmentation.spec import Tracking

_EPS, _CONVOLUTION_EPS = 1e-5, 1e-6
_WAVELENGTH = 10_000
_PLACES_GAIN = 0.1


def memory_stages(tensors: Weights, config: VideoConfig, bank: Tracking) -> list[StageRecipe]:
    memory = _Memory(tensors, config, bank)
    stages = [StageRecipe("bank", "recall", memory.bank_graph)]
    for index in range(config.memory_attention_num_layers):
        builders = {"compare": memory.compare_graph, "recall": memory.recall_graph, "digest": memory.digest_graph}
        stages += [StageRecipe(f"{name}{index}", "recall", partial(build, index)) for name, build in builders.items()]
    return [
        *stages,
        StageRecipe("remember", "remember", memory.remember_graph),
        StageRecipe("mask_prompt", "mask_prompt", memory.mask_prompt_graph),
    ]


class _Memory:
    """The graphs. The image's `latents` hold the embedding for "no memory", which each of them takes off again."""

    def __init__(self, tensors: Weights, config: VideoConfig, bank: Tracking) -> None:
        self._tensors, self._config, self._bank = tensors, config, bank
        self._side, self._width = config.size_px // 16, config.vision_config.fpn_hidden_size
        self._tokens = self._side**2
        self._shape = [1, self._tokens, self._width]
        self._tokens_per_pointer = self._width // MEMORY_WIDTH
        self._pointer_tokens = bank.pointers * self._tokens_per_pointer

    def bank_graph(self, portable: bool) -> Graph:
        """Each place's memories lie side by side, like heads, so that one table of angles turns them all."""
        graph, frames, tokens = Graph.new("bank", portable=portable), self._bank.memory_frames, self._tokens
        start = _PLACES_GAIN * _sine_places(self._side, self._width) - self._no_memory()
        graph.output("r0", graph.op("Add", graph.input("latents", self._shape), start), self._shape)

        memories = graph.op("Transpose", graph.input("memories", [frames, tokens, MEMORY_WIDTH]), perm=[1, 0, 2])
        times = self._tensors.take("memory_temporal_positional_encoding", self._config.num_maskmem, 1, 1, MEMORY_WIDTH)
        placed = graph.op("Add", memories, _sine_places(self._side, MEMORY_WIDTH)[:, None])
        placed = graph.op("Add", placed, times[np.arange(frames) - 1, 0, 0])
        graph.output("placed", graph.reshape(placed, 1, -1, MEMORY_WIDTH), [1, tokens * frames, MEMORY_WIDTH])

        pointers = graph.input("pointers", [self._bank.pointers, self._width])
        pointers = graph.reshape(pointers, self._bank.pointers, -1, MEMORY_WIDTH)
        dated = graph.op("Add", pointers, self._dates(graph))
        graph.output("dated", graph.reshape(dated, 1, -1, MEMORY_WIDTH), [1, self._pointer_tokens, MEMORY_WIDTH])

        frequencies = self._config.memory_attention_rope_theta ** -(np.arange(0, self._width, 4) / self._width)
        rows, columns = np.divmod(np.arange(tokens), self._side)
        radians = np.hstack([np.outer(columns, frequencies), np.outer(rows, frequencies)])[None]
        cos, sin = (graph.constant(wave(radians).astype(np.float32)) for wave in (np.cos, np.sin))
        Rotary(cos, sin, self._width // 2).hand_on(graph, "turn", tokens)
        return graph

    def compare_graph(self, index: int, portable: bool) -> Graph:
        """The frame attends to itself."""
        graph, layer, width = Graph.new("compare", portable=portable), self._layer(index), self._width
        residual, weights = graph.input(f"r{index}", self._shape), layer / "self_attn"
        parts = [self._paired(weights / "q_proj", width), self._paired(weights / "k_proj", width)]
        parts.append((weights.take("v_proj.weight", width, width), weights.take("v_proj.bias", width)))
        with graph.token_by_token(self._tokens):
            x = layers.layer_norm(graph, residual, layer / "layer_norm1", width, _EPS)
            x = layers.affine(graph, x, *map(np.concatenate, zip(*parts, strict=True)))
            query, key, value = graph.split(x, [width] * 3)
        rotary = Rotary.given(graph, "turn", self._tokens, width)
        query, key = (rotary.apply(graph, each, 1) for each in (query, key))
        if portable:
            x = self._fused_attention(graph, query, key, value, None)
        else:
            x = layers.self_attention(graph, [query, key, value], self._tokens, 1, width)
        x = layers.linear(graph, x, weights / "o_proj", (width, width), bias=True)
        graph.output(f"s{index}", graph.op("Add", residual, x), self._shape)
        return graph

    def recall_graph(self, index: int, portable: bool) -> Graph:
        """The frame attends to the bank, which is most of a tracker's work."""
        graph, layer, width = Graph.new("recall", portable=portable), self._layer(index), self._width
        residual, weights = graph.input(f"s{index}", self._shape), layer / "cross_attn_image"
        rotary, frames = Rotary.given(graph, "turn", self._tokens, width), self._bank.memory_frames
        with graph.token_by_token(self._tokens):
            x = layers.layer_norm(graph, residual, layer / "layer_norm2", width, _EPS)
            x = layers.affine(graph, x, *self._paired(weights / "q_proj", width))
        query = rotary.apply(graph, x, 1)

        to_keys = self._paired(weights / "k_proj", MEMORY_WIDTH)
        placed, dated = (
            layers.affine(graph, graph.input(name, [1, count, MEMORY_WIDTH]), *to_keys, quantizable=False)
            for name, count in (("placed", frames * self._tokens), ("dated", self._pointer_tokens))
        )
        placed = rotary.apply(graph, graph.reshape(placed, 1, self._tokens, -1), frames)
        placed = graph.op("Transpose", graph.reshape(placed, self._tokens, frames, width), perm=[1, 0, 2])
        keys, filled = (placed, dated), graph.input("filled", [frames + self._bank.pointers])
        memories = graph.input("memories", [frames, self._tokens, MEMORY_WIDTH])
        values = memories, graph.input("pointers", [self._bank.pointers, width])

        widen, widen_bias = weights.take("v_proj.weight", width, MEMORY_WIDTH), weights.take("v_proj.bias", width)
        out, out_bias = weights.take("o_proj.weight", width, width), weights.take("o_proj.bias", width)
        if portable:
            key, value = (
                graph.op("Concat", *(graph.reshape(part, 1, -1, its_width) for part in parts), axis=1)
                for parts, its_width in ((keys, width), (values, MEMORY_WIDTH))
            )
            is_filled = graph.op(
                "Greater",
                self._repeated(graph, filled, self._tokens, self._tokens_per_pointer),
                np.array(0, np.float32),
            )
            value = layers.affine(graph, value, widen, widen_bias, quantizable=False)
            x = self._fused_attention(
                graph, query, key, value, graph.reshape(layers.attention_mask(graph, is_filled), 1, -1)
            )
        else:  # The memories are mixed while they are narrow, which is a quarter of the work.
            x = self._blockwise_attention(graph, query, keys, values, filled)
            out, out_bias = out @ widen, out @ widen_bias + out_bias
        x = layers.affine(graph, x, out, out_bias, quantizable=portable)
        graph.output(f"t{index}", graph.op("Add", residual, x), self._shape)
        return graph

    def digest_graph(self, index: int, portable: bool) -> Graph:
        graph, layer, width = Graph.new("digest", portable=portable), self._layer(index), self._width
        residual, hidden = graph.input(f"t{index}", self._shape), self._config.memory_attention_feed_forward_hidden_size
        with graph.token_by_token(self._tokens):
            x = layers.layer_norm(graph, residual, layer / "layer_norm3", width, _EPS)
            x = graph.op("Relu", layers.linear(graph, x, layer / "linear1", (hidden, width), bias=True))
            x = graph.op("Add", residual, layers.linear(graph, x, layer / "linear2", (width, hidden), bias=True))
        if index + 1 < self._config.memory_attention_num_layers:
            graph.output(f"r{index + 1}", x, self._shape)
        else:
            x = layers.layer_norm(graph, x, self._tensors / "memory_attention.layer_norm", width, _EPS)
            graph.output("latents", x, self._shape)
        return graph

    def remember_graph(self, portable: bool) -> Graph:
        graph, config, width = Graph.new("remember", portable=portable), self._config, self._width
        weights, size = self._tensors / "memory_encoder", config.size_px
        x = graph.op("Sigmoid", graph.reshape(graph.input("mask_logits", [size, size]), 1, 1, size, size))
        x = graph.op("Mul", x, np.array(config.sigmoid_scale_for_mem_enc, np.float32))
        x = graph.op("Add", x, np.array(config.sigmoid_bias_for_mem_enc, np.float32))
        for index in range(4):
            layer, shape = weights / "mask_downsampler.layers" / index, (4 ** (index + 1), 4**index, 3, 3)
            x = layers.convolution(graph, x, layer / "conv", shape, stride=2, quantizable=False)
            x = _activated(graph, x, layer / "layer_norm", shape[0], _CONVOLUTION_EPS)
        x = self._pointwise(graph, self._as_tokens(graph, x), weights / "mask_downsampler.final_conv", width, 4**4)
        image = graph.op("Sub", graph.input("latents", self._shape), self._no_memory())
        x = graph.op("Add", x, self._pointwise(graph, image, weights / "feature_projection", width, width))
        for index in range(config.memory_fuser_num_layers):
            x = graph.op("Add", x, self._fused(graph, x, weights / "memory_fuser.layers" / index))
        x = self._pointwise(graph, x, weights / "projection", MEMORY_WIDTH, width)
        if config.enable_occlusion_spatial_embedding:
            absence = graph.op("Sub", np.array(1, np.float32), graph.input("presence", [1]))
            occluded = self._tensors.take("occlusion_spatial_embedding_parameter", 1, MEMORY_WIDTH)
            x = graph.op("Add", x, graph.op("Mul", absence, occluded))
        graph.output("memory", graph.reshape(x, -1, MEMORY_WIDTH), [self._tokens, MEMORY_WIDTH])
        return graph

    def mask_prompt_graph(self, portable: bool) -> Graph:
        """The latents with a mask's embedding. The decoder will add the one for "no mask", which is taken off here."""
        graph, size, sizes = Graph.new("mask_prompt", portable=portable), self._config.size_px, self._config
        weights, channels = self._tensors / "prompt_encoder.mask_embed", sizes.prompt_encoder_config.mask_input_channels

        def shrunk(x: Value, layer: Weights, shape: tuple[int, int, int, int]) -> Value:
            return layers.convolution(graph, x, layer, shape, stride=shape[-1], pads=(0, 0), quantizable=False)

        x = graph.reshape(graph.input("mask", [size, size]), 1, 1, size, size)
        x = shrunk(x, self._tensors / "mask_downsample", (1, 1, 4, 4))
        for number, (inputs, outputs) in enumerate([(1, channels // 4), (channels // 4, channels)], 1):
            x = shrunk(x, weights / f"conv{number}", (outputs, inputs, 2, 2))
            x = _activated(
                graph, x, weights / f"layer_norm{number}", outputs, sizes.prompt_encoder_config.layer_norm_eps
            )
        x = self._pointwise(graph, self._as_tokens(graph, x), weights / "conv3", self._width, channels)
        usual = self._no_memory() + self._tensors.take("prompt_encoder.no_mask_embed.weight", 1, self._width)[0]
        x = graph.op("Add", graph.input("latents", self._shape), graph.op("Sub", x, usual))
        graph.output("prompted", x, self._shape)
        return graph

    def _layer(self, index: int) -> Weights:
        return self._tensors / "memory_attention.layers" / index

    def _no_memory(self) -> Floats:
        return self._tensors.take("no_memory_embedding", 1, 1, self._width).ravel()

    def _paired(self, tensors: Weights, inputs: int) -> tuple[Floats, Floats]:
        """A projection's weight and bias. SAM turns neighbouring channels together, and `Rotary` the two halves."""
        order = np.arange(self._width).reshape(-1, 2).T.ravel()
        return tensors.take("weight", self._width, inputs)[order], tensors.take("bias", self._width)[order]

    def _dates(self, graph: Graph) -> Value | Array:
        """What tells each pointer's age, as (pointers, 1, width)."""
        if not self._config.enable_temporal_pos_encoding_for_object_pointers:
            return np.zeros(MEMORY_WIDTH, np.float32)
        ages = graph.reshape(graph.input("ages", [self._bank.pointers]), -1, 1, 1)
        radians = graph.op("Mul", ages, (_frequencies(self._width // 2) / (self._bank.pointers - 1)).astype(np.float32))
        waves = graph.op("Concat", graph.op("Sin", radians), graph.op("Cos", radians), axis=-1)
        weights = self._tensors / "temporal_positional_encoding_projection_layer"
        return layers.linear(graph, waves, weights, (MEMORY_WIDTH, self._width), bias=True, quantizable=False)

    def _fused_attention(self, graph: Graph, query: Value, key: Value, value: Value, mask: Value | None) -> Value:
        """TensorRT fuses no attention with a lone head, so every other query goes in as a second one."""
        pairs = graph.reshape(query, 1, -1, 2 * self._width)
        return graph.reshape(layers.portable_attention(graph, pairs, key, value, mask, 2, 1, self._width), *self._shape)

    def _blockwise_attention(
        self, graph: Graph, query: Value, keys: tuple[Value, Value], values: tuple[Value, Value], filled: Value
    ) -> Value:
        """The keys and the values are the memories' and the pointers'. A block lies within one slot of the bank."""
        tokens, width, block = self._tokens, self._width, math.gcd(self._tokens, blockwise.BLOCK_KEYS)
        query = graph.op("Mul", query, np.array(width**-0.5, np.float32))
        tiles = graph.reshape(query, -1, math.gcd(tokens, blockwise.TILE_QUERIES), width)
        parts = [
            blockwise.attend_to_each_block(
                graph, tiles, graph.reshape(key, -1, count, width), graph.reshape(value, -1, count, MEMORY_WIDTH)
            )
            for key, value, count in zip(keys, values, (block, self._tokens_per_pointer), strict=True)
        ]
        if (node := parts[0].producer()) is not None:
            node.metadata_props[LONG_ATTENTION] = f"{tokens} {self._bank.memory_frames * tokens} {width}"
        return blockwise.join_blocks(graph, parts, self._repeated(graph, filled, tokens // block, 1), MEMORY_WIDTH)

    def _repeated(self, graph: Graph, by_slot: Value, per_frame: int, per_pointer: int) -> Value:
        counts = [per_frame] * self._bank.memory_frames + [per_pointer] * self._bank.pointers
        return graph.op("Gather", by_slot, np.arange(len(counts), dtype=np.int32).repeat(counts))

    def _fused(self, graph: Graph, x: Value, tensors: Weights) -> Value:
        """A ConvNeXt block's change to the tokens."""
        width, hidden = self._width, self._config.memory_fuser_intermediate_dim
        x = graph.op("Transpose", graph.reshape(x, 1, self._side, self._side, width), perm=[0, 3, 1, 2])
        kernel = tensors.take("depthwise_conv.weight", width, 1, 7, 7), tensors.take("depthwise_conv.bias", width)
        x = self._as_tokens(graph, graph.op("Conv", x, *kernel, group=width, pads=[3] * 4))
        x = layers.layer_norm(graph, x, tensors / "layer_norm", width, _CONVOLUTION_EPS)
        x = layers.feed_forward(
            graph, x, tensors, ("pointwise_conv1", "pointwise_conv2"), (width, hidden, width), "none"
        )
        return graph.op("Mul", x, tensors.take("scale", width))

    def _as_tokens(self, graph: Graph, x: Value) -> Value:
        return graph.reshape(graph.op("Transpose", x, perm=[0, 2, 3, 1]), 1, self._tokens, -1)

    def _pointwise(self, graph: Graph, x: Value, tensors: Weights, outputs: int, inputs: int) -> Value:
        weight = tensors.take("weight", outputs, inputs, 1, 1)[..., 0, 0]
        return layers.affine(graph, x, weight, tensors.take("bias", outputs), quantizable=False)


def _activated(graph: Graph, x: Value, tensors: Weights, channels: int, eps: float) -> Value:
    """A norm over each pixel's channels, and a GELU."""
    x = layers.layer_norm(graph, graph.op("Transpose", x, perm=[0, 2, 3, 1]), tensors, channels, eps)
    return graph.op("Transpose", graph.op("Gelu", x), perm=[0, 3, 1, 2])


def _frequencies(count: int) -> Array:
    """Each comes twice."""
    return np.asarray(_WAVELENGTH ** -(np.arange(count) // 2 * 2 / count))


def _sine_places(side: int, width: int) -> Floats:
    """For each token, waves of its row and then of its column, with sines and cosines in turn."""
    radians = np.outer(2 * np.pi * np.arange(1, side + 1) / side, _frequencies(width // 2))
    waves = np.where(np.arange(width // 2) % 2, np.cos(radians), np.sin(radians))
    return np.hstack([waves.repeat(side, 0), np.tile(waves, (side, 1))]).astype(np.float32)
