"""The Llama, Gemma or Qwen decoder. SmolVLA and the π models use it twice: for the prefix, and as the action expert.

A layer comes in two halves, `project` and `attend_and_mix`, so that the caller decides what the queries attend to.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import onnx_ir as ir
from pydantic import BaseModel, PositiveFloat, PositiveInt

from taktd.engines.arrays import Array
from taktd.engines.families.blocks import layers
from taktd.engines.families.blocks.inputs import step_input
from taktd.engines.families.checkpoint.weights import Weights
from taktd.engines.graph.builder import Graph, Operand, Value, ints
from taktd.engines.graph.marks import CACHED
from taktd.engines.kinds.policy.spec import PolicySpec

Periods = tuple[float, float]
"""The shortest and the longest period of the waves that encode the flow's time."""


class DecoderConfig(BaseModel):
    """The sizes of a Llama decoder. The defaults are transformers' own, which a saved config leaves out."""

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
        return layers.group_size(self.num_attention_heads, self.key_heads)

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
    """The sizes of a Gemma decoder, whose gate is a GELU and whose norms' gains are stored less one."""


class QwenConfig(DecoderConfig):
    """The sizes of a Qwen decoder. Qwen2's queries, keys and values have biases, and Qwen3 norms the first two."""

    model_type: Literal["qwen2", "qwen3_vl_text"]  # type: ignore[assignment]
    rope_theta: PositiveFloat


@dataclass(frozen=True)
class AdaptiveNorms:
    """Norms whose gain and shift, and the gate on the branch that follows, depend on the solver's step."""

    condition: Array
    """The embedding of each step's time, as (steps, width)."""
    step: Value

    def at_step(self, graph: Graph, norm: Weights, width: int, part: Literal["gain", "shift", "gate"]) -> Value:
        weight = norm.take("dense.weight", 3 * width, self.condition.shape[1])
        gain, shift, gate = np.split(self.condition @ weight.T + norm.take("dense.bias", 3 * width), 3, axis=1)
        table = {"gain": 1 + gain, "shift": shift, "gate": gate}[part]
        return graph.op("Gather", table.astype(np.float32), self.step)


