"""Quantizes a PyTorch encoder and decoder to NVFP4 without moving the latents that a policy reads.

    pip install '.[export]'
    python -m tools.training.two_stage MODULE:FUNCTION FOLDER

FUNCTION returns a Pair. FOLDER gets encoder.onnx and decoder.onnx, for a manifest and `taktd convert --reference`.

Trained together on reconstruction, the two are free to agree on new latents. So the encoder first learns to give its
float twin's latents. It is then frozen, and the decoder learns to do with what it gives.
"""

import argparse
import pkgutil
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from tools.training.common import optimize
from tools.training.nvfp4 import export_nvfp4, quantized

_CALIBRATION_BATCHES = 8
PEAK_RATE = 5e-4


@dataclass(frozen=True)
class Pair:
    encoder: nn.Module
    """Gives one tensor. For a VAE, wrap it so that it gives the mean."""
    decoder: nn.Module
    draw: Callable[[], tuple[Mapping[str, Tensor], Tensor]]
    """A new batch: the encoder's inputs, by name and in order, and what the decoder should give for them."""
    loss: Callable[[Tensor, Tensor], Tensor] = functional.mse_loss
    """Of the reconstruction."""
    float_in_encoder: Collection[str] = ()
    float_in_decoder: Collection[str] = ()
    """The names of layers to leave alone."""


@torch.no_grad()
def rounded_directly(pair: Pair) -> Pair:
    """With no training. The pair itself is not changed."""
    batches = [tuple(pair.draw()[0].values()) for _ in range(_CALIBRATION_BATCHES)]
    latents = [[pair.encoder.eval()(*inputs)] for inputs in batches]
    encoder = quantized(pair.encoder, batches, pair.float_in_encoder)
    return replace(pair, encoder=encoder, decoder=quantized(pair.decoder, latents, pair.float_in_decoder))


def two_stage(pair: Pair, steps: int, peak_rate: float = PEAK_RATE) -> Pair:
    """`steps` for each stage."""
    rounded = rounded_directly(pair)

    def drift() -> dict[str, Tensor]:
        inputs = pair.draw()[0].values()
        with torch.no_grad():
            wanted = pair.encoder(*inputs)
        return {"squared drift": (rounded.encoder(*inputs) - wanted).square().mean() / wanted.square().mean()}

    def reconstruction() -> dict[str, Tensor]:
        inputs, wanted = pair.draw()
        with torch.no_grad():
            latents = rounded.encoder(*inputs.values())
        return {"reconstruction": pair.loss(rounded.decoder(latents), wanted)}

    optimize(rounded.encoder.parameters(), drift, steps, peak_rate)
    optimize(rounded.decoder.parameters(), reconstruction, steps, peak_rate)
    return rounded


def export_pair(pair: Pair, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    inputs = {name: batch[:1] for name, batch in pair.draw()[0].items()}
    export_nvfp4(pair.encoder, folder / "encoder.onnx", inputs, ["latent"])
    export_nvfp4(pair.decoder, folder / "decoder.onnx", {"latent": pair.encoder(*inputs.values()).detach()}, ["frame"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("function", metavar="MODULE:FUNCTION")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=1000, help="for each stage")
    parser.add_argument("--rate", type=float, default=PEAK_RATE, help="the peak learning rate")
    arguments = parser.parse_args()
    if arguments.steps < 40 or not 0 < arguments.rate < 1:
        parser.error("expected at least 40 steps, and a rate between 0 and 1")
    try:
        make_pair = pkgutil.resolve_name(arguments.function)
        arguments.folder.mkdir(parents=True, exist_ok=True)
    except (ImportError, AttributeError, ValueError, OSError) as error:
        parser.error(str(error))
    if taken := sorted(arguments.folder.glob("??coder.onnx")):
        parser.error(f"{taken[0]} exists, and may be the float model. Choose another folder.")
    torch.manual_seed(0)
    export_pair(two_stage(make_pair(), arguments.steps, arguments.rate), arguments.folder)


if __name__ == "__main__":
    main()
