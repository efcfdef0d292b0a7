"""SAM 2's image encoder, cut into half blocks. Tensors between stages are (1, side × side, width)."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from taktd.engines.arrays import Array
from taktd.engines.families.blocks import layers
from taktd.engines.families.blocks.inputs import normalized_frame
from taktd.engines.families.checkpoint.weights import Weights
from taktd.engines.families.recipe import StageRecipe
from taktd.engines.families.sam2.config import HieraConfig, PreprocessorConfig, Sam2Config
from taktd.engines.graph.builder import Graph, Value, ints


@dataclass(frozen=True)
class _HieraBlock:
    """The sizes of one block of attention and a feed-forward network."""

    number: int
    side: int
    width: int
    """The side and the width are those of its input."""
    pools: bool
    heads: int
    window: int
    """Zero where every token sees every token."""
    out_width: int

    @property
    def out_side(self) -> int:
        return self.side // 2 if self.pools else self.side


def image_stages(tensors: Weights, config: Sam2Config, preprocessor: PreprocessorConfig) -> list[StageRecipe]:
    backbone, weights = config.vision_config.backbone_config, tensors / "vision_encoder.backbone"
    stages = [StageRecipe("patches", "image", partial(_patches_graph, weights, config, preprocessor))]
    blocks = list(_blocks(backbone, config.size_px // 4))
    for block in blocks:
        for name, build in (("attention", _attention_graph), ("mlp", _mlp_graph)):
            graph = partial(build, weights / "blocks" / block.number, block, backbone)
            stages.append(StageRecipe(f"{name}{block.number}", "image", graph))
    levels = [blocks[end - 1] for end in itertools.accumulate(backbone.blocks_per_stage)]
    return [*stages, StageRecipe("neck", "image", partial(_neck_graph, tensors, config, levels))]


def _blocks(backbone: HieraConfig, side: int) -> Iterator[_HieraBlock]:
    numbers = itertools.count()
    for level, count in enumerate(backbone.blocks_per_stage):
        for index in range(count):
            number, pools = next(numbers), level > 0 and index == 0
            window = 0 if number in backbone.global_attention_blocks else backbone.window_size_per_stage[level - pools]
            widths, heads = backbone.embed_dim_per_stage, backbone.num_attention_heads_per_stage[level]
            yield (block := _HieraBlock(number, side, widths[level - pools], pools, heads, window, widths[level]))
            side = block.out_side


def _patches_graph(tensors: Weights, config: Sam2Config, preprocessor: PreprocessorConfig, portable: bool) -> Graph:
    graph, backbone = Graph.new("patches", portable=portable), config.vision_config.backbone_config
    side, width, window = config.size_px // 4, backbone.embed_dim_per_stage[0], backbone.window_size_per_stage[0]
    mean, std = (
        np.array(values) / preprocessor.rescale_factor for values in (preprocessor.image_mean, preprocessor.image_std)
    )
    x = normalized_frame(graph, "frame", config.size_px, config.size_px, mean, std)
    x = layers.convolution(graph, x, tensors / "patch_embed.projection", (width, 3, 7, 7), stride=4, quantizable=False)
    coarse = tensors.take("pos_embed", 1, width, *backbone.window_positional_embedding_background_size)[0]
    places = _bicubic(coarse.shape[1], side) @ coarse @ _bicubic(coarse.shape[2], side).T
    places += np.tile(tensors.take("pos_embed_window", 1, width, window, window)[0], (side // window,) * 2)
    x = graph.reshape(graph.op("Transpose", x, perm=[0, 2, 3, 1]), 1, -1, width)
    graph.output("x0", graph.op("Add", x, places.reshape(width, -1).T.astype(np.float32)), [1, side * side, width])
    return graph


def _bicubic(length: int, resized: int) -> Array:
    """The matrix of PyTorch's bicubic resize along one axis."""
    centres = (np.arange(resized) + 0.5) * length / resized - 0.5
    matrix = np.zeros((resized, length))
    for offset in range(-1, 3):
        source = np.floor(centres).astype(int) + offset
        d = np.abs(centres - source)
        weights = np.where(d <= 1, (1.25 * d - 2.25) * d * d + 1, -0.75 * (((d - 5) * d + 8) * d - 4))
        np.add.at(matrix, (np.arange(resized), source.clip(0, length - 1)), weights)
    return matrix


def _is_quantizable(block: _HieraBlock, portable: bool) -> bool:
    """On a CPU, the first block would add up to a third to the drift, and gain a tenth of the time."""
    return portable or block.number > 0


