"""A policy that sees nothing but the world model's latents, to show what a change in them does."""

import json
import shutil
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from taktd.engines.builtin import SIM_POLICY, SIM_WORLD
from taktd.robots.sim.tasks import CAMERA, HZ, JOINTS, STATE, STATE_NAMES, TASKS
from tools.training.common import export, optimize
from tools.training.sim_policy.checkpoint import VOCABULARY, Normalizers, word_ids
from tools.training.sim_world.networks import LATENT, Encoder, encode_all, perceptron
from tools.training.sim_world.train import trained

_WORD_WIDTH, _WIDTH, _BATCH, _STEPS, _CASES = 16, 384, 256, 8000, 64


class Head(nn.Module):
    def __init__(self, rows: int) -> None:
        super().__init__()
        self.words = nn.Embedding(len(VOCABULARY), _WORD_WIDTH, padding_idx=0)
        self.act = perceptron(LATENT + 6 + len(STATE_NAMES) + _WORD_WIDTH, _WIDTH, rows * len(JOINTS))

    def forward(self, latent: Tensor, state: Tensor, words: Tensor) -> Tensor:
        offsets = latent[:, len(STATE_NAMES) : len(STATE_NAMES) + 6] - torch.cat([latent[:, :3]] * 2, 1)
        chunk = self.act(torch.cat([latent, 3 * offsets, state, self.words(words).sum(1)], 1))
        return chunk.reshape(len(latent), -1, len(JOINTS))


def write_head(encoder: Encoder, samples: dict[str, np.ndarray], folder: Path) -> Path:
    """Trains it on the demonstrations, unless it has been. Returns its manifest, which has `cases` beside it."""
    (folder / "cases").mkdir(parents=True, exist_ok=True)
    normalizers, head = Normalizers.of(samples), Head(rows := samples["chunks"].shape[1])
    latents = encode_all(encoder, torch.from_numpy(samples["frames"]), torch.from_numpy(samples["states"]))
    inputs = {
        "latent": latents,
        "state": torch.from_numpy(normalizers.state(samples["states"])),
        "words": word_ids()[samples["tasks"]],
    }
    chunks = torch.from_numpy(normalizers.actions(samples["chunks"]))

    def losses() -> dict[str, Tensor]:
        batch = torch.randint(len(chunks), (_BATCH,))
        return {
            "actions": functional.smooth_l1_loss(head(*(x[batch] for x in inputs.values())), chunks[batch], beta=0.1)
        }

    trained(head, folder / "head.pt", lambda: optimize(head.parameters(), losses, _STEPS, peak_rate=2e-3))
    export(head, folder / "head.onnx", {name: x[:1] for name, x in inputs.items()}, ["actions"])
    of_state, of_action = normalizers.of_state, normalizers.of_action
    for number, index in enumerate(np.random.default_rng(0).choice(len(chunks), _CASES, replace=False)):
        action = (
            head(*(x[index, None] for x in inputs.values()))[0].detach().numpy() * of_action["std"] + of_action["mean"]
        )
        observation = {
            CAMERA: samples["frames"][index],
            STATE: samples["states"][index],
            "task": TASKS[samples["tasks"][index]].instruction,
        }
        np.savez(folder / f"cases/{number}.npz", **observation, action=action, value_cache=latents[index, None])
    shutil.copyfile(SIM_POLICY["fp32"] / "tokenizer.json", folder / "tokenizer.json")
    (manifest := folder / "head.toml").write_text(f"""
        format_version = 1
        file = "head.onnx"
        precision = "fp32"
        inputs.latent = {{ kind = "latent", shape = [1, {LATENT}], encoder = {json.dumps(str(SIM_WORLD))} }}

        [inputs.state]
        kind = "state"
        name = "{STATE}"
        shape = [1, {len(STATE_NAMES)}]
        size = {len(STATE_NAMES)}
        joints = {json.dumps(STATE_NAMES)}
        mean = {of_state["mean"].tolist()}
        std = {of_state["std"].tolist()}

        [inputs.words]
        kind = "token_ids"
        name = "task"
        shape = [1, {word_ids().shape[1]}]
        tokenizer = "tokenizer.json"
        pad_id = 0
        ending = ""

        [outputs.actions]
        kind = "actions"
        shape = [1, {rows}, {len(JOINTS)}]
        size = {len(JOINTS)}
        mean = {of_action["mean"].tolist()}
        std = {of_action["std"].tolist()}
        joints = {json.dumps(JOINTS)}
        fps = {HZ}
        space = "velocity"
        execute_rows = 8
    """)
    return manifest
