"""Trains the built-in segmenter on the simulator's own masks, and converts it into engines/builtin.

    pip install '.[sim,export]'
    python -m tools.training.sim_segmenter.train WORK_FOLDER

WORK_FOLDER keeps the pictures and the weights. Whichever of them is there already is not made again.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from taktd.engines.builtin import SIM_SEGMENTER
from taktd.engines.convert.options import ConvertOptions
from taktd.engines.convert.pipeline import convert
from taktd.robots.sim.graphics import require_simulator
from taktd.robots.sim.tasks import CAMERA, FRAME_PX, LABELS
from taktd.runtime.evaluation.episodes import FIRST_TRAINING_SEED
from tools.training.common import export, optimize
from tools.training.sim_segmenter.network import SIZE_PX, Segmenter

_EPISODE_TICKS, _FRAME_EVERY_TICKS = 100, 12
_BATCH, _CROP_PX, _STORED_CASES = 12, 128, 3
_MANIFEST = f"""
format_version = 1
kind = "segmentation"
file = "segmenter.onnx"
labels = {json.dumps(LABELS)}
mean = 0.5
std = 0.5
resize = "stretch"
"""


def collect(episodes: int) -> dict[str, np.ndarray]:
    require_simulator()
    from taktd.robots.sim.robot import SimRobot
    from tools.training.sim_policy.wandering import wander

    with SimRobot(SIZE_PX) as robot:
        pairs = [
            (robot.observe()[CAMERA], robot.labels())
            for seed in range(FIRST_TRAINING_SEED, FIRST_TRAINING_SEED + episodes)
            for tick, _ in enumerate(wander(robot, seed, _EPISODE_TICKS), seed)
            if tick % _FRAME_EVERY_TICKS == 0
        ]
    return dict(zip(("frames", "labels"), map(np.stack, zip(*pairs, strict=True)), strict=True))


def as_pixels(frames: Tensor) -> Tensor:
    return frames.permute(0, 3, 1, 2) / 127.5 - 1


def train(frames: Tensor, labels: Tensor, steps: int) -> Segmenter:
    network, rng = Segmenter().to(memory_format=torch.channels_last), np.random.default_rng(0)

    def crop(index: int) -> tuple[Tensor, Tensor]:
        pixels = as_pixels(frames[index, None])
        if rng.random() < 0.25:  # As the policy's small frames look once they are enlarged.
            small = functional.interpolate(pixels, FRAME_PX, mode="nearest-exact")
            pixels = functional.interpolate(small, SIZE_PX, mode="bilinear")
        # Most of a frame is table, so most crops are placed around something else.
        places = np.argwhere(labels[index].numpy() >= (rng.random() < 0.8))
        corner = (rng.choice(places) - rng.integers(_CROP_PX, size=2)).clip(0, SIZE_PX - _CROP_PX)
        rows, columns = (slice(start, start + _CROP_PX) for start in corner)
        return pixels[0, :, rows, columns], labels[index, rows, columns]

    def losses() -> dict[str, Tensor]:
        pixels, truth = map(torch.stack, zip(*map(crop, rng.integers(len(frames), size=_BATCH)), strict=True))
        logs = network(pixels.contiguous(memory_format=torch.channels_last)).contiguous().log_softmax(1)
        chances, wanted = logs.exp(), truth[:, None] == torch.arange(len(LABELS))[:, None, None]
        dice = (2 * (chances * wanted).sum((0, 2, 3)) + 1) / (chances.sum((0, 2, 3)) + wanted.sum((0, 2, 3)) + 1)
        return {"entropy": 3 * functional.nll_loss(logs, truth.long()), "dice": 1 - dice.mean()}

    optimize(network.parameters(), losses, steps, peak_rate=8e-3)
    return network


def write_bundle(network: Segmenter, frames: Tensor, folder: Path) -> None:

    export(network, folder / "segmenter.onnx", {"pixels": as_pixels(frames[:1])}, ["logits"])
    (folder / "segmenter.toml").write_text(_MANIFEST)
    (folder / "cases").mkdir(exist_ok=True)
    for number, frame in enumerate(frames[5 :: len(frames) // _STORED_CASES + 9][:_STORED_CASES]):
        winners = network(as_pixels(frame[None]))[0].argmax(0).numpy()
        np.savez(folder / f"cases/{number}.npz", frame=frame.numpy(), masks=winners == np.c_[: len(LABELS)][..., None])
    options = ConvertOptions(cases=folder / "cases", replace=True)
    print(convert(str(folder / "segmenter.toml"), SIM_SEGMENTER, options)[1].figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--episodes", type=int, default=300)
    parser.add_argument("--steps", type=int, default=2500)
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    pictures, weights = arguments.folder / "pictures.npz", arguments.folder / "segmenter.pt"
    if not pictures.exists():
        arguments.folder.mkdir(parents=True, exist_ok=True)
        np.savez(pictures, **collect(arguments.episodes))
    frames, labels = map(torch.from_numpy, np.load(pictures).values())
    torch.manual_seed(0)
    torch.set_num_threads(arguments.threads)
    if not weights.exists():
        torch.save(train(frames, labels, arguments.steps).state_dict(), weights)
    network = Segmenter()
    network.load_state_dict(torch.load(weights))
    print(f"{len(frames)} frames, {sum(weight.numel() for weight in network.parameters()):,} parameters")
    write_bundle(network.eval(), frames, arguments.folder)


if __name__ == "__main__":
    main()
