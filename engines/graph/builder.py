"""A small front to onnx-ir that takes numpy arrays as constants and writes weights beside the graph."""

import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from taktd.engines.arrays import Array
from taktd.engines.graph.marks import FLOAT32_ONLY, TOKEN_BY_TOKEN

Value = ir.Value
Operand = ir.Value | Array | None

ORT_DOMAIN = "com.microsoft"
TENSORRT_DOMAIN = "trt"

# The newest that ONNX Runtime 1.23, the last release for Python 3.10, accepts.
_OPSETS = {"": 23, ORT_DOMAIN: 1}
# The newest that TensorRT 10.3 lists.
PORTABLE_OPSET = 20
_IR_VERSION_BY_OPSET = {20: 9, 21: 10, 23: 11}
_INLINE_BELOW_BYTES = 1024
# Aligned weights can be mapped into memory, so that unused rows of an embedding table are never read.
_ALIGNMENT_BYTES = 65536


def ints(*values: int) -> Array:
    return np.array(values, np.int64)


class Graph:
    """An ONNX graph, new or loaded, to which nodes are appended."""

    def __init__(self, model: ir.Model) -> None:
        self.ir = model.graph
        self.model = model
        self._metadata: dict[str, str] = {}
        values = (*self.ir.inputs, *(value for node in self.ir.all_nodes() for value in node.outputs))
        self._taken = {*self.ir.initializers, *(node.name for node in self.ir), *(value.name for value in values)}
        self._numbers = itertools.count()

    @classmethod
    def new(cls, name: str, *, portable: bool = False) -> "Graph":
        opsets = {"": PORTABLE_OPSET} if portable else dict(_OPSETS)
        graph = ir.Graph([], [], nodes=[], opset_imports=opsets, name=name)
        return cls(ir.Model(graph, ir_version=_IR_VERSION_BY_OPSET[opsets[""]], producer_name="taktd"))

    @classmethod
    def load(cls, path: Path) -> "Graph":
        return cls(ir.load(path))

    @property
    def portable(self) -> bool:
        """Whether it is for a GPU: fixed shapes, and none of the fused operators that only ONNX Runtime has."""
        return ORT_DOMAIN not in self.ir.opset_imports

    def require_opset(self, version: int) -> None:
        if version > self.ir.opset_imports[""]:
            self.ir.opset_imports[""], self.model.ir_version = version, _IR_VERSION_BY_OPSET[version]

    def in_float32(self) -> AbstractContextManager[None]:
        """The nodes that are added within stay in float32 at every precision."""
        return self.marking({FLOAT32_ONLY: "1"})

    def token_by_token(self, tokens: int) -> AbstractContextManager[None]:
        """The nodes that are added within treat each token of (1, tokens, width) alone."""
        return self.marking({TOKEN_BY_TOKEN: str(tokens)})

    def in_rows_of(self, node: ir.Node) -> AbstractContextManager[None]:
        """The nodes that are added within take the place of `node`, and go token by token if it did."""
        return self.marking({key: value for key, value in node.metadata_props.items() if key == TOKEN_BY_TOKEN})

    def input(self, name: str, shape: Sequence[int | str], dtype: ir.DataType = ir.DataType.FLOAT) -> Value:
        value = ir.val(name, dtype, shape)
        self.ir.inputs.append(value)
        return value

    def output(
        self, name: str, value: Value, shape: Sequence[int | str], dtype: ir.DataType = ir.DataType.FLOAT
    ) -> None:
        # TensorRT allows nothing between a cast to uint8 and the output.
        result = self.op("Identity", value) if dtype == ir.DataType.FLOAT else self.op("Cast", value, to=dtype)
        result.name, result.dtype, result.shape = name, dtype, ir.Shape(shape)
        self.ir.outputs.append(result)

    def constant(self, array: Array) -> Value:
        name = self._fresh_name("constant")
        tensor = ir.tensor(np.asarray(array, order="C"), name=name)
        value = ir.val(name, tensor.dtype, array.shape, const_value=tensor)
        self.ir.register_initializer(value)
        return value

    def lazy_constant(self, compute: Callable[[], Array], shape: Sequence[int]) -> Value:
        """A float32 constant that is computed whenever it is read, so that the weights are never all in memory."""
        name, dtype = self._fresh_name("constant"), ir.DataType.FLOAT
        tensor = ir.LazyTensor(lambda: ir.tensor(np.asarray(compute(), order="C")), dtype, ir.Shape(shape), name=name)
        value = ir.val(name, dtype, shape, const_value=tensor)
        self.ir.register_initializer(value)
        return value

    def op(self, operator: str, *operands: Operand, domain: str = "", **attributes: Any) -> Value:
        return self.node(operator, operands, domain, attributes, outputs=1)[0]

    def split(self, x: Value, widths: Sequence[int]) -> Sequence[Value]:
        """Cut along the last axis."""
        return self.node("Split", (x, ints(*widths)), "", {"axis": -1}, outputs=len(widths))

    def reshape(self, x: Operand, *shape: int) -> Value:
        return self.op("Reshape", x, ints(*shape))

    def scan(self, body: Callable[..., Value], *stacks: Value) -> Value:
        """Stack what `body` makes of each slice along the first axis. It may read other values too."""
        slices, before = self.slices_of(stacks), self.ir[-1]
        result, nodes = body(*slices), []
        for node in reversed(self.ir):
            if node is before:
                break
            nodes.append(node)
        return self.scan_over(stacks, slices, nodes[::-1], [result])[0]

    def slices_of(self, stacks: Sequence[Value]) -> list[Value]:
        return [ir.val(self._fresh_name("slice"), ir.DataType.FLOAT) for _ in stacks]

    def scan_over(
        self, stacks: Sequence[Value], slices: list[Value], nodes: list[ir.Node], results: list[Value]
    ) -> Sequence[Value]:
        """Move `nodes`, which make `results` of `slices`, into a Scan."""
        self.ir.remove(nodes)
        for value in results:
            value.type, value.shape = ir.TensorType(ir.DataType.FLOAT), None
        body = ir.Graph(slices, results, nodes=nodes, name=self._fresh_name("body"))
        return self.node("Scan", stacks, "", {"body": body, "num_scan_inputs": len(stacks)}, len(results))

    def replace(self, old: Value, new: Value) -> None:
        """Put `new` in the place of `old`, wherever that is read and as an output."""
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        if new.is_graph_output():
            name, old.name = old.name, f"unused:{old.name}"
            new.name, new.type, new.shape = name, old.type, old.shape

    def tidy(self) -> None:
        """Put the nodes in order, and drop those that no output needs."""
        self.ir.sort()
        RemoveUnusedNodesPass()(self.model)

    def save(self, path: Path, *, sharing: Path | None = None) -> None:
        """Write `path`, and the weights to a file beside it that ends in .weights.

        `sharing` is a saved graph in the same folder. Weights that it holds already are not written again.
        """
        path.parent.mkdir(parents=True, exist_ok=True)
        self.tidy()
        shared = self._take_shared(sharing) if sharing else []
        ir.save(
            self.model,
            path,
            external_data=path.with_suffix(".weights").name,
            size_threshold_bytes=_INLINE_BELOW_BYTES,
            alignment=_ALIGNMENT_BYTES,
        )
        if shared:
            saved = onnx.load(path, load_external_data=False)
            saved.graph.initializer.extend(shared)
            path.write_bytes(saved.SerializeToString())

    def save_without_weights(self, path: Path) -> None:
        """Write a loaded graph into the folder that it came from, where it shares the weights file."""
        ir.save(self.model, path)

    def release(self) -> None:
        """Let go of the weights. A graph is a cycle, which would keep gigabytes until the collector next ran."""
        for value in self.ir.initializers.values():
            value.const_value = None

    def node(
        self, operator: str, operands: Sequence[Operand], domain: str, attributes: dict[str, Any], outputs: int
    ) -> Sequence[Value]:
        inputs = [self.constant(operand) if isinstance(operand, np.ndarray) else operand for operand in operands]
        results = [ir.val(self._fresh_name(operator)) for _ in range(outputs)]
        node = ir.node(operator, inputs, attributes, domain=domain, outputs=results, name=results[0].name)
        node.metadata_props.update(self._metadata)
        self.ir.append(node)
        return results

    @contextmanager
    def marking(self, metadata: dict[str, str]) -> Iterator[None]:
        """The nodes that are added within get this metadata."""
        before, self._metadata = self._metadata, self._metadata | metadata
        try:
            yield
        finally:
            self._metadata = before

    def _take_shared(self, other: Path) -> list[onnx.TensorProto]:
        """Remove the constants that `other` has in its weights file, and return references to those."""
        stored = [value.const_value for value in ir.load(other).graph.initializers.values()]
        by_content = {_content(tensor): tensor for tensor in stored if isinstance(tensor, ir.ExternalTensor)}
        for tensor in by_content.values():
            tensor.release()
        references = []
        for name, value in list(self.ir.initializers.items()):
            if value.const_value is not None and (twin := by_content.get(_content(value.const_value))) is not None:
                references.append(ir.serde.serialize_tensor(twin))
                references[-1].name = name
                del self.ir.initializers[name]
                value.const_value = None
        return references

    def _fresh_name(self, stem: str) -> str:
        return next(name for number in self._numbers if (name := f"{stem}_{number}") not in self._taken)


def is_constant(value: Value | None) -> bool:
    return value is not None and value.const_value is not None


def constant_array(value: Value | None) -> Array:
    assert value is not None and value.const_value is not None
    return value.const_value.numpy()


def only_consumer(value: Value) -> ir.Node | None:
    return value.consumers()[0] if len(value.uses()) == 1 else None


def reroute(value: Value, detour: Callable[[Value], Value]) -> None:
    """The nodes that read `value` read what `detour` makes of it instead."""
    uses, replacement = list(value.uses()), detour(value)
    for node, index in uses:
        node.replace_input_with(index, replacement)


def _content(tensor: ir.TensorProtocol) -> tuple[object, ...]:
    return tensor.dtype, tuple(tensor.shape), hashlib.sha256(tensor.tobytes()).digest()
