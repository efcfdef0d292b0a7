"""Diffusion Policy as LeRobot runs it: keypoints of the last few ticks steer a U-Net that denoises the chunk."""

from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Annotated, Any, Literal

import numpy as np
from onnx_ir.passes.common import DeduplicateHashedInitializersPass
from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from taktd.engines.arrays import Array, Floats
from taktd.engines.documents import parse
from taktd.engines.errors import CheckpointError
from taktd.engines.families.blocks import layers
from taktd.engines.families.blocks.inputs import camera_frames, step_input
from taktd.engines.families.blocks.vision import RESNET_NUMBERED, ResNet, ResNetName, resnet_grid
from taktd.engines.families.checkpoint.config import Hints, NoEffect, NormalizationMode, OnlyCamerasAndState
from taktd.engines.families.checkpoint.policy_io import PolicyIO
from taktd.engines.families.checkpoint.processors import processors_without_text
from taktd.engines.families.checkpoint.release import Release, Version, read_release
from taktd.engines.families.checkpoint.weights import Weights, read_weights
from taktd.engines.families.recipe import Recipe, StageRecipe, policy_recipe
from taktd.engines.graph.builder import Graph, Value, ints
from taktd.engines.kinds.inputs import ImageSize
from taktd.engines.kinds.policy.spec import PolicySpec, Solver
from taktd.engines.repository import Repository

_Share = Annotated[float, Field(gt=0, lt=1)]

_NORM_EPS = 1e-5
_MOST_JOINTS = 31
_FINAL_GROUPS = 8
"""The groups of the U-Net's last norm, to which LeRobot does not pass n_groups."""
_DEFAULTS_BEFORE: dict[Version, dict[str, Any]] = {
    (0, 4, 4): {"crop_shape": [84, 84]},
    (0, 6, 0): {
        "horizon": 16,
        "n_action_steps": 8,
        "use_group_norm": True,
        "use_separate_rgb_encoder_per_camera": False,
    },
}


class DiffusionConfig(OnlyCamerasAndState):
    """Every field of LeRobot's Diffusion Policy configuration, with its newest default."""

    normalization_mapping: dict[str, NormalizationMode] = Field(
        default={"VISUAL": "MEAN_STD", "STATE": "MIN_MAX", "ACTION": "MIN_MAX"}
    )
    n_obs_steps: int = Field(default=2, ge=1, le=32)
    horizon: PositiveInt = 64
    n_action_steps: PositiveInt = 32
    vision_backbone: ResNetName = "resnet18"
    resize_shape: tuple[PositiveInt, PositiveInt] | None = None
    crop_ratio: float = Field(default=1, gt=0, le=1)
    crop_shape: tuple[PositiveInt, PositiveInt] | None = None
    use_group_norm: bool = False
    spatial_softmax_num_keypoints: PositiveInt = 32
    use_separate_rgb_encoder_per_camera: bool = True
    down_dims: list[PositiveInt] = Field(default=[512, 1024, 2048], min_length=1)
    kernel_size: PositiveInt = 5
    n_groups: PositiveInt = 8
    diffusion_step_embed_dim: int = Field(default=128, ge=4, multiple_of=2)
    use_film_scale_modulation: bool = True
    noise_scheduler_type: Literal["DDPM", "DDIM"] = "DDPM"
    num_train_timesteps: int = Field(default=100, ge=1, le=10_000)
    beta_schedule: Literal["squaredcos_cap_v2", "linear", "scaled_linear"] = "squaredcos_cap_v2"
    beta_start: _Share = 1e-4
    beta_end: _Share = 0.02
    prediction_type: Literal["epsilon", "sample"] = "epsilon"
    clip_sample: bool = True
    clip_sample_range: PositiveFloat = 1.0
    num_inference_steps: PositiveInt | None = None

    # Training and loading. At inference the crop is always the centre.
    crop_is_random: NoEffect = None
    drop_n_last_frames: NoEffect = None
    pretrained_backbone_weights: NoEffect = None
    gradient_checkpointing: NoEffect = None
    compile_model: NoEffect = None
    compile_mode: NoEffect = None
    do_mask_loss_for_padding: NoEffect = None
    optimizer_lr: NoEffect = None
    optimizer_betas: NoEffect = None
    optimizer_eps: NoEffect = None
    optimizer_weight_decay: NoEffect = None
    scheduler_name: NoEffect = None
    scheduler_warmup_steps: NoEffect = None

    @model_validator(mode="after")
    def _check(self) -> "DiffusionConfig":
        rules = {
            "horizon must halve once for each of down_dims": self.horizon % 2 ** len(self.down_dims) == 0,
            "n_obs_steps must be at most horizon": self.n_obs_steps <= self.horizon,
            "kernel_size must be odd": self.kernel_size % 2 == 1,
            "n_groups must divide each of down_dims": all(width % self.n_groups == 0 for width in self.down_dims),
            f"the first of down_dims must be a multiple of {_FINAL_GROUPS}": self.down_dims[0] % _FINAL_GROUPS == 0,
            "num_inference_steps must be at most num_train_timesteps": self.steps <= self.num_train_timesteps,
        }
        if broken := [rule for rule, holds in rules.items() if not holds]:
            raise ValueError(broken[0])
        return self

    @property
    def steps(self) -> int:
        return self.num_inference_steps or self.num_train_timesteps

    @property
    def crop(self) -> tuple[int, int] | None:
        """The crop's size. With `resize_shape`, LeRobot takes it from `crop_ratio`, whatever `crop_shape` says."""
        if self.resize_shape is None:
            return self.crop_shape
        return int(self.resize_shape[0] * self.crop_ratio), int(self.resize_shape[1] * self.crop_ratio)


