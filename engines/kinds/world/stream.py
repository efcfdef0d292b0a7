"""Causal stages, fed one frame or latent at a time. What each remembers of earlier ones lasts for one request."""

from collections import Counter

import numpy as np

from taktd.engines.arrays import Array
from taktd.engines.background.network import Network, Tensor, Tensors
from taktd.engines.bundle.manifest import Role
from taktd.engines.kinds.policy.wiring import HISTORY, NEXT
from taktd.engines.stepping import Step, Steps


class Stream:
    """The stages form a chain: each reads only its history and what the one before it gave."""

    def __init__(self, network: Network, role: Role, result: str) -> None:
        self._network, self._result = network, result
        self._stages = [(stage, graph) for stage, graph in network.stages if stage.role == role]
        self._histories: dict[int, Tensors] = {}
        self._seen: Counter[int] = Counter()

    def push(self, tensors: Tensors, index: int = 0) -> Steps[list[Array]]:
        """What comes out at the far end: nothing yet, one result, or several."""
        if index == len(self._stages):
            return [self._network.fetch(tensors[self._result])]
        stage, graph = self._stages[index]
        count = self._seen[index]
        self._seen[index] += 1
        if stage.rate == "same":
            return (yield from self.push((yield from self._run(index, tensors)), index + 1))

        # The first frame stands alone, and goes past the stages that change the rate.
        (source,) = (name for name in graph.inputs if not name.startswith(HISTORY))
        targets = [name for name in graph.outputs if not name.startswith(NEXT + HISTORY)]
        outputs = (yield from self._run(index, tensors)) if count or stage.rate == "half" else {}
        passed: list[Tensor] = [tensors[source]] if count == 0 else [outputs[name] for name in targets]
        results = []
        for tensor in [] if stage.rate == "half" and count % 2 else passed:
            results += yield from self.push({targets[0]: tensor}, index + 1)
        return results

    def _run(self, index: int, tensors: Tensors) -> Steps[Tensors]:
        stage, graph = self._stages[index]
        yield Step(stage.name)
        names = [name for name in graph.inputs if name.startswith(HISTORY)]
        history = self._histories.get(index) or {
            name: np.zeros([size or 0 for size in graph.inputs[name]], np.float32) for name in names
        }
        outputs = self._network.run(stage.name, tensors | history)
        self._histories[index] = {name: outputs.pop(NEXT + name) for name in names}
        return outputs
