"""A Llama decoder layer, in two halves so that the caller decides what the queries attend to."""

from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel, PositiveFloat, PositiveInt

from taktd.engines.checkpoint.tensors import Tensors
from taktd.engines.graph import layers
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
    def head_width(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def query_width(self) -> int:
        return self.num_attention_heads * self.head_width

    @property
    def key_width(self) -> int:
        return self.key_heads * self.head_width


def project(graph: Graph, x: Value, tensors: Tensors, config: DecoderConfig, wanted: str) -> Sequence[Value]:
    """Normalise, then make the projections that `wanted` spells out of q, k and v."""
    x = layers.rms_norm(graph, x, tensors / "input_layernorm", config.hidden_size, config.rms_norm_eps)
    widths = {f"{letter}_proj": config.query_width if letter == "q" else config.key_width for letter in wanted}
    return layers.linears(graph, x, tensors / "self_attn", widths, config.hidden_size, bias=False)


def attend_and_mix(
    graph: Graph,
    x: Value,
    tensors: Tensors,
    config: DecoderConfig,
    query_key_value: tuple[Value, Value, Value],
    mask: Value | None,
) -> Value:
    """Attention and the gated feed-forward network, each added to the residual stream `x`."""
    width, inner = config.hidden_size, config.intermediate_size
    heads = config.num_attention_heads, config.key_heads, config.head_width
    y = layers.grouped_attention(graph, *query_key_value, mask, *heads)
    y = layers.linear(graph, y, tensors / "self_attn.o_proj", (width, config.query_width), bias=False)
    x = graph.op("Add", x, y)

    y = layers.rms_norm(graph, x, tensors / "post_attention_layernorm", width, config.rms_norm_eps)
    spare = layers.spare_columns(graph, inner)
    widths = {"gate_proj": inner, "up_proj": inner}
    gate, up = layers.linears(graph, y, tensors / "mlp", widths, width, bias=False, spare=spare)
    y = graph.op("Mul", layers.silu(graph, gate), up)
    y = layers.linear(graph, y, tensors / "mlp.down_proj", (width, inner), bias=False, spare_inputs=spare)
    return graph.op("Add", x, y)
