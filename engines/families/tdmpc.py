"""LeRobot's TD-MPC as a world model: its encoder, latent dynamics, reward and state value. Planning is the client's."""

from collections.abc import Sequence
from functools import partial
from typing import Literal

import numpy as np
from pydantic import PositiveInt, create_model, field_validator

from taktd.engines.documents import parse
from taktd.engines.errors import CheckpointError, listing
from taktd.engines.families.blocks import layers
from taktd.engines.families.blocks.inputs import normalized_frame, normalized_vector
from taktd.engines.families.checkpoint.config import (
    ACTION,
    STATE,
    Feature,
    Hints,
    NoEffect,
    NormalizationMode,
    PolicyConfig,
)
from taktd.engines.families.checkpoint.policy_io import PolicyIO
from taktd.engines.families.checkpoint.processors import (
    EMBEDDED_PATTERN,
    NO_TOKENIZER,
    PREPROCESSOR,
    Normalizer,
    Processors,
    embedded_normalizers,
    read_processors,
)
from taktd.engines.families.checkpoint.release import read_release
from taktd.engines.families.checkpoint.weights import Weights
from taktd.engines.families.recipe import Recipe, StageRecipe, latent_space_of
from taktd.engines.graph.builder import Graph, Value
from taktd.engines.kinds.inputs import ImageSize
from taktd.engines.kinds.policy.spec import Action
from taktd.engines.kinds.world.spec import Dynamics, Latent, Vector, WorldCamera, WorldSpec
from taktd.engines.repository import Repository

_BATCH, _NORM_EPS = 32, 1e-5
_KERNELS = (7, 5, 3, 3)
_ENCODERS = {STATE: "state_enc_layers", "observation.environment_state": "env_state_enc_layers"}
_OF_PLANNING_AND_TRAINING = """n_action_repeats horizon n_action_steps q_ensemble_size discount use_mpc cem_iterations
    max_std min_std n_gaussian_samples n_pi_samples uncertainty_regularizer_coeff n_elites elite_weighting_temperature
    gaussian_mean_momentum max_random_shift_ratio reward_coeff expectile_weight value_coeff consistency_coeff
    advantage_scaling pi_coeff temporal_decay_coeff target_model_momentum optimizer_lr""".split()  # noqa: SIM905


class TdmpcConfig(PolicyConfig):
    """The fields of LeRobot's TD-MPC configuration that shape the world model."""

    n_obs_steps: Literal[1] = 1
    normalization_mapping: dict[str, NormalizationMode] = {"ACTION": "MIN_MAX"}  # noqa: RUF012
    image_encoder_hidden_dim: PositiveInt = 32
    state_encoder_hidden_dim: PositiveInt = 256
    latent_dim: PositiveInt = 50
    mlp_dim: PositiveInt = 512

    @field_validator("input_features")
    @classmethod
    def _has_state_and_camera(cls, features: dict[str, Feature]) -> dict[str, Feature]:
        """Unlike a policy, a world model may do without a camera."""
        cameras = [feature.shape for feature in features.values() if feature.type == "VISUAL"]
        others = {name: feature.shape for name, feature in features.items() if feature.type != "VISUAL"}
        if len(cameras) > 1 or any(len(shape) != 3 or shape[0] != 3 for shape in cameras):
            raise ValueError("expected at most one camera, of shape [3, height, width]")
        if STATE not in others or others.keys() - _ENCODERS.keys() or any(len(shape) != 1 for shape in others.values()):
            raise ValueError(f"besides a camera, expected the first or both of {listing(_ENCODERS)}, with one axis")
        return features


def read(source: Repository, hints: Hints) -> Recipe:
    hints.refuse_all_but(
        "TD-MPC", "dataset", "fps", "joints", "action_space", "rename", "statistics", "unnormalized", "lerobot_version"
    )
    fields = dict.fromkeys(_OF_PLANNING_AND_TRAINING, (NoEffect, None))
    schema: type[TdmpcConfig] = create_model("Config", __base__=TdmpcConfig, **fields)  # type: ignore[call-overload]
    config = parse(schema, source.json("config.json"), f"{source.name}/config.json", CheckpointError)
    tensors = Weights(path := source.require("model.safetensors"))
    tensors.skip(rf"model_target\..*|model\._pi\..*|model\._Qs\..*|{EMBEDDED_PATTERN}")
    if source.find(PREPROCESSOR):
        processors = read_processors(source, tokenizes=False)
    else:
        processors = Processors({}, "", NO_TOKENIZER, *embedded_normalizers(config, tensors))
    io, features = PolicyIO(source, config, processors, hints), config.input_features
    action, state, normalizer = io.action(1, 1), io.state(), io.inputs
    vectors = [
        _vector(name, features[name].shape[0], state.names if name == STATE else None, normalizer)
        for name in _ENCODERS
        if name in features
    ]
    spec = WorldSpec(
        cameras=[
            WorldCamera(name=name, size=ImageSize(height=feature.shape[1], width=feature.shape[2]), resize="exact")
            for name, feature in features.items()
            if feature.type == "VISUAL"
        ],
        vectors=vectors,
        rename=io.rename(),
        latent=Latent(shape=[config.latent_dim], space=latent_space_of(path)),
        dynamics=Dynamics(
            action=Vector(name=ACTION, size=action.size, joints=action.names, statistics=action.statistics),
            fps=action.fps,
            space=action.space,
            batch=_BATCH,
            gives=["reward", "value"],
        ),
        decoded_size=None,
    )
    stages = [
        StageRecipe(
            "encoder", "encoder", partial(_encoder_graph, tensors / "model._encoder", config, spec, normalizer)
        ),
        StageRecipe("dynamics", "dynamics", partial(_dynamics_graph, tensors / "model", config, action)),
    ]
    return Recipe("tdmpc", spec, stages, tensors, read_release(source, hints).notes + io.notes)


