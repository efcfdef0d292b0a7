"""The built-in policy in PyTorch. engines/families/keypoint_flow.py builds the same network in ONNX."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from taktd.engines.families.keypoint_flow import KeypointFlowSizes


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(functional.silu(self.up(self.norm(x))))


class KeypointFlow(nn.Module):
    def __init__(self, sizes: KeypointFlowSizes, state_size: int, chunk_values: int) -> None:
        super().__init__()
        self.sizes = sizes
        width, inputs = sizes.width, [3, *sizes.channels]
        self.convolutions = nn.ModuleList(
            nn.Conv2d(inputs[index], channels, kernel, stride, kernel // 2)
            for index, (channels, kernel, stride) in enumerate(sizes.convolutions)
        )
        self.words = nn.Embedding(sizes.vocabulary, sizes.word_width, padding_idx=0)
        self.context_in = nn.Linear(2 * sizes.channels[-1] + sizes.word_width + state_size, width)
        self.context_blocks = nn.ModuleList(Block(width) for _ in range(sizes.context_blocks))
        self.actions_in, self.time_in = nn.Linear(chunk_values, width), nn.Linear(sizes.time_waves, width)
        self.step_blocks = nn.ModuleList(Block(width) for _ in range(sizes.step_blocks))
        self.norm, self.actions_out = nn.LayerNorm(width), nn.Linear(width, chunk_values)

    def encode(self, frames: Tensor, words: Tensor, states: Tensor) -> Tensor:
        """`frames` is uint8 (batch, height, width, 3); `states` is normalised."""
        x = frames.permute(0, 3, 1, 2) / 127.5 - 1
        for index, convolution in enumerate(self.convolutions):
            x = convolution(x.relu() if index else x)
        grid = torch.cartesian_prod(*(torch.linspace(-1, 1, side) for side in x.shape[2:])) * self.sizes.keypoint_range
        keypoints = (x.flatten(2).softmax(-1) @ grid).flatten(1)
        x = self.context_in(torch.cat([keypoints, self.words(words).sum(1), states], 1))
        for block in self.context_blocks:
            x = block(x)
        return x

    def denoise(self, context: Tensor, noisy: Tensor, time: Tensor) -> Tensor:
        """The finished chunk, flattened. Time runs from 1 (noise) to 0."""
        waves = torch.cos(math.pi * time * torch.arange(self.sizes.time_waves))
        x = context + self.actions_in(noisy) + self.time_in(waves)
        for block in self.step_blocks:
            x = block(x)
        return self.actions_out(self.norm(x))

    def solve(self, context: Tensor, noise: Tensor, steps: int) -> Tensor:
        x = noise
        for step in range(steps):
            time = torch.tensor([[1 - step / steps]])
            x = x - (x - self.denoise(context, x, time)) / time / steps
        return x
