"""From a user's manifest to a policy's specification, with every contradiction refused."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from taktd.engines.arrays import Shape
from taktd.engines.bundle.store import Bundle
from taktd.engines.convert.imported import manifest as tables
from taktd.engines.convert.imported.manifest import ContradictionError, PolicyManifest, TableT
from taktd.engines.convert.imported.model_file import ModelFile
from taktd.engines.documents import parse
from taktd.engines.errors import CheckpointError, listing
from taktd.engines.kinds.inputs import ImageSize
from taktd.engines.kinds.policy.kind import RESERVED_KEYS
from taktd.engines.kinds.policy.spec import PolicySpec, Scaling
from taktd.engines.kinds.world.spec import WorldSpec

TOKENIZER_NAME = "tokenizer.json"
# By numpy's letters: float, signed, unsigned and boolean.
_NUMBERS = {
    tables.ImageTable: "fu",
    tables.LatentTable: "f",
    tables.StateTable: "f",
    tables.TokenIdsTable: "i",
    tables.NoiseTable: "f",
    tables.ActionsTable: "f",
}
_MAX_VALUES = 2**26


def policy_spec(
    description: PolicyManifest, models: Sequence[ModelFile], path: Path, encoder: Bundle | None = None
) -> PolicySpec:
    _check_against_files(description, models)
    _check_step(description)
    return parse(PolicySpec, _fields(description, encoder), path, CheckpointError)


def image_size(image: tables.ImageTable) -> ImageSize:
    """Raises unless the shape is that of the image's cameras."""
    if len(image.shape) >= 3:
        channels, height, width = image.shape[-3:]
        if image.layout == "channels_last":
            height, width, channels = image.shape[-3:]
        if channels == 3 and math.prod(image.shape[:-3]) == len(image.cameras):
            return ImageSize(height=height, width=width)
    raise ContradictionError(f"the shape {image.shape} is not that of {len(image.cameras)} {image.layout} RGB images")


def chunk_shape(tensor: tables.TensorTable) -> tuple[int, int]:
    """Rows and width."""
    if math.prod(tensor.shape[:-2]) != 1:
        raise ContradictionError(f"expected the shape of one chunk, such as [1, rows, joints]; got {tensor.shape}")
    return math.prod(tensor.shape[:-1]), tensor.shape[-1]


def _check_against_files(description: PolicyManifest, models: Sequence[ModelFile]) -> None:
    if all(model.precision not in (None, description.precision) for model in models):
        found = f"{models[0].path.name} is {models[0].precision}"
        raise ContradictionError(f"precision is {description.precision}, but {found}")
    for part, model in zip(description.parts, models, strict=True):
        if description.precision == "fp32" and model.precision not in (None, "fp32"):
            raise ContradictionError(f"precision is fp32, but {model.path.name} is {model.precision}")
        _check_side("inputs", part.inputs, model.inputs, model)
        _check_side("outputs", part.outputs, model.outputs, model)


def _check_step(description: PolicyManifest) -> None:
    step, of_step = description.step, (tables.NoiseTable, tables.TimeTable, tables.ActionsTable)
    if step is None:
        if misplaced := description.of_kind(tables.ContextTable) | description.of_kind(tables.TimeTable):
            raise ContradictionError(f"{listing(misplaced)} is for a policy with a [step] table")
        return
    misplaced_names = [name for name, tensor in description.tensors.items() if isinstance(tensor, of_step)]
    misplaced_names += [name for name, tensor in description.inputs.items() if isinstance(tensor, tables.ContextTable)]
    if misplaced_names:
        raise ContradictionError(f"with a [step] table, {listing(misplaced_names)} belongs to the step")
    noise, actions = (
        _required(description, tables.NoiseTable, "noise"),
        _required(description, tables.ActionsTable, "actions"),
    )
    if chunk_shape(noise) != chunk_shape(actions) or not step.step_size:
        raise ContradictionError("the step's noise and actions need one shape, and its two times must differ")
    for name, tensor in step.inputs.items():
        if isinstance(tensor, tables.ContextTable):
            given = description.outputs.get(tensor.of or name)
            if not isinstance(given, tables.ContextTable) or given.shape != tensor.shape:
                raise ContradictionError(
                    f"the step's {name!r} needs an output of {description.file} of the kind context and the shape "
                    f"{tensor.shape}. If its name differs, say which with `of`."
                )


def _check_side(
    side: str, given: Mapping[str, tables.TensorTable], found: Mapping[str, Shape], model: ModelFile
) -> None:
    if given.keys() != found.keys():
        raise ContradictionError(f"{model.path.name} has the {side} {listing(found)}, not {listing(given)}")
    for name, tensor in given.items():
        shape, dtype = found[name], model.dtypes[name]
        if len(shape) != len(tensor.shape) or any(a not in (None, b) for a, b in zip(shape, tensor.shape, strict=True)):
            declared = [size or "any" for size in shape]
            raise ContradictionError(f"{name!r} has the shape {declared} in {model.path.name}, not {tensor.shape}")
        if math.prod(tensor.shape) > _MAX_VALUES:
            raise ContradictionError(f"{name!r} has more than the limit of {_MAX_VALUES:,} values")
        if dtype.kind not in _NUMBERS.get(type(tensor), dtype.kind):
            raise ContradictionError(f"{name!r} is {dtype} in {model.path.name}, which does not suit its kind")


