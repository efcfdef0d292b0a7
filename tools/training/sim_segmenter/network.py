"""A small U-Net. Nearly all of its weights are at a sixteenth of the resolution, where they cost little."""

from torch import Tensor, nn
from torch.nn import functional

from taktd.robots.sim.tasks import LABELS

SIZE_PX = 256


def _layer(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, (kernel - stride + 1) // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class Segmenter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.half_size = _layer(3, 16, 4, 2)
        self.quarter = _layer(16, 24, 2, 2)
        self.eighth = nn.Sequential(_layer(24, 32, 3, 2), _layer(32, 32))
        self.sixteenth = nn.Sequential(_layer(32, 64, 3, 2), _layer(64, 64), _layer(64, 64), _layer(64, 32, 1))
        self.up_eighth = nn.Sequential(_layer(32, 32), _layer(32, 24, 1))
        self.up_quarter = nn.Sequential(_layer(24, 24), _layer(24, 16, 1))
        self.up_half = _layer(16, 16, 1)
        self.classify = nn.Conv2d(16, 4 * len(LABELS), 1)

    def forward(self, pixels: Tensor) -> Tensor:
        """From RGB in [-1, 1] to a logit for each label and pixel."""
        half = self.half_size(pixels)
        quarter = self.quarter(half)
        eighth = self.eighth(quarter)
        x = self.up_eighth(eighth + _doubled(self.sixteenth(eighth)))
        x = self.up_half(half + _doubled(self.up_quarter(quarter + _doubled(x))))
        return _shuffled(self.classify(x))


def _doubled(x: Tensor) -> Tensor:
    return functional.interpolate(x, scale_factor=2.0)


def _shuffled(x: Tensor) -> Tensor:
    """torch.pixel_shuffle by 2, as two moves of one axis each, which ONNX Runtime does faster than DepthToSpace."""
    batch, _, height, width = map(int, x.shape)
    x = x.reshape(-1, 2, height * width).transpose(1, 2).reshape(-1, 2, height, 2 * width)
    return x.transpose(1, 2).reshape(batch, -1, 2 * height, 2 * width)