def read(source: Repository, hints: Hints) -> Recipe:
    release = read_release(source, hints)
    fields = _with_defaults_of(release, source.json("config.json"))
    config = parse(DiffusionConfig, fields, f"{source.name}/config.json", CheckpointError)
    tensors = read_weights(source, config, hints)
    io = PolicyIO(source, config, processors_without_text(source, config, tensors), hints)
    # The first rows are for the ticks of the history that are already past.
    first_row = config.n_obs_steps - 1
    rows = min(config.n_action_steps, config.horizon - first_row)
    action = io.action(rows, rows)
    solver = Solver(
        method="ddpm" if config.noise_scheduler_type == "DDPM" else "ddim",
        steps=config.steps,
        step_size=1,
        noise_law="normal",
        width=action.size,
        rows=config.horizon,
        first_row=first_row,
    )
    spec = io.spec_without_text(action, solver, history=config.n_obs_steps)
    observed = config.n_obs_steps * (spec.state_size + len(spec.cameras) * 2 * config.spatial_softmax_num_keypoints)
    unet = UNet(tensors / "diffusion.unet", config, action.size, observed)
    stages = [
        StageRecipe("vision", "encode", partial(_vision_graph, tensors / "diffusion.rgb_encoder", unet, spec)),
        StageRecipe("step", "step", partial(_step_graph, unet, spec)),
    ]
    return policy_recipe("diffusion", spec, {}, stages, tensors, release.notes + io.notes)


def _with_defaults_of(release: Release, fields: dict[str, Any]) -> dict[str, Any]:
    for change, defaults in _DEFAULTS_BEFORE.items():
        missing = {name: value for name, value in defaults.items() if name not in fields}
        values = ", ".join(f"{name} {value}" for name, value in missing.items())
        if missing and release.is_before(change, f"what config.json leaves out defaults to {values}"):
            fields = fields | missing
    return fields


