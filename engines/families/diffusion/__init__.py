"""Diffusion Policy as LeRobot 0.6.1 runs it: keypoints of the last few ticks steer a U-Net that denoises the chunk."""

from functools import partial

import numpy as np

from taktd.engines.arrays import Floats
from taktd.engines.documents import parse
from taktd.engines.errors import CheckpointError
from taktd.engines.families.blocks import layers, resnet
from taktd.engines.families.blocks.flow import step_input
from taktd.engines.families.blocks.image import camera_frames
from taktd.engines.families.checkpoint.interface import Hints, Interface
from taktd.engines.families.checkpoint.processors import processors_without_text
from taktd.engines.families.checkpoint.source import Source
from taktd.engines.families.checkpoint.tensors import Tensors
from taktd.engines.families.checkpoint.weights import read_weights
from taktd.engines.families.diffusion.config import DiffusionConfig
from taktd.engines.families.diffusion.schedule import next_sample
from taktd.engines.families.diffusion.unet import UNet
from taktd.engines.families.recipe import Recipe, StageRecipe, policy_recipe
from taktd.engines.graph.builder import Graph, Value, ints
from taktd.engines.kinds.inputs import ImageSize
from taktd.engines.kinds.policy.spec import PolicySpec, Solver


def read(source: Source, hints: Hints) -> Recipe:
    config = parse(DiffusionConfig, source.json("config.json"), f"{source.name}/config.json", CheckpointError)
    tensors = read_weights(source, config, hints)
    interface = Interface(source, config, processors_without_text(source, config, tensors), hints)
    # The first rows are for the ticks of the history that are already past.
    first_row = config.n_obs_steps - 1
    rows = min(config.n_action_steps, config.horizon - first_row)
    action = interface.action(rows, rows)
    solver = Solver(
        method="ddpm" if config.noise_scheduler_type == "DDPM" else "ddim",
        steps=config.steps,
        step_size=1,
        noise_law="normal",
        width=action.size,
        rows=config.horizon,
        first_row=first_row,
    )
    spec = interface.spec_without_text(action, solver, history=config.n_obs_steps)
    observed = config.n_obs_steps * (spec.state.size + len(spec.cameras) * 2 * config.spatial_softmax_num_keypoints)
    unet = UNet(tensors / "diffusion.unet", config, action.size, observed)
    stages = [
        StageRecipe("vision", "encode", partial(_vision_graph, tensors / "diffusion.rgb_encoder", unet, spec)),
        StageRecipe("step", "step", partial(_step_graph, unet, spec)),
    ]
    return policy_recipe("diffusion", spec, {}, stages, tensors, interface.notes)


def _vision_graph(tensors: Tensors, unet: UNet, spec: PolicySpec, portable: bool) -> Graph:
    graph, config = Graph.new("vision", portable=portable), unet.config
    ticks, points = config.n_obs_steps, config.spatial_softmax_num_keypoints
    backbones: dict[str, resnet.ResNet] = {}
    features = [graph.input("state", [1, ticks, spec.state.size])]
    for index, size in enumerate(spec.camera_sizes):
        encoder = tensors / index if config.use_separate_rgb_encoder_per_camera else tensors
        own = resnet.ResNet(graph, encoder / "backbone", resnet.NUMBERED, group_norm=config.use_group_norm)
        backbone = backbones.setdefault(encoder.scope, own)
        x, height, width = _resized_and_cropped(graph, camera_frames(graph, spec, index), size, config)
        x = backbone(x, height, width)
        x = layers.convolution(graph, x, encoder / "pool.nets", (points, backbone.channels, 1, 1), quantizable=False)
        places = encoder.take("pool.pos_grid", int(np.prod(resnet.feature_grid(height, width))), 2)
        x = layers.affine(graph, graph.op("Softmax", graph.reshape(x, ticks, points, -1)), places.T, quantizable=False)
        x = graph.reshape(x, 1, ticks, 2 * points)
        x = layers.linear(graph, x, encoder / "out", (2 * points, 2 * points), bias=True, quantizable=False)
        features.append(graph.op("Relu", x))
    observed = graph.reshape(graph.op("Concat", *features, axis=2), 1, 1, -1)
    graph.output("latents", observed, [1, 1, unet.observed_width])
    graph.output("steering", unet.steering(graph, observed), [1, 1, unet.steering_width])
    return graph


def _step_graph(unet: UNet, spec: PolicySpec, portable: bool) -> Graph:
    """The solver adds the velocity to the sample, so that is the way to the scheduler's next one."""
    graph, chunk = Graph.new("step", portable=portable), [1, *spec.noise_shape]
    sample, step = graph.input("noisy_actions", chunk), step_input(graph)
    output = unet(graph, sample, graph.input("steering", [1, 1, unet.steering_width]), step)
    noise = None
    if spec.solver.method == "ddpm":
        noise = graph.op("Gather", graph.input("step_noise", [spec.solver.steps, *spec.noise_shape]), step)
    graph.output(
        "velocity", graph.op("Sub", next_sample(graph, unet.config, sample, output, step, noise), sample), chunk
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
