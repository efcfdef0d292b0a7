"""SmolVLA's three networks: vision for the cameras, the prefix once, and the action expert for each step."""

import math

import numpy as np

from taktd.engines.families.blocks import decoder, flow, layers
from taktd.engines.families.blocks.cache import Cache
from taktd.engines.families.blocks.siglip import siglip
from taktd.engines.families.checkpoint.tensors import Tensors
from taktd.engines.families.smolvla import sequence
from taktd.engines.families.smolvla.architecture import BACKBONE, Architecture
from taktd.engines.graph.builder import Graph

_EXPERT = "model.vlm_with_expert.lm_expert"


def skip_unused(tensors: Tensors, model: Architecture) -> None:
    """The backbone writes no text, so nothing after its last keys and values is ever read."""
    tensors.skip(r"model\.vlm_with_expert\.vlm\.lm_head\.weight")
    text = tensors / BACKBONE / "text_model"
    text.skip(r"norm\.weight")
    last_layer = text / "layers" / (model.backbone_layers - 1)
    last_layer.skip(r"(self_attn\.[qo]_proj|post_attention_layernorm|mlp\.(gate|up|down)_proj)\.weight")


def vision_graph(tensors: Tensors, model: Architecture, images: int, portable: bool) -> Graph:
    graph = Graph.new("vision", portable=portable)
    size, vision, factor = model.spec.images.size, model.backbone.vision_config, model.backbone.scale_factor
    pixels = graph.input("pixels", [images, 3, size.height, size.width])
    x = siglip(graph, pixels, tensors / BACKBONE / "vision_model", vision, model.patch_grid, images)

    # Each square of factor × factor patches becomes one token.
    side = math.isqrt(model.image_tokens)
    x = graph.op("Transpose", graph.reshape(x, images * side, factor, side, -1), perm=[0, 2, 1, 3])
    x = graph.reshape(x, images, model.image_tokens, -1)
    width = model.backbone.text_config.hidden_size
    connector = tensors / BACKBONE / "connector.modality_projection.proj"
    weight = connector.take("weight", width, vision.hidden_size * factor**2) * np.float32(math.sqrt(width))
    graph.output("image_tokens", layers.affine(graph, x, weight), [images, model.image_tokens, width])
    return graph


def prefix_graph(tensors: Tensors, model: Architecture, portable: bool) -> Graph:
    graph = Graph.new("prefix", portable=portable)
    text = model.backbone.text_config
    x, rotary, mask = sequence.prefix(graph, tensors, model)
    length = sequence.prefix_axis(graph, model)

    cache = []
    for index in range(model.backbone_layers):
        layer = tensors / BACKBONE / "text_model.layers" / index
        is_last = index == model.backbone_layers - 1
        *query, key, value = decoder.project(graph, x, layer, text, "kv" if is_last else "qkv")
        key = rotary.apply(graph, key, text.key_heads)
        cache.append((key, value))
        if not is_last:
            rotated = rotary.apply(graph, query[0], text.num_attention_heads)
            x = decoder.attend_and_mix(graph, x, layer, text, (rotated, key, value), mask)

    for expert_layer in model.expert_layers:
        key, value = cache[expert_layer.backbone_index]
        if expert_layer.cross_attends:
            # The expert's own projection of the cache is the same at every step, so it is made here.
            own, shape = tensors / _EXPERT / "layers" / expert_layer.index / "self_attn", (text.key_width,) * 2
            key = layers.linear(graph, key, own / "k_proj", shape, bias=False, quantizable=False)
            value = layers.linear(graph, value, own / "v_proj", shape, bias=False, quantizable=False)
        handed_on = Cache.of(graph, key, value, text.key_width, grows=not expert_layer.cross_attends)
        handed_on.hand_on(graph, expert_layer.index, length)
    values = graph.op("Concat", *(value for _, value in cache), axis=0)
    graph.output("latents", values, [model.backbone_layers, length, text.key_width])
    return graph


def step_graph(tensors: Tensors, model: Architecture, portable: bool) -> Graph:
    graph = Graph.new("step", portable=portable)
    expert, periods = model.expert, (model.config.min_period, model.config.max_period)
    x = flow.embed_actions(graph, tensors / "model", model.spec, expert.hidden_size, periods)
    length = sequence.prefix_axis(graph, model)
    caches = [
        Cache.given(graph, layer.index, length, expert.key_width, grows=not layer.cross_attends)
        for layer in model.expert_layers
    ]
    places = sequence.chunk(graph, model, caches[0].parts[0])

    for layer, cache in zip(model.expert_layers, caches, strict=True):
        weights, (rotary, mask) = tensors / _EXPERT / "layers" / layer.index, places[layer.cross_attends]
        query, *own = decoder.project(graph, x, weights, expert, "q" if layer.cross_attends else "qkv")
        query = rotary.apply(graph, query, expert.num_attention_heads)
        seen = cache.followed_by(graph, rotary.apply(graph, own[0], expert.key_heads), own[1]) if own else cache
        x = decoder.attend_and_mix(graph, x, weights, expert, (query, *seen.keys_and_values(graph)), mask)

    x = layers.rms_norm(graph, x, tensors / _EXPERT / "norm", expert.hidden_size, expert.rms_norm_eps)
    shape = (model.config.max_action_dim, expert.hidden_size)
    velocity = layers.linear(graph, x, tensors / "model.action_out_proj", shape, bias=True, quantizable=False)
    graph.output("velocity", velocity, [1, *model.spec.noise_shape])
    return graph
