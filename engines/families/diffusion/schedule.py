"""DDPM and DDIM as diffusers has them, as one update with a table of factors. In its float32, whose rounding shows."""

from dataclasses import dataclass

import numpy as np

from taktd.engines.arrays import Array, Floats
from taktd.engines.families.diffusion.config import DiffusionConfig
from taktd.engines.graph.builder import Graph, Value


@dataclass(frozen=True)
class Update:
    """Each field has a factor for each step, which multiplies what it is named after."""

    sample: Floats
    output: Floats
    clean: Floats
    noise: Floats


def timesteps(config: DiffusionConfig) -> Array:
    return np.arange(config.steps)[::-1] * (config.num_train_timesteps // config.steps)


def next_sample(
    graph: Graph, config: DiffusionConfig, sample: Value, output: Value, step: Value, noise: Value | None
) -> Value:
    """`noise` is this step's own, which only DDPM has."""
    kept = _signal_shares(config)[timesteps(config)]
    update = (_ddpm if config.noise_scheduler_type == "DDPM" else _ddim)(
        config, kept, np.append(kept[1:], np.float32(1))
    )

    def at_step(factors: Floats) -> Value:
        return graph.op("Gather", factors.astype(np.float32), step)

    with graph.in_float32():
        clean = output
        if config.prediction_type == "epsilon":
            clean = graph.op("Sub", sample, graph.op("Mul", at_step(np.sqrt(1 - kept)), output))
            clean = graph.op("Div", clean, at_step(np.sqrt(kept)))
        if config.clip_sample:
            limit = np.array(config.clip_sample_range, np.float32)
            clean = graph.op("Clip", clean, np.asarray(-limit), limit)
        terms = ((update.clean, clean), (update.sample, sample), (update.output, output), (update.noise, noise))
        return graph.op("Sum", *(graph.op("Mul", at_step(by), x) for by, x in terms if x is not None and by.any()))


def _signal_shares(config: DiffusionConfig) -> Floats:
    """The cumulative product of the alphas."""
    count = config.num_train_timesteps
    if config.beta_schedule == "squaredcos_cap_v2":
        curve = np.cos((np.arange(count + 1) / count + 0.008) / 1.008 * np.pi / 2) ** 2
        betas = np.minimum(1 - curve[1:] / curve[:-1], 0.999)
    else:
        power = 1 if config.beta_schedule == "linear" else 2
        betas = np.linspace(config.beta_start ** (1 / power), config.beta_end ** (1 / power), count) ** power
    return np.cumprod(1 - betas.astype(np.float32), dtype=np.float64).astype(np.float32)


def _ddpm(config: DiffusionConfig, kept: Floats, kept_next: Floats) -> Update:
    alpha = kept / kept_next
    share = (1 - kept_next) / (1 - kept)
    clean = np.sqrt(kept_next) * (1 - alpha) / (1 - kept)
    return Update(np.sqrt(alpha) * share, np.zeros_like(kept), clean, np.sqrt(share * (1 - alpha)))


def _ddim(config: DiffusionConfig, kept: Floats, kept_next: Floats) -> Update:
    """The noise that it steps back along is the one that the output implies before clipping."""
    none, spread = np.zeros_like(kept), np.sqrt(1 - kept_next)
    if config.prediction_type == "epsilon":
        return Update(none, spread, np.sqrt(kept_next), none)
    return Update(
        by_sample := np.asarray(spread / np.sqrt(1 - kept), np.float32),
        -by_sample * np.sqrt(kept),
        np.sqrt(kept_next),
        none,
    )
