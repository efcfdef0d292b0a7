"""From an instruction to token ids."""

from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from taktd.engines.arrays import Array
from taktd.engines.bundle.policy_spec import Instruction
from taktd.engines.errors import BundleError, InputError

# Longer text is refused without being tokenized.
MAX_INSTRUCTION_CHARS = 8192


class InstructionEncoder:
    def __init__(self, spec: Instruction | None, folder: Path) -> None:
        self._spec = spec
        if spec is None:
            return
        path = folder / spec.tokenizer
        try:
            tokenizer: Any = Tokenizer.from_file(str(path))
            # From tokenizers 1.0 on, a tokenizer must be compiled before it can encode.
            self._tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        except Exception as cause:  # The library raises a bare Exception.
            raise BundleError(f"cannot load the tokenizer {path}: {cause}") from cause

    def count(self, text: str) -> int:
        return len(self._ids(text))

    def encode(self, text: str) -> Array:
        """Ids of shape (1, tokens), without padding. A model that reads no text has none."""
        if self._spec is None:
            return np.zeros((1, 0), np.int64)
        name, limit = self._spec.name, self._spec.max_tokens
        if len(text) > MAX_INSTRUCTION_CHARS:
            raise InputError(f"{name!r}: expected at most {limit} tokens, got {len(text)} characters. Shorten it.")
        ids = self._ids(text)
        if len(ids) > limit:
            raise InputError(
                f"{name!r}: expected at most {limit} tokens, got {len(ids)}. Shorten it; taktd never cuts it for you."
            )
        return np.array([ids], np.int64)

    def _ids(self, text: str) -> list[int]:
        ending = self._spec.ending if self._spec else ""
        return list(self._tokenizer.encode(text if text.endswith(ending) else text + ending).ids)
