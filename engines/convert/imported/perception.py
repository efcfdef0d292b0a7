"""A user's own segmenter or world model: its manifest, format version 1, and its ONNX files as stages."""

import hashlib
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import onnx_ir as ir
from pydantic import Field

from taktd.engines.arrays import Array
from taktd.engines.bundle.manifest import Precision, Role
from taktd.engines.bundle.schema import Section, Spec
from taktd.engines.bundle.scratch import scratch_folder
from taktd.engines.convert.imported.manifest import ContradictionError, Positive, PositiveInt, ScaledTable, beside
from taktd.engines.convert.imported.splice import Splice, declared
from taktd.engines.documents import parse
from taktd.engines.errors import CheckpointError, listing
from taktd.engines.families.blocks.inputs import normalized_frame, normalized_vector
from taktd.engines.families.recipe import Recipe, StageRecipe
from taktd.engines.graph.builder import Graph, Value, ints
from taktd.engines.kinds.inputs import ActionSpace, Resize
from taktd.engines.kinds.segmentation.spec import SegmentationSpec
from taktd.engines.kinds.world.kind import FIGURES
from taktd.engines.kinds.world.spec import WorldSpec

MAX_LABELS = 1024
_FINEST_FIRST: tuple[Precision, ...] = ("fp32", "fp16", "int8", "fp8", "int4", "nvfp4")
_BATCH_IF_OPEN = 8
_KEEP_MEANING = ("Cast", "Identity", "Reshape", "Resize", "Squeeze", "Transpose", "Unsqueeze")
_PLAIN = (ir.AttributeType.INT, ir.AttributeType.INTS, ir.AttributeType.FLOAT, ir.AttributeType.STRING)


class ColoursTable(ScaledTable):
    """An image's normalisation and order of colours."""

    channels: Literal["rgb", "bgr"] = "rgb"


class PixelsTable(ColoursTable):
    """An input image, and how a frame gets to its size."""

    resize: Resize
    size: tuple[PositiveInt, PositiveInt] | None = None
    """Height and width, where the file leaves them open."""


class SegmenterManifest(PixelsTable):
    """A segmenter's whole manifest."""

    format_version: Literal[1]
    kind: Literal["segmentation"]
    file: str
    labels: list[Annotated[str, Field(min_length=1, max_length=128)]] = Field(min_length=2, max_length=MAX_LABELS)
    output: str | None = None
    probabilities: Annotated[bool, Field(strict=True)] | None = None


class CameraTable(PixelsTable):
    """An encoder's input that holds a camera's frame."""

    kind: Literal["image"]
    name: str


class VectorTable(ScaledTable):
    """An encoder's input that holds numbers, such as joints."""

    kind: Literal["vector"]
    name: str
    joints: list[str] | None = None


class EncoderTable(Section):
    """The file that turns an observation into a latent."""

    file: str
    inputs: dict[str, Annotated[CameraTable | VectorTable, Field(discriminator="kind")]]
    output: str | None = None


class DynamicsTable(ScaledTable):
    """The file that predicts the next latent. The mean and the std are the action's."""

    file: str
    latent: str
    action: str
    next_latent: str | None = None
    reward: str | None = None
    value: str | None = None
    joints: list[str] | None = None
    fps: Positive | None = None
    space: ActionSpace | None = None


class DecoderTable(ColoursTable):
    """The file that turns a latent into a frame."""

    file: str
    output: str | None = None


class SurpriseTable(Section):
    """The test of whether a prediction has failed."""

    steps: Annotated[int, Field(strict=True, ge=1, le=256)]
    threshold: Positive


class WorldManifest(Section):
    """A world model's whole manifest."""

    format_version: Literal[1]
    kind: Literal["world"]
    encoder: EncoderTable
    dynamics: DynamicsTable | None = None
    decoder: DecoderTable | None = None
    surprise: SurpriseTable | None = None


_Fields = dict[str, object]


