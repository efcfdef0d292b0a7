"""The steps that LeRobot runs before and after a policy, each understood or refused by name."""

from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from taktd.engines.bundle.schema import RelativePath
from taktd.engines.documents import parse
from taktd.engines.errors import CheckpointError, listing
from taktd.engines.families.checkpoint import statistics
from taktd.engines.families.checkpoint.config import ACTION, Feature, NoEffect, NormalizationMode, PolicyConfig, Strict
from taktd.engines.families.checkpoint.source import Source
from taktd.engines.families.checkpoint.statistics import Normalizer
from taktd.engines.families.checkpoint.tensors import Tensors
from taktd.engines.kinds.policy.spec import Instruction

PREPROCESSOR = "policy_preprocessor.json"
POSTPROCESSOR = "policy_postprocessor.json"

_RENAME = "rename_observations_processor"
_NEWLINE = "smolvla_new_line_processor"
_SAME_AS = {"pi0_new_line_processor": _NEWLINE}
_PROMPT = "pi05_prepare_state_tokenizer_processor_step"
_RELATIVE, _ABSOLUTE = "relative_actions_processor", "absolute_actions_processor"
_TOKENIZE = "tokenizer_processor"
_NORMALIZE = "normalizer_processor"
_UNNORMALIZE = "unnormalizer_processor"


class TokenizerStep(Strict):
    tokenizer_name: str
    max_length: PositiveInt = 512
    task_key: str = "task"
    # Padding is masked out and takes no position. An over-long instruction is refused, never truncated.
    padding: NoEffect = None
    padding_side: NoEffect = None
    truncation: NoEffect = None


NO_TOKENIZER = TokenizerStep(tokenizer_name="")
"""For a model that reads no text."""


class _RenameStep(Strict):
    rename_map: dict[str, str] = {}  # noqa: RUF012  (pydantic copies defaults)


class _NormalizeStep(Strict):
    features: dict[str, Feature]
    norm_map: dict[str, NormalizationMode]
    eps: PositiveFloat = statistics.DEFAULT_EPS
    normalize_observation_keys: list[str] | None = None


class _DeviceStep(Strict):
    device: NoEffect = None
    float_dtype: Literal["float32", "float"] | None = None


class RelativeStep(Strict):
    enabled: bool = False
    exclude_joints: list[str] = Field(default=[])
    action_names: list[str] | None = None

    def joints(self, count: int) -> list[bool]:
        """As in LeRobot, a part of a name excludes it, and without names nothing is excluded."""
        names = [*(self.action_names or ()), *[""] * count][:count]
        return [not any(part.lower() in name.lower() for part in self.exclude_joints if part) for name in names]


class _PromptStep(Strict):
    max_state_dim: NoEffect = None
    task_key: Literal["task"] = "task"


_HARMLESS: dict[str, type[Strict]] = {
    "to_batch_processor": Strict,
    "device_processor": _DeviceStep,
}


class _Step(Strict):
    registry_name: str
    config: dict[str, Any] = {}  # noqa: RUF012
    state_file: RelativePath | None = None


class _Pipeline(Strict):
    name: NoEffect = None
    steps: list[dict[str, Any]]


@dataclass(frozen=True)
class Processors:
    rename: dict[str, str]
    instruction_ending: str
    tokenizer: TokenizerStep
    inputs: Normalizer
    outputs: Normalizer
    relative: RelativeStep | None = None
    state_in_prompt: bool = False


