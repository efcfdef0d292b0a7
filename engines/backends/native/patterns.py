"""Finds patterns of nodes in a saved graph, and replaces them. It does without onnx-ir, which takes 40 MB."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from taktd.engines.arrays import Array

Found = dict[str, Any]


class Op:
    """A node with just these inputs and attributes. `label` names it in what is found.

    An input is another `Op`, a `Constant`, an array that a constant must equal, None where there is none, or a label
    for any value. A label that stands twice must find the same value. An attribute of `...` may be anything or absent.
    """

    def __init__(self, operator: str, *inputs: "Pattern", label: str | None = None, **attributes: Any) -> None:
        self.operator, self.inputs, self.label, self.attributes = operator, inputs, label, attributes


class Constant:
    """A constant of any value, whose tensor is found under `label`."""

    def __init__(self, label: str) -> None:
        self.label = label


Pattern = Op | Constant | Array | str | None


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}


class SavedGraph:
    """A model without its large weights, with the nodes of its loops among its own. Values go by their names."""

    def __init__(self, path: Path) -> None:
        self.model, self._folder = onnx.load(path, load_external_data=False), path.parent
        graphs = list(_with_bodies(self.model.graph))
        self.is_taktds, self.has_loops = self.model.producer_name == "taktd", len(graphs) > 1
        self.nodes = [node for graph in graphs for node in graph.node]
        self._constants = {tensor.name: tensor for graph in graphs for tensor in graph.initializer}
        self._producers = {name: node for node in self.nodes for name in node.output if name}
        self._readers: dict[str, list[onnx.NodeProto | None]] = defaultdict(list)
        self._scopes: dict[int, int] = {}
        for number, graph in enumerate(graphs):
            for node in graph.node:
                self._scopes[id(node)] = number
                for name in node.input:
                    self._readers[name].append(node)
            for output in graph.output:
                self._readers[output.name].append(None)
        self._replacements: dict[int, onnx.NodeProto] = {}

    def match(self, pattern: Pattern, value: str) -> Found | None:
        found: Found = {}
        return found if self._matches(pattern, value, found) else None

    def reader(self, value: str, pattern: Op, reads: int = 1) -> tuple[onnx.NodeProto, Found] | None:
        """The node that fits the pattern with `value` as its "x", if nothing but those `reads` needs that value."""
        if len(readers := self._readers[value]) != reads or (node := readers[-1]) is None:
            return None
        # Another pattern may have ended in it, as in the sum of two products.
        if id(node) in self._replacements or self._scopes[id(node)] != self._scopes[id(self._producers[value])]:
            return None
        found: Found = {"x": value}
        return (node, found) if self._fits(pattern, node, found) else None

    def array(self, tensor: onnx.TensorProto) -> Array:
        """Read and not mapped, so that it does not stay resident."""
        copy = onnx.TensorProto()
        copy.CopyFrom(tensor)
        return onnx.numpy_helper.to_array(copy, str(self._folder))

    def replace(self, node: onnx.NodeProto, new: onnx.NodeProto) -> None:
        """`new` has that node's outputs. It takes effect in `rewritten`."""
        self._replacements[id(node)] = new

    def rewritten(self) -> onnx.ModelProto:
        """The model with its replacements, and without what no output needs any longer. This ends all matching."""
        for node in self.nodes:
            if new := self._replacements.get(id(node)):
                node.CopyFrom(new)
        _prune(self.model.graph)
        return self.model

    def _matches(self, pattern: Pattern, value: str, found: Found) -> bool:
        if pattern is None or not value:
            return pattern is None and not value
        if isinstance(pattern, str):
            return bool(found.setdefault(pattern, value) == value)
        if isinstance(pattern, Op):
            return value in self._producers and self._fits(pattern, self._producers[value], found)
        if (tensor := self._constants.get(value)) is None:
            return False
        if isinstance(pattern, Constant):
            found[pattern.label] = tensor
            return True
        return math.prod(tensor.dims) == pattern.size and _equal(self.array(tensor), pattern)

    def _fits(self, pattern: Op, node: onnx.NodeProto, found: Found) -> bool:
        if node.op_type != pattern.operator or len(node.input) != len(pattern.inputs):
            return False
        given, wanted = attributes_of(node), pattern.attributes
        if any(wanted.get(name) not in (..., given.get(name)) for name in (*given, *wanted)):
            return False
        if pattern.label:
            found[pattern.label] = node
        return all(self._matches(*pair, found) for pair in zip(pattern.inputs, node.input, strict=True))


def _equal(a: Array, b: Array) -> bool:
    return a.dtype == b.dtype and np.array_equal(a, b)


def _bodies(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.type == onnx.AttributeProto.GRAPH]


def _with_bodies(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for body in (body for node in graph.node for body in _bodies(node)):
        yield from _with_bodies(body)


def _prune(graph: onnx.GraphProto) -> set[str]:
    """Returns the names that it still needs. ONNX has the nodes in order."""
    needed, unused = {value.name for value in (*graph.input, *graph.output)}, []
    for index, node in reversed(list(enumerate(graph.node))):
        if needed.isdisjoint(node.output):
            unused.append(index)
        else:
            needed.update(filter(None, node.input), *map(_prune, _bodies(node)))
    _delete(graph.node, unused)
    named: Any
    for named in (graph.initializer, graph.value_info):
        _delete(named, reversed([index for index, value in enumerate(named) if value.name not in needed]))
    return needed


def _delete(items: Any, descending: Iterable[int]) -> None:
    for index in descending:
        del items[index]
