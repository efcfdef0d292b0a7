"""SmolVLA's three networks: vision for each camera, the prefix once, and the action expert for each step."""

import math

import numpy as np

from taktd.engines.checkpoint.tensors import Tensors
from taktd.engines.families.smolvla import sequence
from taktd.engines.families.smolvla.architecture import BACKBONE, Architecture
from taktd.engines.graph import decoder, flow, layers
from taktd.engines.graph.builder import Graph
from taktd.engines.graph.siglip import siglip

_EXPERT = "model.vlm_with_expert.lm_expert"
# LeRobot rotates with its own constant, not with the backbone's rope_theta.
_ROTARY_WAVELENGTH = 10_000


def skip_unused(tensors: Tensors, model: Architecture) -> None:
    """The backbone writes no text, so nothing after its last keys and values is ever read."""
    tensors.skip(r"model\.vlm_with_expert\.vlm\.lm_head\.weight")
    text = tensors / BACKBONE / "text_model"
    text.skip(r"norm\.weight")
    last_layer = text / "layers" / (model.backbone_layers - 1)
    last_layer.skip(r"(self_attn\.[qo]_proj|post_attention_layernorm|mlp\.(gate|up|down)_proj)\.weight")


def vision_graph(tensors: Tensors, model: Architecture, portable: bool) -> Graph:
    graph = Graph.new("vision", portable=portable)
    size, vision, factor = model.spec.images.size, model.backbone.vision_config, model.backbone.scale_factor
    pixels = graph.input("pixels", [1, 3, size.height, size.width])
    x = siglip(graph, pixels, tensors / BACKBONE / "vision_model", vision, model.patch_grid)

    # Each square of factor × factor patches becomes one token.
    side = math.isqrt(model.image_tokens)
    x = graph.op("Transpose", graph.reshape(x, side, factor, side, -1), perm=[0, 2, 1, 3])
    x = graph.reshape(x, 1, model.image_tokens, -1)
    width = model.backbone.text_config.hidden_size
    connector = tensors / BACKBONE / "connector.modality_projection.proj"
    weight = connector.take("weight", width, vision.hidden_size * factor**2) * np.float32(math.sqrt(width))
    graph.output("image_tokens", layers.affine(graph, x, weight), [1, model.image_tokens, width])
    return graph


def prefix_graph(tensors: Tensors, model: Architecture, portable: bool) -> Graph:
    graph = Graph.new("prefix", portable=portable)
    text = model.backbone.text_config
    x, positions, mask = sequence.prefix(graph, tensors, model)
    length = sequence.prefix_axis(graph, model)
    rotary = layers.Rotary.tables(graph, text.head_width, _ROTARY_WAVELENGTH, model.max_positions)

    cache = []
    for index in range(model.backbone_layers):
        layer = tensors / BACKBONE / "text_model.layers" / index
        is_last = index == model.backbone_layers - 1
        *query, key, value = decoder.project(graph, x, layer, text, "kv" if is_last else "qkv")
        key = rotary.apply(graph, key, positions, text.key_heads)
        cache.append((key, value))
        if not is_last:
            rotated = rotary.apply(graph, query[0], positions, text.num_attention_heads)
            x = decoder.attend_and_mix(graph, x, layer, text, (rotated, key, value), mask)

    for expert_layer in model.expert_layers:
        for name, cached in zip(("key", "value"), cache[expert_layer.backbone_index], strict=True):
            if expert_layer.cross_attends:
                # The expert's own projection of the cache is the same at every step, so it is made here.
                projection = tensors / _EXPERT / "layers" / expert_layer.index / f"self_attn.{name[0]}_proj"
                shape = (text.key_width, text.key_width)
                cached = layers.linear(graph, cached, projection, shape, bias=False, quantizable=False)
            graph.output(f"{name}_{expert_layer.index}", cached, [1, length, text.key_width])
    values = graph.op("Concat", *(value for _, value in cache), axis=0)
    graph.output("latents", values, [model.backbone_layers, length, text.key_width])
    return graph


def step_graph(tensors: Tensors, model: Architecture, portable: bool) -> Graph:
    graph = Graph.new("step", portable=portable)
    expert, rows = model.expert, model.config.chunk_size
    periods = model.config.min_period, model.config.max_period
    x = flow.embed_actions(graph, tensors / "model", model.spec, expert.hidden_size, periods)
    length = sequence.prefix_axis(graph, model)
    cache = [
        [graph.input(f"{name}_{layer.index}", [1, length, expert.key_width]) for name in ("key", "value")]
        for layer in model.expert_layers
    ]
    from_zero = graph.constant(np.arange(rows, dtype=np.int64)[None])
    after_prefix, causal, across = sequence.chunk(graph, model, cache[0][0], from_zero)
    rotary = layers.Rotary.tables(graph, expert.head_width, _ROTARY_WAVELENGTH, model.max_positions)

    for layer, (keys, values) in zip(model.expert_layers, cache, strict=True):
        weights = tensors / _EXPERT / "layers" / layer.index
        if layer.cross_attends:
            (query,) = decoder.project(graph, x, weights, expert, "q")
            query = rotary.apply(graph, query, from_zero, expert.num_attention_heads)
        else:
            query, key, value = decoder.project(graph, x, weights, expert, "qkv")
            query = rotary.apply(graph, query, after_prefix, expert.num_attention_heads)
            keys = graph.op("Concat", keys, rotary.apply(graph, key, after_prefix, expert.key_heads), axis=1)
            values = graph.op("Concat", values, value, axis=1)
        mask = across if layer.cross_attends else causal
        x = decoder.attend_and_mix(graph, x, weights, expert, (query, keys, values), mask)

    x = layers.rms_norm(graph, x, tensors / _EXPERT / "norm", expert.hidden_size, expert.rms_norm_eps)
    shape = (model.config.max_action_dim, expert.hidden_size)
    velocity = layers.linear(graph, x, tensors / "model.action_out_proj", shape, bias=True, quantizable=False)
    graph.output("velocity", velocity, [1, *model.spec.noise_shape])
    return graph