def _vector(name: str, size: int, joints: list[str] | None, normalizer: Normalizer) -> Vector:
    return Vector(name=name, size=size, joints=joints, statistics=normalizer.statistics(name, size))


def _encoder_graph(
    tensors: Weights, config: TdmpcConfig, spec: WorldSpec, normalizer: Normalizer, portable: bool
) -> Graph:
    graph, latent, features = Graph.new("encoder", portable=portable), config.latent_dim, []
    for camera in spec.cameras:
        height, width, channels, weights = camera.size.height, camera.size.width, 3, tensors / "image_enc_layers"
        scaling = normalizer.scaling(camera.name, 3)
        x = normalized_frame(
            graph, "frame0", height, width, 255 * np.array(scaling.offset), 255 * np.array(scaling.scale)
        )
        for index, kernel in enumerate(_KERNELS):
            shape = (config.image_encoder_hidden_dim, channels, kernel, kernel)
            x = layers.convolution(graph, x, weights / (2 * index), shape, stride=2, pads=(0, 0), quantizable=index > 0)
            x, channels = graph.op("Relu", x), shape[0]
            height, width = ((size - kernel) // 2 + 1 for size in (height, width))
        x = graph.reshape(x, 1, 1, -1)
        features.append(_sequence(graph, x, weights, channels * height * width, [latent, "norm", "Sigmoid"], first=9))
    for index, vector in enumerate(spec.vectors):
        scaling = normalizer.scaling(vector.name, vector.size)
        x = graph.reshape(
            normalized_vector(graph, f"vector{index}", [1, vector.size], scaling.offset, scaling.scale), 1, 1, -1
        )
        steps: list[int | str] = [config.state_encoder_hidden_dim, "Elu", latent, "norm", "Sigmoid"]
        features.append(_sequence(graph, x, tensors / _ENCODERS[vector.name], vector.size, steps))
    mean = graph.op("Div", graph.op("Sum", *features), np.array(len(features), np.float32))
    graph.output("latent", graph.reshape(mean, 1, latent), [1, latent])
    return graph


def _dynamics_graph(tensors: Weights, config: TdmpcConfig, action: Action, portable: bool) -> Graph:
    graph, latent, width = Graph.new("dynamics", portable=portable), config.latent_dim, config.mlp_dim
    actions = normalized_vector(graph, "action", [_BATCH, action.size], action.scaling.offset, action.scaling.scale)
    x = graph.reshape(graph.op("Concat", graph.input("latent", [_BATCH, latent]), actions, axis=1), 1, _BATCH, -1)
    hidden: list[int | str] = [width, "norm", "Mish"] * 2
    following = _sequence(graph, x, tensors / "_dynamics", latent + action.size, [*hidden, latent, "norm", "Sigmoid"])
    reward = _sequence(graph, x, tensors / "_reward", latent + action.size, [*hidden, 1])
    value = _sequence(graph, following, tensors / "_V", latent, [width, "norm", "Tanh", width, "Elu", 1])
    for name, result, shape in (("next_latent", following, [latent]), ("reward", reward, []), ("value", value, [])):
        graph.output(name, graph.reshape(result, _BATCH, *shape), [_BATCH, *shape])
    return graph


def _sequence(
    graph: Graph, x: Value, tensors: Weights, width: int, steps: Sequence[int | str], first: int = 0
) -> Value:
    """A torch.nn.Sequential. A number is a linear layer of that width; one that takes the inputs stays in float."""
    for index, step in enumerate(steps, first):
        if isinstance(step, int):
            x = layers.linear(graph, x, tensors / index, (step, width), bias=True, quantizable=index > 0 and step > 1)
            width = step
        elif step == "norm":
            x = layers.layer_norm(graph, x, tensors / index, width, _NORM_EPS)
        elif step == "Mish":
            x = layers.mish(graph, x)
        else:
            x = graph.op(step, x)
    return x
