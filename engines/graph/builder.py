"""A small front to onnx-ir that takes numpy arrays as constants and writes weights beside the graph."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from taktd.engines.arrays import Array

Value = ir.Value
Operand = ir.Value | Array | None

ORT_DOMAIN = "com.microsoft"

# The newest that ONNX Runtime 1.23, the last release for Python 3.10, accepts.
_OPSETS = {"": 23, ORT_DOMAIN: 1}
_IR_VERSION = 11
_INLINE_BELOW_BYTES = 1024
# Aligned weights can be mapped into memory, so that unused rows of an embedding table are never read.
_ALIGNMENT_BYTES = 65536


def ints(*values: int) -> Array:
    return np.array(values, np.int64)


class Graph:
    """Appends nodes to a new graph, or to a saved one."""

    def __init__(self, model: ir.Model) -> None:
        self.ir = model.graph
        self._model = model
        self._taken = {*self.ir.initializers, *(value.name for node in self.ir for value in node.outputs)}
        self._numbers = itertools.count()

    @classmethod
    def new(cls, name: str) -> "Graph":
        graph = ir.Graph([], [], nodes=[], opset_imports=dict(_OPSETS), name=name)
        return cls(ir.Model(graph, ir_version=_IR_VERSION, producer_name="taktd"))

    @classmethod
    def load(cls, path: Path) -> "Graph":
        return cls(ir.load(path))

    def input(self, name: str, shape: Sequence[int | str], dtype: ir.DataType = ir.DataType.FLOAT) -> Value:
        value = ir.val(name, dtype, shape)
        self.ir.inputs.append(value)
        return value

    def output(self, name: str, value: Value, shape: Sequence[int | str]) -> None:
        result = self.op("Identity", value)
        result.name, result.dtype, result.shape = name, ir.DataType.FLOAT, ir.Shape(shape)
        self.ir.outputs.append(result)

    def constant(self, array: Array) -> Value:
        name = self._fresh_name("constant")
        tensor = ir.tensor(np.asarray(array, order="C"), name=name)
        value = ir.val(name, tensor.dtype, array.shape, const_value=tensor)
        self.ir.register_initializer(value)
        return value

    def op(self, operator: str, *operands: Operand, domain: str = "", **attributes: Any) -> Value:
        return self._node(operator, operands, domain, attributes, outputs=1)[0]

    def split(self, x: Value, widths: Sequence[int]) -> Sequence[Value]:
        """Cut along the last axis."""
        return self._node("Split", (x, ints(*widths)), "", {"axis": -1}, outputs=len(widths))

    def reshape(self, x: Value, *shape: int) -> Value:
        return self.op("Reshape", x, ints(*shape))

    def save(self, path: Path) -> None:
        """Write `path`, and the weights to a file beside it that ends in .weights."""
        path.parent.mkdir(parents=True, exist_ok=True)
        self.ir.sort()
        RemoveUnusedNodesPass()(self._model)
        ir.save(
            self._model,
            path,
            external_data=path.with_suffix(".weights").name,
            size_threshold_bytes=_INLINE_BELOW_BYTES,
            alignment=_ALIGNMENT_BYTES,
        )

    def save_without_weights(self, path: Path) -> None:
        """Write a loaded graph into the folder that it came from, where it shares the weights file."""
        ir.save(self._model, path)

    def _node(
        self, operator: str, operands: Sequence[Operand], domain: str, attributes: dict[str, Any], outputs: int
    ) -> Sequence[Value]:
        inputs = [self.constant(operand) if isinstance(operand, np.ndarray) else operand for operand in operands]
        results = [ir.val(self._fresh_name(operator)) for _ in range(outputs)]
        self.ir.append(ir.node(operator, inputs, attributes, domain=domain, outputs=results, name=results[0].name))
        return results

    def _fresh_name(self, stem: str) -> str:
        return next(name for number in self._numbers if (name := f"{stem}_{number}") not in self._taken)