def read_processors(source: Source, *, tokenizes: bool = True) -> Processors:
    needed, textual = ((_TOKENIZE, _NORMALIZE), (_NEWLINE, _PROMPT)) if tokenizes else ((_NORMALIZE,), ())
    before = _read_steps(source, PREPROCESSOR, needed, (_RENAME, _RELATIVE, *textual))
    after = _read_steps(source, POSTPROCESSOR, needed=(_UNNORMALIZE,), optional=(_ABSOLUTE,))
    relative, absolute = (
        parse(RelativeStep, steps[name].config if name in steps else {}, f"{file}: {name}", CheckpointError)
        for steps, name, file in ((before, _RELATIVE, PREPROCESSOR), (after, _ABSOLUTE, POSTPROCESSOR))
    )
    if relative.enabled != absolute.enabled:
        raise CheckpointError(f"{_RELATIVE} and {_ABSOLUTE} must both be enabled, or neither; see {PREPROCESSOR}")
    if _PROMPT in before:
        parse(_PromptStep, before[_PROMPT].config, f"{PREPROCESSOR}: {_PROMPT}", CheckpointError)
    order = [*before, *after]
    pairs = [
        (_RENAME, _NORMALIZE),
        (_NEWLINE, _TOKENIZE),
        (_NORMALIZE, _PROMPT),
        (_PROMPT, _TOKENIZE),
        (_NEWLINE, _PROMPT),
    ]
    pairs += [(_RENAME, _RELATIVE), (_RELATIVE, _NORMALIZE), (_UNNORMALIZE, _ABSOLUTE)] * relative.enabled
    for early, late in pairs:
        if early in order and late in order and order.index(early) > order.index(late):
            raise CheckpointError(f"{PREPROCESSOR}: {early} after {late} is not supported; LeRobot puts it before")
    rename = before[_RENAME].config if _RENAME in before else {}
    tokenizer = NO_TOKENIZER
    if tokenizes:
        tokenizer = parse(TokenizerStep, before[_TOKENIZE].config, f"{PREPROCESSOR}: {_TOKENIZE}", CheckpointError)
    return Processors(
        rename=parse(_RenameStep, rename, f"{PREPROCESSOR}: {_RENAME}", CheckpointError).rename_map,
        # LeRobot's newline step looks only at the key "task".
        instruction_ending="\n" if _NEWLINE in before and tokenizer.task_key == "task" else "",
        tokenizer=tokenizer,
        inputs=_read_normalizer(source, PREPROCESSOR, before[_NORMALIZE]),
        outputs=_read_normalizer(source, POSTPROCESSOR, after[_UNNORMALIZE]),
        relative=relative if relative.enabled else None,
        state_in_prompt=_PROMPT in before,
    )


def processors_without_text(source: Source, config: PolicyConfig, tensors: Tensors) -> Processors:
    """From its files, or from the weights of a checkpoint that predates those."""
    tensors.skip(statistics.EMBEDDED_PATTERN)
    if source.find(PREPROCESSOR) is not None:
        return read_processors(source, tokenizes=False)
    return Processors({}, "", NO_TOKENIZER, *embedded_normalizers(config, tensors))


def embedded_normalizers(config: PolicyConfig, tensors: Tensors) -> tuple[Normalizer, Normalizer]:
    """For inputs and outputs, from a checkpoint that predates the processor files."""

    def normalizer(module: str, features: dict[str, Feature]) -> Normalizer:
        table = statistics.read_embedded_table(tensors, module, features)
        where = f"model.safetensors (there is no {PREPROCESSOR})"
        return Normalizer(where, _modes(features, config.normalization_mapping), table)

    return normalizer("normalize_inputs", config.input_features), normalizer(
        "unnormalize_outputs", config.output_features
    )


def _read_steps(source: Source, filename: str, needed: tuple[str, ...], optional: tuple[str, ...]) -> dict[str, _Step]:
    steps: dict[str, _Step] = {}
    for entry in parse(_Pipeline, source.json(filename), filename, CheckpointError).steps:
        name = str(entry.get("registry_name", entry.get("class")))
        name = _SAME_AS.get(name, name)
        if name not in (*needed, *optional, *_HARMLESS):
            raise CheckpointError(
                f"{filename}: the step {name!r} is not supported, and leaving it out could change the actions. "
                f"Supported there: {listing([*needed, *optional, *_HARMLESS])}."
            )
        step = parse(_Step, entry, f"{filename}: {name}", CheckpointError)
        if name in _HARMLESS:
            parse(_HARMLESS[name], step.config, f"{filename}: {name} is not supported as set", CheckpointError)
        elif steps.setdefault(name, step) is not step:
            raise CheckpointError(f"{filename}: the step {name!r} appears twice; only one is supported")
    if missing := [name for name in needed if name not in steps]:
        raise CheckpointError(f"{filename} lacks the step {listing(missing)}")
    return steps


def _read_normalizer(source: Source, filename: str, step: _Step) -> Normalizer:
    config = parse(_NormalizeStep, step.config, f"{filename}: {step.registry_name}", CheckpointError)
    chosen = config.normalize_observation_keys
    features = {name: feature for name, feature in config.features.items() if chosen is None or name in chosen}
    # The action is scaled whether or not the step lists it.
    modes = _modes(features, config.norm_map) | {ACTION: config.norm_map.get("ACTION", "IDENTITY")}
    table = statistics.read_table(Tensors(source.require(step.state_file))) if step.state_file else {}
    return Normalizer(step.state_file or filename, modes, table, config.eps)


def _modes(features: dict[str, Feature], by_type: dict[str, NormalizationMode]) -> dict[str, NormalizationMode]:
    return {name: by_type.get(feature.type, "IDENTITY") for name, feature in features.items()}


def instruction_of(processors: Processors) -> Instruction:
    return Instruction(
        name=processors.tokenizer.task_key,
        tokenizer="tokenizer.json",
        max_tokens=processors.tokenizer.max_length,
        ending=processors.instruction_ending,
        template="pi05" if processors.state_in_prompt else None,
    )
