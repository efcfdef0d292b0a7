"""What a program needs from one graph on the GPU."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from taktd.engines.backends.executor import Signature

FixedShape = tuple[int, ...]


class Launch(Protocol):
    """An engine at fixed shapes and addresses, which is all that a CUDA graph can replay."""

    @property
    def output_shapes(self) -> Mapping[str, FixedShape]: ...

    def bind(self, addresses: Mapping[str, int]) -> None:
        """Called once, with every input and output."""

    def enqueue(self) -> None: ...

    def close(self) -> None: ...


class Engine(Signature, Protocol):
    @property
    def dtypes(self) -> Mapping[str, np.dtype[Any]]:
        """Of the inputs and the outputs."""

    def launch_for(self, input_shapes: Mapping[str, FixedShape]) -> Launch: ...