def read_segmenter(document: dict[str, object], path: Path) -> Recipe:
    with scratch_folder() as scratch:
        reader = _Reader(path, scratch)
        return reader.recipe(reader.segmenter(parse(SegmenterManifest, document, path, CheckpointError)))


def read_world_model(document: dict[str, object], path: Path) -> Recipe:
    with scratch_folder() as scratch:
        reader = _Reader(path, scratch)
        return reader.recipe(reader.world(parse(WorldManifest, document, path, CheckpointError)))


class _Reader:
    def __init__(self, path: Path, scratch: Path) -> None:
        self._path, self._scratch = path, scratch
        self._splices: dict[Role, Splice] = {}

    def recipe(self, spec: Spec) -> Recipe:
        stages = [StageRecipe(role, role, splice.spliced) for role, splice in self._splices.items()]
        precisions = (splice.file.precision or "fp32" for splice in self._splices.values())
        return Recipe("imported", spec, stages, None, precision=max(precisions, key=_FINEST_FIRST.index))

    def segmenter(self, given: SegmenterManifest) -> SegmentationSpec:
        splice, count = self._open("image", given.file), len(given.labels)
        name, output = self._only_input(splice), splice.output_named(given.output, "output")
        if len(set(given.labels)) < count:
            raise ContradictionError("two labels are the same")
        picture = self._fix_image(splice, name, given)
        splice.try_out(self._scratch)
        self._feed_image(splice, name, "frame", given)
        graph, shape, x = splice.graph, splice.output_shapes[output], splice.take(output)
        probabilities = _ends_in_probabilities(x) if given.probabilities is None else given.probabilities
        planes = (count, 1) if count == 2 else (count,)
        shape = (1, 1, *shape[1:]) if len(shape) == 3 and count == 2 else shape
        if len(shape) != 4 or shape[0] != 1 or (shape[1] not in planes and shape[3] not in planes):
            raise ContradictionError(
                f"{output!r} has the shape {list(shape)}, and not one plane for each of {count} labels"
            )
        x, shape = graph.reshape(x, *shape[1:]), shape[1:]
        if shape[0] not in planes:
            x, shape = graph.op("Transpose", x, perm=[2, 0, 1]), (shape[2], *shape[:2])
        if shape[0] < count:  # One plane, for the second label.
            first = graph.op("Sub", _number(1), x) if probabilities else graph.op("Mul", x, _number(0))
            x = graph.op("Concat", first, x, axis=0)
        x = graph.op("Log", graph.op("Add", x, _number(1e-12))) if probabilities else x
        graph.output("logits", x, [count, *shape[1:]])
        return parse(
            SegmentationSpec, {"frame": picture, "labels": given.labels, "prompting": None}, self._path, CheckpointError
        )

    def world(self, given: WorldManifest) -> WorldSpec:
        fields, latent = self._encoder(given.encoder)
        fields["dynamics"] = given.dynamics and self._dynamics(given.dynamics, latent)
        fields["decoded_size"] = given.decoder and self._decoder(given.decoder, latent)
        fields["surprise"] = given.surprise and given.surprise.model_dump()
        return parse(WorldSpec, fields, self._path, CheckpointError)

    def _encoder(self, given: EncoderTable) -> tuple[_Fields, tuple[int, ...]]:
        splice = self._open("encoder", given.file)
        splice.expect_inputs(list(given.inputs))
        if taken := [item.name for item in given.inputs.values() if item.name in ("actions", *FIGURES)]:
            raise ContradictionError(f"an input cannot be called {listing(taken)}, which cases use for something else")
        output = splice.output_named(given.output, "encoder.output")
        images = {name: item for name, item in given.inputs.items() if isinstance(item, CameraTable)}
        vectors = {name: item for name, item in given.inputs.items() if isinstance(item, VectorTable)}
        cameras = [self._fix_image(splice, name, item) | {"name": item.name} for name, item in images.items()]
        sizes = {name: self._fix_vector(splice, name, 1) for name in vectors}
        splice.try_out(self._scratch)
        space = _weights_digest(splice.graph, given, list(splice.file.outputs).index(output))
        for index, (name, image) in enumerate(images.items()):
            self._feed_image(splice, name, f"frame{index}", image)
        for index, (name, vector) in enumerate(vectors.items()):
            self._feed_vector(splice, name, f"vector{index}", vector, [1, sizes[name]])
        if len(shape := splice.output_shapes[output]) < 2 or shape[0] != 1:
            raise ContradictionError(
                f"expected the latent {output!r} with a batch axis of one, got the shape {list(shape)}"
            )
        splice.graph.output("latent", splice.take(output), shape)
        described = [self._vector(item.name, sizes[name], item, item.joints) for name, item in vectors.items()]
        return {"cameras": cameras, "vectors": described, "latent": {"shape": shape[1:], "space": space}}, shape[1:]

    def _dynamics(self, given: DynamicsTable, latent: tuple[int, ...]) -> _Fields:
        splice = self._open("dynamics", given.file)
        splice.expect_inputs([given.latent, given.action])
        batch = next(iter(splice.file.inputs[given.latent]), None) or _BATCH_IF_OPEN
        splice.fix(given.latent, [batch, *latent])
        size = self._fix_vector(splice, given.action, batch)
        splice.try_out(self._scratch)
        graph, scalars = splice.graph, {"reward": given.reward, "value": given.value}
        splice.feed(given.latent, graph.input("latent", [batch, *latent]))
        self._feed_vector(splice, given.action, "action", given, [batch, size])
        gives = {field: name for field, name in scalars.items() if name is not None}
        for field, name in {"next_latent": given.next_latent, **gives}.items():
            name, shape = (
                splice.output_named(name, f"dynamics.{field}"),
                (batch,) if field in gives else (batch, *latent),
            )
            if (found := splice.output_shapes[name]) not in (shape, (*shape, 1)):
                raise ContradictionError(
                    f"expected {name!r} of shape {list(shape)}, but {splice.name} gives {list(found)}"
                )
            graph.output(field, graph.reshape(splice.take(name), *shape), shape)
        action = self._vector("action", size, given, given.joints)
        return {"action": action, "fps": given.fps, "space": given.space, "batch": batch, "gives": list(gives)}

    def _decoder(self, given: DecoderTable, latent: tuple[int, ...]) -> _Fields:
        splice = self._open("decoder", given.file)
        name, output = self._only_input(splice), splice.output_named(given.output, "decoder.output")
        splice.fix(name, [1, *latent])
        splice.try_out(self._scratch)
        graph, shape = splice.graph, splice.output_shapes[output]
        splice.feed(name, graph.input("latent", [1, *latent]))
        if len(shape) != 4 or shape[0] != 1 or 3 not in (shape[1], shape[3]):
            raise ContradictionError(f"expected {output!r} to be one RGB image, got the shape {list(shape)}")
        x, shape = graph.reshape(splice.take(output), *shape[1:]), shape[1:]
        if shape[0] == 3:
            x, shape = graph.op("Transpose", x, perm=[1, 2, 0]), (*shape[1:], 3)
        mean, std = self._levels(given)
        x = graph.op("Add", graph.op("Mul", x, std.astype(np.float32)), mean.astype(np.float32))
        graph.output("pixels", x if given.channels == "rgb" else graph.op("Gather", x, ints(2, 1, 0), axis=2), shape)
        return {"height": shape[0], "width": shape[1]}

    def _open(self, role: Role, file: str) -> Splice:
        self._splices[role] = Splice(beside(self._path, file))
        return self._splices[role]

    def _only_input(self, splice: Splice) -> str:
        if len(splice.file.inputs) != 1:
            raise ContradictionError(f"expected one input, but {splice.name} has {listing(splice.file.inputs)}")
        return next(iter(splice.file.inputs))

    def _fix_image(self, splice: Splice, name: str, given: PixelsTable) -> _Fields:
        shape = splice.file.inputs[name]
        if len(shape) != 4 or 3 not in (shape[1], shape[3]):
            raise ContradictionError(
                f"expected {name!r} to be an RGB image with a batch axis, got the shape {declared(shape)}"
            )
        height, width = given.size or (shape[2:] if shape[1] == 3 else shape[1:3])
        if height is None or width is None:
            raise ContradictionError(f"{splice.name} leaves the size of {name!r} open. Add size = [height, width].")
        splice.fix(name, [1, 3, height, width] if shape[1] == 3 else [1, height, width, 3])
        return {"size": {"height": height, "width": width}, "resize": given.resize}

    def _feed_image(self, splice: Splice, name: str, source: str, given: PixelsTable) -> None:
        graph, shape = splice.graph, splice.shape_of(name)
        height, width = shape[2:] if shape[1] == 3 else shape[1:3]
        mean, std = (values if given.channels == "rgb" else values[::-1] for values in self._levels(given))
        x: Value = normalized_frame(graph, source, height, width, mean, std)
        x = x if given.channels == "rgb" else graph.op("Gather", x, ints(2, 1, 0), axis=1)
        splice.feed(name, x if shape[1] == 3 else graph.op("Transpose", x, perm=[0, 2, 3, 1]))

    def _fix_vector(self, splice: Splice, name: str, batch: int) -> int:
        if len(shape := splice.file.inputs[name]) != 2 or shape[1] is None:
            raise ContradictionError(f"expected {name!r} of shape [batch, values], got {declared(shape)}")
        splice.fix(name, [batch, shape[1]])
        return shape[1]

    def _feed_vector(self, splice: Splice, name: str, source: str, given: ScaledTable, shape: list[int]) -> None:
        splice.feed(name, normalized_vector(splice.graph, source, shape, *given.per_value(shape[1])))

    def _vector(self, name: str, size: int, given: ScaledTable, joints: list[str] | None) -> _Fields:
        mean, std = given.per_value(size)
        return {"name": name, "size": size, "joints": joints, "statistics": {"mean": mean, "std": std}}

    def _levels(self, given: ColoursTable) -> tuple[Array, Array]:
        """The mean and the std in levels of 255, in the model's order of colours."""
        mean, std = given.per_colour()
        return 255 * np.array(mean), 255 * np.array(std)


