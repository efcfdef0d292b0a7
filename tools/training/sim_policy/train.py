"""Trains the built-in policy on the simulator, and converts it into engines/builtin.

    pip install '.[sim,export]'
    python -m tools.training.sim_policy.train WORK_FOLDER

WORK_FOLDER keeps the demonstrations and the checkpoint. Whichever of them is there already is not made again.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

from taktd.robots.sim.graphics import require_simulator
from tools.training.sim_policy.checkpoint import SIZES, Normalizers, word_ids, write_checkpoint, write_package_bundles
from tools.training.sim_policy.network import KeypointFlow

_BATCH = 48
_NOISES_PER_FRAME = 4
_PEAK_LEARNING_RATE = 2e-3
_PLACE_UNIT_M = 0.05


def train(samples: dict[str, np.ndarray], normalizers: Normalizers, steps: int) -> KeypointFlow:
    frames, tasks = torch.from_numpy(samples["frames"]), torch.from_numpy(samples["tasks"])
    states = torch.from_numpy(normalizers.state(samples["states"]))
    chunks = torch.from_numpy(normalizers.actions(samples["chunks"])).flatten(1)
    # Where things are, seen from the hand. Only training has it: it teaches the keypoints what to look for.
    places = torch.from_numpy((samples["places"] - np.tile(samples["states"][:, :3], 4)) / np.float32(_PLACE_UNIT_M))
    words = word_ids()

    network = KeypointFlow(SIZES, states.shape[1], chunks.shape[1]).to(memory_format=torch.channels_last)
    locate = torch.nn.Linear(SIZES.width, places.shape[1])
    parameters = [*network.parameters(), *locate.parameters()]
    optimizer = torch.optim.AdamW(parameters, betas=(0.9, 0.99), weight_decay=0.02, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, _PEAK_LEARNING_RATE, total_steps=steps, pct_start=0.03, cycle_momentum=False
    )
    started_s, summed = time.monotonic(), torch.zeros(2)
    for step in range(1, steps + 1):
        batch = torch.randint(len(frames), (_BATCH,))
        context = network.encode(frames[batch], words[tasks[batch]], states[batch])
        clean = chunks[batch].expand(_NOISES_PER_FRAME, -1, -1)
        # Most of the weight near pure noise, where the observation has to decide the chunk.
        flow_time = 1 - 0.92 * torch.rand(_NOISES_PER_FRAME, _BATCH, 1) ** 1.5
        noisy = torch.lerp(clean, torch.randn(clean.shape), flow_time)
        flow_loss = ((network.denoise(context, noisy, flow_time) - clean) ** 2 / flow_time.clamp(min=0.25)).mean()
        place_loss = functional.smooth_l1_loss(locate(context), places[batch], beta=0.1)
        optimizer.zero_grad()
        (flow_loss + 0.5 * place_loss).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        schedule.step()
        summed += torch.stack([flow_loss, place_loss]).detach()
        if step % 500 == 0:
            flow, place = (summed / 500).tolist()
            print(f"{time.monotonic() - started_s:5.0f} s  step {step}  flow {flow:.4f}  place {place:.4f}", flush=True)
            summed.zero_()
    return network.eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--episodes", type=int, default=2000)
    parser.add_argument("--steps", type=int, default=16000)
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    saved, checkpoint = arguments.folder / "demonstrations.npz", arguments.folder / "checkpoint"
    if not saved.exists():
        require_simulator()
        from tools.training.sim_policy.demonstrations import collect

        arguments.folder.mkdir(parents=True, exist_ok=True)
        np.savez(saved, **collect(arguments.episodes, arguments.threads))
    if not checkpoint.exists():
        samples = dict(np.load(saved))
        print(f"{len(samples['frames'])} frames", flush=True)
        torch.manual_seed(0)
        torch.set_num_threads(arguments.threads)
        normalizers = Normalizers.of(samples)
        write_checkpoint(checkpoint, train(samples, normalizers, arguments.steps), normalizers, samples)
    write_package_bundles(checkpoint)


if __name__ == "__main__":
    main()
