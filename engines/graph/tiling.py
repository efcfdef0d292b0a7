"""Runs a chain of layers over a few tokens at a time, so that what passes between them stays in the core's cache."""

from collections import defaultdict

import onnx_ir as ir

from taktd.engines.graph.builder import Graph, is_constant
from taktd.engines.graph.marks import TOKEN_BY_TOKEN

TILE_TOKENS = 128
# With fewer, reading the weights once for each tile costs more than the cache saves.
_FEWEST_TILES = 4


def is_worth_tiling(tokens: int) -> bool:
    return tokens >= _FEWEST_TILES * TILE_TOKENS and tokens % TILE_TOKENS == 0


def tile(graph: Graph) -> bool:
    """Make a Scan of each run of nodes that were added within `Graph.token_by_token`. False if there is none."""
    graph.tidy()
    runs: dict[tuple[int, int], list[ir.Node]] = defaultdict(list)
    # How often the way to a node leaves the marked ones. Two with the same count have no unmarked node between them.
    exits: dict[ir.Node, int] = {}
    for node in graph.ir:
        tokens = _tokens(node)
        counts = (exits[before] + (_tokens(before) not in (0, tokens)) for before in node.predecessors())
        exits[node] = max(counts, default=0)
        if is_worth_tiling(tokens):
            runs[exits[node], tokens].append(node)
    for (_, tokens), nodes in runs.items():
        _scan(graph, nodes, tokens)
    return bool(runs)


def _tokens(node: ir.Node) -> int:
    return int(node.metadata_props.get(TOKEN_BY_TOKEN, 0))


def _scan(graph: Graph, nodes: list[ir.Node], tokens: int) -> None:
    inside = set(nodes)
    read = dict.fromkeys(value for node in nodes for value in node.inputs if value is not None)
    sources = [value for value in read if not is_constant(value) and value.producer() not in inside]
    results = [value for node in nodes for value in node.outputs if not inside.issuperset(value.consumers())]
    readers = [[use for use in value.uses() if use.node not in inside] for value in results]

    stacks = [graph.reshape(value, tokens // TILE_TOKENS, 1, TILE_TOKENS, -1) for value in sources]
    tiles = dict(zip(sources, graph.slices_of(stacks), strict=True))
    for node in nodes:
        for index, value in enumerate(node.inputs):
            if value in tiles:
                node.replace_input_with(index, tiles[value])
    for stack, uses in zip(graph.scan_over(stacks, list(tiles.values()), nodes, results), readers, strict=True):
        whole = graph.reshape(stack, 1, tokens, -1)
        for node, index in uses:
            node.replace_input_with(index, whole)
