"""The family of the built-in policy: image keypoints, a bag of words and the state steer a small flow model."""

from functools import partial

import numpy as np
import onnx_ir as ir
from pydantic import PositiveFloat, PositiveInt

from taktd.engines.documents import parse
from taktd.engines.errors import CheckpointError
from taktd.engines.families.blocks import layers
from taktd.engines.families.blocks.inputs import resize_graph, token_ids, tokens_present
from taktd.engines.families.checkpoint.config import Hints, PolicyConfig, Strict
from taktd.engines.families.checkpoint.policy_io import PolicyIO
from taktd.engines.families.checkpoint.processors import (
    EMBEDDED_PATTERN,
    Processors,
    TokenizerStep,
    embedded_normalizers,
)
from taktd.engines.families.checkpoint.weights import Weights, read_weights
from taktd.engines.families.recipe import Recipe, StageRecipe, policy_recipe
from taktd.engines.graph.builder import Graph, Value, ints
from taktd.engines.kinds.policy.spec import Images, Instruction, PolicySpec, Solver
from taktd.engines.repository import Repository

_NORM_EPS = 1e-5


class KeypointFlowSizes(Strict):
    """The widths and depths of the network, which its training script shares."""

    convolutions: list[tuple[PositiveInt, PositiveInt, PositiveInt]]
    """Channels, kernel and stride. Each channel of the last one becomes a keypoint."""
    keypoint_range: PositiveFloat
    vocabulary: PositiveInt
    word_width: PositiveInt
    width: PositiveInt
    context_blocks: PositiveInt
    step_blocks: PositiveInt
    time_waves: PositiveInt

    @property
    def channels(self) -> list[int]:
        return [channels for channels, _, _ in self.convolutions]


class KeypointFlowConfig(PolicyConfig):
    """The config.json that the built-in policy's training script writes."""

    sizes: KeypointFlowSizes
    chunk_size: PositiveInt
    n_action_steps: PositiveInt
    num_steps: PositiveInt
    tokenizer_max_length: PositiveInt


def read(source: Repository, hints: Hints) -> Recipe:
    config = parse(KeypointFlowConfig, source.json("config.json"), f"{source.name}/config.json", CheckpointError)
    tensors = read_weights(source, config, hints)
    tokenizer = TokenizerStep(tokenizer_name=source.name, max_length=config.tokenizer_max_length)
    io = PolicyIO(source, config, Processors({}, "", tokenizer, *embedded_normalizers(config, tensors)), hints)
    tensors.skip(EMBEDDED_PATTERN)
    cameras = io.cameras(config.cameras)
    if len(cameras) != 1 or cameras[0].trained_size is None:
        raise CheckpointError(f"{source.name}/config.json: keypoint_flow needs one camera, of a known size")
    action = io.action(config.chunk_size, config.n_action_steps)
    spec = PolicySpec(
        cameras=cameras,
        images=Images(size=cameras[0].trained_size, fit="pad_top_left"),
        state=io.state(),
        instruction=Instruction(name="task", tokenizer="tokenizer.json", max_tokens=tokenizer.max_length, ending=""),
        rename=io.rename(),
        action=action,
        solver=Solver(steps=config.num_steps, step_size=-1 / config.num_steps, noise_law="normal", width=action.size),
        joint_convention=None,
    )
    stages = [
        StageRecipe("resize", "camera", partial(resize_graph, spec.images.size)),
        StageRecipe("vision", "camera", partial(_vision_graph, tensors, config.sizes, spec)),
        StageRecipe("context", "encode", partial(_context_graph, tensors, config.sizes, spec)),
        StageRecipe("step", "step", partial(_step_graph, tensors, config.sizes, spec)),
    ]
    return policy_recipe("keypoint_flow", spec, source.json("tokenizer.json"), stages, tensors, io.notes, "pytorch")