@dataclass(frozen=True)
class Rotary:
    """A rotary position embedding that pairs each head's first half with its second."""

    cos: Value
    sin: Value
    half_width: int
    positions: Operand = None
    """Where ONNX Runtime's operator looks the tokens' rows up. A portable graph's tables have a row for each token."""

    @classmethod
    def tables(cls, graph: Graph, head_width: int, wavelength: float, positions: int) -> "Rotary":
        exponents = np.arange(head_width // 2) * (2 / head_width)
        return cls.of(graph, np.arange(positions)[:, None] / wavelength**exponents)

    @classmethod
    def of(cls, graph: Graph, radians: Array, positions: Operand = None) -> "Rotary":
        """From the angles at each position, as (positions, half a head's width)."""
        cos, sin = (graph.constant(wave(radians).astype(np.float32)) for wave in (np.cos, np.sin))
        return cls(cos, sin, radians.shape[1], positions)

    @classmethod
    def given(cls, graph: Graph, name: str, tokens: int, head_width: int) -> "Rotary":
        """The rotation that an earlier stage has handed on."""
        cos, sin = (graph.input(f"{name}_{wave}", [1, tokens, head_width // 2]) for wave in ("cos", "sin"))
        return cls(cos, sin, head_width // 2)

    def hand_on(self, graph: Graph, name: str, tokens: int) -> None:
        for wave, table in (("cos", self.cos), ("sin", self.sin)):
            graph.output(f"{name}_{wave}", table, [1, tokens, self.half_width])

    def at(self, graph: Graph, positions: Operand) -> "Rotary":
        """The rotation of the tokens at `positions`, which is (1, tokens), int64."""
        if not graph.portable:
            return replace(self, positions=positions)
        return replace(self, cos=graph.op("Gather", self.cos, positions), sin=graph.op("Gather", self.sin, positions))

    def apply(self, graph: Graph, x: Value, heads: int) -> Value:
        if not graph.portable:
            return graph.op("RotaryEmbedding", x, self.cos, self.sin, self.positions, num_heads=heads)
        half = self.half_width
        first, second = graph.split(graph.reshape(x, 1, -1, heads, 2 * half), [half, half])
        with graph.in_float32():
            cos, sin = (graph.reshape(table, 1, -1, 1, half) for table in (self.cos, self.sin))
            low = graph.op("Sub", graph.op("Mul", first, cos), graph.op("Mul", second, sin))
            high = graph.op("Add", graph.op("Mul", second, cos), graph.op("Mul", first, sin))
        return graph.reshape(graph.op("Concat", low, high, axis=-1), 1, -1, heads * 2 * half)


@dataclass(frozen=True)
class KeyValueCache:
    """One layer's keys and values, which a prefix leaves for every solver step.

    It `grows` if each step appends its own. A portable graph then has both in one tensor, which one kernel copies.
    """

    parts: tuple[Value, ...]
    width: int

    @classmethod
    def of(cls, graph: Graph, key: Value, value: Value, width: int, *, grows: bool = True) -> "KeyValueCache":
        return cls((graph.op("Concat", key, value, axis=2),) if grows and graph.portable else (key, value), width)

    @classmethod
    def given(cls, graph: Graph, layer: int, length: int | str, width: int, *, grows: bool = True) -> "KeyValueCache":
        tensors = _tensors(layer, width, grows and graph.portable)
        return cls(tuple(graph.input(name, [1, length, size]) for name, size in tensors), width)

    def hand_on(self, graph: Graph, layer: int, length: int | str) -> None:
        for part, (name, size) in zip(self.parts, _tensors(layer, self.width, len(self.parts) == 1), strict=True):
            with graph.marking({CACHED: "1"} if graph.portable else {}):
                graph.output(name, part, [1, length, size])

    def followed_by(self, graph: Graph, key: Value, value: Value) -> "KeyValueCache":
        pairs = zip(self.parts, KeyValueCache.of(graph, key, value, self.width).parts, strict=True)
        return KeyValueCache(tuple(graph.op("Concat", *pair, axis=1) for pair in pairs), self.width)

    def keys_and_values(self, graph: Graph) -> tuple[Value, Value]:
        keys, values = graph.split(self.parts[0], [self.width] * 2) if len(self.parts) == 1 else self.parts
        return keys, values


def _tensors(layer: int, width: int, is_joint: bool) -> list[tuple[str, int]]:
    return [(f"cache_{layer}", 2 * width)] if is_joint else [(f"key_{layer}", width), (f"value_{layer}", width)]


def normed(
    graph: Graph, x: Value, norm: Weights, config: DecoderConfig, adaptive: AdaptiveNorms | None = None
) -> Value:
    width = config.hidden_size
    if adaptive is None:
        gain = norm.take("weight", width) + np.float32(isinstance(config, GemmaConfig))
        return layers.rms_scaled(graph, x, gain, config.rms_norm_eps)
    x = layers.rms_scaled(graph, x, np.ones(width, np.float32), config.rms_norm_eps)
    x = graph.op("Mul", x, adaptive.at_step(graph, norm, width, "gain"))
    return graph.op("Add", x, adaptive.at_step(graph, norm, width, "shift"))


def project(
    graph: Graph, x: Value, tensors: Weights, config: DecoderConfig, wanted: str, adaptive: AdaptiveNorms | None = None
) -> Sequence[Value]:
    """Normalise, then make the projections that `wanted` spells out of q, k and v."""
    x = normed(graph, x, tensors / "input_layernorm", config, adaptive)
    widths = {f"{letter}_proj": config.query_width if letter == "q" else config.key_width for letter in wanted}
    is_qwen2 = isinstance(config, QwenConfig) and config.model_type == "qwen2"
    return layers.linears(graph, x, tensors / "self_attn", widths, config.hidden_size, bias=is_qwen2)


def attend_and_mix(
    graph: Graph,
    x: Value,
    tensors: Weights,
    config: DecoderConfig,
    query_key_value: tuple[Value, Value, Value],
    mask: Value | None,
    adaptive: AdaptiveNorms | None = None,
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


def qwen_layer(graph: Graph, x: Value, tensors: Weights, config: QwenConfig, rotary: Rotary, mask: Value) -> Value:
    """A whole layer. `mask` is added to the scores, and has the rows that `layers.mask_rows` says."""

    def placed(y: Value, norm: str, heads: int) -> Value:
        if config.model_type != "qwen2":
            by_head = graph.reshape(y, 1, -1, heads, config.head_width)
            y = layers.rms_norm(graph, by_head, tensors / "self_attn" / norm, config.head_width, config.rms_norm_eps)
            y = graph.reshape(y, 1, -1, heads * config.head_width)
        return rotary.apply(graph, y, heads)

    query, key, value = project(graph, x, tensors, config, "qkv")
    query, key = placed(query, "q_norm", config.num_attention_heads), placed(key, "k_norm", config.key_heads)
    return attend_and_mix(graph, x, tensors, config, (query, key, value), mask)


def positions_of(graph: Graph, present: Value, slots: int) -> Value:
    """The positions of a portable graph's slots. An unused one takes none. `present` also becomes an output."""
    counted, order = graph.op("Cast", present, to=ir.DataType.FLOAT), np.arange(slots)
    graph.output("present", counted, [slots])
    # A running sum, without CumSum: TensorRT 10.3 makes that a loop, which a CUDA graph cannot hold.
    earlier = graph.op("Where", graph.op("Less", order, order[:, None]), counted, np.array(0, np.float32))
    return graph.op("Cast", graph.op("ReduceSum", earlier, ints(1), keepdims=0), to=ir.DataType.INT64)


def hand_on_chunk(graph: Graph, present: Value, slots: int, rotary: Rotary, among: Array, group: int) -> None:
    """The rotation and the mask of tokens that follow the slots. `among` says which of them see which, in rows."""
    tokens, counted = among.shape[1], graph.op("Cast", present, to=ir.DataType.FLOAT)
    length = graph.op("Cast", graph.op("ReduceSum", counted, ints(0)), to=ir.DataType.INT64)
    rotary.at(graph, graph.op("Add", np.arange(tokens, dtype=np.int64)[None], length)).hand_on(graph, "chunk", tokens)
    among = among if len(among) == 1 else among[layers.mask_rows(graph, tokens, group)]
    seen = graph.op("Concat", present, np.ones(tokens, bool), axis=0)
    allowed = graph.op("And", np.pad(among, ((0, 0), (slots, 0)), constant_values=True), seen)
    graph.output("chunk_mask", layers.attention_mask(graph, allowed), [len(among), slots + tokens])


def time_waves(spec: PolicySpec, width: int, periods: Periods) -> Array:
    """The flow's time as (steps, width). LeRobot rounds it to float32 and takes the sines in float64."""
    times = (1 + np.arange(spec.solver.steps) * spec.solver.step_size).astype(np.float32)
    if spec.openpi:  # It adds the steps up in float32, and the shortest waves show the rounding.
        times = np.cumsum([1, *[spec.solver.step_size] * (spec.solver.steps - 1)], dtype=np.float32)
    radians = 2 * np.pi * times[:, None].astype(np.float64) / np.geomspace(*periods, width // 2)
    return np.concatenate([np.sin(radians), np.cos(radians)], axis=1)


def embed_actions(graph: Graph, tensors: Weights, spec: PolicySpec, width: int, periods: Periods) -> Value:
    """Mix the noisy actions with the flow time.

    Nothing non-linear lies between the action's projection and the mixing layer, so the two are multiplied
    out here. The time takes one value per step, so its share becomes a table of biases.
    """
    project = tensors.take("action_in_proj.weight", width, spec.solver.width).astype(np.float64)
    mixing = tensors.take("action_time_mlp_in.weight", width, 2 * width).astype(np.float64)
    mix_action, mix_time = np.split(mixing, 2, 1)
    bias = mix_action @ tensors.take("action_in_proj.bias", width) + tensors.take("action_time_mlp_in.bias", width)
    bias_by_step = time_waves(spec, width, periods) @ mix_time.T + bias

    actions = graph.input("noisy_actions", [1, *spec.noise_shape])
    step_bias = graph.op("Gather", bias_by_step.astype(np.float32), step_input(graph))
    x = layers.affine(graph, actions, (mix_action @ project).astype(np.float32), step_bias, quantizable=False)
    return layers.linear(
        graph, layers.silu(graph, x), tensors / "action_time_mlp_out", (width, width), bias=True, quantizable=False
    )
