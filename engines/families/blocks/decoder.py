"""A Llama or Gemma decoder layer, in two halves so that the caller decides what the queries attend to."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from pydantic import BaseModel, PositiveFloat, PositiveInt

from taktd.engines.arrays import Array
from taktd.engines.families.blocks import layers
from taktd.engines.families.blocks.portable import group_size
from taktd.engines.families.checkpoint.tensors import Tensors
from taktd.engines.graph.builder import Graph, Value


class DecoderConfig(BaseModel):
    """The defaults are transformers' own: a saved config leaves out the fields that equal them."""

    model_type: Literal["llama"] = "llama"
    vocab_size: PositiveInt = 32000
    hidden_size: PositiveInt = 4096
    intermediate_size: PositiveInt = 11008
    num_hidden_layers: PositiveInt = 32
    num_attention_heads: PositiveInt = 32
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    hidden_act: Literal["silu"] = "silu"
    rms_norm_eps: PositiveFloat = 1e-6
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False

    @property
    def key_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def group(self) -> int:
        """How many query heads read one copy of a key head on a GPU."""
        return group_size(self.num_attention_heads, self.key_heads)

    @property
    def head_width(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def query_width(self) -> int:
        return self.num_attention_heads * self.head_width

    @property
    def key_width(self) -> int:
        return self.key_heads * self.head_width


class GemmaConfig(DecoderConfig):
    """Its gate is a GELU, and its norms' gains are stored less one."""


@dataclass(frozen=True)
class Adaptive:
    """Norms whose gain and shift, and the gate on the branch that follows, depend on the solver's step."""

    condition: Array
    """(steps, width)"""
    step: Value

    def at_step(self, graph: Graph, norm: Tensors, width: int, part: Literal["gain", "shift", "gate"]) -> Value:
        weight = norm.take("dense.weight", 3 * width, self.condition.shape[1])
        gain, shift, gate = np.split(self.condition @ weight.T + norm.take("dense.bias", 3 * width), 3, axis=1)
        table = {"gain": 1 + gain, "shift": shift, "gate": gate}[part]
        return graph.op("Gather", table.astype(np.float32), self.step)


def normed(graph: Graph, x: Value, norm: Tensors, config: DecoderConfig, adaptive: Adaptive | None = None) -> Value:
    width = config.hidden_size
    if adaptive is None:
        gain = norm.take("weight", width) + np.float32(isinstance(config, GemmaConfig))
        return layers.rms_scaled(graph, x, gain, config.rms_norm_eps)
    x = layers.rms_scaled(graph, x, np.ones(width, np.float32), config.rms_norm_eps)
    x = graph.op("Mul", x, adaptive.at_step(graph, norm, width, "gain"))
    return graph.op("Add", x, adaptive.at_step(graph, norm, width, "shift"))


def project(
    graph: Graph, x: Value, tensors: Tensors, config: DecoderConfig, wanted: str, adaptive: Adaptive | None = None
) -> Sequence[Value]:
    """Normalise, then make the projections that `wanted` spells out of q, k and v."""
    x = normed(graph, x, tensors / "input_layernorm", config, adaptive)
    widths = {f"{letter}_proj": config.query_width if letter == "q" else config.key_width for letter in wanted}
    return layers.linears(graph, x, tensors / "self_attn", widths, config.hidden_size, bias=False)


def attend_and_mix(
    graph: Graph,
    x: Value,
    tensors: Tensors,
    config: DecoderConfig,
    query_key_value: tuple[Value, Value, Value],
    mask: Value | None,
    adaptive: Adaptive | None = None,
) -> Value:
    """Attention and the gated feed-forward network, each added to the residual stream `x`."""
    width, inner = config.hidden_size, config.intermediate_size
    heads = config.num_attention_heads, config.key_heads, config.head_width

    def added(x: Value, y: Value, norm: str) -> Value:
        y = graph.op("Mul", y, adaptive.at_step(graph, tensors / norm, width, "gate")) if adaptive else y
        return graph.op("Add", x, y)

    y = layers.grouped_attention(graph, *query_key_value, mask, *heads)
    y = layers.linear(graph, y, tensors / "self_attn.o_proj", (width, config.query_width), bias=False)
    x = added(x, y, "input_layernorm")

    y = normed(graph, x, tensors / "post_attention_layernorm", config, adaptive)
    spare = layers.spare_columns(graph, inner)
    widths = {"gate_proj": inner, "up_proj": inner}
    gate, up = layers.linears(graph, y, tensors / "mlp", widths, width, bias=False, spare=spare)
    gate = graph.op("Gelu", gate, approximate="tanh") if isinstance(config, GemmaConfig) else layers.silu(graph, gate)
    y = graph.op("Mul", gate, up)
    y = layers.linear(graph, y, tensors / "mlp.down_proj", (width, inner), bias=False, spare_inputs=spare)
    return added(x, y, "post_attention_layernorm")
