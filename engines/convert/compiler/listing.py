"""The kernels of a plan, read from the builder's verbose log. Without a GPU, nothing else lists them."""

import math
import re
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

_LAYER = re.compile(r"^Name: (.*?), LayerType: (\w+),(.*?)Outputs:(.*)$", re.MULTILINE)
_TENSOR = re.compile(r"Dimensions: \[([-\d,]*)\].*?Datatype: (\w+)")
_NODE = re.compile(r"\[ONNX Layer: (.*?)\](?=[\x1e\x1f]|$)")
_LAUNCHES_NOTHING = ("NoOp", "shape_call", "signal", "wait")
_BITS = {"Double": 64, "Int64": 64, "Float": 32, "Int32": 32, "Half": 16, "BFloat16": 16, "Int4": 4, "FP4E2M1": 4}
# NVFP4 comes first, since its scales are FP8.
_NARROW_FORMATS = {"FP4E2M1": "nvfp4", "FP8": "fp8", "Int8": "int8"}


class Tensor(NamedTuple):
    elements: int
    dtype: str


@dataclass(frozen=True)
class CompiledKernel:
    name: str
    is_generated: bool
    """Made by the compiler for element-wise work and reductions, as opposed to a product or a convolution."""
    reads: tuple[Tensor, ...]
    writes: tuple[Tensor, ...]
    nodes: frozenset[str]
    """The ONNX nodes that it does some of."""

    @property
    def is_fused_attention(self) -> bool:
        return "_mha" in self.name

    @property
    def traffic_bytes(self) -> float:
        """Each tensor once, less the rows of a table that are not looked up. Caches are ignored."""
        looks_up = self.is_generated and "Gath" in self.name
        most = max((tensor.elements for tensor in self.writes), default=0) if looks_up else math.inf
        return sum(min(elements, most) * _BITS.get(dtype, 8) / 8 for elements, dtype in (*self.reads, *self.writes))

    @property
    def number_format(self) -> str:
        """Of its products. Both operands must arrive in a format, except that INT4 is for weights alone."""
        operands = Counter(dtype for elements, dtype in self.reads if elements > 1)
        for dtype, name in _NARROW_FORMATS.items():
            if operands[dtype] > 1 and not self.is_generated:
                return name
        if operands["Int4"] and not self.is_generated:
            return "int4"
        if operands["BFloat16"] > 1:
            return "bf16"
        return "fp16" if sum(operands[dtype] for dtype in ("Half", *_NARROW_FORMATS)) > 1 else "fp32"


def kernels_in(log: str) -> list[CompiledKernel]:
    return [
        CompiledKernel(name, kind == "kgen", _tensors_in(reads), _tensors_in(rest), frozenset(_NODE.findall(rest)))
        for name, kind, reads, rest in _LAYER.findall(log)
        if kind not in _LAUNCHES_NOTHING
    ]


def _tensors_in(text: str) -> tuple[Tensor, ...]:
    """An axis that varies counts as one."""
    return tuple(
        Tensor(math.prod(abs(int(size)) for size in shape.split(",") if size), dtype)
        for shape, dtype in _TENSOR.findall(text)
    )
