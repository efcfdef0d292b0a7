"""The keys and values that a prefix leaves for every solver step."""

from dataclasses import dataclass

from taktd.engines.graph.builder import Graph, Value

CACHED = "taktd.cached"
"""Node metadata on an output that may pass to later stages in float16."""


@dataclass(frozen=True)
class Cache:
    """One layer's keys and values.

    It `grows` if each step appends its own. A portable graph then has both in one tensor, which one kernel copies.
    """

    parts: tuple[Value, ...]
    width: int

    @classmethod
    def of(cls, graph: Graph, key: Value, value: Value, width: int, *, grows: bool = True) -> "Cache":
        return cls((graph.op("Concat", key, value, axis=2),) if grows and graph.portable else (key, value), width)

    @classmethod
    def given(cls, graph: Graph, layer: int, length: int | str, width: int, *, grows: bool = True) -> "Cache":
        tensors = _tensors(layer, width, grows and graph.portable)
        return cls(tuple(graph.input(name, [1, length, size]) for name, size in tensors), width)

    def hand_on(self, graph: Graph, layer: int, length: int | str) -> None:
        for part, (name, size) in zip(self.parts, _tensors(layer, self.width, len(self.parts) == 1), strict=True):
            with graph.marking({CACHED: "1"} if graph.portable else {}):
                graph.output(name, part, [1, length, size])

    def followed_by(self, graph: Graph, key: Value, value: Value) -> "Cache":
        pairs = zip(self.parts, Cache.of(graph, key, value, self.width).parts, strict=True)
        return Cache(tuple(graph.op("Concat", *pair, axis=1) for pair in pairs), self.width)

    def keys_and_values(self, graph: Graph) -> tuple[Value, Value]:
        keys, values = graph.split(self.parts[0], [self.width] * 2) if len(self.parts) == 1 else self.parts
        return keys, values


def _tensors(layer: int, width: int, is_joint: bool) -> list[tuple[str, int]]:
    return [(f"cache_{layer}", 2 * width)] if is_joint else [(f"key_{layer}", width), (f"value_{layer}", width)]
