"""What conversion, verification and the daemon need from a segmenter or a world model."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import numpy as np

from taktd.engines.arrays import Array
from taktd.engines.background.network import Network, Tensor
from taktd.engines.errors import InferenceError
from taktd.engines.stepping import Steps, StepTimes, finish


class Engine(ABC):
    """Use it from the thread that loaded it."""

    def __init__(self, network: Network) -> None:
        self.network, self.times = network, StepTimes()

    @property
    def interleaves(self) -> bool:
        """Whether several requests may be under way at once: none may leave a tensor in a stage between steps."""
        roles = [stage.role for stage, _ in self.network.stages]
        return len(set(roles)) == len(roles) and "prompt" not in roles

    def answer(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Run every stage on a case's inputs. The names on both sides are those of its .npz file."""
        return finish(self._answering(inputs), self.times)

    @abstractmethod
    def _answering(self, inputs: Mapping[str, Array]) -> Steps[dict[str, Array]]: ...

    def _finite(self, what: str, tensor: Tensor) -> Array:
        array = self.network.fetch(tensor)
        if not np.isfinite(array).all():
            raise InferenceError(
                f"the model gave NaN or infinite {what}. Check that its inputs are in training's units."
            )
        return array