def _vision_graph(tensors: Weights, sizes: KeypointFlowSizes, spec: PolicySpec, portable: bool) -> Graph:
    graph = Graph.new("vision", portable=portable)
    height, width, inputs = spec.images.size.height, spec.images.size.width, 3
    x = graph.input("pixels", [1, inputs, height, width])
    for index, (channels, kernel, stride) in enumerate(sizes.convolutions):
        layer = tensors / "convolutions" / index
        weights = layer.take("weight", channels, inputs, kernel, kernel), layer.take("bias", channels)
        x = graph.op("Relu", x) if index else x
        x = graph.op("Conv", x, *weights, strides=[stride] * 2, pads=[kernel // 2] * 4)
        height, width, inputs = -(-height // stride), -(-width // stride), channels
    grid = np.stack(np.meshgrid(np.linspace(-1, 1, height), np.linspace(-1, 1, width), indexing="ij"))
    places = (sizes.keypoint_range * grid).reshape(2, -1).astype(np.float32)
    x = layers.affine(graph, graph.op("Softmax", graph.reshape(x, 1, inputs, -1)), places, quantizable=False)
    graph.output("keypoints", graph.reshape(x, 1, 1, -1), [1, 1, 2 * inputs])
    return graph


def _context_graph(tensors: Weights, sizes: KeypointFlowSizes, spec: PolicySpec, portable: bool) -> Graph:
    graph = Graph.new("context", portable=portable)
    keypoints = graph.input("keypoints", [1, 1, 2 * sizes.channels[-1]])
    table = tensors.take("words.weight", sizes.vocabulary, sizes.word_width)
    words = layers.embedding(graph, token_ids(graph, spec), table)
    if portable:
        present = graph.op("Cast", tokens_present(graph, spec), to=ir.DataType.FLOAT)
        words = graph.op("Mul", words, graph.reshape(present, -1, 1))
    words = graph.op("ReduceSum", words, ints(1))
    x = graph.op("Concat", keypoints, words, graph.input("state", [1, 1, spec.state_size]), axis=-1)
    # Eight bits would blur the keypoints by most of a pixel.
    shape = (sizes.width, 2 * sizes.channels[-1] + sizes.word_width + spec.state_size)
    x = layers.linear(graph, x, tensors / "context_in", shape, bias=True, quantizable=False)
    x = _blocks(graph, x, tensors / "context_blocks", sizes.context_blocks, sizes.width)
    graph.output("latents", x, [1, 1, sizes.width])
    return graph


def _step_graph(tensors: Weights, sizes: KeypointFlowSizes, spec: PolicySpec, portable: bool) -> Graph:
    """The network predicts the finished chunk, and the velocity is the straight line from there."""
    graph = Graph.new("step", portable=portable)
    width, values = sizes.width, spec.action.rows * spec.action.size
    noisy, step = graph.input("noisy_actions", [1, *spec.noise_shape]), graph.input("step", [1], ir.DataType.INT64)
    times = 1 + np.arange(spec.solver.steps) * spec.solver.step_size
    waves = np.cos(np.pi * times[:, None] * np.arange(sizes.time_waves))
    by_step = waves @ tensors.take("time_in.weight", width, sizes.time_waves).T + tensors.take("time_in.bias", width)

    x = graph.reshape(noisy, 1, 1, values)
    x = layers.linear(graph, x, tensors / "actions_in", (width, values), bias=True, quantizable=False)
    x = graph.op("Sum", x, graph.input("latents", [1, 1, width]), graph.op("Gather", by_step.astype(np.float32), step))
    x = _blocks(graph, x, tensors / "step_blocks", sizes.step_blocks, width)
    x = layers.layer_norm(graph, x, tensors / "norm", width, _NORM_EPS)
    x = layers.linear(graph, x, tensors / "actions_out", (values, width), bias=True, quantizable=False)
    x = graph.op("Sub", noisy, graph.reshape(x, 1, *spec.noise_shape))
    velocity = graph.op("Div", x, graph.op("Gather", times.astype(np.float32), step))
    graph.output("velocity", velocity, [1, *spec.noise_shape])
    return graph


def _blocks(graph: Graph, x: Value, tensors: Weights, count: int, width: int) -> Value:
    for block in (tensors / index for index in range(count)):
        y = layers.layer_norm(graph, x, block / "norm", width, _NORM_EPS)
        y = layers.silu(graph, layers.linear(graph, y, block / "up", (width, width), bias=True))
        x = graph.op("Add", x, layers.linear(graph, y, block / "down", (width, width), bias=True))
    return x
