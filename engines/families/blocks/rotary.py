"""Rotary position embedding that pairs each head's first half with its second."""

from dataclasses import dataclass, replace

import numpy as np

from taktd.engines.graph.builder import Graph, Operand, Value


@dataclass(frozen=True)
class Rotary:
    cos: Value
    sin: Value
    half_width: int
    positions: Operand = None
    """Where ONNX Runtime's operator looks the tokens' rows up. A portable graph's tables have a row for each token."""

    @classmethod
    def tables(cls, graph: Graph, head_width: int, wavelength: float, positions: int) -> "Rotary":
        exponents = np.arange(head_width // 2) * (2 / head_width)
        radians = np.arange(positions)[:, None] / wavelength**exponents
        cos, sin = (graph.constant(wave(radians).astype(np.float32)) for wave in (np.cos, np.sin))
        return cls(cos, sin, head_width // 2)

    @classmethod
    def given(cls, graph: Graph, name: str, tokens: int, head_width: int) -> "Rotary":
        """What an earlier stage has handed on."""
        cos, sin = (graph.input(f"{name}_{wave}", [1, tokens, head_width // 2]) for wave in ("cos", "sin"))
        return cls(cos, sin, head_width // 2)

    def hand_on(self, graph: Graph, name: str, tokens: int) -> None:
        for wave, table in (("cos", self.cos), ("sin", self.sin)):
            graph.output(f"{name}_{wave}", table, [1, tokens, self.half_width])

    def at(self, graph: Graph, positions: Operand) -> "Rotary":
        """For the tokens at `positions`, which is (1, tokens), int64."""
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
