"""A checkpoint's tensors, with an account of which ones the converter has used."""

import copy
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Protocol

import ml_dtypes  # noqa: F401  (teaches numpy bfloat16, in which the backbone is saved)
import numpy as np
from safetensors import SafetensorError, safe_open

from taktd.engines.arrays import Array, Floats
from taktd.engines.errors import CheckpointError, listing

_FLOAT_DTYPES = ("F64", "F32", "F16", "BF16")


class Adapter(Protocol):
    def applied_to(self, name: str, weight: Floats) -> Floats: ...

    def skip(self, name: str) -> None: ...

    def check_all_used(self) -> None: ...


class Tensors:
    """A view of a safetensors file. `tensors / "mlp"` is the view of the names below `mlp.`."""

    def __init__(self, path: Path, rename: Callable[[str], str] = str, adapter: Adapter | None = None) -> None:
        self._path, self._adapter = path, adapter
        self._prefix = ""
        try:
            path.open("rb").close()  # safetensors reports a file without read permission as missing.
            file: Any = safe_open(path, "np")
        except (SafetensorError, OSError) as cause:
            raise CheckpointError(f"cannot read {path} as safetensors ({cause}). Copy it again.") from cause
        self._file = file
        # torch.compile inserts `_orig_mod.` into the names of what it wraps.
        stored_names: list[str] = self._file.keys()
        self._stored_names = {rename(name.replace("_orig_mod.", "")): name for name in stored_names}
        self._unused = set(self._stored_names)

    def __truediv__(self, name: str | int) -> "Tensors":
        view = copy.copy(self)
        view._prefix = f"{self._prefix}{name}."
        return view

    @property
    def scope(self) -> str:
        return self._prefix.rstrip(".")

    @property
    def names(self) -> list[str]:
        return sorted(self._stored_names)

    def has(self, name: str) -> bool:
        return self._prefix + name in self._stored_names

    def shape_of(self, name: str, *, axes: int) -> tuple[int, ...]:
        """For a size that no configuration gives."""
        shape = tuple(self._file.get_slice(self._stored_name(self._prefix + name)).get_shape())
        if len(shape) != axes or 0 in shape:
            raise CheckpointError(f"{self._path}: tensor {self._prefix + name!r} has shape {shape}, not {axes} axes")
        return shape

    def raw(self, name: str) -> Array:
        """A tensor in the dtype that it was saved in."""
        return np.asarray(self._file.get_tensor(self._claim(name, None)))

    def take(self, name: str, *shape: int) -> Floats:
        """A weight as float32, which must have the shape that the configuration implies."""
        stored = self._claim(name, shape)
        dtype = self._file.get_slice(stored).get_dtype()
        if dtype not in _FLOAT_DTYPES:
            raise CheckpointError(f"{self._path}: tensor {stored!r} is {dtype}; convert the unquantized checkpoint")
        # Opened anew, since the pages that were read stay resident for as long as the file is mapped.
        file: Any = safe_open(self._path, "np")
        weight: Floats = file.get_tensor(stored).astype(np.float32, copy=False)
        weight = self._adapter.applied_to(self._prefix + name, weight) if self._adapter else weight
        if not np.isfinite(weight).all():
            raise CheckpointError(f"{self._path}: tensor {stored!r} holds NaN or infinity; use an earlier checkpoint")
        return weight

    def skip(self, pattern: str) -> None:
        """Declare that inference does not read the tensors below this view that match."""
        expression = re.compile(f"{re.escape(self._prefix)}(?:{pattern})")
        self.skip_names([name for name in self._unused if expression.fullmatch(name)])

    def skip_names(self, names: Iterable[str]) -> None:
        for name in names:
            self._unused.discard(name)
            if self._adapter:
                self._adapter.skip(name)

    def check_all_used(self) -> None:
        if self._unused:
            raise CheckpointError(
                f"{self._path} holds tensors that config.json does not account for: {listing(sorted(self._unused))}. "
                "Both files must come from the same checkpoint of an unmodified model."
            )
        if self._adapter:
            self._adapter.check_all_used()

    def _stored_name(self, name: str) -> str:
        if name not in self._stored_names:
            raise CheckpointError(f"{self._path} lacks the tensor {name!r}, which config.json calls for")
        return self._stored_names[name]

    def _claim(self, name: str, shape: tuple[int, ...] | None) -> str:
        stored = self._stored_name(name := self._prefix + name)
        found = tuple(self._file.get_slice(stored).get_shape())
        if shape is not None and found != shape:
            raise CheckpointError(f"{self._path}: tensor {name!r} has shape {found}, but config.json implies {shape}")
        self._unused.discard(name)
        return stored