def _fields(description: PolicyManifest, encoder: Bundle | None) -> dict[str, object]:
    state, actions = (
        _required(description, tables.StateTable, "state"),
        _required(description, tables.ActionsTable, "actions"),
    )
    tokens, noise = (
        _single(description, tables.TokenIdsTable, "token_ids"),
        _single(description, tables.NoiseTable, "noise"),
    )
    rows, width = chunk_shape(actions)
    if noise and chunk_shape(noise)[0] != rows:
        raise ContradictionError(f"the noise has {chunk_shape(noise)[0]} rows, and the actions have {rows}")
    if (actions.execute_rows or rows) > rows:
        raise ContradictionError(f"execute_rows is more than the chunk's {rows} rows")
    if math.prod(state.shape[:-1]) != 1:
        raise ContradictionError(f"expected the shape of one state, such as [1, joints]; got {state.shape}")
    if noise and chunk_shape(noise)[1] < width:
        raise ContradictionError(f"the noise is {chunk_shape(noise)[1]} wide, which is less than the actions' {width}")
    for mask in description.of_kind(tables.TokenMaskTable).values():
        if tokens is None or math.prod(mask.shape) != math.prod(tokens.shape):
            raise ContradictionError("a token_mask needs token_ids of the same length")
    sent_as = [name for image in description.of_kind(tables.ImageTable).values() for name in image.cameras]
    sent_as += [state.name, *([tokens.name] if tokens else [])]
    if len({*sent_as, *RESERVED_KEYS}) < len(sent_as) + len(RESERVED_KEYS):
        raise ContradictionError(
            f"each input needs a name of its own, and none of {listing(RESERVED_KEYS)}; got {listing(sent_as)}"
        )
    return (_latents(description, encoder, state) if encoder else _images(description)) | {
        "state": _joints(state, state.joints) | {"name": state.name},
        "instruction": tokens
        and {
            "name": tokens.name,
            "tokenizer": TOKENIZER_NAME,
            "max_tokens": math.prod(tokens.shape),
            "ending": tokens.ending,
        },
        "action": _joints(actions, actions.joints)
        | {"rows": rows, "execute_rows": actions.execute_rows or rows, "fps": actions.fps, "space": actions.space},
        # A single file gives the finished chunk, which is one whole step from wherever the solver starts.
        "solver": {
            "steps": description.step.steps if description.step else 1,
            "step_size": description.step.step_size if description.step else 1,
            "noise_law": noise.law if noise else "none",
            "width": chunk_shape(noise)[1] if noise else width,
        },
        "joint_convention": None,
    }


def _images(description: PolicyManifest) -> dict[str, object]:
    images = list(description.of_kind(tables.ImageTable).values())
    if len({(image_size(image), image.resize) for image in images}) != 1:
        raise ContradictionError("expected one or more inputs of the kind image, all with one size and one resize")
    for image in images:
        image.per_colour()
    size, fit = image_size(images[0]), images[0].resize
    # A model that stretches or pads says nothing of the size of the frames that it was trained on.
    camera = {"required": True, "trained_size": size if fit == "exact" else None, "scaling": Scaling.identity(3)}
    cameras = [camera | {"name": name} for image in images for name in image.cameras]
    return {"cameras": cameras, "images": {"size": size, "fit": fit}, "rename": {}}


def _latents(description: PolicyManifest, encoder: Bundle, state: tables.StateTable) -> dict[str, object]:
    """The robot sends what the encoder reads."""
    latent, world = _required(description, tables.LatentTable, "latent"), encoder.spec_of(WorldSpec)
    if description.of_kind(tables.ImageTable):
        raise ContradictionError("a policy reads either a latent or images, not both")
    if [size for size in latent.shape if size != 1] != [size for size in world.latent.shape if size != 1]:
        raise ContradictionError(f"{latent.encoder} gives latents of shape {world.latent.shape}, not {latent.shape}")
    if any((vector.name, vector.size) != (state.name, state.size) for vector in world.vectors) or not world.cameras:
        raise ContradictionError(
            f"a policy's encoder must read cameras, and may read its state {state.name!r} of {state.size} values. "
            f"{latent.encoder} reads {listing(world.input_names)}"
        )
    exact = [camera.size if camera.resize == "exact" else None for camera in world.cameras]
    cameras = [
        {"name": camera.name, "required": True, "trained_size": size, "scaling": Scaling.identity(3)}
        for camera, size in zip(world.cameras, exact, strict=True)
    ]
    needed = {
        "name": encoder.folder.resolve().name,
        "latent_space": world.latent.space,
        "latent_shape": world.latent.shape,
    }
    images = {"size": world.cameras[0].size, "fit": "stretch"}
    return {"cameras": cameras, "images": images, "encoder": needed, "rename": world.rename}


def _joints(tensor: tables.StateTable | tables.ActionsTable, names: list[str] | None) -> dict[str, object]:
    if tensor.size > tensor.shape[-1]:
        raise ContradictionError(f"the {tensor.kind} size of {tensor.size} is more than its shape {tensor.shape} holds")
    mean, std = tensor.per_value(tensor.size)
    is_raw = set(mean) == {0} and set(std) == {1}
    scaling = Scaling.identity(tensor.size) if is_raw else Scaling(mode="MEAN_STD", offset=mean, scale=std)
    statistics = {} if is_raw else {"mean": mean, "std": std}
    return {"size": tensor.size, "names": names, "scaling": scaling, "statistics": statistics}


def _single(description: PolicyManifest, kind: type[TableT], label: str) -> TableT | None:
    found = description.of_kind(kind)
    # Both files may read the state, if they agree on it.
    if len(found) > 1 and not (description.step and len({repr(tensor) for tensor in found.values()}) == 1):
        raise ContradictionError(f"only one tensor may be of the kind {label}, not {listing(found)}")
    return next(iter(found.values()), None)


def _required(description: PolicyManifest, kind: type[TableT], label: str) -> TableT:
    if (tensor := _single(description, kind, label)) is None:
        raise ContradictionError(f"one tensor must be of the kind {label}")
    return tensor
