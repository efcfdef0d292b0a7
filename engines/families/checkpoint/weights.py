"""A policy's weights: its own file, or a base policy's with a LoRA adapter merged into them."""

from collections.abc import Callable
from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt, model_validator

from taktd.engines.arrays import Floats
from taktd.engines.documents import parse
from taktd.engines.errors import CheckpointError
from taktd.engines.families.checkpoint.config import PolicyConfig
from taktd.engines.families.checkpoint.interface import Hints
from taktd.engines.families.checkpoint.source import Source
from taktd.engines.families.checkpoint.tensors import Tensors

_WEIGHTS, _ADAPTER, _ADAPTER_CONFIG = "model.safetensors", "adapter_model.safetensors", "adapter_config.json"
# Of training and loading, or shown by the tensors that the adapter has. Any other must be unset.
_NO_EFFECT = (
    *("target_modules", "exclude_modules", "modules_to_save", "layers_to_transform", "layers_pattern", "bias"),
    *("lora_dropout", "inference_mode", "task_type", "auto_mapping", "peft_version", "megatron_core"),
    "qalora_group_size",
)


class _AdapterConfig(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    peft_type: Literal["LORA"]
    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: PositiveInt = 8
    lora_alpha: PositiveFloat = 8
    use_rslora: bool = False
    init_lora_weights: bool | Literal["gaussian"] = True  # The other ways change the base's weights too.

    @model_validator(mode="after")
    def _has_no_variant(self) -> "_AdapterConfig":
        if unknown := [name for name, value in (self.model_extra or {}).items() if value and name not in _NO_EFFECT]:
            raise ValueError(
                f"{unknown[0]} is not supported; merge it with PEFT's merge_and_unload(), and save the policy"
            )
        return self


def read_weights(source: Source, config: PolicyConfig, hints: Hints, rename: Callable[[str], str] = str) -> Tensors:
    """`rename` gives each stored name in the family's usual spelling."""
    if not config.use_peft or (source.find(_ADAPTER_CONFIG) is None and source.find(_WEIGHTS)):  # Merged already.
        if hints.base:
            raise CheckpointError(f"--base: {source.name} is no LoRA adapter. Leave it out.")
        return Tensors(source.require(_WEIGHTS), rename)
    settings = parse(_AdapterConfig, source.json(_ADAPTER_CONFIG), f"{source.name}/{_ADAPTER_CONFIG}", CheckpointError)
    try:
        if not (name := hints.base or settings.base_model_name_or_path):
            raise CheckpointError(f"{_ADAPTER_CONFIG} names none.")
        base = Source(name, revision=None if hints.base else settings.revision).require(_WEIGHTS)
    except CheckpointError as error:
        raise CheckpointError(
            f"cannot use the policy that the adapter was trained on: {error}\n--base says where it is."
        ) from error
    adapter = Tensors(
        source.require(_ADAPTER),
        lambda name: rename(name.removeprefix("base_model.model.").replace(".base_layer.", ".")),
    )
    return Tensors(base, rename, _Lora(adapter, settings))


class _Lora:
    def __init__(self, tensors: Tensors, config: _AdapterConfig) -> None:
        self._tensors, self._rank = tensors, config.r
        self._scale = np.float32(config.lora_alpha / (config.r**0.5 if config.use_rslora else config.r))

    def applied_to(self, name: str, weight: Floats) -> Floats:
        if self._tensors.has(name):  # It was trained whole.
            return self._tensors.take(name, *weight.shape)
        layer = self._tensors / name.removesuffix(".weight")
        if not layer.has("lora_A.weight"):
            return weight
        down = layer.take("lora_A.weight", self._rank, *weight.shape[1:]).reshape(self._rank, -1)
        up = layer.take("lora_B.weight", len(weight), self._rank, *[1] * (weight.ndim - 2)).reshape(-1, self._rank)
        return weight + (self._scale * up @ down).reshape(weight.shape)

    def skip(self, name: str) -> None:
        self._tensors.skip_names([name, *(f"{name.removesuffix('.weight')}.lora_{half}.weight" for half in "AB")])

    def check_all_used(self) -> None:
        self._tensors.check_all_used()