def _attention_graph(tensors: Weights, block: _HieraBlock, backbone: HieraConfig, portable: bool) -> Graph:
    graph, side, width = Graph.new("attention", portable=portable), block.side, block.out_width
    residual = graph.input(f"x{block.number}", [1, side * side, block.width])
    x = layers.layer_norm(graph, residual, tensors / "layer_norm1", block.width, backbone.layer_norm_eps)
    weight, bias = tensors.take("attn.qkv.weight", 3 * width, block.width), tensors.take("attn.qkv.bias", 3 * width)
    # The tokens that fill up a window hold only the bias. A key's bias changes no softmax and a value's can be added
    # afterwards, so without them those tokens are zeros, and need not go through the product.
    value_bias, bias = bias[2 * width :], np.pad(bias[:width], (0, 2 * width))
    if widens := block.width != width:
        weight = np.concatenate([weight, tensors.take("proj.weight", width, block.width)])
        bias = np.concatenate([bias, tensors.take("proj.bias", width)])
    quantizable = _is_quantizable(block, portable)
    x = layers.affine(graph, x, weight, bias, quantizable=quantizable)
    query, key, value, *shortcut = graph.split(x, [width] * (3 + widens))
    residual = shortcut[0] if widens else residual
    if block.pools:
        query, residual = (_pooled(graph, item, side, width) for item in (query, residual))

    window = block.window or side
    query_window, count = window // 2 if block.pools else window, -(-side // window)
    query = _windows(graph, query, block.out_side, query_window, width)
    key, value = (_windows(graph, item, side, window, width) for item in (key, value))
    if count == 1 and query_window == window:
        x = layers.self_attention(graph, (query, key, value), window**2, block.heads, width // block.heads)
    else:
        x = layers.full_attention(graph, query, key, value, block.heads, width // block.heads, batch=count * count)
    if count > 1:
        x = graph.op("Transpose", graph.reshape(x, count, count, query_window, -1), perm=[0, 2, 1, 3])
    if (padded := count * query_window) > block.out_side:
        ends = ints(block.out_side, block.out_side)
        x = graph.op("Slice", graph.reshape(x, padded, padded, width), ints(0, 0), ends, ints(0, 1))
    x = x if padded == query_window == block.out_side else graph.reshape(x, 1, -1, width)
    weight = tensors.take("attn.proj.weight", width, width)
    x = layers.affine(
        graph, x, weight, tensors.take("attn.proj.bias", width) + weight @ value_bias, quantizable=quantizable
    )
    graph.output(f"y{block.number}", graph.op("Add", residual, x), [1, block.out_side**2, width])
    return graph


def _pooled(graph: Graph, x: Value, side: int, width: int) -> Value:
    for shape in ((side // 2, 2, side * width), (side * side // 4, 2, width)):
        x = layers.larger_of_pairs(graph, graph.reshape(x, *shape))
    return graph.reshape(x, 1, -1, width)


def _windows(graph: Graph, x: Value, side: int, window: int, width: int) -> Value:
    count = -(-side // window)
    if missing := count * window - side:
        shape = (1, side, side, width)
        x = layers.zero_padded(graph, graph.reshape(x, *shape), shape, {1: (0, missing), 2: (0, missing)})
    if count > 1:
        x = graph.op("Transpose", graph.reshape(x, count, window, count, -1), perm=[0, 2, 1, 3])
    return graph.reshape(x, count * count, -1, width)


def _mlp_graph(tensors: Weights, block: _HieraBlock, backbone: HieraConfig, portable: bool) -> Graph:
    graph, width = Graph.new("mlp", portable=portable), block.out_width
    shape, hidden = [1, block.out_side**2, width], int(width * backbone.mlp_ratio)
    residual = graph.input(f"y{block.number}", shape)
    x = layers.layer_norm(graph, residual, tensors / "layer_norm2", width, backbone.layer_norm_eps)
    options = {"bias": True, "quantizable": _is_quantizable(block, portable)}
    x = graph.op("Gelu", layers.linear(graph, x, tensors / "mlp.proj_in", (hidden, width), **options))
    x = layers.linear(graph, x, tensors / "mlp.proj_out", (width, hidden), **options)
    graph.output(f"x{block.number + 1}", graph.op("Add", residual, x), shape)
    return graph


def _neck_graph(tensors: Weights, config: Sam2Config, levels: list[_HieraBlock], portable: bool) -> Graph:
    """The two finer maps come in the order in which the decoder makes its pixels: the four of each token together."""
    graph, width, side = Graph.new("neck", portable=portable), config.vision_config.fpn_hidden_size, levels[2].out_side

    def lateral(level: int, then: str | None = None, out_width: int = width) -> Value:
        block, layer = levels[level], tensors / "vision_encoder.neck.convs" / (3 - level)
        weight, bias = layer.take("weight", width, block.out_width, 1, 1)[..., 0, 0], layer.take("bias", width)
        if then:
            second = tensors.take(f"mask_decoder.{then}.weight", out_width, width, 1, 1)[..., 0, 0]
            weight, bias = second @ weight, second @ bias + tensors.take(f"mask_decoder.{then}.bias", out_width)
        x = graph.input(f"x{block.number + 1}", [1, block.out_side**2, block.out_width])
        return layers.affine(graph, x, weight, bias, quantizable=False)

    for name, level, then in (("finest", 0, "conv_s0"), ("fine", 1, "conv_s1")):
        order, out_width = nested_order(side, 2 - level), width // (8 >> level)
        graph.output(
            name, graph.op("Gather", lateral(level, then, out_width), order, axis=1), [1, len(order), out_width]
        )
    coarse = graph.reshape(lateral(3), side // 2, 1, side // 2, 1, width)
    x = graph.op("Add", graph.reshape(lateral(2), side // 2, 2, side // 2, 2, width), coarse)
    x = graph.op("Add", graph.reshape(x, 1, -1, width), tensors.take("no_memory_embedding", 1, 1, width))
    graph.output("latents", x, [1, side * side, width])
    return graph


def nested_order(side: int, doublings: int) -> Array:
    """The row-major places of a map's pixels, by token and then by quarter."""
    places = np.arange((side << doublings) ** 2, dtype=np.int32).reshape([side, *[2] * doublings] * 2)
    return places.transpose([axis + half * (doublings + 1) for axis in range(doublings + 1) for half in (0, 1)]).ravel()
