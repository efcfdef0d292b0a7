"""The SigLIP vision transformer, as SmolVLM and PaliGemma have it."""

from typing import Literal

import numpy as np
from pydantic import BaseModel, PositiveFloat, PositiveInt

from taktd.engines.arrays import Array
from taktd.engines.families.blocks import layers
from taktd.engines.families.checkpoint.tensors import Tensors
from taktd.engines.graph.builder import Graph, Value


class SiglipConfig(BaseModel):
    """The defaults are transformers' own: a saved config leaves out the fields that equal them."""

    hidden_size: PositiveInt = 1152
    intermediate_size: PositiveInt = 3072
    num_hidden_layers: PositiveInt = 12
    num_attention_heads: PositiveInt = 16
    num_channels: Literal[3] = 3
    image_size: PositiveInt = 224
    patch_size: PositiveInt = 32
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    layer_norm_eps: PositiveFloat = 1e-6
    fixed_positions: bool = False
    """PaliGemma's takes only its own size. SmolVLM's maps any grid to the positions that it knows."""


def siglip(
    graph: Graph, pixels: Value, tensors: Tensors, config: SiglipConfig, grid: tuple[int, int], images: int
) -> Value:
    """(images, 3, height, width) to (images, patches, hidden_size). `grid` is the rows and columns of patches."""
    x = _embed_patches(graph, pixels, tensors / "embeddings", config, grid)
    for index in range(config.num_hidden_layers):
        x = _encoder_layer(graph, x, tensors / "encoder.layers" / index, config, images, grid[0] * grid[1])
    return layers.layer_norm(graph, x, tensors / "post_layernorm", config.hidden_size, config.layer_norm_eps)


def _embed_patches(graph: Graph, pixels: Value, tensors: Tensors, config: SiglipConfig, grid: tuple[int, int]) -> Value:
    width, patch = config.hidden_size, config.patch_size
    side = config.image_size // patch
    kernel = tensors.take("patch_embedding.weight", width, 3, patch, patch)
    x = graph.op("Conv", pixels, kernel, tensors.take("patch_embedding.bias", width), strides=[patch, patch])
    x = graph.op("Transpose", graph.reshape(x, 0, width, -1), perm=[0, 2, 1])
    rows, columns = (
        np.arange(side) if config.fixed_positions else _nearest_trained_positions(count, side) for count in grid
    )
    table = tensors.take("position_embedding.weight", side * side, width)
    return graph.op("Add", x, table[(rows[:, None] * side + columns).ravel()])


def _nearest_trained_positions(count: int, trained_count: int) -> Array:
    """In float32, as transformers does it: exact arithmetic breaks some ties the other way."""
    boundaries = np.arange(1 / trained_count, 1.0, 1 / trained_count).astype(np.float32)
    fractions = np.arange(count, dtype=np.float32) * (np.float32(1) / np.float32(count))
    return np.searchsorted(boundaries, fractions, side="right")


def _encoder_layer(graph: Graph, x: Value, tensors: Tensors, config: SiglipConfig, images: int, tokens: int) -> Value:
    width, inner, eps = config.hidden_size, config.intermediate_size, config.layer_norm_eps
    attention, heads = tensors / "self_attn", config.num_attention_heads
    weight, bias = attention.take("out_proj.weight", width, width), attention.take("out_proj.bias", width)
    with graph.token_by_token(tokens):
        y = layers.layer_norm(graph, x, tensors / "layer_norm1", width, eps)
        projections = dict.fromkeys(("q_proj", "k_proj", "v_proj"), width)
        query, key, value = layers.linears(graph, y, attention, projections, width, bias=not graph.portable)
    if graph.portable:
        # A key's bias changes no softmax and a value's can be added afterwards, which saves a GPU a pass over both.
        query = graph.op("Add", query, attention.take("q_proj.bias", width))
        bias = bias + weight @ attention.take("v_proj.bias", width)
    y = layers.self_attention(graph, (query, key, value), tokens, heads, width // heads, images)
    with graph.token_by_token(tokens):
        x = graph.op("Add", x, layers.affine(graph, y, weight, bias))
        y = layers.layer_norm(graph, x, tensors / "layer_norm2", width, eps)
        spare = layers.spare_columns(graph, inner)
        (y,) = layers.linears(graph, y, tensors / "mlp", {"fc1": inner}, width, bias=True, spare=spare)
        y = graph.op("Gelu", y, approximate="tanh")
        y = layers.linear(graph, y, tensors / "mlp.fc2", (width, inner), bias=True, spare_inputs=spare)
        return graph.op("Add", x, y)
