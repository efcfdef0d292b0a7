"""ACT as LeRobot runs it: a ResNet for the cameras, then a transformer that gives the chunk at once."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
from pydantic import PositiveInt, field_validator

from taktd.engines.arrays import Floats
from taktd.engines.documents import parse
from taktd.engines.errors import CheckpointError
from taktd.engines.families.blocks import layers
from taktd.engines.families.blocks.inputs import camera_frames
from taktd.engines.families.blocks.vision import RESNET_NAMED, ResNet, ResNetName, resnet_grid
from taktd.engines.families.checkpoint.config import Hints, NoEffect, NormalizationMode, OnlyCamerasAndState
from taktd.engines.families.checkpoint.policy_io import PolicyIO
from taktd.engines.families.checkpoint.processors import processors_without_text
from taktd.engines.families.checkpoint.release import read_release
from taktd.engines.families.checkpoint.weights import Weights, read_weights
from taktd.engines.families.recipe import Recipe, StageRecipe, policy_recipe
from taktd.engines.graph.builder import Graph, Value
from taktd.engines.kinds.inputs import ImageSize
from taktd.engines.kinds.policy.spec import PolicySpec, Solver
from taktd.engines.repository import Repository

_NORM_EPS = 1e-5
_ENSEMBLE_DECAY = 0.01


class ActConfig(OnlyCamerasAndState):
    """Every field of LeRobot's ACT configuration, with its default."""

    needs_state = False

    normalization_mapping: dict[str, NormalizationMode] = dict.fromkeys(("VISUAL", "STATE", "ACTION"), "MEAN_STD")
    n_obs_steps: Literal[1] = 1
    chunk_size: PositiveInt = 100
    n_action_steps: PositiveInt = 100
    vision_backbone: ResNetName = "resnet18"
    replace_final_stride_with_dilation: Literal[False, 0] = False
    pre_norm: bool = False
    dim_model: PositiveInt = 512
    n_heads: PositiveInt = 8
    dim_feedforward: PositiveInt = 3200
    feedforward_activation: Literal["relu", "gelu"] = "relu"  # LeRobot itself cannot run "glu".
    n_encoder_layers: PositiveInt = 4
    n_decoder_layers: PositiveInt = 1
    latent_dim: PositiveInt = 32
    temporal_ensemble_coeff: float | None = None

    # The VAE only trains: at inference its latent is zero.
    use_vae: NoEffect = None
    n_vae_encoder_layers: NoEffect = None
    kl_weight: NoEffect = None
    dropout: NoEffect = None
    pretrained_backbone_weights: NoEffect = None
    optimizer_lr: NoEffect = None
    optimizer_lr_backbone: NoEffect = None
    optimizer_weight_decay: NoEffect = None

    @field_validator("temporal_ensemble_coeff")
    @classmethod
    def _is_the_controllers(cls, decay: float | None) -> float | None:
        if decay not in (None, _ENSEMBLE_DECAY):
            raise ValueError(f"the Controller's ensemble mode has {_ENSEMBLE_DECAY}; set that, or null")
        return decay


def read(source: Repository, hints: Hints) -> Recipe:
    config = parse(ActConfig, source.json("config.json"), f"{source.name}/config.json", CheckpointError)
    if config.n_action_steps > config.chunk_size or config.dim_model % config.n_heads or config.dim_model % 4:
        problem = "n_action_steps must be at most chunk_size, and dim_model a multiple of n_heads and of 4"
        raise CheckpointError(f"{source.name}/config.json: {problem}")
    tensors = read_weights(source, config, hints)
    io = PolicyIO(source, config, processors_without_text(source, config, tensors), hints)
    action = io.action(config.chunk_size, config.n_action_steps)
    action = action.model_copy(update={"ensembled": config.temporal_ensemble_coeff is not None})
    # One whole step, from wherever the solver starts.
    spec = io.spec_without_text(action, Solver(steps=1, step_size=1, noise_law="none", width=action.size))
    if action.ensembled:
        io.notes.append("It was set up for temporal ensembling, which a Controller or the LeRobot plugin does.")
    tensors.skip(r"model\.vae_encoder.*")
    model = ActModel(tensors / "model", config, spec)
    stages = [
        StageRecipe("vision", "encode", model.vision_graph),
        StageRecipe("encoder", "encode", model.encoder_graph),
        StageRecipe("decoder", "step", model.decoder_graph),
    ]
    return policy_recipe("act", spec, {}, stages, tensors, read_release(source, hints).notes + io.notes)


