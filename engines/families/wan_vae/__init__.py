"""The Wan2.1 video VAE in diffusers' format. Its latents are the posterior's mean, as diffusers' `mode()`."""

import itertools
from typing import Literal

from pydantic import Field, PositiveInt, model_validator

from taktd.engines.documents import parse
from taktd.engines.errors import CheckpointError
from taktd.engines.families.checkpoint.config import NoEffect, Strict
from taktd.engines.families.checkpoint.interface import Hints
from taktd.engines.families.checkpoint.source import Source
from taktd.engines.families.checkpoint.tensors import Tensors
from taktd.engines.families.recipe import Recipe, latent_space_of
from taktd.engines.families.wan_vae.chain import Chain
from taktd.engines.kinds.inputs import ImageSize
from taktd.engines.kinds.world.spec import Latent, WorldCamera, WorldSpec

_INPUT = "video"
_DEFAULT_SIZE = (256, 256)
_FRAMES_PER_LATENT = 4


class _Config(Strict):
    base_dim: PositiveInt
    decoder_base_dim: PositiveInt | None = None
    z_dim: PositiveInt
    dim_mult: list[PositiveInt] = Field(min_length=3)
    num_res_blocks: PositiveInt
    attn_scales: list[float]
    temperal_downsample: list[bool]
    latents_mean: list[float]
    latents_std: list[float]
    # Wan2.2's VAE differs in these.
    is_residual: Literal[False] = False
    patch_size: None = None
    in_channels: Literal[3] = 3
    out_channels: Literal[3] = 3

    dropout: NoEffect = None
    clip_output: NoEffect = None
    scale_factor_temporal: NoEffect = None
    scale_factor_spatial: NoEffect = None

    @model_validator(mode="after")
    def _check(self) -> "_Config":
        if len(self.temperal_downsample) != len(self.dim_mult) - 1 or sum(self.temperal_downsample) != 2:
            raise ValueError(
                "temperal_downsample must have an entry between each two of dim_mult, and two that are true"
            )
        return self


def read(source: Source, hints: Hints) -> Recipe:
    hints.refuse_all_but("the Wan VAE", "size", "rename")
    inside = "" if source.find("config.json") else "vae/"
    document = {key: value for key, value in source.json(f"{inside}config.json").items() if not key.startswith("_")}
    config = parse(_Config, document, f"{source.name}/{inside}config.json", CheckpointError)
    (height, width), shrinking = hints.size or _DEFAULT_SIZE, 2 ** (len(config.dim_mult) - 1)
    if height % shrinking or width % shrinking:
        raise CheckpointError(f"--size: expected multiples of {shrinking}, got {height}x{width}")
    if set(hints.rename.values()) - {_INPUT}:
        raise CheckpointError(f"--rename: the model's only input is {_INPUT!r}")
    path = source.require(f"{inside}diffusion_pytorch_model.safetensors")
    tensors, size = Tensors(path), ImageSize(height=height, width=width)
    latent = (config.z_dim, height // shrinking, width // shrinking)
    statistics = {"mean": config.latents_mean, "std": config.latents_std}
    spec = WorldSpec(
        cameras=[WorldCamera(name=_INPUT, size=size, resize="exact")],
        vectors=[],
        rename=dict(hints.rename),
        latent=Latent(shape=list(latent), space=latent_space_of(path), statistics=statistics),
        frames_per_latent=_FRAMES_PER_LATENT,
        dynamics=None,
        decoded_size=size,
    )
    stages = [*_encoder(tensors, config, height, width).stages, *_decoder(tensors, config, latent).stages]
    notes = [] if hints.size else [f"It takes frames of {height}x{width}. --size sets another size."]
    return Recipe("wan_vae", spec, stages, tensors, notes)


def _encoder(tensors: Tensors, config: _Config, height: int, width: int) -> Chain:
    chain, weights, numbers = Chain("encoder", (3, height, width)), tensors / "encoder", itertools.count()
    chain.from_frame(weights / "conv_in", config.base_dim)
    for level, multiple in enumerate(config.dim_mult):
        for _ in range(config.num_res_blocks):
            chain.residual(weights / "down_blocks" / next(numbers), config.base_dim * multiple)
            if 0.5**level in config.attn_scales:
                chain.attention(weights / "down_blocks" / next(numbers))
        if level < len(config.temperal_downsample):
            chain.shrink(weights / "down_blocks" / next(numbers), in_time=config.temperal_downsample[level])
    _middle(chain, weights / "mid_block")
    chain.to_latent(weights, tensors / "quant_conv", config.z_dim)
    return chain


def _decoder(tensors: Tensors, config: _Config, latent: tuple[int, int, int]) -> Chain:
    chain, weights, base = Chain("decoder", latent), tensors / "decoder", config.decoder_base_dim or config.base_dim
    chain.from_latent(tensors / "post_quant_conv", weights / "conv_in", base * config.dim_mult[-1])
    _middle(chain, weights / "mid_block")
    for level, multiple in enumerate(reversed(config.dim_mult)):
        for index in range(config.num_res_blocks + 1):
            chain.residual(weights / "up_blocks" / level / "resnets" / index, base * multiple)
        if level < len(config.temperal_downsample):
            chain.enlarge(
                weights / "up_blocks" / level / "upsamplers.0", in_time=config.temperal_downsample[-1 - level]
            )
    chain.to_pixels(weights)
    return chain


def _middle(chain: Chain, tensors: Tensors) -> None:
    chain.residual(tensors / "resnets.0", chain.shape[0])
    chain.attention(tensors / "attentions.0")
    chain.residual(tensors / "resnets.1", chain.shape[0])
