"""The trained networks as ONNX files and a manifest, with PyTorch's answers to hold the bundle to."""

import json
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from taktd.engines.builtin import SIM_WORLD
from taktd.engines.convert.options import ConvertOptions
from taktd.engines.convert.pipeline import convert
from taktd.robots.sim.tasks import CAMERA, HZ, JOINTS, STATE, STATE_NAMES
from tools.training.common import export
from tools.training.sim_world.networks import LATENT, Decoder, Dynamics, Encoder, as_pixels, encode_all

_BATCH, _STORED_CASES, _CASE_STEPS = 8, 3, 8
_SURPRISE_STEPS, _FALSE_ALARMS = 4, 1e-3
AUTOENCODER_MANIFEST = f"""
format_version = 1
kind = "world"

[encoder]
file = "encoder.onnx"
inputs.pixels = {{ kind = "image", name = "{CAMERA}", mean = 0.5, std = 0.5, resize = "exact" }}
inputs.state = {{ kind = "vector", name = "{STATE}", mean = 0, std = 1, joints = {json.dumps(STATE_NAMES)} }}

[decoder]
file = "decoder.onnx"
mean = 0.5
std = 0.5
"""
_DYNAMICS_MANIFEST = f"""
[dynamics]
file = "dynamics.onnx"
latent = "latent"
action = "action"
mean = 0
std = 1
joints = {json.dumps(JOINTS)}
fps = {HZ}
space = "velocity"

[surprise]
steps = {_SURPRISE_STEPS}
"""


@torch.no_grad()
def write_builtin(
    encoder: Encoder, dynamics: Dynamics, decoder: Decoder, episodes: dict[str, Tensor], folder: Path
) -> None:
    latents = torch.zeros(_BATCH, LATENT)
    seen = {"pixels": as_pixels(episodes["frames"][0, :1]), "state": episodes["states"][0, :1]}
    export(encoder, folder / "encoder.onnx", seen, ["latent"])
    export(
        dynamics, folder / "dynamics.onnx", {"latent": latents, "action": torch.zeros(_BATCH, len(JOINTS))}, ["next"]
    )
    export(decoder, folder / "decoder.onnx", {"latent": latents[:1]}, ["frame"])
    threshold = _threshold(encoder, dynamics, episodes)
    (folder / "world.toml").write_text(f"{AUTOENCODER_MANIFEST}{_DYNAMICS_MANIFEST}threshold = {threshold:.2g}\n")
    (folder / "cases").mkdir(exist_ok=True)
    for number in range(_STORED_CASES):
        index = 4 + 5 * number
        frame, tick = episodes["frames"][number + 1, index], index * _SURPRISE_STEPS
        state, actions = (
            episodes["states"][number + 1, tick],
            episodes["actions"][number + 1, tick : tick + _CASE_STEPS],
        )
        rollout = [encoder(as_pixels(frame[None]), state[None])]
        for action in actions:
            rollout.append(dynamics(rollout[-1], action[None]))
        pixels = 127.5 * (decoder(rollout[0])[0].permute(1, 2, 0) + 1)
        answers = {"latents": rollout[0][0], "future": torch.cat(rollout[1:]), "pixels": pixels}
        np.savez(folder / f"cases/{number}.npz", **{CAMERA: frame, STATE: state, "actions": actions}, **answers)
    findings = convert(str(folder / "world.toml"), SIM_WORLD, ConvertOptions(cases=folder / "cases", replace=True))[1]
    print(f"threshold {threshold:.2g}; against PyTorch: {findings.figures}")


def _threshold(encoder: Encoder, dynamics: Dynamics, episodes: dict[str, Tensor]) -> float:
    """What one prediction in a thousand exceeds in the training episodes, where nothing is disturbed."""
    frames, states = episodes["frames"], episodes["states"][:, ::_SURPRISE_STEPS]
    latents = encode_all(encoder, frames.flatten(0, 1), states.flatten(0, 1)).unflatten(0, frames.shape[:2])
    predicted = latents[:, :-1].flatten(0, 1)
    for action in episodes["actions"].unflatten(1, (-1, _SURPRISE_STEPS))[:, :-1].flatten(0, 1).unbind(1):
        predicted = dynamics(predicted, action)
    return (predicted - latents[:, 1:].flatten(0, 1)).square().mean(1).sqrt().quantile(1 - _FALSE_ALARMS).item()