@dataclass(frozen=True)
class UNet:
    """The denoising network, over the chunk's rows. Activations are (1, rows, channels).

    With so few rows a convolution is best done as one product over its windows, whose weights are packed once, and
    which can be quantized like any other. What steers each block depends on the step and on the observation separately,
    so the first is a table and the second is made once.
    """

    tensors: Weights
    config: DiffusionConfig
    joints: int
    observed_width: int

    @property
    def steering_width(self) -> int:
        return sum(self._steering_widths().values())

    def steering(self, graph: Graph, observed: Value) -> Value:
        """The observation's share of what steers the blocks."""
        weight = self._steering_weight()[:, self.config.diffusion_step_embed_dim :]
        return layers.affine(graph, layers.mish(graph, observed), weight, quantizable=False)

    def __call__(self, graph: Graph, x: Value, steering: Value, step: Value) -> Value:
        dims, rows, skips, widths = self.config.down_dims, self.config.horizon, [], self._steering_widths()
        steering = graph.op("Add", steering, graph.op("Gather", self._steering_by_step(), step))
        steerings = dict(zip(widths, graph.split(steering, list(widths.values())), strict=True))

        def two_blocks(x: Value, name: str, inputs: int, outputs: int) -> Value:
            for index, width in enumerate((inputs, outputs)):
                x = self._block(graph, x, f"{name}.{index}", steerings[f"{name}.{index}"], (rows, width, outputs))
            return x

        for level, (inputs, outputs) in enumerate(pairwise([self.joints, *dims])):
            skips.append(x := two_blocks(x, f"down_modules.{level}", inputs, outputs))
            if level < len(dims) - 1:
                x = _convolution(graph, x, self.tensors / f"down_modules.{level}.2", (rows, outputs, outputs), 3, 2)
                rows //= 2
        x = two_blocks(x, "mid_modules", dims[-1], dims[-1])
        for level, (inputs, outputs) in enumerate(pairwise(dims[::-1])):
            x = two_blocks(graph.op("Concat", x, skips.pop(), axis=2), f"up_modules.{level}", 2 * inputs, outputs)
            x, rows = _doubled(graph, x, self.tensors / f"up_modules.{level}.2", rows, outputs), 2 * rows
        x = self._layer(graph, x, self.tensors / "final_conv.0", (rows, dims[0], dims[0]), _FINAL_GROUPS)
        return _convolution(graph, x, self.tensors / "final_conv.1", (rows, dims[0], self.joints), 1)

    def _block(self, graph: Graph, x: Value, name: str, steering: Value, shape: tuple[int, int, int]) -> Value:
        block, (rows, inputs, outputs), groups = self.tensors / name, shape, self.config.n_groups
        y = self._layer(graph, x, block / "conv1", shape, groups)
        if self.config.use_film_scale_modulation:
            scale, steering = graph.split(steering, [outputs, outputs])
            y = graph.op("Mul", y, scale)
        y = self._layer(graph, graph.op("Add", y, steering), block / "conv2", (rows, outputs, outputs), groups)
        return graph.op("Add", y, x if inputs == outputs else _convolution(graph, x, block / "residual_conv", shape, 1))

    def _layer(self, graph: Graph, x: Value, layer: Weights, shape: tuple[int, int, int], groups: int) -> Value:
        (rows, _, outputs), swap = shape, [0, 2, 1, 3]
        x = _convolution(graph, x, layer / "block.0", shape, self.config.kernel_size)
        x = graph.reshape(graph.op("Transpose", graph.reshape(x, 1, rows, groups, -1), perm=swap), 1, groups, -1)
        x = graph.reshape(layers.standardized(graph, x, groups, _NORM_EPS), 1, groups, rows, -1)
        x = graph.reshape(graph.op("Transpose", x, perm=swap), 1, rows, outputs)
        gain, bias = (layer.take(f"block.1.{name}", outputs) for name in ("weight", "bias"))
        return layers.mish(graph, graph.op("Add", graph.op("Mul", x, gain), bias))

    def _steering_widths(self) -> dict[str, int]:
        dims = self.config.down_dims
        levels = {f"down_modules.{level}": width for level, width in enumerate(dims)} | {"mid_modules": dims[-1]}
        levels |= {f"up_modules.{level}": width for level, width in enumerate(dims[-2::-1])}
        factor = 1 + self.config.use_film_scale_modulation
        return {f"{name}.{index}": factor * width for name, width in levels.items() for index in range(2)}

    def _steering_weight(self) -> Floats:
        inputs, widths = self.config.diffusion_step_embed_dim + self.observed_width, self._steering_widths()
        return np.concatenate(
            [self.tensors.take(f"{name}.cond_encoder.1.weight", widths[name], inputs) for name in widths]
        )

    def _steering_by_step(self) -> Floats:
        width, encoder = self.config.diffusion_step_embed_dim, self.tensors / "diffusion_step_encoder"
        rates = np.exp(np.arange(width // 2, dtype=np.float32) * np.float32(-np.log(10_000) / (width // 2 - 1)))
        radians = (_timesteps(self.config).astype(np.float32)[:, None] * rates).astype(np.float64)
        x = np.concatenate([np.sin(radians), np.cos(radians)], axis=1)
        x = _mish(x @ encoder.take("1.weight", 4 * width, width).T + encoder.take("1.bias", 4 * width))
        x = _mish(x @ encoder.take("3.weight", width, 4 * width).T + encoder.take("3.bias", width))
        biases = [
            self.tensors.take(f"{name}.cond_encoder.1.bias", size) for name, size in self._steering_widths().items()
        ]
        return np.asarray(x @ self._steering_weight()[:, :width].T + np.concatenate(biases), np.float32)


def _convolution(
    graph: Graph, x: Value, layer: Weights, shape: tuple[int, int, int], kernel: int, stride: int = 1
) -> Value:
    rows, inputs, outputs = shape
    weight = layer.take("weight", outputs, inputs, kernel).transpose(0, 2, 1).reshape(outputs, -1)
    # The few joints at either end would lose the most to eight bits, and gain nothing.
    is_wide = min(inputs, outputs) > _MOST_JOINTS
    return layers.affine(
        graph,
        _windows(graph, x, rows, inputs, kernel, stride),
        weight,
        layer.take("bias", outputs),
        quantizable=is_wide,
    )


def _doubled(graph: Graph, x: Value, layer: Weights, rows: int, width: int) -> Value:
    """ConvTranspose1d(4, 2, 1): each row and its two neighbours give an even row and an odd one."""
    taps, none = layer.take("weight", width, width, 4).transpose(2, 1, 0), np.zeros((width, width), np.float32)
    weight = np.block([[taps[3], taps[1], none], [none, taps[2], taps[0]]])
    x = layers.affine(graph, _windows(graph, x, rows, width, 3, 1), weight, np.tile(layer.take("bias", width), 2))
    return graph.reshape(x, 1, 2 * rows, width)


def _windows(graph: Graph, x: Value, rows: int, width: int, kernel: int, stride: int) -> Value:
    if kernel == 1:
        return x
    padded = layers.zero_padded(graph, x, (1, rows, width), {1: (kernel // 2, kernel // 2)})
    places = np.arange(0, rows, stride, dtype=np.int64)[:, None] + np.arange(kernel)
    return graph.reshape(graph.op("Gather", padded, places.ravel(), axis=1), 1, len(places), -1)


def _mish(x: Array) -> Array:
    return np.asarray(x * np.tanh(np.logaddexp(0, x)))


def _vision_graph(tensors: Weights, unet: UNet, spec: PolicySpec, portable: bool) -> Graph:
    graph, config = Graph.new("vision", portable=portable), unet.config
    ticks, points = config.n_obs_steps, config.spatial_softmax_num_keypoints
    backbones: dict[str, ResNet] = {}
    features = [graph.input("state", [1, ticks, spec.state_size])]
    for index, size in enumerate(spec.camera_sizes):
        encoder = tensors / index if config.use_separate_rgb_encoder_per_camera else tensors
        own = ResNet(graph, encoder / "backbone", RESNET_NUMBERED, group_norm=config.use_group_norm)
        backbone = backbones.setdefault(encoder.scope, own)
        x, height, width = _resized_and_cropped(graph, camera_frames(graph, spec, index), size, config)
        x = backbone(x, height, width)
        x = layers.convolution(graph, x, encoder / "pool.nets", (points, backbone.channels, 1, 1), quantizable=False)
        places = encoder.take("pool.pos_grid", int(np.prod(resnet_grid(height, width))), 2)
        x = layers.affine(graph, graph.op("Softmax", graph.reshape(x, ticks, points, -1)), places.T, quantizable=False)
        x = graph.reshape(x, 1, ticks, 2 * points)
        x = layers.linear(graph, x, encoder / "out", (2 * points, 2 * points), bias=True, quantizable=False)
        features.append(graph.op("Relu", x))
    observed = graph.reshape(graph.op("Concat", *features, axis=2), 1, 1, -1)
    graph.output("latents", observed, [1, 1, unet.observed_width])
    graph.output("steering", unet.steering(graph, observed), [1, 1, unet.steering_width])
    if not config.use_separate_rgb_encoder_per_camera:
        DeduplicateHashedInitializersPass()(graph.model)  # The norms and the head were read once for each camera.
    return graph


def _step_graph(unet: UNet, spec: PolicySpec, portable: bool) -> Graph:
    """One denoising step. Its velocity is the way to the scheduler's next sample, since the solver adds the two."""
    graph, chunk = Graph.new("step", portable=portable), [1, *spec.noise_shape]
    sample, step = graph.input("noisy_actions", chunk), step_input(graph)
    output = unet(graph, sample, graph.input("steering", [1, 1, unet.steering_width]), step)
    noise = None
    if spec.solver.method == "ddpm":
        noise = graph.op("Gather", graph.input("step_noise", [spec.solver.steps, *spec.noise_shape]), step)
    graph.output(
        "velocity", graph.op("Sub", _next_sample(graph, unet.config, sample, output, step, noise), sample), chunk
    )
    return graph


def _resized_and_cropped(graph: Graph, x: Value, size: ImageSize, config: DiffusionConfig) -> tuple[Value, int, int]:
    sides = size.height, size.width
    resized = config.resize_shape or sides
    crop = config.crop or resized
    if not all(0 < part <= whole for part, whole in zip(crop, resized, strict=True)):
        raise CheckpointError(f"config.json: crop_shape {list(crop)} does not fit into frames of {list(resized)}")
    # Python's round, which torchvision uses, takes a half to the even side.
    starts = [round((whole - part) / 2) for part, whole in zip(crop, resized, strict=True)]
    ends = [start + part for start, part in zip(starts, crop, strict=True)]
    if resized != sides:
        rows, columns = (
            _antialiased(*axis[:2])[axis[2] : axis[3]] for axis in zip(sides, resized, starts, ends, strict=True)
        )
        x = graph.op("MatMul", rows, graph.op("MatMul", x, columns.T))
    elif crop != sides:
        x = graph.op("Slice", x, ints(*starts), ints(*ends), ints(2, 3))
    return x, *crop


def _antialiased(length: int, resized: int) -> Floats:
    """torchvision's bilinear resize along one axis, as a matrix: a triangle that widens as the picture shrinks."""
    scale = length / resized
    distances = np.abs(np.arange(length) + 0.5 - scale * (np.arange(resized)[:, None] + 0.5))
    weights = np.maximum(1 - distances / max(scale, 1), 0)
    return np.asarray(weights / weights.sum(axis=1, keepdims=True), np.float32)


@dataclass(frozen=True)
class _SchedulerUpdate:
    """A step of DDPM or DDIM. Each field has a factor for each step, which multiplies what it is named after."""

    sample: Floats
    output: Floats
    clean: Floats
    noise: Floats


def _timesteps(config: DiffusionConfig) -> Array:
    return np.arange(config.steps)[::-1] * (config.num_train_timesteps // config.steps)


def _next_sample(
    graph: Graph, config: DiffusionConfig, sample: Value, output: Value, step: Value, noise: Value | None
) -> Value:
    """DDPM's or DDIM's next sample as diffusers has it, in its float32, whose rounding shows. Only DDPM has `noise`."""
    kept = _signal_shares(config)[_timesteps(config)]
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


def _ddpm(config: DiffusionConfig, kept: Floats, kept_next: Floats) -> _SchedulerUpdate:
    alpha = kept / kept_next
    share = (1 - kept_next) / (1 - kept)
    clean = np.sqrt(kept_next) * (1 - alpha) / (1 - kept)
    return _SchedulerUpdate(np.sqrt(alpha) * share, np.zeros_like(kept), clean, np.sqrt(share * (1 - alpha)))


def _ddim(config: DiffusionConfig, kept: Floats, kept_next: Floats) -> _SchedulerUpdate:
    """DDIM's factors. The noise that it steps back along is the one that the output implies before clipping."""
    none, spread = np.zeros_like(kept), np.sqrt(1 - kept_next)
    if config.prediction_type == "epsilon":
        return _SchedulerUpdate(none, spread, np.sqrt(kept_next), none)
    return _SchedulerUpdate(
        by_sample := np.asarray(spread / np.sqrt(1 - kept), np.float32),
        -by_sample * np.sqrt(kept),
        np.sqrt(kept_next),
        none,
    )
