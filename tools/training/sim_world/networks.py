"""The built-in world model in PyTorch. Frames are RGB in [-1, 1]; states and actions are in the robot's units."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from taktd.robots.sim.tasks import FRAME_PX, JOINTS, STATE_NAMES

LATENT = 32
_KEYPOINTS, _BLOBS, _BLOB_FEATURES, _GRID = 16, 32, 16, FRAME_PX // 2
_TABLE_CENTRE_M = (0.0, 0.7, 0.1)
# A latent's first values are the state and four places, in these units. The others are whatever helps the decoder.
FACT_CENTRES = torch.tensor([*_TABLE_CENTRE_M, 0.5, 0, 0, 0, *_TABLE_CENTRE_M * 4])
FACT_UNITS = torch.tensor([0.05] * 3 + [0.5] + [0.6] * 3 + [0.05] * 12)
_STATE = len(STATE_NAMES)


def as_pixels(frames: Tensor) -> Tensor:
    return frames.permute(0, 3, 1, 2) / 127.5 - 1


@torch.no_grad()
def encode_all(encoder: nn.Module, frames: Tensor, states: Tensor) -> Tensor:
    parts = zip(frames.split(256), states.split(256), strict=True)
    return torch.cat([encoder(as_pixels(part), part_states) for part, part_states in parts])


def perceptron(inputs: int, width: int, outputs: int) -> nn.Sequential:
    hidden = nn.Linear(inputs, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU()
    return nn.Sequential(*hidden, nn.Linear(width, outputs))


def _grid(side: int) -> Tensor:
    return torch.cartesian_prod(*[torch.linspace(-1, 1, side)] * 2)


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.convolutions = nn.Sequential(
            *(nn.Conv2d(3, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU()),
            *(nn.Conv2d(32, 32, 3, 1, 1), nn.ReLU(), nn.Conv2d(32, _KEYPOINTS, 1)),
        )
        self.mix = perceptron(2 * _KEYPOINTS + _STATE, 192, LATENT)
        self.register_buffer("grid", 4 * _grid(FRAME_PX // 4), persistent=False)

    def forward(self, pixels: Tensor, state: Tensor) -> Tensor:
        heat = (4 * self.convolutions(pixels)).flatten(2).softmax(-1)
        keypoints = torch.cat([(heat * axis).sum(-1) for axis in self.grid.T], 1)
        known = (state - FACT_CENTRES[:_STATE]) / FACT_UNITS[:_STATE]
        return torch.cat([known, self.mix(torch.cat([keypoints, known], 1))[:, _STATE:]], 1)


class Dynamics(nn.Module):
    """One tick."""

    def __init__(self) -> None:
        super().__init__()
        self.change = perceptron(LATENT + 6 + len(JOINTS), 256, LATENT)

    def forward(self, latent: Tensor, action: Tensor) -> Tensor:
        # Contact depends on where the object and its grip point are, seen from the hand.
        offsets = latent[:, _STATE : _STATE + 6] - torch.cat([latent[:, :3]] * 2, 1)
        return latent + 0.1 * self.change(torch.cat([latent, 2 * offsets, 4 * action], 1))


class Decoder(nn.Module):
    """Places Gaussian blobs, shapes them with two convolutions, and lays the result over a learnt table."""

    def __init__(self) -> None:
        super().__init__()
        self.blobs = perceptron(LATENT, 128, _BLOBS * (5 + _BLOB_FEATURES))
        self.places = nn.Linear(LATENT, 2 * _BLOBS)
        self.paint = nn.Sequential(nn.Conv2d(_BLOB_FEATURES, 32, 3, 1, 1), nn.ReLU(), nn.Conv2d(32, 16, 3, 1, 1))
        self.table = nn.Parameter(torch.zeros(3, FRAME_PX, FRAME_PX))
        rows, columns = _grid(_GRID).T
        self.register_buffer("axes", torch.stack([rows, columns]), persistent=False)

    def forward(self, latent: Tensor) -> Tensor:
        blobs = self.blobs(latent).reshape(-1, _BLOBS, 5 + _BLOB_FEATURES)
        centres = 0.15 * (self.places(latent).reshape(-1, _BLOBS, 2) + blobs[..., :2])
        down, right = self.axes[0] - centres[..., :1], self.axes[1] - centres[..., 1:]
        narrowness = 40 * torch.sigmoid(blobs[..., 2:4] - 1.5)
        along, across = narrowness[..., :1] * (down + blobs[..., 4:5] * right), narrowness[..., 1:] * right
        weights = torch.exp(-(along * along + across * across).clamp(max=20))
        canvas = (4 * blobs[..., 5:].transpose(1, 2) @ weights).reshape(-1, _BLOB_FEATURES, _GRID, _GRID)
        painted = functional.pixel_shuffle(self.paint(canvas), 2)
        return self.table + torch.sigmoid(4 * painted[:, 3:] - 2) * (painted[:, :3] - self.table)
