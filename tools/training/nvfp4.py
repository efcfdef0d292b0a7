"""PyTorch layers that compute as NVFP4 does, can be trained through the rounding, and export as TensorRT reads them."""

import copy
import itertools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from onnx_ir.passes.common import LiftConstantsToInitializersPass
from torch import Tensor, nn
from torch.nn import functional

from taktd.engines.graph.builder import Graph, constant_array, is_constant
from taktd.engines.quantize import formats
from taktd.engines.quantize.gpu import nvfp4_operands
from tools.training.common import export

BLOCK = formats.NVFP4_BLOCK
# Room above what calibration saw, which also leaves training some.
_HEADROOM = 4
_Layer = nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d


def rounded(x: Tensor, peak: float) -> Tensor:
    """In blocks along the last axis. The gradient passes as if nothing had happened."""
    with torch.no_grad():
        blocks, whole = x.unflatten(-1, (-1, BLOCK)), float(formats.nvfp4_global_scale(peak))
        scales = (blocks.abs().amax(-1, keepdim=True) / (whole * formats.FP4_MAX)).clamp_(2.0**-9, formats.FP8_MAX)
        steps = scales.to(torch.float8_e4m3fn).float() * whole
        levels = (blocks / steps).clamp_(-formats.FP4_MAX, formats.FP4_MAX)
        # E2M1 has steps of 0.5 up to 2, of 1 up to 4, and then 6.
        spacing = levels.abs().mul_(0.5).floor_().clamp_(0.5, 2)
        error = (levels.div_(spacing).round_() * spacing * steps).flatten(-2) - x
    return x + error


class Quantized(nn.Module):
    """A linear layer or a convolution with its weights and its input in NVFP4."""

    def __init__(self, layer: _Layer) -> None:
        super().__init__()
        self.layer, self.mode = layer, "rounding"
        self.register_buffer("peak", torch.zeros(()))

    @property
    def matrix(self) -> Tensor:
        """(kernel places × inputs, outputs)"""
        return self.layer.weight.detach().movedim(1, -1).flatten(1).T.contiguous()

    def forward(self, x: Tensor) -> Tensor:
        layer = self.layer
        if self.mode == "calibrating":
            self.peak = torch.maximum(self.peak, _HEADROOM * x.detach().abs().max())
            return layer(x)
        if self.mode == "exporting":
            return self._as_product(x)
        axis = -1 if isinstance(layer, nn.Linear) else 1
        weight = rounded(layer.weight.movedim(1, -1), layer.weight.abs().max().item()).movedim(-1, 1)
        x = rounded(x.movedim(axis, -1), self.peak.item()).movedim(-1, axis)
        return torch.func.functional_call(layer, {"weight": weight}, x)

    def _as_product(self, x: Tensor) -> Tensor:
        """TensorRT has NVFP4 for matrix products only, so a convolution's windows are laid out as rows."""
        layer = self.layer
        if not isinstance(layer, nn.Linear):
            x = functional.pad(x, [pad for pad in reversed(layer.padding) for _ in "ab"]).permute(
                0, *range(2, x.dim()), 1
            )
            sizes = zip(map(int, x.shape[1:-1]), layer.kernel_size, layer.stride, strict=True)
            starts = [
                [slice(at, size - kernel + 1 + at, stride) for at in range(kernel)] for size, kernel, stride in sizes
            ]
            x = torch.cat([x[(slice(None), *window)] for window in itertools.product(*starts)], -1)
        shape = list(map(int, x.shape))
        y = x.reshape(1, math.prod(shape[:-1]), shape[-1]) @ self.exported
        y = (y if layer.bias is None else y + layer.bias).reshape(*shape[:-1], self.exported.shape[1])
        return y if isinstance(layer, nn.Linear) else y.permute(0, y.dim() - 1, *range(1, y.dim() - 1))


def quantized(
    module: nn.Module, calibration: Iterable[Sequence[Tensor]], keep_float: Collection[str] = ()
) -> nn.Module:
    """A copy. Layers stay in float if `keep_float` names them, or if blocks of 16 do not divide their inputs."""
    twin = copy.deepcopy(module).requires_grad_()
    names = dict(twin.named_modules())
    if unknown := set(keep_float) - names.keys():
        raise ValueError(f"keep_float: the module has no layer {sorted(unknown)}")
    for name, layer in names.items():
        if name and name not in keep_float and _is_suited(layer):
            twin.set_submodule(name, Quantized(layer))
    if not _set_mode(twin, "calibrating"):
        raise ValueError(
            f"{type(module).__name__} has no plain linear layer or convolution with inputs in blocks of 16"
        )
    with torch.no_grad():
        for inputs in calibration:
            twin.eval()(*inputs)
    _set_mode(twin, "rounding")
    return twin


def export_nvfp4(module: nn.Module, path: Path, inputs: Mapping[str, Tensor], outputs: Sequence[str]) -> None:
    twin = copy.deepcopy(module)
    by_weights = {}
    for layer in _set_mode(twin, "exporting"):
        layer.exported = layer.matrix
        by_weights[layer.exported.numpy().tobytes()] = layer
    export(twin, plain := path.with_suffix(".float.onnx"), inputs, outputs)
    graph = Graph.load(plain)
    plain.unlink()
    LiftConstantsToInitializersPass()(graph.model)
    for node in [node for node in graph.ir if node.op_type == "MatMul" and is_constant(node.inputs[1])]:
        weight = constant_array(node.inputs[1])
        if (layer := by_weights.get(weight.tobytes())) is not None:
            levels = formats.to_nvfp4(weight, np.ones(len(weight), np.float32), peak_levels=(formats.FP4_MAX,))
            for index, operand in enumerate(nvfp4_operands(graph, node.inputs[0], layer.peak.item(), levels)):
                node.replace_input_with(index, operand)
    graph.save(path)


def _is_suited(layer: nn.Module) -> bool:
    """A subclass may pad or cache in ways that the export would lose."""
    if type(layer) not in _Layer.__args__ or layer.weight.shape[1] % BLOCK:
        return False
    return isinstance(layer, nn.Linear) or (
        (layer.groups, max(layer.dilation), layer.padding_mode) == (1, 1, "zeros")
        and not isinstance(layer.padding, str)
    )


def _set_mode(module: nn.Module, mode: str) -> list[Quantized]:
    layers = [layer for layer in module.modules() if isinstance(layer, Quantized)]
    for layer in layers:
        layer.mode = mode
    return layers