@dataclass(frozen=True)
class ActModel:
    """ACT's three networks: vision for the cameras, the transformer's encoder, and its decoder."""

    tensors: Weights
    config: ActConfig
    spec: PolicySpec

    def vision_graph(self, portable: bool) -> Graph:
        graph, width = Graph.new("vision", portable=portable), self.config.dim_model
        backbone, views = ResNet(graph, self.tensors / "backbone", RESNET_NAMED), []
        for index, size in enumerate(self.spec.camera_sizes):
            x = backbone(camera_frames(graph, self.spec, index), size.height, size.width)
            views.append(graph.reshape(x, 1, backbone.channels, -1))
        x = graph.op("Transpose", graph.op("Concat", *views, axis=2), perm=[0, 2, 1])
        layer = self.tensors / "encoder_img_feat_input_proj"
        x = layers.affine(
            graph, x, layer.take("weight", width, backbone.channels, 1, 1)[..., 0, 0], layer.take("bias", width)
        )
        graph.output("image_tokens", x, [1, len(self._positions()) - self._leading_tokens, width])
        return graph

    def encoder_graph(self, portable: bool) -> Graph:
        graph, config, positions = Graph.new("encoder", portable=portable), self.config, self._positions()
        width, joints = config.dim_model, self.spec.state_size
        self.tensors.skip(r"encoder_latent_input_proj\.weight")
        tokens = [graph.constant(self.tensors.take("encoder_latent_input_proj.bias", width)[None, None])]
        if self.spec.state:
            state, layer = graph.input("state", [1, 1, joints]), self.tensors / "encoder_robot_state_input_proj"
            tokens.append(layers.linear(graph, state, layer, (width, joints), bias=True, quantizable=False))
        x = graph.op("Concat", *tokens, graph.input("image_tokens", [1, len(positions) - len(tokens), width]), axis=1)
        places = graph.constant(positions)
        for layer in (self.tensors / "encoder.layers" / index for index in range(config.n_encoder_layers)):
            x = self._residual(
                graph, x, layer / "norm1", partial(self._attend, graph, layer / "self_attn", places, None)
            )
            x = self._residual(graph, x, layer / "norm2", partial(self._mix, graph, layer))
        if config.pre_norm:
            x = layers.layer_norm(graph, x, self.tensors / "encoder.norm", width, _NORM_EPS)
        graph.output("latents", x, [1, len(positions), width])
        return graph

    def decoder_graph(self, portable: bool) -> Graph:
        graph, config, positions = Graph.new("decoder", portable=portable), self.config, self._positions()
        width, (rows, joints) = config.dim_model, self.spec.noise_shape
        seen = graph.input("latents", [1, len(positions), width])
        memory = graph.op("Add", seen, positions), seen
        places = graph.constant(self.tensors.take("decoder_pos_embed.weight", rows, width))
        x = graph.constant(np.zeros((1, rows, width), np.float32))
        for index in range(config.n_decoder_layers):
            layer = self.tensors / "decoder.layers" / index
            among = partial(self._attend, graph, layer / "self_attn", places, None)
            if portable and not index:
                among = partial(self._attend_among_equals, graph, layer / "self_attn")
            x = self._residual(graph, x, layer / "norm1", among)
            across = partial(self._attend, graph, layer / "multihead_attn", places, memory)
            x = self._residual(graph, x, layer / "norm2", across)
            x = self._residual(graph, x, layer / "norm3", partial(self._mix, graph, layer))
        x = layers.layer_norm(graph, x, self.tensors / "decoder.norm", width, _NORM_EPS)
        x = layers.linear(graph, x, self.tensors / "action_head", (joints, width), bias=True, quantizable=False)
        chunk = [1, rows, joints]
        graph.output("velocity", graph.op("Sub", x, graph.input("noisy_actions", chunk)), chunk)
        return graph

    def _residual(self, graph: Graph, x: Value, norm: Weights, branch: "partial[Value]") -> Value:
        normed = partial(layers.layer_norm, graph, tensors=norm, width=self.config.dim_model, eps=_NORM_EPS)
        return graph.op("Add", x, branch(normed(x))) if self.config.pre_norm else normed(graph.op("Add", x, branch(x)))

    def _attend(
        self, graph: Graph, layer: Weights, places: Value, memory: tuple[Value, Value] | None, x: Value
    ) -> Value:
        """Queries and keys are told the positions, and values are not. `memory` has the keys and the values."""
        width, heads = self.config.dim_model, self.config.n_heads
        placed = graph.op("Add", x, places)
        weights = np.split(layer.take("in_proj_weight", 3 * width, width), 3)
        biases = np.split(layer.take("in_proj_bias", 3 * width), 3)
        sources = (placed, *(memory or (placed, x)))
        query, key, value = map(partial(layers.affine, graph), sources, weights, biases)
        y = layers.full_attention(graph, query, key, value, heads, width // heads)
        return layers.linear(graph, y, layer / "out_proj", (width, width), bias=True)

    def _attend_among_equals(self, graph: Graph, layer: Weights, x: Value) -> Value:
        """The decoder starts with the same token in every place, so any weights give that token's value."""
        width = self.config.dim_model
        weight, bias = layer.take("in_proj_weight", 3 * width, width), layer.take("in_proj_bias", 3 * width)
        value = layers.affine(graph, x, weight[2 * width :], bias[2 * width :], quantizable=False)
        return layers.linear(graph, value, layer / "out_proj", (width, width), bias=True, quantizable=False)

    def _mix(self, graph: Graph, layer: Weights, x: Value) -> Value:
        width, inner = self.config.dim_model, self.config.dim_feedforward
        x = layers.linear(graph, x, layer / "linear1", (inner, width), bias=True)
        x = graph.op(self.config.feedforward_activation.capitalize(), x)
        return layers.linear(graph, x, layer / "linear2", (width, inner), bias=True)

    @property
    def _leading_tokens(self) -> int:
        """The latent, and the state if it reads one."""
        return 2 if self.spec.state else 1

    def _positions(self) -> Floats:
        """The position embeddings of the latent, the state and each camera's cells."""
        width = self.config.dim_model
        learnt = self.tensors.take("encoder_1d_feature_pos_embed.weight", self._leading_tokens, width)
        return np.concatenate([learnt, *(_cell_positions(size, width) for size in self.spec.camera_sizes)])


def _cell_positions(size: ImageSize, width: int) -> Floats:
    """The row's waves and then the column's, each with sines and cosines in turn."""
    wavelengths = 10_000 ** (np.arange(width // 4) / (width // 4))
    grid = resnet_grid(size.height, size.width)
    turns = np.meshgrid(*((np.arange(count) + 1) / (count + 1e-6) for count in grid), indexing="ij")
    radians = 2 * np.pi * np.stack(turns, -1)[..., None] / wavelengths
    return np.stack([np.sin(radians), np.cos(radians)], -1).reshape(-1, width).astype(np.float32)