def _weights_digest(graph: Graph, given: EncoderTable, output: int) -> str:
    """Of all that decides what a latent means, and not of the file's or the tensors' names."""
    tensors = [value.const_value for value in graph.ir.initializers.values()]
    tensors += [
        node.attributes["value"].as_tensor()
        for node in graph.ir
        if node.op_type == "Constant" and "value" in node.attributes
    ]
    parts = sorted(hashlib.sha256(tensor.tobytes()).hexdigest() for tensor in tensors if tensor is not None)
    scalings = sorted(item.model_dump_json(exclude={"name", "joints", "size"}) for item in given.inputs.values())
    nodes = sorted(
        str(
            [
                node.op_type,
                sorted(
                    (name, np.ravel(item.value).tolist())
                    for name, item in node.attributes.items()
                    if item.type in _PLAIN
                ),
            ]
        )
        for node in graph.ir
    )
    return hashlib.sha256(str([parts, scalings, nodes, output]).encode()).hexdigest()[:16]


def _ends_in_probabilities(x: Value) -> bool:
    """Taken for a logit, a sigmoid's output would put every pixel in the object."""
    while (node := x.producer()) and node.op_type in _KEEP_MEANING and node.inputs[0] is not None:
        x = node.inputs[0]
    return node is not None and node.op_type in ("Sigmoid", "Softmax")


def _number(value: float) -> Array:
    return np.array(value, np.float32)
