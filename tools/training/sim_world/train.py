"""Trains the built-in world model on the simulator, and converts it into engines/builtin.

    pip install '.[sim,export]'
    python -m tools.training.sim_world.train WORK_FOLDER

WORK_FOLDER keeps the episodes and the weights. Whichever of them is there already is not made again.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from taktd.robots.sim.graphics import require_simulator
from tools.training.common import optimize
from tools.training.sim_world.bundle import write_builtin
from tools.training.sim_world.networks import (
    FACT_CENTRES,
    FACT_UNITS,
    Decoder,
    Dynamics,
    Encoder,
    as_pixels,
    encode_all,
)

Episodes = dict[str, Tensor]

_FRAME_BATCH, _ROLLOUT_BATCH, _ROLLOUT_FRAMES = 24, 128, 3
_FACTS = len(FACT_UNITS)


def load_episodes(folder: Path, count: int) -> Episodes:
    if not (path := folder / "episodes.npz").exists():
        require_simulator()
        from tools.training.sim_world.episodes import collect

        folder.mkdir(parents=True, exist_ok=True)
        np.savez(path, **collect(count))
    episodes = {key: torch.from_numpy(array) for key, array in np.load(path).items()}
    return episodes | {"facts": (torch.cat([episodes["states"], episodes["places"]], 2) - FACT_CENTRES) / FACT_UNITS}


def at_frames(episodes: Episodes, key: str) -> Tensor:
    """One row for each frame of each episode."""
    return episodes[key][:, :: episodes[key].shape[1] // episodes["frames"].shape[1]].flatten(0, 1)


def trained(module: nn.Module, path: Path, train: Callable[[], None]) -> None:
    if not path.exists():
        train()
        torch.save(module.state_dict(), path)
    module.load_state_dict(torch.load(path))


def train_autoencoder(encoder: Encoder, decoder: Decoder, episodes: Episodes, steps: int) -> None:
    frames, states, facts = (at_frames(episodes, key) for key in ("frames", "states", "facts"))
    decoder.table.data = as_pixels(frames[::97]).median(0).values.contiguous()

    def losses() -> dict[str, Tensor]:
        batch = torch.randint(len(frames), (_FRAME_BATCH,))
        pixels = as_pixels(frames[batch])
        latents = encoder(pixels, states[batch])
        return {
            "pixels": 50 * functional.mse_loss(decoder(latents), pixels),
            "facts": functional.smooth_l1_loss(latents[:, :_FACTS], facts[batch], beta=0.1),
            "free": 0.2 * latents[:, _FACTS:].square().mean(),
        }

    optimize([*encoder.parameters(), *decoder.parameters()], losses, steps, peak_rate=3e-3)


def train_dynamics(dynamics: Dynamics, encoder: Encoder, episodes: Episodes, steps: int) -> None:
    """On the frozen encoder's latents. Between two frames, the true places stand in for them."""
    count, frames = episodes["frames"].shape[:2]
    latents = encode_all(encoder, *(at_frames(episodes, key) for key in ("frames", "states"))).unflatten(0, (count, -1))
    period = episodes["actions"].shape[1] // frames

    def losses() -> dict[str, Tensor]:
        chosen, first = (torch.randint(end, (_ROLLOUT_BATCH,)) for end in (count, frames - _ROLLOUT_FRAMES))
        latent, errors = latents[chosen, first], []
        for ahead in range(1, period * _ROLLOUT_FRAMES + 1):
            tick = first * period + ahead
            latent = dynamics(latent, episodes["actions"][chosen, tick - 1])
            truth = episodes["facts"][chosen, tick] if ahead % period else latents[chosen, tick // period]
            errors.append(functional.smooth_l1_loss(latent[:, : truth.shape[1]], truth, beta=0.05))
        return {"latents": torch.stack(errors).mean()}

    optimize(dynamics.parameters(), losses, steps, peak_rate=2e-3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--episodes", type=int, default=1500)
    parser.add_argument("--autoencoder-steps", type=int, default=9000)
    parser.add_argument("--dynamics-steps", type=int, default=8000)
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    folder, episodes = arguments.folder, load_episodes(arguments.folder, arguments.episodes)
    torch.manual_seed(0)
    torch.set_num_threads(arguments.threads)
    encoder, decoder, dynamics = Encoder(), Decoder(), Dynamics()
    trained(
        nn.ModuleList([encoder, decoder]),
        folder / "autoencoder.pt",
        lambda: train_autoencoder(encoder, decoder, episodes, arguments.autoencoder_steps),
    )
    trained(
        dynamics, folder / "dynamics.pt", lambda: train_dynamics(dynamics, encoder, episodes, arguments.dynamics_steps)
    )
    write_builtin(encoder, dynamics, decoder, episodes, folder)


if __name__ == "__main__":
    main()
